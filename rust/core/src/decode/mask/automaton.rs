//! A token automaton: its graph, and the masks that have been made from it.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::allowed::{Allowed, Cache};
use super::graph::{self, Graph, too_large};
use crate::error::{Error, Result};
use crate::timing::Stopwatch;

const MAX_VOCAB: usize = 1 << 24;

pub struct Automaton {
    vocab_size: usize,
    inner: Mutex<(Box<dyn Graph>, Cache)>,
}

/// What a visit to every state finds.
pub struct Survey {
    pub distances: Vec<Option<u32>>,
    /// Those from which a goal can be reached.
    pub edges: usize,
}

pub(super) fn check_vocab_size(vocab_size: usize) -> Result<()> {
    match (1..=MAX_VOCAB).contains(&vocab_size) {
        true => Ok(()),
        false => Err(Error::Input(format!("vocab_size must be from 1 to {MAX_VOCAB}, not {vocab_size}."))),
    }
}

impl Automaton {
    pub fn new(graph: impl Graph + 'static, vocab_size: usize) -> Result<Self> {
        check_vocab_size(vocab_size)?;
        Ok(Self { vocab_size, inner: Mutex::new((Box::new(graph), Cache::default())) })
    }

    fn inner(&self) -> MutexGuard<'_, (Box<dyn Graph>, Cache)> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// Those that have a number so far. A survey numbers them all.
    pub fn states(&self) -> usize {
        self.inner().0.states()
    }

    /// Without the cache of masks.
    pub fn bytes(&self) -> usize {
        self.inner().0.bytes()
    }

    pub fn clear_cache(&self) {
        self.inner().1.clear();
    }

    pub fn distance(&self, state: usize) -> Result<Option<usize>> {
        self.inner().0.distance(state)
    }

    pub fn reaches(&self, state: usize, tokens: usize) -> bool {
        self.inner().0.reaches(state, tokens)
    }

    pub fn is_goal(&self, state: usize) -> bool {
        self.inner().0.is_goal(state)
    }

    /// A token on an edge is an ordinary one, even if it is among the stop ids.
    pub fn can_stop(&self, token: u32) -> bool {
        (token as usize) < self.vocab_size && !self.inner().0.has_token(token)
    }

    pub fn check_budget(&self, budget: usize) -> Result<()> {
        if self.reaches(0, budget) {
            return Ok(());
        }
        Err(Error::Input(match self.distance(0)? {
            Some(least) => format!(
                "No output is complete within a budget of {budget} tokens. The smallest budget that works is {least}."
            ),
            None => "No budget works: no tokens lead from the automaton's start to a goal. \
                     Check its goals, and that the vocabulary can spell what it asks for."
                .into(),
        }))
    }

    /// The caller has checked the `stops` with [`Self::can_stop`].
    pub fn allowed<'a>(&self, state: usize, remaining: usize, stops: &'a [u32]) -> Allowed<'a> {
        let (graph, cache) = &mut *self.inner();
        let mask = cache.get(graph.as_mut(), state, remaining, self.vocab_size);
        Allowed { mask, stops: if graph.is_goal(state) { stops } else { &[] } }
    }

    pub fn next(&self, state: usize, token: u32, remaining: usize) -> Option<usize> {
        self.inner().0.next(state, token, remaining)
    }

    pub fn advance(&self, state: usize, token: u32, remaining: usize) -> Result<usize> {
        self.next(state, token, remaining).ok_or_else(|| {
            Error::Input(format!(
                "The token {token} is not allowed in state {state} with {remaining} tokens left. \
                 Pick from the masked logits, and end a row at a stop id."
            ))
        })
    }

    /// Gives up after `most_steps`, each of which takes a few nanoseconds.
    pub fn survey(&self, most_steps: usize, watch: &mut Stopwatch) -> Result<Survey> {
        let (mut starts, mut arrows, mut goals, mut steps) = (vec![0], Vec::new(), Vec::new(), 0);
        while let Some(state) = Some(starts.len() - 1).filter(|&state| state < self.states()) {
            steps += self.inner().0.successors(state, &mut arrows);
            starts.push(arrows.len());
            goals.extend(self.is_goal(state).then_some(state));
            graph::check_size(self.states(), arrows.len())?;
            if steps > most_steps {
                return Err(too_large(&format!("visiting all its states takes over {most_steps} steps")));
            }
            // The lock is not held here, since a poll may wait for another thread.
            watch.poll()?;
        }
        let of_state = |state: usize| arrows[starts[state]..starts[state + 1]].iter().map(move |arrow| (arrow, state));
        let all = (0..starts.len() - 1).flat_map(of_state).map(|(arrow, state)| (arrow.0 as usize, state as u32));
        let distances = graph::distances(starts.len() - 1, all, &goals);
        let live = arrows.iter().filter(|&&(next, _)| distances[next as usize].is_some());
        Ok(Survey { edges: live.map(|&(_, tokens)| tokens as usize).sum(), distances })
    }
}
