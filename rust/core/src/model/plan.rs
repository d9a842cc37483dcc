//! What a workload costs, from the spec and the weight types alone.
//!
//! It is the one forward pass, run on an outline of the model by a pool that does no work. So the costs are those of a
//! real run's laps, except where values decide: experts are taken to be equally likely, bf16 to pack with no escapes,
//! and the screened head to read the least that it can.

use std::num::NonZeroUsize;

use super::{Model, Pass, Source, Wanted, Workspace};
use crate::cache::KvCache;
use crate::error::Result;
use crate::kernels::Isa;
use crate::pool::Pool;
use crate::spec::Spec;
use crate::timing::Stopwatch;

pub struct Plan {
    pub model: Model,
    /// Its buffers are as large as a real pass's, so they are made once.
    space: Workspace,
}

impl Plan {
    /// Checks every tensor, and reads none. Without `isa` it is for another runtime, with the weights as a file holds them.
    pub fn new(spec: &Spec, source: Source, isa: Option<Isa>) -> Result<Self> {
        spec.check_batch(1)?;
        let mut space = Workspace::new(Isa::available()[0], 1)?;
        space.cpu.pool = Pool::idle()?;
        space.drops_rows_after = isa.is_none().then(|| spec.last_owner());
        Ok(Self { model: Model::outline(spec, source, isa)?, space })
    }

    /// The laps of a prompt of `tokens` that follows `depth` others, fed `chunk` at a time.
    pub fn prefill(
        &mut self,
        depth: usize,
        tokens: usize,
        chunk: Option<NonZeroUsize>,
        watch: &mut Stopwatch,
    ) -> Result<()> {
        let (end, chunk) = (depth.saturating_add(tokens), chunk.map_or(self.model.pass_tokens(), usize::from));
        self.model.spec.check_length(end)?;
        (depth..end).step_by(chunk).try_for_each(|start| {
            let tokens = vec![0; chunk.min(end - start)];
            let wanted = if start + tokens.len() == end { Wanted::Last } else { Wanted::None };
            let caches = &mut [KvCache::outline(&self.model.spec, start)];
            let pass = Pass { tokens: &tokens, caches, wanted, is_final: true, only_best: false, states: None };
            self.model.forward(&mut self.space, pass, watch)
        })
    }

    /// The laps of one greedy step of `batch` sequences that hold `depth` tokens each.
    pub fn step(&mut self, depth: usize, batch: usize, watch: &mut Stopwatch) -> Result<()> {
        self.model.spec.check_batch(batch)?;
        self.model.spec.check_length(depth.saturating_add(1))?;
        let (tokens, caches) = (&vec![0; batch], &mut vec![KvCache::outline(&self.model.spec, depth); batch]);
        let pass = Pass { tokens, caches, wanted: Wanted::All, is_final: true, only_best: true, states: None };
        self.model.forward(&mut self.space, pass, watch)
    }

    /// What one sequence holds after so many tokens: keys and values, and recurrent states.
    pub fn state_bytes(&self, tokens: usize) -> usize {
        KvCache::new(&self.model.spec, 0).growth(tokens)
    }
}
