//! The edges of a token automaton, whether they were listed or are worked out as states are met.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use crate::error::{Error, Result};

pub const MAX_STATES: usize = 1 << 22;
/// Pairs of a state and a successor.
pub const MAX_ARROWS: usize = 1 << 24;

pub fn too_large(what: &str) -> Error {
    Error::Input(format!(
        "The automaton is too large: {what}. Use fewer states, smaller bounds on lengths and counts, or less nesting."
    ))
}

pub(super) fn check_size(states: usize, arrows: usize) -> Result<()> {
    match states <= MAX_STATES && arrows <= MAX_ARROWS {
        true => Ok(()),
        false => Err(too_large(&format!(
            "it has over {MAX_STATES} states, or over {MAX_ARROWS} pairs of a state and a successor"
        ))),
    }
}

/// The tokens that leave a goal within reach.
pub struct Fitting<'a> {
    /// Lists that may overlap, each under a key that always stands for the same list.
    pub sets: Vec<(u64, &'a [u32])>,
    /// The counts of remaining tokens for which exactly these fit.
    pub remaining: RangeInclusive<usize>,
}

/// The start is state 0. `remaining` counts the token being chosen.
pub trait Graph: Send {
    /// Those that have a number so far.
    fn states(&self) -> usize;

    fn is_goal(&self, state: usize) -> bool;

    /// The fewest tokens to a goal.
    fn distance(&mut self, state: usize) -> Result<Option<usize>>;

    /// Whether the distance is at most `tokens`, which can be much less work to tell.
    fn reaches(&mut self, state: usize, tokens: usize) -> bool;

    fn fitting(&mut self, state: usize, remaining: usize) -> Fitting<'_>;

    /// None if the token does not fit.
    fn next(&mut self, state: usize, token: u32, remaining: usize) -> Option<usize>;

    /// Adds each successor with the number of tokens that lead to it. Returns the work done, in tokens looked at.
    fn successors(&mut self, state: usize, out: &mut Vec<(u32, u32)>) -> usize;

    /// False only if the token is on no edge.
    fn has_token(&self, token: u32) -> bool;

    fn bytes(&self) -> usize;
}

/// The values in the order of their keys, and where each key's start.
pub(super) fn bucketed(keys: usize, items: impl Iterator<Item = (usize, u32)> + Clone) -> (Vec<usize>, Vec<u32>) {
    let mut starts = vec![0; keys + 2];
    items.clone().for_each(|(key, _)| starts[key + 2] += 1);
    (2..starts.len()).for_each(|key| starts[key] += starts[key - 1]);
    let mut values = vec![0; starts[keys + 1]];
    for (key, value) in items {
        values[starts[key + 1]] = value;
        starts[key + 1] += 1;
    }
    (starts, values)
}

/// Of every state, by one search backwards from the goals. An arrow is a successor and its source.
pub(super) fn distances(
    states: usize,
    arrows: impl Iterator<Item = (usize, u32)> + Clone,
    goals: &[usize],
) -> Vec<Option<u32>> {
    let (starts, sources) = bucketed(states, arrows);
    let (mut distances, mut queue) = (vec![None; states], VecDeque::from_iter(goals.iter().map(|&goal| (goal, 0))));
    goals.iter().for_each(|&goal| distances[goal] = Some(0));
    while let Some((state, distance)) = queue.pop_front() {
        for source in sources[starts[state]..starts[state + 1]].iter().map(|&source| source as usize) {
            if distances[source].is_none() {
                distances[source] = Some(distance + 1);
                queue.push_back((source, distance + 1));
            }
        }
    }
    distances
}
