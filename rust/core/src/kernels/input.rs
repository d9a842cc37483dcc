//! Activations in the forms that tiles read, converted once for all matrices that take them.

use bytemuck::{Pod, Zeroable};

use super::codes::{BLOCK, BLOCKS, STEPS};
use super::isa::{Isa, Simd, with_simd};
use super::tile::DEPTH;
use crate::memory::{Disjoint, grown};
use crate::pool::Pool;
use crate::weights::{DType, ROUNDER};

/// Up to this many tokens a product is bound by memory, and bf16 weights take the input unrounded on every CPU.
pub const FEW_TOKENS: usize = 16;
/// The tokens that one task converts.
const TASK_TOKENS: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct FloatChunk(pub [f32; DEPTH]);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Bf16Chunk(pub [u16; DEPTH]);

/// Blocks of 32 values from -127 to 127, each with a scale of its own.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct ByteChunk {
    pub bytes: [[u32; STEPS]; BLOCKS],
    pub scales: [f32; BLOCKS],
    /// The sum of each block, and of each half of it, as rounded. A weight's offset multiplies them.
    pub sums: [f32; BLOCKS],
    pub half_sums: [[f32; 2]; BLOCKS],
    /// -128 times the sum of each block's bytes, which undoes making signed codes unsigned.
    pub unsigning: [i32; BLOCKS],
    padding: [u32; BLOCKS],
}

trait Form: Pod + Send {
    /// Takes up to [`DEPTH`] values, and pads them with zeros as far as a tile reads.
    fn fill(&mut self, values: &[f32]);
}

impl Form for FloatChunk {
    #[inline(always)]
    fn fill(&mut self, values: &[f32]) {
        self.0[..values.len()].copy_from_slice(values);
        self.0[values.len()..values.len().next_multiple_of(2)].fill(0.0);
    }
}

impl Form for Bf16Chunk {
    #[inline(always)]
    fn fill(&mut self, values: &[f32]) {
        for (out, value) in self.0.iter_mut().zip(values) {
            let bits = value.to_bits();
            let to_nearest_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
            *out = (if value.is_nan() { f32::NAN.to_bits() } else { to_nearest_even } >> 16) as u16;
        }
        self.0[values.len()..values.len().next_multiple_of(2)].fill(0);
    }
}

impl Form for ByteChunk {
    #[inline(always)]
    fn fill(&mut self, values: &[f32]) {
        let blocks = values.as_chunks::<BLOCK>().0;
        let mut largest = [0.0; BLOCKS];
        for (largest, values) in largest.iter_mut().zip(blocks) {
            // As integers, magnitudes keep their order, vectorise, and let a NaN through.
            let mut bits = 0;
            for value in values {
                bits = bits.max(value.abs().to_bits());
            }
            *largest = f32::from_bits(bits);
        }
        let mut per_unit = [0.0; BLOCKS];
        for block in 0..BLOCKS {
            self.scales[block] = largest[block] / 127.0;
            per_unit[block] = if largest[block] > 1e-30 { 127.0 / largest[block] } else { 0.0 };
        }
        for (block, values) in blocks.iter().enumerate().take(BLOCKS) {
            let mut rounded = [0i32; BLOCK];
            for i in 0..BLOCK {
                let value = (values[i] * per_unit[block] + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
                rounded[i] = value.clamp(-128, 127);
            }
            let (mut bytes, mut sums) = ([0i8; BLOCK], [0; 2]);
            for i in 0..BLOCK {
                bytes[i] = rounded[i] as i8;
                sums[i / 16] += rounded[i];
            }
            let scale = self.scales[block];
            self.bytes[block] = bytemuck::cast(bytes);
            self.unsigning[block] = -128 * (sums[0] + sums[1]);
            self.sums[block] = scale * (sums[0] + sums[1]) as f32;
            self.half_sums[block] = [scale * sums[0] as f32, scale * sums[1] as f32];
        }
    }
}

/// Which form a matrix reads.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Needs {
    Floats,
    Bf16,
    Bytes,
}

impl Needs {
    pub fn of(isa: Isa, dtype: DType, tokens: usize) -> Self {
        match dtype {
            DType::BF16 if tokens > FEW_TOKENS && isa.has_bf16_dot() => Self::Bf16,
            _ if dtype.is_quantized() => Self::Bytes,
            _ => Self::Floats,
        }
    }
}

/// Each form is laid out as `[chunk][token]`, so all that one tile call reads lies together.
#[derive(Default)]
pub struct Input {
    pub(super) tokens: usize,
    pub(super) cols: usize,
    pub(super) ready: [bool; 3],
    pub(super) floats: Vec<FloatChunk>,
    pub(super) bf16: Vec<Bf16Chunk>,
    pub(super) bytes: Vec<ByteChunk>,
}

impl Input {
    /// Converts `rows` of `cols` values for matrices of the given types.
    pub fn set(&mut self, isa: Isa, pool: &Pool, rows: &[f32], cols: usize, dtypes: impl Iterator<Item = DType>) {
        (self.tokens, self.cols, self.ready) = (rows.len() / cols, cols, [false; 3]);
        for dtype in dtypes {
            let needs = Needs::of(isa, dtype, self.tokens);
            if !std::mem::replace(&mut self.ready[needs as usize], true) {
                match needs {
                    Needs::Floats => convert(isa, pool, rows, cols, &mut self.floats),
                    Needs::Bf16 => convert(isa, pool, rows, cols, &mut self.bf16),
                    Needs::Bytes => convert(isa, pool, rows, cols, &mut self.bytes),
                }
            }
        }
    }
}

fn convert<F: Form>(isa: Isa, pool: &Pool, rows: &[f32], cols: usize, out: &mut Vec<F>) {
    let tokens = rows.len() / cols;
    let out = Disjoint::new(grown(out, tokens * cols.div_ceil(DEPTH)));
    pool.run(tokens.div_ceil(TASK_TOKENS), |task| {
        with_simd!(isa, |_s| {
            for token in task * TASK_TOKENS..tokens.min((task + 1) * TASK_TOKENS) {
                for (chunk, values) in rows[token * cols..][..cols].chunks(DEPTH).enumerate() {
                    let index = chunk * tokens + token;
                    // SAFETY: a token belongs to one task.
                    let out = unsafe { out.part(index..index + 1) };
                    out[0].fill(values);
                }
            }
        })
    });
}
