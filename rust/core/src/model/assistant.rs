//! Gemma 4's assistant: a few layers without keys or values, which guess the token after the one just picked.

use std::slice;

use super::forward::{Forward, Mixing};
use super::tensors::Loader;
use super::{Model, Wanted, Workspace};
use crate::cache::KvCache;
use crate::error::{Error, Result};
use crate::kernels::vector;
use crate::ops::Rows;
use crate::ops::linear::{Linear, Then};
use crate::spec::{AssistantSpec, AttentionSpec, Clusters};
use crate::timing::{Component, Stopwatch};

pub(super) struct Assistant {
    /// From the target's embedding and its last hidden state, and back to the latter.
    pre: Linear,
    post: Linear,
    clusters: Option<Clustered>,
}

/// The head's rows lie cluster by cluster, and only those of the best clusters are read.
struct Clustered {
    spec: Clusters,
    centroids: Linear,
    /// The token of each of the head's rows.
    tokens: Vec<u32>,
}

/// A token, and the target's hidden state that picks it.
#[derive(Default)]
pub struct Guess {
    pub token: u32,
    pub hidden: Rows,
}

impl Assistant {
    /// With the model's head.
    pub fn load(loader: &mut Loader, spec: AssistantSpec) -> Result<(Self, Linear)> {
        let (vocab, hidden) = (loader.spec.vocab_size, loader.spec.hidden_size);
        let pre = loader.linear("pre_projection", hidden, 2 * spec.target_hidden)?;
        let post = loader.linear("post_projection", spec.target_hidden, hidden)?;
        let role = if loader.spec.tied_head { "embedding" } else { "head" };
        let mut head = loader.stored(role, &[vocab, hidden])?;
        let clusters = spec.clusters.map(|spec| -> Result<_> {
            let tokens = loader.order("token_order", vocab)?;
            head = head.picked(|head| head.in_order(&tokens));
            Ok(Clustered { spec, centroids: loader.linear("centroids", spec.count, hidden)?, tokens })
        });
        Ok((Self { pre, post, clusters: clusters.transpose()? }, loader.pack(role, head)?))
    }
}

impl Model {
    /// For each layer of this assistant, the last layer of its kind in which `target` has keys and values.
    pub fn sources_in(&self, target: &Model) -> Result<Vec<usize>> {
        let (ours, theirs) = (&self.spec, &target.spec);
        let shape = |layer: &AttentionSpec| (layer.kv_heads, layer.head_dim, layer.window, layer.kv_source);
        let source = |own: &AttentionSpec| {
            theirs.layers.iter().rposition(|layer| layer.attention().is_some_and(|other| shape(other) == shape(own)))
        };
        let fits = ours.vocab_size == theirs.vocab_size
            && ours.assistant.is_some_and(|assistant| assistant.target_hidden == theirs.hidden_size);
        let sources = ours.layers.iter().map(|layer| source(layer.attention()?).filter(|_| fits));
        sources.collect::<Option<_>>().ok_or_else(|| {
            Error::Input("This assistant was made for a model of other sizes. Name the one of this model.".into())
        })
    }

    /// Replaces `guess` with the next. Every step stands at the cache's position, and sees the same keys.
    pub fn guess_next(
        &self,
        target: &Model,
        (cache, sources): (&mut KvCache, &[usize]),
        space: &mut Workspace,
        guess: &mut Guess,
        watch: &mut Stopwatch,
    ) -> Result<()> {
        let assistant = self.assistant.as_ref().expect("`sources_in` has checked it");
        let (Workspace { cpu, rows, .. }, width) = (space, guess.hidden.len());
        let cost = target.embedding.look_up(cpu, &[guess.token], target.spec.embedding_scale, &mut rows.y)?;
        let (embedded, hidden) = rows.h.reshape(1, 2 * width).split_at_mut(width);
        embedded.copy_from_slice(&rows.y);
        hidden.copy_from_slice(&guess.hidden);
        watch.lap(Component::Embedding, cost + assistant.pre.apply(cpu, &rows.h, Then::Nothing, &mut rows.x));
        let mut forward = Forward { model: self, cpu, rows, watch };
        forward.angles(1, |_| (cache.position(), false));
        for (layer, &index) in self.layers.iter().zip(sources) {
            let caches = slice::from_mut(&mut *cache);
            forward.mixer_block(layer, Mixing { index, caches, tokens: 0, wanted: Wanted::All, is_final: true });
            forward.ffn_block(layer);
            forward.layer_scalar(layer);
        }
        let Forward { cpu, rows, watch, .. } = forward;
        let cost = self.final_norm.apply(cpu, &rows.x, &mut rows.h);
        watch.lap(Component::Norm, cost + assistant.post.apply(cpu, &rows.h, Then::Nothing, &mut guess.hidden));
        let cost = match &assistant.clusters {
            None => self.head.apply(cpu, &rows.h, Then::Nothing, &mut rows.logits),
            Some(Clustered { spec, centroids, .. }) => {
                let cost = centroids.apply(cpu, &rows.h, Then::Nothing, &mut rows.gate);
                let (mut best, each) = (Vec::from_iter(0..spec.count), self.spec.vocab_size / spec.count);
                best.select_nth_unstable_by(spec.chosen - 1, |&a, &b| rows.gate[b].total_cmp(&rows.gate[a]));
                let runs: Vec<_> =
                    best[..spec.chosen].iter().map(|cluster| cluster * each..(cluster + 1) * each).collect();
                cost + self.head.apply_to_runs(cpu, &rows.h, &runs, &mut rows.logits)
            }
        };
        let row = vector::argmax(cpu.isa, &rows.logits).ok_or_else(Error::non_finite_logits)?;
        guess.token = assistant.clusters.as_ref().map_or(row as u32, |clusters| clusters.tokens[row]);
        watch.lap(Component::LmHead, cost);
        Ok(())
    }
}
