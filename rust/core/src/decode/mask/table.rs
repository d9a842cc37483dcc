//! An automaton whose edges are all listed.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::automaton::{Automaton, check_vocab_size};
use super::graph::{self, Fitting, Graph, bucketed, check_size, too_large};
use crate::error::{Error, Result};
use crate::kernels::mask;

/// With this, an automaton stays under 1 GB while it is built.
const MAX_EDGES: usize = 1 << 27;

/// The edges of one state that lead to one successor.
#[derive(Clone, Copy)]
struct Group {
    next: u32,
    /// The number of its set of tokens.
    set: u32,
}

/// Sorted lists of tokens, end to end. The states of a chain or a loop have the same few.
struct Sets {
    starts: Vec<u32>,
    tokens: Vec<u32>,
}

impl Sets {
    fn get(&self, set: u32) -> &[u32] {
        &self.tokens[self.starts[set as usize] as usize..self.starts[set as usize + 1] as usize]
    }
}

struct Table {
    /// By state: the fewest tokens to a goal, and where its groups start.
    distances: Vec<Option<u32>>,
    starts: Vec<u32>,
    /// Each state's, with the successor nearest to a goal first. Those from which none can be reached are left out.
    groups: Vec<Group>,
    sets: Sets,
    /// A bit for each token that is on some edge.
    used: Box<[u64]>,
}

impl Table {
    fn groups_of(&self, state: usize) -> &[Group] {
        &self.groups[self.starts[state] as usize..self.starts[state + 1] as usize]
    }

    fn distance_of(&self, group: &Group) -> usize {
        self.distances[group.next as usize].map_or(usize::MAX, |distance| distance as usize)
    }

    /// The groups that fit, and the others.
    fn split(&self, state: usize, remaining: usize) -> (&[Group], &[Group]) {
        let groups = self.groups_of(state);
        groups.split_at(groups.partition_point(|group| self.distance_of(group) < remaining))
    }

    /// Adds the next state. An edge is `successor << 32 | token`, and no token comes twice. `known` has the hash and
    /// the number of each set.
    fn add_state(&mut self, edges: &mut [u64], known: &mut HashTable<(u64, u32)>, hasher: &DefaultHashBuilder) {
        edges.sort_unstable();
        for edges in edges.chunk_by(|a, b| a >> 32 == b >> 32) {
            let (sets, new) = (&mut self.sets, known.len() as u32);
            let start = sets.tokens.len();
            sets.tokens.extend(edges.iter().map(|&edge| edge as u32));
            let (tokens, hash) = (&sets.tokens[start..], hasher.hash_one(&sets.tokens[start..]));
            let entry = known.entry(hash, |&(_, set)| sets.get(set) == tokens, |&(hash, _)| hash);
            let set = entry.or_insert((hash, new)).get().1;
            if set == new {
                sets.starts.push(sets.tokens.len() as u32);
            } else {
                sets.tokens.truncate(start);
            }
            self.groups.push(Group { next: (edges[0] >> 32) as u32, set });
        }
        self.starts.push(self.groups.len() as u32);
    }

    fn finish(&mut self, goals: &[usize]) {
        let states = self.starts.len() - 1;
        let of_state = |state| self.groups_of(state).iter().map(move |group| (group.next as usize, state as u32));
        self.distances = graph::distances(states, (0..states).flat_map(of_state), goals);
        let (mut starts, mut groups) = (vec![0], Vec::new());
        for state in 0..states {
            let start = groups.len();
            groups.extend(self.groups_of(state).iter().filter(|group| self.distances[group.next as usize].is_some()));
            groups[start..].sort_by_key(|group| self.distance_of(group));
            starts.push(groups.len() as u32);
        }
        let mut is_marked = vec![false; self.sets.starts.len()];
        for group in groups.iter().filter(|group| !std::mem::replace(&mut is_marked[group.set as usize], true)) {
            self.sets.get(group.set).iter().for_each(|&token| mask::set(&mut self.used, token as usize));
        }
        [&mut starts, &mut self.sets.starts, &mut self.sets.tokens].into_iter().for_each(Vec::shrink_to_fit);
        groups.shrink_to_fit();
        (self.starts, self.groups) = (starts, groups);
    }
}

impl Graph for Table {
    fn states(&self) -> usize {
        self.distances.len()
    }

    fn is_goal(&self, state: usize) -> bool {
        self.distances[state] == Some(0)
    }

    fn distance(&mut self, state: usize) -> Result<Option<usize>> {
        Ok(self.distances[state].map(|distance| distance as usize))
    }

    fn reaches(&mut self, state: usize, tokens: usize) -> bool {
        self.distances[state].is_some_and(|distance| distance as usize <= tokens)
    }

    fn fitting(&mut self, state: usize, remaining: usize) -> Fitting<'_> {
        let (fit, others) = self.split(state, remaining);
        let least = fit.last().map_or(0, |group| self.distance_of(group) + 1);
        Fitting {
            sets: fit.iter().map(|group| (group.set.into(), self.sets.get(group.set))).collect(),
            remaining: least..=others.first().map_or(usize::MAX, |group| self.distance_of(group)),
        }
    }

    fn next(&mut self, state: usize, token: u32, remaining: usize) -> Option<usize> {
        let mut groups = self.split(state, remaining).0.iter();
        groups.find(|group| self.sets.get(group.set).binary_search(&token).is_ok()).map(|group| group.next as usize)
    }

    fn successors(&mut self, state: usize, out: &mut Vec<(u32, u32)>) -> usize {
        out.extend(self.groups_of(state).iter().map(|group| (group.next, self.sets.get(group.set).len() as u32)));
        self.groups_of(state).len()
    }

    fn has_token(&self, token: u32) -> bool {
        mask::is_set(&self.used, token as usize)
    }

    fn bytes(&self) -> usize {
        let lists = [&self.starts, &self.sets.starts, &self.sets.tokens];
        lists.iter().map(|list| size_of_val(&list[..])).sum::<usize>()
            + size_of_val(&self.distances[..])
            + size_of_val(&self.groups[..])
            + size_of_val(&*self.used)
    }
}

impl Automaton {
    /// From `(state, token, next)`, in any order.
    pub fn from_transitions(transitions: &[[i64; 3]], goals: &[i64], vocab_size: usize) -> Result<Self> {
        check_vocab_size(vocab_size)?;
        let mentioned = transitions.iter().flat_map(|&[state, _, next]| [state, next]).chain(goals.iter().copied());
        let (lowest, highest) = mentioned.fold((0, 0), |(low, high), state| (state.min(low), state.max(high)));
        if lowest < 0 {
            return Err(Error::Input(format!("The state {lowest} is out of range. Number the states from 0.")));
        }
        let states = highest as usize + 1;
        check_size(states, 0)?;
        if transitions.len() > MAX_EDGES {
            return Err(too_large(&format!("it has over {MAX_EDGES} edges")));
        }
        let (sets, (distances, groups, mut known, hasher)) =
            (Sets { starts: vec![0], tokens: Vec::new() }, Default::default());
        let mut table = Table { distances, starts: vec![0], groups, sets, used: mask::words_for(vocab_size) };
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
            table.add_state(&mut edges, &mut known, &hasher);
            check_size(states, table.groups.len())?;
        }
        table.finish(&goals.iter().map(|&goal| goal as usize).collect::<Vec<_>>());
        Self::new(table, vocab_size)
    }
}
