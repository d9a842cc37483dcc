//! The automaton's states: sets of places, numbered as they are met.

use std::sync::Arc;

use hashbrown::HashMap;
use infer_prof_core::Result;
use infer_prof_core::decode::mask::{Fitting, Graph, too_large};

use crate::places::{Place, Places, Tokens};
use crate::search::FAR;
use crate::vocabulary::{ROOT, Trie};

/// Following a group of tokens to its place takes about as long as looking at so many.
const STEPS_A_GROUP: usize = 16;

pub struct States {
    places: Places,
    sets: Vec<Arc<[Place]>>,
    numbers: HashMap<Arc<[Place]>, u32>,
    /// Of the state last asked about.
    onward: Vec<(Place, Tokens)>,
    scratch: [Vec<Place>; 2],
}

fn listed<'a>(trie: &'a Trie, tokens: &'a Tokens) -> (u64, &'a [u32]) {
    match tokens {
        &Tokens::AtNode(node) => (node.into(), trie.ids(node)),
        Tokens::Group(walk, index) => (walk.key << 32 | *index as u64, &walk.groups[*index].1),
    }
}

fn narrow(tokens: usize) -> u32 {
    tokens.min(FAR as usize - 1) as u32
}

fn wide(tokens: u32) -> usize {
    if tokens == FAR { usize::MAX } else { tokens as usize }
}

impl States {
    pub fn new(places: Places, start: Option<Place>) -> Self {
        let (sets, numbers, onward, scratch) = Default::default();
        let mut states = Self { places, sets, numbers, onward, scratch };
        states.number(start.as_slice());
        states
    }

    /// The places are sorted.
    fn number(&mut self, places: &[Place]) -> u32 {
        self.numbers.get(places).copied().unwrap_or_else(|| {
            let set = Arc::<[Place]>::from(places);
            self.sets.push(set.clone());
            *self.numbers.entry(set).or_insert(self.sets.len() as u32 - 1)
        })
    }

    fn look_onward(&mut self, state: usize) {
        let vocabulary = self.places.vocabulary.clone();
        self.onward.clear();
        for &place in &*self.sets[state] {
            self.places.spread(&vocabulary.tokens, ROOT, place, false, &mut self.onward);
        }
    }
}

impl Graph for States {
    fn states(&self) -> usize {
        self.sets.len()
    }

    fn is_goal(&self, state: usize) -> bool {
        self.sets[state].iter().any(|&place| self.places.is_goal(place))
    }

    fn distance(&mut self, state: usize) -> Result<Option<usize>> {
        self.places.begin_question();
        let distances: Option<Vec<_>> = self.sets[state].iter().map(|&place| self.places.distance(place)).collect();
        let distances = distances.ok_or_else(|| too_large("it has too many ways to find its smallest budget"))?;
        Ok(distances.into_iter().min().filter(|&distance| distance != FAR).map(wide))
    }

    fn reaches(&mut self, state: usize, tokens: usize) -> bool {
        self.places.begin_question();
        self.sets[state].iter().any(|&place| self.places.is_within(place, narrow(tokens)))
    }

    fn fitting(&mut self, state: usize, remaining: usize) -> Fitting<'_> {
        let Some(after) = remaining.checked_sub(1) else { return Fitting { sets: Vec::new(), remaining: 0..=0 } };
        self.look_onward(state);
        self.places.begin_question();
        let (mut least, mut most) = (1, usize::MAX);
        self.onward.retain(|&(place, _)| {
            let (fits, bounds) = (self.places.is_within(place, narrow(after)), self.places.bounds[place as usize]);
            match fits {
                true => least = least.max(wide(bounds.most) + 1),
                false => most = most.min(wide(bounds.least).max(remaining)),
            }
            fits
        });
        let sets = self.onward.iter().map(|(_, tokens)| listed(&self.places.vocabulary.tokens, tokens)).collect();
        Fitting { sets, remaining: least..=most }
    }

    fn next(&mut self, state: usize, token: u32, remaining: usize) -> Option<usize> {
        let (vocabulary, after) = (self.places.vocabulary.clone(), narrow(remaining.checked_sub(1)?));
        let piece = Some(vocabulary.piece(token)).filter(|piece| !piece.is_empty())?;
        let [mut now, mut spare] = std::mem::take(&mut self.scratch);
        now.clear();
        now.extend_from_slice(&self.sets[state]);
        self.places.advance(&mut now, piece, &mut spare);
        self.places.begin_question();
        let fits = now.iter().any(|&place| self.places.bounds[place as usize].most <= after)
            || now.iter().any(|&place| self.places.is_within(place, after));
        let next = fits.then(|| if now == *self.sets[state] { state } else { self.number(&now) as usize });
        self.scratch = [now, spare];
        next
    }

    fn successors(&mut self, state: usize, out: &mut Vec<(u32, u32)>) -> usize {
        let (vocabulary, before) = (self.places.vocabulary.clone(), self.places.steps);
        self.look_onward(state);
        // The groups of two places overlap, so their tokens are matched one by one.
        let by_token = self.sets[state].len() > 1 && self.onward.iter().any(|each| matches!(each.1, Tokens::Group(..)));
        let mut edges = Vec::new();
        for (place, tokens) in &self.onward {
            match listed(&vocabulary.tokens, tokens) {
                (_, ids) if by_token => edges.extend(ids.iter().map(|&id| (id.into(), *place, 1))),
                (key, ids) => edges.push((key, *place, ids.len() as u32)),
            }
        }
        edges.sort_unstable();
        edges.dedup();
        let (mut counts, mut places) = (std::collections::BTreeMap::<u32, u32>::new(), Vec::new());
        for same in edges.chunk_by(|a, b| a.0 == b.0) {
            places.splice(.., same.iter().map(|edge| edge.1));
            *counts.entry(self.number(&places)).or_default() += same[0].2;
        }
        out.extend(counts);
        self.places.steps - before + STEPS_A_GROUP * edges.len()
    }

    fn has_token(&self, token: u32) -> bool {
        let (piece, grammar) = (self.places.vocabulary.piece(token), &self.places.grammar);
        let is_json = !grammar.choices.is_empty() && piece.iter().any(|byte| b" \",:[]{}".contains(byte));
        let mut dfas = grammar.lexemes.iter().map(|lexeme| &lexeme.dfa);
        is_json
            || !piece.is_empty()
                && dfas.any(|dfa| {
                    let step = |state, &byte| dfa.edge(state, byte).map(|edge| edge.next);
                    (0..dfa.states() as u32).any(|state| piece.iter().try_fold(state, step).is_some())
                })
    }

    fn bytes(&self) -> usize {
        let sets: usize = self.sets.iter().map(|set| size_of_val(set) + size_of_val(&**set)).sum();
        self.places.bytes() + sets + self.numbers.allocation_size()
    }
}
