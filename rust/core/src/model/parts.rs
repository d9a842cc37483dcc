//! Each part of a model alone, on its own weights and by the code that a pass runs.

use std::time::{Duration, Instant};

use super::attention::Attention;
use super::forward::{Activations, Forward};
use super::{Layer, Mixer, Model, Workspace};
use crate::cache::KvCache;
use crate::cost::Cost;
use crate::error::{Error, Result};
use crate::kernels::page::PAGE;
use crate::ops::linear::Then;
use crate::ops::{Rows, attention};
use crate::timing::Stopwatch;

/// A sample lasts at least this long, which hides the clock's own cost.
const SAMPLE: Duration = Duration::from_millis(4);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Embedding,
    RmsNorm,
    QProj,
    KProj,
    QkNorm,
    VNorm,
    RopeQ,
    RopeK,
    RopeGlobal,
    Attention,
    FfnGate,
    Ffn,
    Ple,
    LayerScalar,
    /// What a shared layer would do if it owned its cache.
    KvSharing,
}

impl Part {
    pub const ALL: [(Self, &str); 15] = [
        (Self::Embedding, "embedding"),
        (Self::RmsNorm, "rms_norm"),
        (Self::QProj, "q_proj"),
        (Self::KProj, "k_proj"),
        (Self::QkNorm, "qk_norm"),
        (Self::VNorm, "v_norm"),
        (Self::RopeQ, "rope_q"),
        (Self::RopeK, "rope_k"),
        (Self::RopeGlobal, "rope_global"),
        (Self::Attention, "attention"),
        (Self::FfnGate, "ffn_gate"),
        (Self::Ffn, "ffn"),
        (Self::Ple, "ple"),
        (Self::LayerScalar, "layer_scalar"),
        (Self::KvSharing, "kv_sharing"),
    ];
}

impl Layer {
    fn attention(&self) -> Option<&Attention> {
        if let Mixer::Attention(attention) = &self.mixer { Some(attention) } else { None }
    }
}

/// Runs one part over and over, taking turns with all layers of one shape, so that weights come from where they
/// would in a pass unless all of them fit in a cache.
pub struct Rig<'a> {
    model: &'a Model,
    space: &'a mut Workspace,
    part: Part,
    pub layers: Vec<usize>,
    cache: [KvCache; 1],
    tokens: Vec<u32>,
    rng: fastrand::Rng,
    calls: usize,
}

impl<'a> Rig<'a> {
    /// For `rows` tokens that follow `depth` cached ones. None if the model has no such part.
    pub fn new(model: &'a Model, space: &'a mut Workspace, part: Part, rows: usize, depth: usize) -> Option<Self> {
        let attentions = || model.layers.iter().filter_map(Layer::attention);
        let has = |layer: &Layer| {
            layer.attention().is_some_and(|Attention { spec, q_norm, kv, .. }| match part {
                Part::KProj | Part::Attention => kv.is_some(),
                Part::QkNorm => q_norm.is_some(),
                Part::VNorm => kv.as_ref().is_some_and(|kv| kv.v_norm.is_some()),
                Part::RopeQ => spec.rope.is_some(),
                Part::RopeK => spec.rope.is_some() && kv.is_some(),
                Part::RopeGlobal => spec.window.is_none() && attentions().any(|other| other.spec.window.is_some()),
                Part::FfnGate | Part::Ffn => layer.ffn.dense().is_some(),
                Part::Ple => layer.ple.is_some(),
                Part::LayerScalar => layer.scalar.is_some(),
                Part::KvSharing => kv.is_some() && attentions().any(|other| other.kv.is_none()),
                _ => true,
            })
        };
        let index = model.layers.iter().position(has)?;
        let layers =
            (0..model.layers.len()).filter(|&other| model.spec.layers[other] == model.spec.layers[index]).collect();
        let (cache, rng) = ([KvCache::new(&model.spec, 0)], fastrand::Rng::with_seed(0));
        let mut rig = Self { model, space, part, layers, cache, tokens: vec![0; rows], rng, calls: 0 };
        rig.fill(model.layers[index].attention()?, depth);
        Some(rig)
    }

    fn fill(&mut self, layer: &Attention, depth: usize) {
        let (model, count, spec) = (self.model, self.tokens.len(), layer.spec);
        let Workspace { cpu, rows, .. } = self.space;
        let mut random = |out: &mut Rows, count, width| out.reshape(count, width).fill_with(|| self.rng.f32() - 0.5);
        let kv_width = spec.kv_heads * spec.head_dim;
        if self.part == Part::Attention {
            random(&mut rows.k, 1, kv_width);
            for position in 0..depth + count {
                for &index in &self.layers {
                    let page = &mut self.cache[0].kv_mut(index).pages_for(position..position + 1)[0];
                    page.write(position % PAGE, &rows.k, &rows.k);
                }
                self.cache[0].advance(cpu.isa, &cpu.pool, usize::from(position < depth));
            }
        }
        for out in [&mut rows.x, &mut rows.h, &mut rows.embedded] {
            random(out, count, model.spec.hidden_size);
        }
        random(&mut rows.q, count, spec.heads * spec.head_dim);
        random(&mut rows.k, count, kv_width);
        random(&mut rows.v, count, kv_width);
        random(&mut rows.ple_rows, count, model.ple.as_ref().map_or(0, |ple| ple.width * model.layers.len()));
        rows.angles.resize_with(model.ropes.len(), Rows::default);
        for (rope, angles) in model.ropes.iter().zip(&mut rows.angles) {
            rope.angles(cpu, count, |row| (depth + row, false), angles);
        }
    }

    /// Runs the part once, on the next layer.
    pub fn call(&mut self) -> Result<Cost> {
        let (model, index) = (self.model, self.layers[self.calls % self.layers.len()]);
        let (whole, Workspace { cpu, rows, .. }) = (&model.layers[index], &mut *self.space);
        self.calls += 1;
        let (layer, watch) = (whole.attention().expect("`new` chose attention"), &mut Stopwatch::default());
        let dense = || whole.ffn.dense().expect("`new` chose a dense FFN");
        let kv = || layer.kv.as_ref().expect("`new` chose owners");
        let Activations { x, h, y, q, k, v, wide, mixed, .. } = rows;
        Ok(match self.part {
            Part::Embedding => {
                self.tokens.fill_with(|| self.rng.u32(..model.spec.vocab_size as u32));
                model.embedding.look_up(cpu, &self.tokens, model.spec.embedding_scale, x)?
            }
            Part::RmsNorm => whole.mixer_norm.apply(cpu, x, h),
            Part::QProj => layer.q.apply(cpu, h, Then::Nothing, q),
            Part::KProj => kv().k.apply(cpu, h, Then::Nothing, k),
            // Not in place, where weights under 1 would wear values down to denormals.
            Part::QkNorm => layer
                .q_norm
                .iter()
                .map(|norm| norm.apply(cpu, q, mixed))
                .chain(kv().k_norm.iter().map(|norm| norm.apply(cpu, k, y)))
                .sum(),
            Part::VNorm => kv().v_norm.iter().map(|norm| norm.in_place(cpu, v)).sum(),
            Part::RopeQ | Part::RopeGlobal => Forward { model, cpu, rows, watch }.rotate(&layer.spec, true),
            Part::RopeK => Forward { model, cpu, rows, watch }.rotate(&layer.spec, false),
            Part::Attention => attention::attend(cpu, layer.heads(), &self.cache, index, q.count(), q, mixed),
            Part::FfnGate => dense().gate.apply(cpu, h, Then::Activate(model.spec.activation), wide),
            Part::Ffn => Forward { model, cpu, rows, watch }.dense(dense()),
            Part::Ple => {
                let (ple, table) = whole.ple.as_ref().zip(model.ple.as_ref()).expect("`new` found them");
                Forward { model, cpu, rows, watch }.per_layer_embedding(index, ple, table)
            }
            // The time is the same for any factor, and this one leaves the values as large as they were.
            Part::LayerScalar => cpu.scale(x, -1.0),
            Part::KvSharing => {
                Forward { model, cpu, rows, watch }.cache_keys_and_values(index, layer, kv(), &mut self.cache, false)
            }
        })
    }
}

pub struct Timed {
    pub name: &'static str,
    pub layer: Option<usize>,
    /// Seconds a call.
    pub samples: Vec<f64>,
    pub cost: Cost,
    /// The distinct bytes that are touched before any is touched again.
    pub working_set_bytes: usize,
}

/// Times each part that the model has on one token, with `depth` tokens in the cache.
pub fn time(
    model: &Model,
    space: &mut Workspace,
    depth: usize,
    repeat: usize,
    watch: &mut Stopwatch,
) -> Result<Vec<Timed>> {
    if depth > model.spec.context_length {
        let limit = model.spec.context_length;
        return Err(Error::Input(format!("A depth of {depth} is beyond the model's {limit} positions. Lower it.")));
    }
    let mut timed = Vec::new();
    for (part, name) in Part::ALL {
        let Some(mut rig) = Rig::new(model, space, part, 1, depth) else { continue };
        let turns = rig.layers.len();
        let cost = (0..turns).map(|_| rig.call()).sum::<Result<Cost>>()?.mean_of(turns);
        let (mut samples, mut calls) = (Vec::new(), turns);
        while samples.len() < repeat {
            watch.poll()?;
            let start = Instant::now();
            (0..calls).try_for_each(|_| rig.call().map(drop))?;
            match start.elapsed() {
                elapsed if elapsed < SAMPLE && samples.is_empty() => calls *= 2,
                elapsed => samples.push(elapsed.as_secs_f64() / calls as f64),
            }
        }
        let (layer, distinct) =
            if part == Part::Embedding { (None, model.spec.vocab_size) } else { (Some(rig.layers[0]), turns) };
        timed.push(Timed {
            name,
            layer,
            samples,
            cost,
            working_set_bytes: distinct * cost.stored_bytes + cost.activation_bytes,
        });
    }
    Ok(timed)
}
