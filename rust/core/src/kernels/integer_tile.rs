//! Tiles on quantised weights and 8-bit input.

use std::marker::PhantomData;

use bytemuck::Zeroable;

use super::codes::{BLOCK, BLOCKS, Chunk, Codes, STEPS};
use super::input::ByteChunk;
use super::isa::Simd;
use super::tile::{LINE_BYTES, PREFETCH_BYTES, Product, Tile};

pub struct IntegerTile<C>(PhantomData<C>);

impl<S: Simd, C: Codes> Tile<S> for IntegerTile<C> {
    const MAX_TOKENS: usize = S::INTEGER_TOKENS;
    const INPUT_STRIDE: usize = size_of::<ByteChunk>();

    #[inline(always)]
    unsafe fn run<const P: usize, const T: usize>(s: S, product: &Product) {
        // SAFETY: the caller vouches for `T` tokens.
        let input = unsafe { &*product.input.cast::<[ByteChunk; T]>() };
        // SAFETY: the caller vouches for `P` panels, and only blocks below `depth` are read.
        let mut panels = [unsafe { Chunk::new(s, product.weights) }; P];
        for p in 1..P {
            // SAFETY: as above.
            panels[p] = unsafe { Chunk::new(s, product.weights.add(p * product.panel_stride)) };
        }
        for block in 0..(product.depth / BLOCK).min(BLOCKS) {
            for p in 0..P {
                let ahead = product.weights.wrapping_add(p * product.panel_stride + PREFETCH_BYTES);
                for line in 0..C::STREAM_BYTES.div_ceil(LINE_BYTES) {
                    s.prefetch(ahead.wrapping_add(block * C::STREAM_BYTES + line * LINE_BYTES));
                }
            }
            for group in 0..C::GROUPS {
                let dots = dots::<S, C, P, T>(s, &panels, input, block, group);
                for p in 0..P {
                    let (scale, offset) = C::affine(panels[p], block, group);
                    for t in 0..T {
                        let at = product.sums::<S>(t, p);
                        // SAFETY: the caller vouches for these sums.
                        let mut sums = unsafe { at.read_unaligned() };
                        let scale = s.mul(scale, s.splat(input[t].scales[block]));
                        sums = s.mul_add(s.to_float(dots[t][p]), scale, sums);
                        if !is_signed::<S, C>() {
                            let input = &input[t];
                            let sum = if C::GROUPS == 1 { input.sums[block] } else { input.half_sums[block][group] };
                            sums = s.mul_add(offset, s.splat(sum), sums);
                        }
                        // SAFETY: as above.
                        unsafe { at.write_unaligned(sums) };
                    }
                }
            }
        }
    }
}

const fn is_signed<S: Simd, C: Codes>() -> bool {
    C::BITS == 8 && S::SIGNED_DOT
}

/// The exact dot products of one group's codes with each token's bytes.
#[inline(always)]
fn dots<S: Simd, C: Codes, const P: usize, const T: usize>(
    s: S,
    panels: &[Chunk<S>; P],
    input: &[ByteChunk; T],
    block: usize,
    group: usize,
) -> [[S::I; P]; T] {
    let steps = STEPS / C::GROUPS;
    // A step adds up to 2 * 127 * the largest code to a 16-bit sum: 8 steps fit at 4 bits, 4 at 5 and 2 at 6.
    let run = if S::NARROW_SUMS && C::BITS < 8 { steps.min(128 >> C::BITS) } else { steps };
    let mut dots = [[S::I::zeroed(); P]; T];
    for part in 0..steps / run {
        let mut sums = [[S::I::zeroed(); P]; T];
        for step in 0..run {
            let step = group * steps + part * run + step;
            let mut codes = [S::I::zeroed(); P];
            for p in 0..P {
                codes[p] = C::codes(panels[p], block, step);
            }
            for t in 0..T {
                let bytes = s.splat_bits(input[t].bytes[block][step]);
                for p in 0..P {
                    sums[t][p] = match is_signed::<S, C>() {
                        true => s.dot_signed(sums[t][p], codes[p], bytes),
                        false => s.dot_codes(sums[t][p], codes[p], bytes),
                    };
                }
            }
        }
        for t in 0..T {
            for p in 0..P {
                let sums = if is_signed::<S, C>() { sums[t][p] } else { s.finish_sums(sums[t][p]) };
                dots[t][p] = s.add_int(dots[t][p], sums);
            }
        }
    }
    dots
}
