//! A [`Dfa`] with limits on the characters that it counts, and the shortest way to its end.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use crate::dfa::Dfa;

/// A number of bytes, with [`UNSURE`] more for each that is no token by itself. Below that, it bounds the tokens.
pub type Length = u64;
pub const UNSURE: Length = 1 << 40;
pub const NEVER: Length = Length::MAX;

/// Which bytes are tokens.
pub type Singles = [bool; 256];

pub struct Lexeme {
    pub dfa: Arc<Dfa>,
    pub least: u32,
    pub most: Option<u32>,
    /// By the characters still owed, and then by state: the fewest characters to the end, and their length.
    rests: Vec<(u32, Length)>,
}

impl Lexeme {
    pub fn new(dfa: Arc<Dfa>, least: u32, most: Option<u32>, singles: &Singles) -> Self {
        let (sources, states) = (dfa.reversed(), dfa.states());
        let mut rests = vec![(u32::MAX, NEVER); (least as usize + 1) * states];
        let mut waiting: BinaryHeap<_> = dfa.accepting().map(|state| Reverse(((0, 0), 0, state))).collect();
        dfa.accepting().for_each(|state| rests[state as usize] = (0, 0));
        while let Some(Reverse(((chars, length), owed, state))) = waiting.pop() {
            for edge in sources.edges(state) {
                let is_token = singles[edge.first.into()..=edge.last.into()].contains(&true);
                let step = if is_token { 1 } else { 1 + UNSURE };
                let rest = (chars + u32::from(edge.counts && most.is_some()), Length::saturating_add(length, step));
                let before = [Some(owed + u32::from(edge.counts)), (owed == 0).then_some(0)];
                for owed in before.into_iter().flatten().filter(|&owed| owed <= least) {
                    let known = &mut rests[owed as usize * states + edge.next as usize];
                    if rest < *known {
                        *known = rest;
                        waiting.push(Reverse((rest, owed, edge.next)));
                    }
                }
            }
        }
        Self { dfa, least, most, rests }
    }

    /// Counts that have the same future are one.
    pub fn settled(&self, count: u32) -> u32 {
        if self.most.is_some() { count } else { count.min(self.least) }
    }

    /// After `count` characters.
    pub fn rest(&self, state: u32, count: u32) -> Length {
        let (chars, length) =
            self.rests[self.least.saturating_sub(count) as usize * self.dfa.states() + state as usize];
        if self.most.is_some_and(|most| count.saturating_add(chars) > most) { NEVER } else { length }
    }

    pub fn shortest(&self) -> Length {
        self.rest(self.dfa.start, 0)
    }

    pub fn bytes(&self) -> usize {
        self.dfa.bytes() + size_of_val(&self.rests[..])
    }
}
