//! The caches of a batch of sequences, and checked, chunked feeding.

use std::slice;

use crate::cache::KvCache;
use crate::error::{Error, Result};
use crate::kernels::vector;
use crate::model::{Model, Pass, Wanted, Workspace};
use crate::ops::Rows;
use crate::timing::Stopwatch;

/// The tokens in one pass of a long prompt. One chunk of their f32 input is then 256 KiB, and stays in an L2 cache.
pub const CHUNK_TOKENS: usize = 256;
const MAX_SEQUENCES: usize = 4096;

pub struct Feed<'a> {
    pub sequence: usize,
    pub ids: &'a [u32],
    pub chunk: usize,
    pub wanted: Wanted,
    /// Receives, pass by pass, the residual stream after the embedding and after each layer.
    pub states: Option<&'a mut Vec<f32>>,
}

impl<'a> Feed<'a> {
    pub fn new(ids: &'a [u32], wanted: Wanted) -> Self {
        Self { sequence: 0, ids, chunk: CHUNK_TOKENS, wanted, states: None }
    }
}

#[derive(Clone)]
pub struct Sequences {
    caches: Vec<KvCache>,
    /// A call ended half-way, so the layers disagree on what has been seen.
    broken: bool,
}

impl Sequences {
    pub fn new(model: &Model, count: usize) -> Result<Self> {
        if !(1..=MAX_SEQUENCES).contains(&count) {
            return Err(Error::Input(format!("Can't run a batch of {count}. Ask for 1 to {MAX_SEQUENCES} sequences.")));
        }
        Ok(Self { caches: vec![KvCache::new(&model.spec); count], broken: false })
    }

    pub fn count(&self) -> usize {
        self.caches.len()
    }

    pub fn position(&self, sequence: usize) -> usize {
        self.caches[sequence].position()
    }

    pub fn kv_bytes(&self) -> usize {
        self.caches.iter().map(KvCache::bytes).sum()
    }

    /// Refuses ids that the sequence can't take, before anything changes.
    pub fn check(&self, model: &Model, sequence: usize, ids: &[u32]) -> Result<()> {
        let spec = &model.spec;
        let vocab = spec.ple.map_or(spec.vocab_size, |ple| ple.vocab_size.min(spec.vocab_size));
        let end = self.position(sequence) + ids.len();
        Err(Error::Input(if self.broken {
            "An earlier call on this session was interrupted or failed. Start a new session.".into()
        } else if ids.is_empty() {
            "The prompt is empty. Give at least one token.".into()
        } else if let Some(id) = ids.iter().find(|&&id| id as usize >= vocab) {
            format!("The token id {id} is outside the model's vocabulary. Use ids from 0 to {}.", vocab - 1)
        } else if end > spec.context_length {
            format!(
                "{end} tokens exceed the model's context of {}. Use a shorter prompt or fewer new tokens.",
                spec.context_length
            )
        } else {
            return Ok(());
        }))
    }

    /// Feeds one sequence, and shows `logits` the wanted rows of each pass.
    pub fn feed(
        &mut self,
        model: &Model,
        space: &mut Workspace,
        mut feed: Feed,
        watch: &mut Stopwatch,
        mut logits: impl FnMut(&Rows),
    ) -> Result<()> {
        self.check(model, feed.sequence, feed.ids)?;
        if feed.chunk == 0 {
            return Err(Error::Input("A chunk of 0 tokens is impossible. Ask for 1 or more.".into()));
        }
        self.broken = true;
        let passes = feed.ids.len().div_ceil(feed.chunk);
        for (index, tokens) in feed.ids.chunks(feed.chunk).enumerate() {
            let wanted = if feed.wanted == Wanted::Last && index + 1 < passes { Wanted::None } else { feed.wanted };
            let caches = slice::from_mut(&mut self.caches[feed.sequence]);
            model.forward(space, Pass { tokens, caches, wanted, states: feed.states.as_deref_mut() }, watch)?;
            if wanted != Wanted::None {
                // Whoever asks for the states is looking for where a fault begins, and needs them all the same.
                if feed.states.is_none() && vector::argmax(space.cpu.isa, space.logits()).is_none() {
                    return Err(Error::NonFinite);
                }
                logits(space.logits());
            }
        }
        self.broken = false;
        Ok(())
    }

    /// Feeds one token to each sequence in a single pass, which reads the weights once.
    pub fn step(&mut self, model: &Model, space: &mut Workspace, tokens: &[u32], watch: &mut Stopwatch) -> Result<()> {
        assert_eq!(tokens.len(), self.count());
        tokens.chunks(1).enumerate().try_for_each(|(sequence, token)| self.check(model, sequence, token))?;
        self.broken = true;
        model.forward(space, Pass { tokens, caches: &mut self.caches, wanted: Wanted::Last, states: None }, watch)?;
        self.broken = false;
        Ok(())
    }
}
