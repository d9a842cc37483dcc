//! One row's tokens, and three ways to the same match in them.

use super::index::{Index, same};
use crate::error::{Error, Result};
use crate::kernels::search::find_pair;
use crate::kernels::{Isa, prefetch};

const MAX_NGRAM: usize = 64;

#[derive(Clone, Copy)]
pub enum Search {
    /// Tries every start for each n in turn. The baseline.
    Plain,
    /// One pass for all n.
    Simd(Isa),
    Index,
}

/// The prompt or the generated tokens. Neither a match nor a draft spans the two.
#[derive(Clone)]
pub(super) struct Segment {
    pub tokens: Vec<u32>,
    index: Index,
}

impl Segment {
    /// Leaves the index with its memory, and with nothing in it.
    pub fn forget_index(&mut self) {
        self.index.clear();
    }
}

#[derive(Clone)]
pub struct Text {
    max_ngram: usize,
    prompt: Segment,
    pub(super) generated: Segment,
}

/// A segment, cut after an occurrence of the last generated tokens.
#[derive(Clone, Copy)]
pub struct Match<'a> {
    pub before: &'a [u32],
    /// Never empty.
    pub after: &'a [u32],
}

/// How many tokens the two share at their ends, up to `most`.
pub(super) fn shared_end(a: &[u32], b: &[u32], most: usize) -> usize {
    a.iter().rev().zip(b.iter().rev()).take(most).take_while(|(a, b)| a == b).count()
}

impl Text {
    pub fn new(prompt: Vec<u32>, generated: Vec<u32>, max_ngram: usize) -> Result<Self> {
        if !(1..=MAX_NGRAM).contains(&max_ngram) {
            return Err(Error::Input(format!("max_ngram must be from 1 to {MAX_NGRAM}, not {max_ngram}.")));
        }
        let [prompt, generated] = [prompt, generated].map(|tokens| Segment { tokens, index: Index::new(max_ngram) });
        Ok(Self { max_ngram, prompt, generated })
    }

    pub fn extend_prompt(&mut self, tokens: &[u32]) {
        self.prompt.tokens.extend_from_slice(tokens);
    }

    pub fn push(&mut self, token: u32) {
        self.generated.tokens.push(token);
    }

    pub fn update_index(&mut self) {
        [&mut self.prompt, &mut self.generated].into_iter().for_each(|part| part.index.update(&part.tokens));
    }

    pub fn clear_index(&mut self) {
        [&mut self.prompt, &mut self.generated].into_iter().for_each(|part| part.index = Index::new(self.max_ngram));
    }

    pub fn index_bytes(&self) -> usize {
        self.prompt.index.bytes() + self.generated.index.bytes()
    }

    /// The last generated tokens, the most first.
    fn queries(&self) -> impl Iterator<Item = &[u32]> {
        let generated = &self.generated.tokens;
        (generated.len().saturating_sub(self.max_ngram)..generated.len()).map(|start| &generated[start..])
    }

    /// The two waits for memory in a search of the prompt's index, for a batch to start on all its rows together.
    pub(super) fn prefetch_slots(&self) {
        self.queries().for_each(|query| self.prompt.index.prefetch_slot(query));
    }

    pub(super) fn prefetch_match(&self, draft: usize) {
        if let Some((n, end)) = self.queries().find_map(|query| Some((query.len(), self.prompt.index.guess(query)?))) {
            [end - n, end.wrapping_add(draft)]
                .map(|at| self.prompt.tokens.as_ptr().wrapping_add(at).cast())
                .into_iter()
                .for_each(prefetch);
        }
    }

    /// The longest n-gram wins, then the prompt, then the leftmost. [`Search::Index`] needs [`Self::update_index`].
    pub fn find(&self, search: Search) -> Option<Match<'_>> {
        let (query, segments) = (self.queries().next()?, [&self.prompt, &self.generated]);
        let longest_first = |find: &dyn Fn(&Segment, &[u32]) -> Option<usize>| {
            let mut tries = self.queries().flat_map(|query| segments.map(|segment| (segment, query)));
            tries.find_map(|(segment, query)| Some((segment, find(segment, query)?)))
        };
        let (segment, end) = match search {
            Search::Plain => longest_first(&|segment, query| {
                let start = segment.tokens.windows(query.len() + 1).position(|window| same(window, query));
                start.map(|start| start + query.len())
            }),
            Search::Index => longest_first(&|segment, query| segment.index.find(&segment.tokens, query)),
            Search::Simd(isa) => {
                let mut length = 0;
                let ends = segments.map(|segment| Some((segment, scan(isa, &segment.tokens, query, &mut length)?)));
                ends[1].or(ends[0])
            }
        }?;
        let (before, after) = segment.tokens.split_at(end);
        Some(Match { before, after })
    }
}

/// The end of the leftmost of the longest matches of the query's end, if that is longer than `length`, which it raises.
fn scan(isa: Isa, tokens: &[u32], query: &[u32], length: &mut usize) -> Option<usize> {
    let (mut best, mut last, searched) = (None, 0, tokens.len().saturating_sub(1));
    while *length < query.len() && last.max(*length) < searched {
        // A longer match has the query's last token, and also the one that the best so far lacks.
        last = last.max(*length);
        let wanted = (query[query.len() - 1 - *length], query[query.len() - 1]);
        let Some(offset) = find_pair(isa, &tokens[last - *length..searched - *length], &tokens[last..searched], wanted)
        else {
            break;
        };
        last += offset + 1;
        let shared = shared_end(&tokens[..last], query, query.len());
        if shared > *length {
            (*length, best) = (shared, Some(last));
        }
    }
    best
}
