//! A row of logits under a bitmask of the tokens that are allowed.

use bytemuck::cast;

use super::isa::{Isa, LANES, Simd, with_simd};
use super::vector::across;

const FORBIDDEN: f32 = f32::NEG_INFINITY;
const WORD: usize = 64;

#[inline(always)]
fn masked<S: Simd>(s: S, word: u64, index: usize, logits: &[f32; LANES]) -> S::F {
    s.select((word >> (index * LANES)) as u16, s.load(logits), s.splat(FORBIDDEN))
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

/// Forbids all but the `allowed` tokens, which are sorted.
pub fn keep_listed(isa: Isa, allowed: &[u32], logits: &mut [f32]) {
    with_simd!(isa, |_s| {
        let mut start = 0;
        for &token in allowed {
            logits[start..token as usize].fill(FORBIDDEN);
            start = token as usize + 1;
        }
        logits[start..].fill(FORBIDDEN);
    })
}

/// Forbids the tokens whose bits are clear. A word that allows all its tokens touches no memory.
pub fn keep_set(isa: Isa, words: &[u64], logits: &mut [f32]) {
    let whole = logits.len() / WORD * WORD;
    (whole..logits.len()).filter(|&token| !is_set(words, token)).for_each(|token| logits[token] = FORBIDDEN);
    with_simd!(isa, |s| {
        for (&word, run) in words.iter().zip(logits.as_chunks_mut::<WORD>().0) {
            match word {
                u64::MAX => {}
                0 => run.fill(FORBIDDEN),
                _ => {
                    for (index, vector) in run.as_chunks_mut().0.iter_mut().enumerate() {
                        // Unpinned, this becomes a masked store, which takes 20 cycles on Zen 3.
                        *vector = cast(s.pinned(cast(masked(s, word, index, vector))));
                    }
                }
            }
        }
    })
}

/// Tokens among which the first best allowed one is, for the caller to search. None if an allowed logit is NaN.
pub fn best_candidates(isa: Isa, words: &[u64], logits: &[f32]) -> Option<impl Iterator<Item = usize>> {
    // Long enough to hide the search across lanes, short enough to search again.
    const RUN_WORDS: usize = 8;
    let runs = logits.as_chunks::<WORD>().0;
    let best_run = with_simd!(isa, |s| {
        let (mut best, mut best_run, mut floor) = (FORBIDDEN, 0, s.splat(0.0));
        for (number, (words, runs)) in words.chunks(RUN_WORDS).zip(runs.chunks(RUN_WORDS)).enumerate() {
            let mut largest = s.splat(FORBIDDEN);
            for (&word, run) in words.iter().zip(runs).filter(|(word, _)| **word != 0) {
                for (index, vector) in run.as_chunks().0.iter().enumerate() {
                    let vector = masked(s, word, index, vector);
                    largest = s.max(largest, vector);
                    // A sum of values up to zero is NaN only if one of them is.
                    floor = s.add(floor, s.min(s.splat(0.0), vector));
                }
            }
            let largest = across(s.lanes(largest), |a, b| if a > b { a } else { b });
            if largest > best {
                (best, best_run) = (largest, number * RUN_WORDS * WORD);
            }
        }
        (!across(s.lanes(floor), |a, b| a + b).is_nan()).then_some(best_run)
    })?;
    let whole = runs.len() * WORD;
    let tokens = (best_run..whole.min(best_run + RUN_WORDS * WORD)).chain(whole..logits.len());
    Some(tokens.filter(|&token| is_set(words, token)))
}
