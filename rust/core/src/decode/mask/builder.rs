//! Builds an automaton state by state, from its edges.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::automaton::{Automaton, Group, Sets, UNREACHABLE};
use crate::error::{Error, Result};
use crate::kernels::mask;

const MAX_VOCAB: usize = 1 << 24;
const MAX_STATES: usize = 1 << 22;
/// With these, an automaton stays under 1 GB while it is built.
const MAX_GROUPS: usize = 1 << 24;
const MAX_STORED_TOKENS: usize = 1 << 27;

pub(super) fn too_large(what: &str) -> Error {
    Error::Input(format!(
        "The automaton is too large to build: {what}. Use fewer states, smaller bounds on lengths and counts, \
         or less nesting."
    ))
}

pub(super) struct Builder {
    vocab_size: usize,
    starts: Vec<u32>,
    groups: Vec<Group>,
    sets: Sets,
    /// The hash and number of each set. The states of a bounded string or list have the same few sets.
    known: HashTable<(u64, u32)>,
    hasher: DefaultHashBuilder,
}

impl Builder {
    pub fn new(vocab_size: usize) -> Result<Self> {
        if !(1..=MAX_VOCAB).contains(&vocab_size) {
            return Err(Error::Input(format!("vocab_size must be from 1 to {MAX_VOCAB}, not {vocab_size}.")));
        }
        let (sets, (groups, known, hasher)) = (Sets { starts: vec![0], tokens: Vec::new() }, Default::default());
        Ok(Self { vocab_size, starts: vec![0], groups, sets, known, hasher })
    }

    /// Adds the next state. An edge is `successor << 32 | token`, and no token comes twice.
    pub fn add_state(&mut self, edges: &mut [u64]) -> Result<()> {
        edges.sort_unstable();
        for edges in edges.chunk_by(|a, b| a >> 32 == b >> 32) {
            let (sets, new) = (&mut self.sets, self.known.len() as u32);
            if sets.tokens.len() + edges.len() > MAX_STORED_TOKENS || self.groups.len() == MAX_GROUPS {
                return Err(too_large(&format!(
                    "it has over {MAX_STORED_TOKENS} edges, or over {MAX_GROUPS} pairs of a state and a successor"
                )));
            }
            let start = sets.tokens.len();
            sets.tokens.extend(edges.iter().map(|&edge| edge as u32));
            let (tokens, hash) = (&sets.tokens[start..], self.hasher.hash_one(&sets.tokens[start..]));
            let entry = self.known.entry(hash, |&(_, set)| sets.get(set) == tokens, |&(hash, _)| hash);
            let set = entry.or_insert((hash, new)).get().1;
            if set == new {
                sets.starts.push(sets.tokens.len() as u32);
            } else {
                sets.tokens.truncate(start);
            }
            self.groups.push(Group { next: (edges[0] >> 32) as u32, set });
        }
        self.starts.push(self.groups.len() as u32);
        check_states(self.starts.len() - 1)
    }

    fn groups_of(&self, state: usize) -> &[Group] {
        &self.groups[self.starts[state] as usize..self.starts[state + 1] as usize]
    }

    /// One search backwards from the goals.
    fn distances(&self, goals: &[usize]) -> Vec<u32> {
        let states = self.starts.len() - 1;
        let arrows = (0..states).flat_map(|state| self.groups_of(state).iter().map(move |group| (group.next, state)));
        let (starts, sources) = bucketed(states, arrows.map(|(next, state)| (next as usize, state as u32)));
        let (mut distances, mut queue) = (vec![UNREACHABLE; states], VecDeque::from_iter(goals.iter().copied()));
        goals.iter().for_each(|&goal| distances[goal] = 0);
        while let Some(state) = queue.pop_front() {
            for source in sources[starts[state]..starts[state + 1]].iter().map(|&source| source as usize) {
                if distances[source] == UNREACHABLE {
                    distances[source] = distances[state] + 1;
                    queue.push_back(source);
                }
            }
        }
        distances
    }

    pub fn finish(mut self, goals: &[usize]) -> Automaton {
        let distances = self.distances(goals);
        let (mut starts, mut groups) = (vec![0], Vec::new());
        for state in 0..distances.len() {
            let (start, distance) = (groups.len(), |group: &Group| distances[group.next as usize]);
            groups.extend(self.groups_of(state).iter().filter(|group| distance(group) != UNREACHABLE));
            groups[start..].sort_by_key(distance);
            starts.push(groups.len() as u32);
        }
        let (mut used, mut is_marked) = (mask::words_for(self.vocab_size), vec![false; self.known.len()]);
        for group in groups.iter().filter(|group| !std::mem::replace(&mut is_marked[group.set as usize], true)) {
            self.sets.get(group.set).iter().for_each(|&token| mask::set(&mut used, token as usize));
        }
        [&mut starts, &mut self.sets.starts, &mut self.sets.tokens].into_iter().for_each(Vec::shrink_to_fit);
        groups.shrink_to_fit();
        let Self { vocab_size, sets, .. } = self;
        Automaton { vocab_size, distances, starts, groups, sets, used, cache: Default::default() }
    }
}

fn check_states(states: usize) -> Result<()> {
    if states > MAX_STATES { Err(too_large(&format!("it has over {MAX_STATES} states"))) } else { Ok(()) }
}

/// The values in the order of their keys, and where each key's start.
fn bucketed(keys: usize, items: impl Iterator<Item = (usize, u32)> + Clone) -> (Vec<usize>, Vec<u32>) {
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

impl Automaton {
    /// From `(state, token, next)`, in any order.
    pub fn from_transitions(transitions: &[[i64; 3]], goals: &[i64], vocab_size: usize) -> Result<Self> {
        let mut builder = Builder::new(vocab_size)?;
        let mentioned = transitions.iter().flat_map(|&[state, _, next]| [state, next]).chain(goals.iter().copied());
        let (lowest, highest) = mentioned.fold((0, 0), |(low, high), state| (state.min(low), state.max(high)));
        if lowest < 0 {
            return Err(Error::Input(format!("The state {lowest} is out of range. Number the states from 0.")));
        }
        let states = highest as usize + 1;
        check_states(states)?;
        if transitions.len() > MAX_STORED_TOKENS {
            return Err(too_large(&format!("it has over {MAX_STORED_TOKENS} edges")));
        }
        let by_state = transitions.iter().zip(0..).map(|(&[state, ..], row)| (state as usize, row));
        let (starts, rows) = bucketed(states, by_state);
        // For each token, the last state that had an edge on it, and where that led.
        let (mut last, mut edges) = (vec![[u32::MAX; 2]; vocab_size], Vec::new());
        for state in 0..states {
            edges.clear();
            for [_, token, next] in rows[starts[state]..starts[state + 1]].iter().map(|&row| transitions[row as usize])
            {
                let last = usize::try_from(token).ok().and_then(|token| last.get_mut(token)).ok_or_else(|| {
                    let top = vocab_size - 1;
                    Error::Input(format!("The token {token} is outside the vocabulary. Use ids from 0 to {top}."))
                })?;
                match std::mem::replace(last, [state as u32, next as u32]) {
                    [earlier, _] if earlier != state as u32 => edges.push((next as u64) << 32 | token as u64),
                    [_, other] if other == next as u32 => {}
                    [_, other] => {
                        return Err(Error::Input(format!(
                            "State {state} goes to both {other} and {next} on the token {token}. \
                             An automaton must be deterministic: keep one of them."
                        )));
                    }
                }
            }
            builder.add_state(&mut edges)?;
        }
        Ok(builder.finish(&goals.iter().map(|&goal| goal as usize).collect::<Vec<_>>()))
    }
}
