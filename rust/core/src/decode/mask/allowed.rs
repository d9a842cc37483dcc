//! The tokens that are allowed at one step: cached, and applied to logits.

use std::ops::RangeInclusive;
use std::sync::Arc;

use hashbrown::HashMap;

use super::graph::{Fitting, Graph};
use crate::error::{Error, Result};
use crate::kernels::{Isa, mask};

/// Up to a thousand bitmasks of the largest vocabularies. Past it the cache starts again.
const MAX_CACHE_BYTES: usize = 32 << 20;
/// Up to one token in this many, a list is quicker than a bitmask.
const SPARSE: usize = 256;
/// Up to one forbidden token in this many, a store for each is quicker than a blend for every line.
const DENSE: usize = 8;

enum Tokens {
    Listed(Box<[u32]>),
    /// With the forbidden tokens, if they are few.
    Set(Box<[u64]>, Option<Box<[u32]>>),
}

pub(super) struct Mask {
    key: usize,
    vocab_size: usize,
    count: usize,
    tokens: Tokens,
}

/// With the counts of remaining tokens that it holds for.
type Known = (RangeInclusive<usize>, Arc<Mask>);

#[derive(Default)]
pub(super) struct Cache {
    by_state: HashMap<usize, Vec<Known>>,
    /// By the sets that it is made of, so that states share it.
    by_sets: HashMap<Box<[u64]>, Arc<Mask>>,
    bytes: usize,
    built: usize,
}

impl Cache {
    pub fn clear(&mut self) {
        *self = Self { built: self.built, ..Self::default() };
    }

    pub fn get(&mut self, graph: &mut dyn Graph, state: usize, remaining: usize, vocab_size: usize) -> Arc<Mask> {
        let known = self.by_state.get(&state).and_then(|masks| masks.iter().find(|each| each.0.contains(&remaining)));
        if let Some((_, mask)) = known {
            return mask.clone();
        }
        if self.bytes + self.by_state.allocation_size() + self.by_sets.allocation_size() > MAX_CACHE_BYTES {
            self.clear();
        }
        let Fitting { mut sets, remaining } = graph.fitting(state, remaining);
        sets.sort_unstable_by_key(|set| set.0);
        sets.dedup_by_key(|set| set.0);
        let mask = self.by_sets.entry(sets.iter().map(|set| set.0).collect()).or_insert_with_key(|keys| {
            let (tokens, count) = Tokens::new(sets.iter().map(|set| set.1), vocab_size);
            self.bytes += size_of::<Mask>() + size_of_val(&**keys) + tokens.bytes();
            self.built += 1;
            Arc::new(Mask { key: self.built, vocab_size, count, tokens })
        });
        let entry = (remaining, mask.clone());
        self.bytes += size_of_val(&entry);
        self.by_state.entry(state).or_default().push(entry);
        mask.clone()
    }
}

impl Tokens {
    /// With how many they are.
    fn new<'a>(sets: impl Iterator<Item = &'a [u32]> + Clone, vocab_size: usize) -> (Self, usize) {
        if sets.clone().map(<[u32]>::len).sum::<usize>() <= vocab_size / SPARSE {
            let mut tokens: Vec<u32> = sets.flatten().copied().collect();
            tokens.sort_unstable();
            tokens.dedup();
            let count = tokens.len();
            return (Self::Listed(tokens.into()), count);
        }
        let mut words = mask::words_for(vocab_size);
        sets.flatten().for_each(|&token| mask::set(&mut words, token as usize));
        let count = words.iter().map(|word| word.count_ones() as usize).sum();
        let forbidden = (vocab_size - count <= vocab_size / DENSE).then(|| mask::clear_bits(&words, vocab_size));
        (Self::Set(words, forbidden), count)
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Listed(tokens) => size_of_val(&**tokens),
            Self::Set(words, forbidden) => size_of_val(&**words) + forbidden.as_deref().map_or(0, size_of_val),
        }
    }
}

pub struct Allowed<'a> {
    pub(super) mask: Arc<Mask>,
    pub(super) stops: &'a [u32],
}

impl Allowed<'_> {
    /// Equal keys allow the same.
    pub fn key(&self) -> usize {
        2 * self.mask.key + usize::from(!self.stops.is_empty())
    }

    fn stops(&self) -> impl Iterator<Item = usize> {
        self.stops.iter().map(|&stop| stop as usize)
    }

    pub fn contains(&self, token: u32) -> bool {
        self.stops.contains(&token)
            || match &self.mask.tokens {
                Tokens::Listed(tokens) => tokens.binary_search(&token).is_ok(),
                Tokens::Set(words, _) => mask::is_set(words, token as usize),
            }
    }

    /// A bit for each token.
    pub fn words(&self) -> Box<[u64]> {
        let (mut words, listed) = match &self.mask.tokens {
            Tokens::Listed(tokens) => (mask::words_for(self.mask.vocab_size), &**tokens),
            Tokens::Set(words, _) => (words.clone(), &[][..]),
        };
        listed.iter().map(|&token| token as usize).chain(self.stops()).for_each(|token| mask::set(&mut words, token));
        words
    }

    /// The mask's bytes, and the number of tokens in it.
    pub fn size(&self) -> (usize, usize) {
        (self.mask.tokens.bytes(), self.mask.count)
    }

    /// Sets all other logits to minus infinity.
    pub fn apply(&self, isa: Isa, logits: &mut [f32]) {
        assert_eq!(logits.len(), self.mask.vocab_size);
        let stops: Vec<_> = self.stops().map(|stop| (stop, logits[stop])).collect();
        match &self.mask.tokens {
            Tokens::Listed(tokens) => mask::keep_listed(isa, tokens, logits),
            Tokens::Set(_, Some(forbidden)) => mask::forbid_listed(forbidden, logits),
            Tokens::Set(words, None) => mask::keep_set(isa, words, logits),
        }
        stops.into_iter().for_each(|(stop, logit)| logits[stop] = logit);
    }

    /// The first of the best, or None if nothing is allowed.
    pub fn argmax(&self, isa: Isa, logits: &[f32]) -> Result<Option<u32>> {
        assert_eq!(logits.len(), self.mask.vocab_size);
        let best = match &self.mask.tokens {
            Tokens::Listed(tokens) if tokens.is_empty() && self.stops().next().is_none() => return Ok(None),
            Tokens::Listed(tokens) => best_of(logits, tokens.iter().map(|&token| token as usize).chain(self.stops())),
            Tokens::Set(words, _) => {
                mask::best_candidates(isa, words, logits).and_then(|tokens| best_of(logits, tokens.chain(self.stops())))
            }
        };
        best.map(|token| Some(token as u32)).ok_or_else(Error::non_finite_logits)
    }
}

/// None if the best is not finite, or any is NaN.
fn best_of(logits: &[f32], tokens: impl Iterator<Item = usize>) -> Option<usize> {
    let (mut best, mut largest) = (0, f32::NEG_INFINITY);
    for token in tokens {
        if logits[token].partial_cmp(&largest)?.then(best.cmp(&token)).is_gt() {
            (best, largest) = (token, logits[token]);
        }
    }
    largest.is_finite().then_some(best)
}
