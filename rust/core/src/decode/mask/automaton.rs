//! A token automaton, with each state's distance to a goal.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::allowed::{Allowed, Cache};
use crate::error::{Error, Result};
use crate::kernels::mask;

pub(super) const UNREACHABLE: u32 = u32::MAX;

/// The edges of one state that lead to one successor.
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub next: u32,
    /// The number of its set of tokens.
    pub set: u32,
}

/// Sorted lists of tokens, end to end.
pub(super) struct Sets {
    pub starts: Vec<u32>,
    pub tokens: Vec<u32>,
}

impl Sets {
    pub fn get(&self, set: u32) -> &[u32] {
        &self.tokens[self.starts[set as usize] as usize..self.starts[set as usize + 1] as usize]
    }
}

/// The start is state 0. Edges from which no goal can be reached are left out.
pub struct Automaton {
    pub(super) vocab_size: usize,
    /// By state: the fewest tokens to a goal, and where its groups start.
    pub(super) distances: Vec<u32>,
    pub(super) starts: Vec<u32>,
    /// Each state's, with the successor nearest to a goal first. So those that fit a budget are the first few.
    pub(super) groups: Vec<Group>,
    pub(super) sets: Sets,
    /// A bit for each token that is on some edge.
    pub(super) used: Box<[u64]>,
    pub(super) cache: Mutex<Cache>,
}

impl Automaton {
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    pub fn states(&self) -> usize {
        self.distances.len()
    }

    pub fn edges(&self) -> usize {
        self.groups.iter().map(|group| self.sets.get(group.set).len()).sum()
    }

    /// Without the cache of masks.
    pub fn bytes(&self) -> usize {
        let lists = [&self.distances, &self.starts, &self.sets.starts, &self.sets.tokens];
        lists.iter().map(|list| list.capacity() * size_of::<u32>()).sum::<usize>()
            + self.groups.capacity() * size_of::<Group>()
            + size_of_val(&*self.used)
    }

    pub fn cache_bytes(&self) -> usize {
        self.cache().bytes()
    }

    pub fn clear_cache(&self) {
        self.cache().clear();
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        // A mask enters the cache only when it is whole.
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn distance(&self, state: usize) -> Option<usize> {
        Some(self.distances[state]).filter(|&distance| distance != UNREACHABLE).map(|distance| distance as usize)
    }

    pub fn is_goal(&self, state: usize) -> bool {
        self.distances[state] == 0
    }

    /// A token on an edge is an ordinary one, even if it is among the stop ids.
    pub fn can_stop(&self, token: u32) -> bool {
        (token as usize) < self.vocab_size && !mask::is_set(&self.used, token as usize)
    }

    pub fn check_budget(&self, budget: usize) -> Result<()> {
        Err(Error::Input(match self.distance(0) {
            Some(least) if least <= budget => return Ok(()),
            Some(least) => format!(
                "No output is complete within a budget of {budget} tokens. The smallest budget that works is {least}."
            ),
            None => "No budget works: no tokens lead from the automaton's start to a goal. \
                     Check its goals, and that the vocabulary can spell what it asks for."
                .into(),
        }))
    }

    /// The groups that leave a goal within reach of the `remaining` tokens, this one included.
    pub(super) fn fitting(&self, state: usize, remaining: usize) -> Range<usize> {
        let (start, end) = (self.starts[state] as usize, self.starts[state + 1] as usize);
        let fits = |group: &Group| (self.distances[group.next as usize] as usize) < remaining;
        start..start + self.groups[start..end].partition_point(fits)
    }

    pub fn allowed<'a>(&'a self, state: usize, remaining: usize, stops: &'a [u32]) -> Allowed<'a> {
        let mask = self.cache().get(self, self.fitting(state, remaining));
        Allowed { automaton: self, mask, stops: if self.is_goal(state) { stops } else { &[] } }
    }

    pub(super) fn next(&self, state: usize, token: u32, remaining: usize) -> Option<usize> {
        let mut groups = self.groups[self.fitting(state, remaining)].iter();
        groups.find(|group| self.sets.get(group.set).binary_search(&token).is_ok()).map(|group| group.next as usize)
    }

    pub fn advance(&self, state: usize, token: u32, remaining: usize) -> Result<usize> {
        self.next(state, token, remaining).ok_or_else(|| {
            Error::Input(format!(
                "The token {token} is not allowed in state {state} with {remaining} tokens left. \
                 Pick from the masked logits, and end a row at a stop id."
            ))
        })
    }
}
