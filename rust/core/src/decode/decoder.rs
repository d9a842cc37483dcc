//! The decode loop, one step a call, so that the caller's clock sees each token arrive.

use super::{Feed, Sampler, Sampling, Sequences};
use crate::cost::Cost;
use crate::error::{Error, Result};
use crate::model::{Model, Wanted, Workspace};
use crate::ops::Rows;
use crate::timing::{Component, Stopwatch};

#[derive(Clone)]
pub struct Decoder {
    pub sequences: Sequences,
    sampler: Sampler,
    /// `[sequences, vocabulary]`, and the tokens that were picked from them and are not yet in the caches.
    logits: Rows,
    tokens: Vec<u32>,
}

impl Decoder {
    pub fn new(model: &Model, batch: usize, sampling: Sampling) -> Result<Self> {
        let (sequences, sampler) = (Sequences::new(model, batch)?, Sampler::new(sampling)?);
        Ok(Self { sequences, sampler, logits: Rows::default(), tokens: Vec::new() })
    }

    pub fn logits(&self) -> &Rows {
        &self.logits
    }

    /// Adds context to each sequence, and computes no logits.
    pub fn extend(
        &mut self,
        model: &Model,
        space: &mut Workspace,
        prompts: &[Vec<u32>],
        watch: &mut Stopwatch,
    ) -> Result<()> {
        self.feed(model, space, prompts, Wanted::None, watch)
    }

    /// Feeds each sequence its prompt, and picks its first token.
    pub fn prefill(
        &mut self,
        model: &Model,
        space: &mut Workspace,
        prompts: &[Vec<u32>],
        watch: &mut Stopwatch,
    ) -> Result<&[u32]> {
        self.feed(model, space, prompts, Wanted::Last, watch)?;
        self.pick(space, watch)
    }

    /// Feeds the tokens last picked, and picks the next.
    pub fn step(&mut self, model: &Model, space: &mut Workspace, watch: &mut Stopwatch) -> Result<&[u32]> {
        if self.tokens.len() != self.sequences.count() {
            return Err(Error::Input("There is no token to go on from. Prefill first.".into()));
        }
        self.sequences.step(model, space, &self.tokens, watch)?;
        space.swap_logits(&mut self.logits);
        self.pick(space, watch)
    }

    fn feed(
        &mut self,
        model: &Model,
        space: &mut Workspace,
        prompts: &[Vec<u32>],
        wanted: Wanted,
        watch: &mut Stopwatch,
    ) -> Result<()> {
        let batch = self.sequences.count();
        if prompts.len() != batch {
            return Err(Error::Input(format!("{} prompts came for a batch of {batch}. Give one each.", prompts.len())));
        }
        prompts.iter().enumerate().try_for_each(|(sequence, ids)| self.sequences.check(model, sequence, ids))?;
        self.tokens.clear();
        self.logits.reshape(if wanted == Wanted::None { 0 } else { batch }, model.spec.vocab_size);
        prompts.iter().enumerate().try_for_each(|(sequence, ids)| {
            let keep = |logits: &Rows| self.logits.row_mut(sequence).copy_from_slice(logits);
            self.sequences.feed(model, space, Feed { sequence, ..Feed::new(ids, wanted) }, watch, keep)
        })
    }

    fn pick(&mut self, space: &Workspace, watch: &mut Stopwatch) -> Result<&[u32]> {
        self.tokens.clear();
        for row in 0..self.logits.count() {
            self.tokens.push(self.sampler.pick(space.cpu.isa, self.logits.row(row))?);
        }
        watch.rows = self.tokens.len();
        watch.lap(Component::Sample, Cost::elementwise(self.logits.len(), 1, 1));
        Ok(&self.tokens)
    }
}
