//! Tiles on quantised weights and 8-bit input.

use std::marker::PhantomData;

use bytemuck::Zeroable;

use super::codes::{BLOCK, BLOCKS, Chunk, Codes, STEPS, eight_times};
use super::input::ByteChunk;
use super::isa::Simd;
use super::open_codes::{is_flipped, negative, shortfall};
use super::tile::{LINE_BYTES, Product, Tile};

pub struct IntegerTile<C>(PhantomData<C>);

impl<S: Simd, C: Codes> Tile<S> for IntegerTile<C> {
    const MAX_TOKENS: usize = S::INTEGER_TOKENS;
    const INPUT_STRIDE: usize = size_of::<ByteChunk>();

    #[inline(always)]
    unsafe fn run<const P: usize, const T: usize>(s: S, product: &Product) {
        if const { C::STREAM_BYTES == 0 } {
            for block in 0..(product.depth / BLOCK).min(BLOCKS) {
                // The next tile's input, a little with each block.
                let share = T * size_of::<ByteChunk>() / BLOCKS;
                prefetch(s, product.input.wrapping_add((BLOCKS + block) * share), share);
                // SAFETY: the caller's promise.
                unsafe { add_block::<S, C, P, T>(s, product, 0, block) };
            }
        } else if const { C::SUPER_BLOCKS && T == 1 && S::NARROW_SUMS } {
            // Only AVX2 is short enough of instructions for this to be worth its compile time.
            // SAFETY: the caller's promise, and such a chunk is always whole.
            eight_times(
                #[inline(always)]
                |block| unsafe { add_packed::<S, C, P, T>(s, product, block) },
            );
        } else {
            for block in 0..(product.depth / BLOCK).min(BLOCKS) {
                // SAFETY: the caller's promise.
                unsafe { add_packed::<S, C, P, T>(s, product, block) };
            }
        }
    }
}

/// [`add_block`] for weights that come from memory. Unpacking needs registers too, so the panels take turns.
#[inline(always)]
unsafe fn add_packed<S: Simd, C: Codes, const P: usize, const T: usize>(s: S, product: &Product, block: usize) {
    let (lead, share) =
        if T <= 2 { (C::LEAD_BYTES, C::STREAM_BYTES) } else { (0, product.ahead_bytes.div_ceil(BLOCKS)) };
    for panel in 0..P {
        prefetch(s, product.ahead.wrapping_add(panel * product.panel_stride + lead + block * share), share);
        // SAFETY: the caller's promise.
        unsafe { add_block::<S, C, 1, T>(s, product, panel, block) };
    }
}

#[inline(always)]
fn prefetch<S: Simd>(s: S, start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(LINE_BYTES) {
        s.prefetch(start.wrapping_add(line * LINE_BYTES));
    }
}

/// Adds one block of the `P` panels from `first` on. The dot products are exact; only their scaling rounds.
///
/// # Safety
/// `product` must be valid for those panels, `T` tokens and the block.
#[inline(always)]
unsafe fn add_block<S: Simd, C: Codes, const P: usize, const T: usize>(
    s: S,
    product: &Product,
    first: usize,
    block: usize,
) {
    let signed = C::BITS == 8 && S::SIGNED_DOT;
    let flipped = C::STREAM_BYTES == 0 && is_flipped::<S>(C::BITS);
    let group_steps = STEPS / C::GROUPS;
    // A step adds up to 2 * 127 * the largest code to a 16-bit sum: 8 steps fit at 4 bits, 4 at 5 and 2 at 6.
    let run = if S::NARROW_SUMS && !signed { group_steps.min(128 >> C::BITS) } else { group_steps };
    // SAFETY: the caller's promise.
    let input = unsafe { &*product.input.cast::<[ByteChunk; T]>() };
    // SAFETY: the caller's promise.
    let panel = |p: usize| unsafe { Chunk::new(s, product.weights.add((first + p) * product.panel_stride)) };
    let zeros = [[S::I::zeroed(); P]; T];
    let (mut sums, mut dots) = (zeros, zeros);
    if C::BITS == 8 {
        for p in 0..P {
            for t in 0..T {
                if flipped {
                    sums[t][p] = shortfall(panel(p), block);
                } else if !signed {
                    sums[t][p] = s.splat_bits(input[t].unsigning[block] as u32);
                }
            }
        }
    }
    eight_times(
        #[inline(always)]
        |step| {
            let (mut codes, mut signs) = ([S::I::zeroed(); P], [S::I::zeroed(); P]);
            for p in 0..P {
                codes[p] = C::codes(panel(p), block, step);
                signs[p] = if flipped { negative(panel(p), block, step) } else { signs[p] };
            }
            for t in 0..T {
                let bytes = s.splat_bits(input[t].bytes[block][step]);
                for p in 0..P {
                    sums[t][p] = s.pinned(match (flipped, signed) {
                        (true, _) => s.dot_flipped(sums[t][p], codes[p], signs[p], bytes),
                        (_, true) => s.dot_signed(sums[t][p], codes[p], bytes),
                        _ => s.dot_codes(sums[t][p], codes[p], bytes),
                    });
                    if (step + 1) % run == 0 {
                        dots[t][p] = s.add_int(dots[t][p], if signed { sums[t][p] } else { s.finish_sums(sums[t][p]) });
                        sums[t][p] = S::I::zeroed();
                    }
                }
            }
            if (step + 1) % group_steps != 0 {
                return;
            }
            let group = step / group_steps;
            for p in 0..P {
                let (scale, offset) = C::affine(panel(p), block, group);
                for t in 0..T {
                    let (at, input) = (product.sums::<S>(t, first + p), &input[t]);
                    let scale = s.mul(scale, s.splat(input.scales[block]));
                    // SAFETY: the caller's promise.
                    let mut total = s.mul_add(s.to_float(dots[t][p]), scale, unsafe { at.read_unaligned() });
                    if C::BITS < 8 {
                        let sum = if C::GROUPS == 1 { input.sums[block] } else { input.half_sums[block][group] };
                        total = s.mul_add(offset, s.splat(sum), total);
                    }
                    // SAFETY: the caller's promise.
                    unsafe { at.write_unaligned(total) };
                }
            }
            dots = zeros;
        },
    );
}
