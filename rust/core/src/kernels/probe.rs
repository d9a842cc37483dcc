//! Loops that do nothing but read, write or compute, to find the machine's ceilings.

use std::hint::black_box;

use bytemuck::cast;

use super::isa::{Isa, LANES, Simd, with_simd};
use super::tile::PREFETCH_BYTES;
use crate::cost::Kind;

pub type Line = [u32; LANES];

/// Reads the lines as `STREAMS` streams side by side, and returns a sum that depends on all of them.
pub fn read<const STREAMS: usize>(isa: Isa, lines: &[Line], prefetch: bool) -> u32 {
    #[inline(always)]
    fn streams<S: Simd, const STREAMS: usize, const PREFETCH: bool>(s: S, lines: &[Line]) -> u32 {
        let length = lines.len() / STREAMS;
        let mut sums = [s.splat_bits(0); STREAMS];
        for index in 0..length {
            for (stream, sum) in sums.iter_mut().enumerate() {
                // SAFETY: `STREAMS * length` lines exist.
                let line = unsafe { lines.get_unchecked(stream * length + index) };
                if PREFETCH {
                    s.prefetch(line.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
                }
                *sum = s.add_int(*sum, cast(*line));
            }
        }
        let all = bytemuck::cast_slice::<_, u32>(&sums).iter().chain(lines[STREAMS * length..].as_flattened());
        all.fold(0, |total, &lane| total.wrapping_add(lane))
    }
    match prefetch {
        true => with_simd!(isa, |s| streams::<_, STREAMS, true>(s, lines)),
        false => with_simd!(isa, |s| streams::<_, STREAMS, false>(s, lines)),
    }
}

pub fn write(isa: Isa, lines: &mut [Line]) {
    // Hidden, so that the loop does not become a `memset`, which may bypass the caches.
    let value = black_box(f32::NEG_INFINITY.to_bits());
    with_simd!(isa, |s| {
        for line in lines {
            s.prefetch(line.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
            *line = cast(s.splat_bits(value));
        }
    })
}

/// The kinds of instruction that the set's kernels use.
pub fn kinds(isa: Isa) -> impl Iterator<Item = Kind> {
    [Kind::F32, Kind::Bf16, Kind::Int8, Kind::Int6]
        .into_iter()
        .filter(move |&kind| kind != Kind::Bf16 || isa.has_bf16_dot())
}

/// Runs the kind's multiply-add in independent chains, and returns the operations done.
pub fn compute(isa: Isa, kind: Kind, rounds: usize) -> usize {
    with_simd!(isa, |s| compute_with(s, kind, rounds))
}

#[inline(always)]
fn compute_with<S: Simd>(s: S, kind: Kind, rounds: usize) -> usize {
    // Halving and adding one settles at 2, so no chain overflows or turns denormal.
    let (half, one) = black_box((s.splat(0.5), s.splat(1.0)));
    let (codes, pairs) = black_box((s.splat_bits(0x0307_0b0d), s.splat_bits(0x3f00_bf00)));
    // The compiler would lift an unchanging integer product out of the loop, so a step hides its operand anew, or
    // feeds the sums back where one instruction does it all.
    let (steps, products) = match kind {
        Kind::F32 => (
            chains(
                s,
                rounds,
                half,
                #[inline(always)]
                |sum, half| s.mul_add(sum, *half, one),
            ),
            1,
        ),
        Kind::Bf16 => (
            chains(
                s,
                rounds,
                pairs,
                #[inline(always)]
                |sum, pairs| s.dot_bf16(sum, *pairs, *pairs),
            ),
            2,
        ),
        Kind::Int8 if S::NARROW_SUMS => (
            chains(
                s,
                rounds,
                codes,
                #[inline(always)]
                |sum, codes| {
                    *codes = s.pinned(*codes);
                    s.dot_flipped(sum, *codes, *codes, pairs)
                },
            ),
            4,
        ),
        Kind::Int8 | Kind::Int6 => (
            chains(
                s,
                rounds,
                codes,
                #[inline(always)]
                |sum, codes| {
                    *codes = if S::NARROW_SUMS { s.pinned(*codes) } else { *codes };
                    s.dot_codes(sum, *codes, if S::NARROW_SUMS { *codes } else { sum })
                },
            ),
            4,
        ),
    };
    steps * products * LANES * 2
}

/// As many chains as a float tile has sums: enough to hide the latency, and few enough to stay in registers.
#[inline(always)]
fn chains<S: Simd, V: bytemuck::Pod, O: Copy>(s: S, rounds: usize, operand: O, step: impl Fn(V, &mut O) -> V) -> usize {
    const MOST: usize = 12;
    s.enter(
        #[inline(always)]
        || {
            let (mut sums, mut operand) = ([V::zeroed(); MOST], operand);
            for (chain, sum) in sums[..S::FLOAT_TOKENS].iter_mut().enumerate() {
                *sum = cast(s.splat(black_box(1.37 + chain as f32)));
            }
            for _ in 0..rounds {
                for sum in &mut sums[..S::FLOAT_TOKENS] {
                    *sum = step(*sum, &mut operand);
                }
            }
            for sum in &sums[..S::FLOAT_TOKENS] {
                black_box(*sum);
            }
        },
    );
    rounds * S::FLOAT_TOKENS
}
