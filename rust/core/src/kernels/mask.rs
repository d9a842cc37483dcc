//! A row of logits under a bitmask of the tokens that are allowed.

use std::hint::black_box;
use std::ops::Range;

use bytemuck::cast;

use super::isa::{Isa, LANES, Simd, prefetch, with_simd};
use super::matmul::tile::LINE_BYTES;
use super::vector::across;

const FORBIDDEN: f32 = f32::NEG_INFINITY;
/// The tokens in a run, which one word of the bitmask covers.
const WORD: usize = 64;
const AHEAD_BYTES: usize = 4096;

/// The runs that are taken together: enough to hide a search across lanes, and few enough to search again.
const PART_RUNS: usize = 16;
const PART: usize = PART_RUNS * WORD;

#[inline(always)]
fn masked<S: Simd>(s: S, word: &[u32; 2], index: usize, run: &[f32; WORD]) -> S::F {
    s.select(word[index / 2], index % 2 * LANES, s.load(&run.as_chunks().0[index]), s.splat(FORBIDDEN))
}

pub fn is_set(words: &[u64], token: usize) -> bool {
    words[token / WORD] >> (token % WORD) & 1 == 1
}

pub fn set(words: &mut [u64], token: usize) {
    words[token / WORD] |= 1 << (token % WORD);
}

pub fn words_for(tokens: usize) -> Box<[u64]> {
    vec![0; tokens.div_ceil(WORD)].into()
}

/// Asks for the lines that are a fixed way ahead of a run's.
#[inline(always)]
fn prefetch_after(run: &[f32; WORD]) {
    for vector in run.as_chunks::<LANES>().0 {
        prefetch(vector.as_ptr().cast::<u8>().wrapping_add(AHEAD_BYTES));
    }
}

/// The tokens that lie in whole runs which start on a cache line. numpy aligns a row to no more than its floats.
fn aligned(logits: &[f32]) -> Range<usize> {
    let start = logits.as_ptr().align_offset(LINE_BYTES).min(logits.len());
    start..start + (logits.len() - start) / WORD * WORD
}

/// The bits of the part that starts at `token`. They are left in memory, from where a vector loads them at no cost.
#[inline(always)]
fn shift_words<'a>(words: &[u64], token: usize, out: &'a mut [[u32; 2]; PART_RUNS]) -> &'a [[u32; 2]; PART_RUNS] {
    let (words, shift, mut last) = (&words[token / WORD..], token % WORD, [0; PART_RUNS + 1]);
    let words: &[u64; PART_RUNS + 1] = words.first_chunk().unwrap_or_else(|| {
        last[..words.len()].copy_from_slice(words);
        &last
    });
    for run in 0..PART_RUNS {
        out[run] = cast(words[run] >> shift | words[run + 1] << 1 << (WORD - 1 - shift));
    }
    black_box(out)
}

/// Forbids all but the `allowed` tokens, which are sorted.
pub fn keep_listed(isa: Isa, allowed: &[u32], logits: &mut [f32]) {
    with_simd!(isa, |_s| {
        let mut start = 0;
        for end in allowed.iter().map(|&token| token as usize).chain([logits.len()]) {
            let gap = &mut logits[start..end];
            let body = aligned(gap);
            gap[..body.start].fill(FORBIDDEN);
            for run in gap[body.clone()].as_chunks_mut().0 {
                prefetch_after(run);
                run.fill(FORBIDDEN);
            }
            gap[body.end..].fill(FORBIDDEN);
            start = end + 1;
        }
    })
}

/// The tokens below `count` whose bits are clear.
pub fn clear_bits(words: &[u64], count: usize) -> Box<[u32]> {
    let bits = |word: u64| std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
    let of_word = |(&word, first): (&u64, u32)| {
        bits(!word).take_while(|&rest| rest != 0).map(move |rest| first + rest.trailing_zeros())
    };
    words.iter().zip((0..).step_by(WORD)).flat_map(of_word).filter(|&token| (token as usize) < count).collect()
}

/// Forbids the listed tokens, and touches no other line. Memory serves the list's two halves faster than one stream.
pub fn forbid_listed(forbidden: &[u32], logits: &mut [f32]) {
    let (first, second) = forbidden.split_at(forbidden.len() / 2);
    for (a, b) in first.as_chunks::<2>().0.iter().zip(second.as_chunks::<2>().0) {
        [a[0], a[1], b[0], b[1]].into_iter().for_each(|token| logits[token as usize] = FORBIDDEN);
    }
    let paired = first.len() / 2 * 2;
    first[paired..].iter().chain(&second[paired..]).for_each(|&token| logits[token as usize] = FORBIDDEN);
}

/// Forbids the tokens whose bits are clear. A run that allows all its tokens touches no memory.
pub fn keep_set(isa: Isa, words: &[u64], logits: &mut [f32]) {
    let body = aligned(logits);
    let ends = (0..body.start).chain(body.end..logits.len());
    ends.filter(|&token| !is_set(words, token)).for_each(|token| logits[token] = FORBIDDEN);
    with_simd!(isa, |s| {
        let mut shifted = [[0; 2]; PART_RUNS];
        for (part, first) in logits[body.clone()].chunks_mut(PART).zip(body.clone().step_by(PART)) {
            for (run, word) in part.as_chunks_mut().0.iter_mut().zip(shift_words(words, first, &mut shifted)) {
                if word[0] & word[1] == u32::MAX {
                    continue;
                }
                prefetch_after(run);
                for index in 0..WORD / LANES {
                    // Unpinned, this becomes a masked store, which takes 20 cycles on Zen 3.
                    let vector = s.pinned(cast(masked(s, word, index, run)));
                    run.as_chunks_mut::<LANES>().0[index] = cast(vector);
                }
            }
        }
    })
}

/// Tokens among which the first best allowed one is, for the caller to search. None if an allowed logit is NaN.
pub fn best_candidates(isa: Isa, words: &[u64], logits: &[f32]) -> Option<impl Iterator<Item = usize>> {
    let body = aligned(logits);
    let part = |number: usize| body.start + number * PART..body.end.min(body.start + (number + 1) * PART);
    let parts = body.len().div_ceil(PART);
    let best_part = with_simd!(isa, |s| {
        let (mut best, mut best_part, mut floor) = (FORBIDDEN, 0, s.splat(0.0));
        let mut shifted = [[0; 2]; PART_RUNS];
        for turn in 0..parts {
            // The two halves take turns, as memory serves two streams faster than one.
            let number = turn / 2 + turn % 2 * parts.div_ceil(2);
            let mut largest = s.splat(FORBIDDEN);
            let words = shift_words(words, part(number).start, &mut shifted);
            for (run, word) in logits[part(number)].as_chunks().0.iter().zip(words) {
                if word[0] | word[1] == 0 {
                    continue;
                }
                prefetch_after(run);
                let (a, b) = (masked(s, word, 0, run), masked(s, word, 1, run));
                let (c, d) = (masked(s, word, 2, run), masked(s, word, 3, run));
                largest = s.max(largest, s.max(s.max(a, b), s.max(c, d)));
                // A sum of values up to zero is NaN only if one of them is. Four logits are far from overflowing.
                floor = s.add(floor, s.min(s.splat(0.0), s.add(s.add(a, b), s.add(c, d))));
            }
            let largest = across(s.lanes(largest), |a, b| if a > b { a } else { b });
            if largest > best || (largest == best && number < best_part) {
                (best, best_part) = (largest, number);
            }
        }
        (!across(s.lanes(floor), |a, b| a + b).is_nan()).then_some(best_part)
    })?;
    let tokens = (0..body.start).chain(part(best_part)).chain(body.end..logits.len());
    Some(tokens.filter(|&token| is_set(words, token)))
}
