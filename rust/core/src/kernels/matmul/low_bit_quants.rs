//! The types of 3 bits and fewer whose quants are plain integers. Their scales move to the front of the block.

use super::open_quants::Open;
use super::quants::{BLOCK, BLOCKS, Chunk, Codes, IntegerScales, Layout, Quants, STEPS};
use crate::kernels::isa::{LANES, Simd};
use crate::weights::{DType, q3_k_scale};

const TWO_BITS: u32 = 0x0303_0303;

/// Makes each block two words of its own, of four steps each, where ggml has four blocks share eight.
fn two_bits_by_block(quants: &[u8], out: &mut [u8]) {
    for block in 0..BLOCKS {
        for (index, out) in out[8 * block..][..8].as_chunks_mut().0.iter_mut().enumerate() {
            let step = |step: usize| stored_two_bits(quants, block, 4 * index + step) << (2 * step);
            *out = (step(0) | step(1) | step(2) | step(3)).to_le_bytes();
        }
    }
}

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> u32 {
    bytemuck::pod_read_unaligned(&bytes[at..at + 4])
}

#[inline(always)]
fn stored_two_bits(quants: &[u8], block: usize, step: usize) -> u32 {
    word(quants, block / 4 * 32 + 4 * step) >> (block % 4 * 2) & TWO_BITS
}

#[inline(always)]
fn two_bits<S: Simd>(chunk: Chunk<S>, row_byte: usize, block: usize, step: usize) -> S::I {
    chunk.bits(row_byte + 8 * block + step / 4 * 4, step % 4 * 2, TWO_BITS)
}

#[inline(always)]
fn ternary_affine<S: Simd>(chunk: Chunk<S>) -> (S::F, S::F) {
    (chunk.half(0), chunk.s.mul(chunk.half(0), chunk.s.splat(-1.0)))
}

pub struct Q2K;

impl Quants for Q2K {
    type Open = Open<5, 2, 2>;

    const LAYOUT: Layout = Layout::recoded(DType::Q2_K.block_bytes(), 4, |block, out| {
        out[..4].copy_from_slice(&block[80..]);
        out[4..20].copy_from_slice(&block[..16]);
        two_bits_by_block(&block[16..], &mut out[20..]);
    });
    const BITS: usize = DType::Q2_K.bits();
    const GROUPS: usize = 2;
    const UNITS: usize = 2;
    const SUPER_BLOCKS: bool = true;
    const LEAD_BYTES: usize = 256;
    const STREAM_BYTES: usize = DType::Q2_K.bytes(BLOCK * LANES);
    const HAS_TILES: bool = false;

    #[inline(always)]
    fn quants<S: Simd>(chunk: Chunk<S>, _: &Codes<S>, block: usize, step: usize) -> S::I {
        two_bits(chunk, 20, block, step)
    }

    #[inline(always)]
    fn affine<S: Simd>(chunk: Chunk<S>, block: usize, group: usize) -> (S::F, S::F) {
        let (s, word, down) = (chunk.s, 4 + block / 2 * 4, block % 2 * 16 + group * 8);
        let (scale, min) = (s.to_float(chunk.bits(word, down, 15)), s.to_float(chunk.bits(word, down + 4, 15)));
        (s.mul(chunk.half(0), scale), s.mul(s.mul(chunk.half(2), s.splat(-1.0)), min))
    }

    #[inline(always)]
    fn integer_scales<S: Simd>(chunk: Chunk<S>, block: usize) -> IntegerScales<S> {
        let (s, both, nibbles) = (chunk.s, chunk.byte_pair(4, block), chunk.s.splat_bits(0x000f_000f));
        IntegerScales {
            scales: s.repeat_halves(s.and(both, nibbles)),
            offsets: s.and(s.shr(both, 4), nibbles),
            units: [chunk.half(0), s.mul(chunk.half(2), s.splat(-1.0))],
        }
    }
}

/// A block is three words. Each has two steps in the low 6 bits of its bytes, and their top bits make the last two.
/// The scales are whole bytes.
pub struct Q3K;

impl Quants for Q3K {
    type Open = Open<5, 2, 1>;

    const LAYOUT: Layout = Layout::recoded(2 + 16 + BLOCKS * 12, 2, |stored, out| {
        out[..2].copy_from_slice(&stored[108..]);
        (0..16).for_each(|group| out[2 + group] = q3_k_scale(stored, group) as u8);
        for (block, out) in out[18..].as_chunks_mut::<12>().0.iter_mut().enumerate() {
            let steps: [u32; STEPS] = std::array::from_fn(|step| {
                stored_two_bits(&stored[32..], block, step) | (word(stored, 4 * step) >> block & 0x0101_0101) << 2
            });
            let tops = [steps[6], steps[7], steps[6] >> 2 & 0x0101_0101 | steps[7] >> 1 & 0x0202_0202];
            *out = bytemuck::cast([0, 1, 2].map(|i| steps[2 * i] | steps[2 * i + 1] << 3 | (tops[i] & TWO_BITS) << 6));
        }
    });
    const BITS: usize = DType::Q3_K.bits();
    const GROUPS: usize = 2;
    const UNITS: usize = 1;
    const SUPER_BLOCKS: bool = true;
    const LEAD_BYTES: usize = 192;
    const STREAM_BYTES: usize = Self::LAYOUT.bytes * LANES / BLOCKS;
    const HAS_TILES: bool = false;

    #[inline(always)]
    fn quants<S: Simd>(chunk: Chunk<S>, _: &Codes<S>, block: usize, step: usize) -> S::I {
        let start = 18 + 12 * block;
        match step {
            0..6 => chunk.bits(start + step / 2 * 4, step % 2 * 3, 0x0707_0707),
            _ => {
                chunk.s.xor(chunk.bits(start + step % 2 * 4, 6, TWO_BITS), chunk.bits(start + 8, step - 2, 0x0404_0404))
            }
        }
    }

    #[inline(always)]
    fn affine<S: Simd>(chunk: Chunk<S>, block: usize, group: usize) -> (S::F, S::F) {
        chunk.centred_affine(2 * block + group, 4.0)
    }

    #[inline(always)]
    fn integer_scales<S: Simd>(chunk: Chunk<S>, block: usize) -> IntegerScales<S> {
        IntegerScales::centred(chunk.s, chunk.byte_pair(2, block), 4, chunk.half(0))
    }
}

pub struct Tq2;

impl Quants for Tq2 {
    type Open = Open<4, 1>;

    const LAYOUT: Layout = Layout::recoded(DType::TQ2_0.block_bytes(), 2, |block, out| {
        out[..2].copy_from_slice(&block[64..]);
        two_bits_by_block(block, &mut out[2..]);
    });
    const BITS: usize = DType::TQ2_0.bits();
    const STREAM_BYTES: usize = DType::TQ2_0.bytes(BLOCK * LANES);
    const HAS_TILES: bool = false;

    #[inline(always)]
    fn quants<S: Simd>(chunk: Chunk<S>, _: &Codes<S>, block: usize, step: usize) -> S::I {
        two_bits(chunk, 2, block, step)
    }

    #[inline(always)]
    fn affine<S: Simd>(chunk: Chunk<S>, _: usize, _: usize) -> (S::F, S::F) {
        ternary_affine(chunk)
    }
}

pub struct Tq1;

impl Quants for Tq1 {
    type Open = Open<4, 1>;

    const LAYOUT: Layout = Layout::recoded(DType::TQ1_0.block_bytes(), 2, |block, out| {
        out[..2].copy_from_slice(&block[52..]);
        out[2..].copy_from_slice(&block[..52]);
    });
    const BITS: usize = DType::TQ1_0.bits();
    const SUPER_BLOCKS: bool = true;
    const LEAD_BYTES: usize = 448;
    const STREAM_BYTES: usize = DType::TQ1_0.bytes(BLOCK * LANES);
    const HAS_TILES: bool = false;

    #[inline(always)]
    fn quants<S: Simd>(chunk: Chunk<S>, _: &Codes<S>, block: usize, step: usize) -> S::I {
        let (word, digit) = match block {
            0..5 => (step, block),
            7.. if step >= 4 => (12, step - 4),
            _ => (8 + step % 4, 2 * (block - 5) + step / 4),
        };
        chunk.s.trits(chunk.field(2 + 4 * word), [1, 3, 9, 27, 81][digit])
    }

    #[inline(always)]
    fn affine<S: Simd>(chunk: Chunk<S>, _: usize, _: usize) -> (S::F, S::F) {
        ternary_affine(chunk)
    }
}
