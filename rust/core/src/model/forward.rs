//! The forward pass. Every operation ends in a lap, so the code that is profiled is the code that generates.

use std::f32::consts::FRAC_1_SQRT_2;

use super::{Layer, LayerPle, Mixer, Model, PleTable};
use crate::cache::KvCache;
use crate::cost::Cost;
use crate::error::{Error, Result};
use crate::kernels::{FEW_TOKENS, Isa, vector};
use crate::ops::experts::Routing;
use crate::ops::linear::Then;
use crate::ops::norm::Norm;
use crate::ops::rope::Place;
use crate::ops::{Cpu, Rows};
use crate::timing::{Component, Stopwatch};

/// Which rows of a pass need logits. The others stop as soon as the last layer with a state has taken them in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wanted {
    None,
    /// Each sequence's last.
    Last,
    All,
}

pub struct Pass<'a> {
    /// An equal run for each cache. The caller has checked them against the vocabulary.
    pub tokens: &'a [u32],
    pub caches: &'a mut [KvCache],
    pub wanted: Wanted,
    /// All its tokens will be accepted.
    pub is_final: bool,
    /// Only the first best logit of each row is needed, and any other may come out as -∞.
    pub only_best: bool,
    /// Receives the residual stream after the embedding and after each layer.
    pub states: Option<&'a mut Vec<f32>>,
}

/// The threads and buffers that one pass at a time runs with.
pub struct Workspace {
    pub cpu: Cpu,
    pub(super) rows: Activations,
    /// For the plan of another runtime, which takes all rows through this layer's mixer.
    pub(super) drops_rows_after: Option<usize>,
}

impl Workspace {
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        Ok(Self { cpu: Cpu::new(isa, threads)?, rows: Activations::default(), drops_rows_after: None })
    }

    /// A row for each one that the last pass wanted.
    pub fn logits(&self) -> &Rows {
        &self.rows.logits
    }

    /// What the last pass's logits were made from, and the bytes read for them as a share of the head's.
    pub fn head_input(&self) -> (&Rows, f32) {
        (&self.rows.h, self.rows.head_share)
    }

    /// Hands over the logits without a copy, for another buffer.
    pub fn swap_logits(&mut self, other: &mut Rows) {
        std::mem::swap(&mut self.rows.logits, other);
    }
}

#[derive(Default)]
pub(super) struct Activations {
    /// The residual stream, its normalised copy, and what a block adds to it: `[rows, hidden]`.
    pub x: Rows,
    pub h: Rows,
    pub y: Rows,
    /// `[rows, heads * head_dim]`
    pub q: Rows,
    pub k: Rows,
    pub v: Rows,
    /// What a mixer gives its output matrix, and what multiplies that.
    pub mixed: Rows,
    pub gate: Rows,
    /// The delta rule's α and β.
    pub decays: Rows,
    /// `[rows, ffn_width]`
    pub wide: Rows,
    /// By RoPE.
    pub angles: Vec<Rows>,
    /// For per-layer embeddings: `[rows, hidden]`, `[rows, layers * width]`, and twice `[rows, width]`.
    pub embedded: Rows,
    pub ple_rows: Rows,
    pub ple_input: Rows,
    pub ple_gate: Rows,
    pub routing: Routing,
    pub logits: Rows,
    pub head_share: f32,
}

/// What a mixer needs to know of the pass.
pub(super) struct Mixing<'a> {
    pub index: usize,
    pub caches: &'a mut [KvCache],
    /// Of each sequence. With none, a query sees only what is cached already.
    pub tokens: usize,
    pub wanted: Wanted,
    pub is_final: bool,
}

impl Mixing<'_> {
    pub fn all_go_on(&self) -> bool {
        self.wanted == Wanted::All || (self.wanted == Wanted::Last && self.tokens == 1)
    }
}

/// A pass under way.
pub(super) struct Forward<'a, 'w> {
    pub model: &'a Model,
    pub cpu: &'a mut Cpu,
    pub rows: &'a mut Activations,
    pub watch: &'a mut Stopwatch<'w>,
}

impl Model {
    /// The tokens in one pass of a long prompt. With 256, one chunk of their f32 input stays in an L2 cache. Many experts
    /// each get few of a pass's rows, so their passes are longer.
    pub fn pass_tokens(&self) -> usize {
        256 * self.spec.moe.map_or(1, |moe| (moe.experts / moe.top_k / 4).clamp(1, 4))
    }

    /// From rows that have been through the final norm.
    pub fn all_logits(&self, cpu: &mut Cpu, x: &Rows, out: &mut Rows) -> Cost {
        self.head.apply(cpu, x, self.spec.logit_softcap.map_or(Then::Nothing, Then::SoftCap), out)
    }

    /// Runs the tokens through the model and into each layer's state, for [`KvCache::advance`] to accept.
    pub fn forward(&self, space: &mut Workspace, mut pass: Pass, watch: &mut Stopwatch) -> Result<()> {
        let tokens = pass.tokens.len() / pass.caches.len();
        let mut forward = Forward { model: self, cpu: &mut space.cpu, rows: &mut space.rows, watch };
        forward.embed(&pass, tokens)?;
        // Whoever asks for the states is looking for where a fault begins, and needs them all the same.
        let is_strict = pass.states.is_none() && !forward.cpu.pool.is_idle();
        let check = |isa, x: &Rows, place: &dyn Fn() -> String| match !is_strict || vector::is_finite(isa, x) {
            true => Ok(()),
            false => Err(Error::NonFinite { place: place() }),
        };
        check(forward.cpu.isa, &forward.rows.x, &|| "the embedding".into())?;
        let last_owner = space.drops_rows_after.is_none().then(|| self.spec.last_owner());
        for (index, layer) in self.layers.iter().enumerate() {
            pass.states.iter_mut().for_each(|states| states.extend_from_slice(&forward.rows.x));
            forward.watch.layer = Some(index);
            let wanted = if Some(index) == last_owner { pass.wanted } else { Wanted::All };
            forward.mixer_block(layer, Mixing { index, caches: pass.caches, tokens, wanted, is_final: pass.is_final });
            let drops_now = space.drops_rows_after == Some(index);
            match if drops_now { pass.wanted } else { wanted } {
                Wanted::None => break,
                Wanted::Last if drops_now => forward.keep_last_of(tokens),
                _ => {}
            }
            check(forward.cpu.isa, &forward.rows.x, &|| format!("the attention of layer {index}"))?;
            forward.watch.poll()?;
            forward.ffn_block(layer);
            if let Some((ple, table)) = layer.ple.as_ref().zip(self.ple.as_ref()) {
                let cost = forward.per_layer_embedding(index, ple, table);
                forward.watch.lap(Component::Ple, cost);
                forward.add_to_stream(Some(&ple.norm));
            }
            forward.layer_scalar(layer);
            check(forward.cpu.isa, &forward.rows.x, &|| format!("layer {index}, after its attention"))?;
            forward.watch.poll()?;
        }
        pass.states.iter_mut().for_each(|states| states.extend_from_slice(&forward.rows.x));
        forward.watch.layer = None;
        if pass.wanted != Wanted::None {
            forward.head(pass.only_best);
        }
        Ok(())
    }
}

impl Forward<'_, '_> {
    fn embed(&mut self, pass: &Pass, tokens: usize) -> Result<()> {
        let Self { model, cpu, rows, watch } = self;
        (watch.layer, watch.rows) = (None, pass.tokens.len());
        watch.lap(
            Component::Embedding,
            model.embedding.look_up(cpu, pass.tokens, model.spec.embedding_scale, &mut rows.x)?,
        );
        if let Some(ple) = &model.ple {
            // The projection that reads this is followed by a norm, but the scale still counts beside its epsilon.
            rows.embedded.copy_from(&rows.x);
            let cost = cpu.scale(&mut rows.embedded, 1.0 / (model.spec.hidden_size as f32).sqrt());
            watch.lap(
                Component::Ple,
                cost + ple.table.look_up(cpu, pass.tokens, (ple.width as f32).sqrt(), &mut rows.ple_rows)?,
            );
        }
        let caches = &*pass.caches;
        let place = |row: usize| (caches[row / tokens].position() + row % tokens, caches[row / tokens].is_long);
        self.angles(pass.tokens.len(), place);
        Ok(())
    }

    pub fn angles(&mut self, count: usize, place: impl Fn(usize) -> Place + Sync) {
        self.rows.angles.resize_with(self.model.ropes.len(), Rows::default);
        let ropes = self.model.ropes.iter().zip(&mut self.rows.angles);
        self.watch.lap(Component::Rope, ropes.map(|(rope, angles)| rope.angles(self.cpu, count, &place, angles)).sum());
    }

    pub fn layer_scalar(&mut self, layer: &Layer) {
        if let Some(scalar) = layer.scalar {
            self.watch.lap(Component::LayerScalar, self.cpu.scale(&mut self.rows.x, scalar));
        }
    }

    /// `x += mixer(norm(x))`, for the wanted rows. All rows go into the layer's state.
    pub fn mixer_block(&mut self, layer: &Layer, mixing: Mixing) {
        self.watch.lap(Component::Norm, layer.mixer_norm.apply(self.cpu, &self.rows.x, &mut self.rows.h));
        let wanted = mixing.wanted;
        match &layer.mixer {
            Mixer::Attention(mixer) => self.attention(mixer, mixing),
            Mixer::Delta(mixer) => self.delta(mixer, mixing),
            Mixer::Conv(mixer) => self.conv(mixer, mixing),
        }
        if wanted != Wanted::None {
            self.watch
                .lap(Component::OProj, layer.out.apply(self.cpu, &self.rows.mixed, Then::Nothing, &mut self.rows.y));
            self.add_to_stream(layer.post_mixer_norm.as_ref());
        }
    }

    pub fn keep_last_of(&mut self, tokens: usize) {
        let Activations { x, h, embedded, ple_rows, angles, .. } = self.rows;
        [x, h, embedded, ple_rows].into_iter().chain(angles).for_each(|rows| rows.keep_last_of(tokens));
        self.watch.rows /= tokens;
    }

    /// `x += ffn(norm(x))`
    pub fn ffn_block(&mut self, layer: &Layer) {
        self.watch.lap(Component::Norm, layer.ffn_norm.apply(self.cpu, &self.rows.x, &mut self.rows.h));
        self.feed_forward(&layer.ffn);
        self.add_to_stream(layer.post_ffn_norm.as_ref());
    }

    /// `y = proj · (activation(gate · x) * (table row + norm(projection · embedding)) / √2)`
    pub fn per_layer_embedding(&mut self, index: usize, ple: &LayerPle, table: &PleTable) -> Cost {
        let Self { model, cpu, rows, .. } = self;
        let Activations { x, y, embedded, ple_rows, ple_input, ple_gate, .. } = rows;
        let mut cost =
            ple.from_embedding.apply(cpu, embedded, Then::Nothing, ple_input) + table.norm.in_place(cpu, ple_input);
        cost = cost + ple.gate.apply(cpu, x, Then::Activate(model.spec.activation), ple_gate);
        for row in 0..x.count() {
            let looked_up = &ple_rows.row(row)[index * table.width..][..table.width];
            vector::combine(cpu.isa, ple_input.row_mut(row), looked_up, |a, b| (a + b) * FRAC_1_SQRT_2);
        }
        cost = cost + Cost::elementwise(ple_input.len(), 2, 3) + cpu.combine(ple_gate, ple_input, 1, |a, b| a * b);
        cost + ple.proj.apply(cpu, ple_gate, Then::Nothing, y)
    }

    /// `x += norm(y)`
    fn add_to_stream(&mut self, norm: Option<&Norm>) {
        let Self { model, cpu, rows, watch } = self;
        if let Some(norm) = norm {
            watch.lap(Component::Norm, norm.in_place(cpu, &mut rows.y));
        }
        let cost = match model.spec.residual_scale {
            Some(scale) => cpu.combine(&mut rows.x, &rows.y, 2, |x, y| x + scale * y),
            None => cpu.add(&mut rows.x, &rows.y),
        };
        watch.lap(Component::Residual, cost);
    }

    fn head(&mut self, only_best: bool) {
        let Self { model, cpu, rows, watch } = self;
        watch.lap(Component::Norm, model.final_norm.apply(cpu, &rows.x, &mut rows.h));
        let cost = match model.screen.as_ref().filter(|_| only_best && rows.h.count() <= FEW_TOKENS) {
            Some(screen) => screen.apply(&model.head, cpu, &rows.h, model.spec.logit_softcap, &mut rows.logits),
            None => model.all_logits(cpu, &rows.h, &mut rows.logits),
        };
        rows.head_share = cost.stored_bytes as f32 / model.head.matrix.bytes() as f32;
        watch.lap(Component::LmHead, cost);
    }
}
