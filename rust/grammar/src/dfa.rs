//! A deterministic automaton over bytes, for one string, number or regex.

use std::hash::Hash;

use hashbrown::HashMap;

#[derive(Clone, Copy)]
pub struct Edge {
    pub first: u8,
    pub last: u8,
    /// Whether it starts a character of a string's value.
    pub counts: bool,
    pub next: u32,
}

#[derive(Default)]
pub struct Dfa {
    pub start: u32,
    /// The states below this are those inside any string, in the same order, so schemas share their vocabulary work.
    pub plain: u32,
    /// Where each state's edges end. They are sorted.
    ends: Vec<u32>,
    edges: Vec<Edge>,
    accepts: Vec<bool>,
}

/// What a [`Dfa`] is made from. An error ends the making.
pub trait Steps {
    type State: Clone + Eq + Hash;
    type Error;

    /// The next state, and whether the byte starts a character.
    fn step(&mut self, state: &Self::State, byte: u8) -> Result<Option<(Self::State, bool)>, Self::Error>;

    /// It is asked once for each state.
    fn accepts(&mut self, state: &Self::State) -> Result<bool, Self::Error>;
}

/// The runs of bytes that act alike.
pub fn runs(differs_from_last: impl Fn(u8) -> bool) -> Vec<(u8, u8)> {
    let bytes: Vec<u8> = (0..=255).collect();
    bytes.chunk_by(|_, &byte| !differs_from_last(byte)).map(|run| (run[0], run[run.len() - 1])).collect()
}

impl Dfa {
    /// The last of the `seeds` is the start. Edges from which nothing is accepted are left out.
    pub fn explore<S: Steps>(steps: &mut S, seeds: Vec<S::State>, runs: &[(u8, u8)]) -> Result<Self, S::Error> {
        let mut numbers: HashMap<_, u32> = seeds.iter().cloned().zip(0..).collect();
        let (mut dfa, mut states) = (Self { start: seeds.len() as u32 - 1, ..Self::default() }, seeds);
        while let Some(state) = states.get(dfa.states()).cloned() {
            let own = dfa.edges.len();
            for &(first, last) in runs {
                let Some((next, counts)) = steps.step(&state, first)? else { continue };
                let next = *numbers.entry(next).or_insert_with_key(|next| {
                    states.push(next.clone());
                    states.len() as u32 - 1
                });
                match dfa.edges[own..].last_mut() {
                    Some(edge) if (edge.last + 1, edge.next, edge.counts) == (first, next, counts) => edge.last = last,
                    _ => dfa.edges.push(Edge { first, last, counts, next }),
                }
            }
            dfa.end_state(steps.accepts(&state)?);
        }
        Ok(dfa.trimmed())
    }

    /// Accepts exactly these texts.
    pub fn of_texts(mut texts: Vec<String>) -> Self {
        texts.sort_unstable();
        texts.dedup();
        let (mut dfa, mut states) = (Self::default(), vec![(&texts[..], 0)]);
        while let Some(&(texts, depth)) = states.get(dfa.states()) {
            let accepts = texts.first().is_some_and(|text| text.len() == depth);
            for same in texts[usize::from(accepts)..].chunk_by(|a, b| a.as_bytes()[depth] == b.as_bytes()[depth]) {
                let byte = same[0].as_bytes()[depth];
                dfa.edges.push(Edge { first: byte, last: byte, counts: false, next: states.len() as u32 });
                states.push((same, depth + 1));
            }
            dfa.end_state(accepts);
        }
        dfa
    }

    fn end_state(&mut self, accepts: bool) {
        self.ends.push(self.edges.len() as u32);
        self.accepts.push(accepts);
    }

    fn trimmed(self) -> Self {
        let (sources, mut is_live) = (self.reversed(), self.accepts.clone());
        let mut waiting: Vec<_> = self.accepting().collect();
        while let Some(state) = waiting.pop() {
            let all = sources.edges(state).iter().map(|edge| edge.next);
            waiting.extend(all.filter(|&source| !std::mem::replace(&mut is_live[source as usize], true)));
        }
        let mut dfa = Self { start: self.start, ..Self::default() };
        for state in 0..self.states() as u32 {
            dfa.edges.extend(self.edges(state).iter().filter(|edge| is_live[edge.next as usize]));
            dfa.end_state(self.accepts(state));
        }
        dfa
    }

    /// With every edge turned round, so it is good only for [`Self::edges`].
    pub fn reversed(&self) -> Self {
        let (mut ends, mut edges) = (vec![0; self.states() + 1], self.edges.clone());
        self.edges.iter().for_each(|edge| ends[edge.next as usize + 1] += 1);
        (1..ends.len()).for_each(|state| ends[state] += ends[state - 1]);
        for state in 0..self.states() as u32 {
            for edge in self.edges(state) {
                edges[ends[edge.next as usize] as usize] = Edge { next: state, ..*edge };
                ends[edge.next as usize] += 1;
            }
        }
        Self { ends, edges, ..Self::default() }
    }

    pub fn states(&self) -> usize {
        self.accepts.len()
    }

    pub fn accepts(&self, state: u32) -> bool {
        self.accepts[state as usize]
    }

    pub fn accepting(&self) -> impl Iterator<Item = u32> {
        (0..self.states() as u32).filter(|&state| self.accepts(state))
    }

    pub fn edges(&self, state: u32) -> &[Edge] {
        let start = state.checked_sub(1).map_or(0, |before| self.ends[before as usize]);
        &self.edges[start as usize..self.ends[state as usize] as usize]
    }

    pub fn edge(&self, state: u32, byte: u8) -> Option<&Edge> {
        self.edges(state).iter().find(|edge| byte <= edge.last).filter(|edge| edge.first <= byte)
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.ends[..]) + size_of_val(&self.edges[..]) + self.accepts.len()
    }
}
