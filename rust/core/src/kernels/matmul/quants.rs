//! Reads each quantised type from its panel layout, as `value = scale * quant + offset`.
//!
//! A panel's block is the 16 rows' ggml blocks, with 5 and 6 bits made dense, and each field transposed. So the field at byte `n` of a row's block
//! is the vector at byte `16 * n`. A lane then holds four neighbouring quants of its row, as a dot instruction wants.

use bytemuck::{Pod, Zeroable};

use super::dense_quants;
use super::open_quants::Open;
use super::tile::DEPTH;
use crate::kernels::isa::{LANES, Simd};
use crate::weights::DType;

/// The values that share a scale of the input.
pub const BLOCK: usize = 32;
/// A step is four values, so a block has eight.
pub const STEPS: usize = BLOCK / 4;
pub const BLOCKS: usize = DEPTH / BLOCK;

/// Up to [`DEPTH`] values of each of a panel's rows. Methods read where the layout says, without checks.
#[derive(Clone, Copy)]
pub struct Chunk<S> {
    pub s: S,
    start: *const u8,
}

impl<S: Simd> Chunk<S> {
    /// # Safety
    /// `start` must point to all blocks that will be asked for, in the layout of the [`Quants`] that reads them.
    #[inline(always)]
    pub unsafe fn new(s: S, start: *const u8) -> Self {
        Self { s, start }
    }

    #[inline(always)]
    pub fn field<T: Pod>(self, row_byte: usize) -> T {
        // SAFETY: `new`'s caller vouches for the blocks, and the readers below stay inside them.
        unsafe { self.start.add(row_byte * LANES).cast::<T>().read_unaligned() }
    }

    #[inline(always)]
    pub fn half(self, row_byte: usize) -> S::F {
        self.s.widen_f16(&self.field(row_byte))
    }

    /// For a block that starts with a half and a signed byte for each group, and whose quants are `middle` too large.
    #[inline(always)]
    pub fn centred_affine(self, group: usize, middle: f32) -> (S::F, S::F) {
        let s = self.s;
        let on_top = s.shl(self.field(2 + group / 4 * 4), 24 - group as u32 % 4 * 8);
        let scale = s.mul(self.half(0), s.to_float(s.shr_signed(on_top, 24)));
        (scale, s.mul(scale, s.splat(-middle)))
    }

    /// A field of 8 or 16 bits, as words.
    #[inline(always)]
    pub fn narrow<T: Pod + Into<u32>>(self, row_byte: usize) -> S::I {
        let (field, mut words) = (self.field::<[T; LANES]>(row_byte), [0u32; LANES]);
        for lane in 0..LANES {
            words[lane] = field[lane].into();
        }
        bytemuck::cast(words)
    }

    /// The bits of `mask` in each byte of a word, after it moved down by `down` bits.
    #[inline(always)]
    pub fn bits(self, row_byte: usize, down: usize, mask: u32) -> S::I {
        self.s.and(self.s.shr(self.field(row_byte), down as u32), self.s.splat_bits(mask))
    }

    /// A block's two, of the signed bytes from `row_byte` on, in the halves of a lane.
    #[inline(always)]
    pub fn byte_pair(self, row_byte: usize, block: usize) -> S::I {
        self.s.widen_to_halves(self.s.shr(self.field(row_byte + block / 2 * 4), block as u32 % 2 * 16))
    }

    /// A step of the [dense](super::dense_quants) block that starts at `row_byte`.
    #[inline(always)]
    fn dense(self, bits: usize, row_byte: usize, step: usize) -> S::I {
        let (s, mut quants) = (self.s, self.s.splat_bits(0));
        for &(word, down) in dense_quants::terms(bits, step) {
            quants = s.xor(quants, s.shr(self.field(row_byte + 4 * word), down));
        }
        s.and(quants, s.splat_bits(dense_quants::mask(bits)))
    }
}

pub const NIBBLES: u32 = 0x0f0f_0f0f;

/// A block's indices into a grid, two to a lane. Other types have none.
pub type Indices<S> = [<S as Simd>::I; STEPS / 2];

/// What a half of a block's indices stand for: 16 nibbles.
pub type Codes<S> = [<S as Simd>::I; 2];

/// Writes one of ggml's blocks, the first argument, as a panel's row holds it. The output starts as zeros.
pub type Recoder = fn(&[u8], &mut [u8]);

/// How one of ggml's blocks lies in a row of a panel.
#[derive(Clone, Copy)]
pub struct Layout {
    pub bytes: usize,
    /// The bytes at its start that are fields of 16 bits, or the one that is a field of 8. All others are read in words.
    pub head_bytes: usize,
    pub recoder: Option<Recoder>,
}

impl Layout {
    /// The block has its stored size, and can be turned back into the stored one.
    pub const fn stored(dtype: DType, head_bytes: usize) -> Self {
        Self { bytes: dtype.block_bytes(), head_bytes, recoder: None }
    }

    pub const fn recoded(bytes: usize, head_bytes: usize, recoder: Recoder) -> Self {
        Self { bytes, head_bytes, recoder: Some(recoder) }
    }

    pub fn of(dtype: DType) -> Self {
        if dtype.is_quantized() { with_quants!(dtype, |C| C::LAYOUT) } else { Self::stored(dtype, 0) }
    }
}

/// A block's two scales and two offsets as integers, which multiply units that are floats.
///
/// Narrow sums are widened by a multiplication, which can apply the scales for nothing. The block then goes to floats once.
#[derive(Clone, Copy)]
pub struct IntegerScales<S: Simd> {
    /// By group, each in both halves of a lane.
    pub scales: [S::I; 2],
    /// A group's in each half.
    pub offsets: S::I,
    /// Of the scales, and of the offsets if they have their own.
    pub units: [S::F; 2],
}

impl<S: Simd> IntegerScales<S> {
    /// For quants that are `bias` too high.
    #[inline(always)]
    pub fn centred(s: S, scales: S::I, bias: i16, unit: S::F) -> Self {
        Self { scales: s.repeat_halves(scales), offsets: s.mul_halves(scales, -bias), units: [unit; 2] }
    }
}

pub const fn has_integer_scales<S: Simd, C: Quants>() -> bool {
    C::UNITS > 0 && S::NARROW_SUMS
}

pub trait Quants {
    /// The same quants, [unpacked](super::open_quants::unpack).
    type Open: Quants;

    const LAYOUT: Layout;
    /// The width of a quant. Quants of 8 bits have no offset, and are 128 too high where the CPU has no signed dot product.
    const BITS: usize;
    /// The scales in a block: 1 or 2.
    const GROUPS: usize = 1;
    /// The units of its [`IntegerScales`]: 1 or 2, or 0 if it has none.
    const UNITS: usize = 0;
    /// Blocks differ in layout, so they read faster as constants.
    const SUPER_BLOCKS: bool = false;
    /// How far a block's reads can lie beyond its share of the chunk. The prefetch must lead by that much more.
    const LEAD_BYTES: usize = 0;
    /// What a block of a panel takes, on average, or 0 for scratch that needs no prefetch.
    const STREAM_BYTES: usize;
    /// There are tiles of 2 to 16 tokens that read it in place. They take most of a type's compile time, so rarer types
    /// go through the open form instead, as do those that are slow to unpack.
    const HAS_TILES: bool = true;
    /// Its quants are looked up, by indices that are best made well before.
    const HAS_INDICES: bool = false;

    #[inline(always)]
    fn write_indices<S: Simd>(_chunk: Chunk<S>, _block: usize, _out: &mut Indices<S>) {}

    /// # Safety
    /// The indices must be zeros, or what [`Self::write_indices`] wrote.
    #[inline(always)]
    unsafe fn codes<S: Simd>(chunk: Chunk<S>, _: &Indices<S>, _block: usize, _half: usize) -> Codes<S> {
        [chunk.s.splat_bits(0); 2]
    }

    fn quants<S: Simd>(chunk: Chunk<S>, codes: &Codes<S>, block: usize, step: usize) -> S::I;
    /// Scale and offset.
    fn affine<S: Simd>(chunk: Chunk<S>, block: usize, group: usize) -> (S::F, S::F);

    fn integer_scales<S: Simd>(_chunk: Chunk<S>, _block: usize) -> IntegerScales<S> {
        unreachable!("UNITS is 0")
    }
}

/// Reads a block's steps, which must be asked for in order.
pub struct Steps<'a, S: Simd> {
    indices: &'a Indices<S>,
    codes: Codes<S>,
}

impl<'a, S: Simd> Steps<'a, S> {
    /// # Safety
    /// The indices must be zeros, or written by the [`Quants`] that will be read.
    #[inline(always)]
    pub unsafe fn new(indices: &'a Indices<S>) -> Self {
        Self { indices, codes: Zeroable::zeroed() }
    }

    #[inline(always)]
    pub fn quants<C: Quants>(&mut self, chunk: Chunk<S>, block: usize, step: usize) -> S::I {
        if C::HAS_INDICES && step.is_multiple_of(STEPS / 2) {
            // SAFETY: the promise of `new`'s caller.
            self.codes = unsafe { C::codes(chunk, self.indices, block, step / (STEPS / 2)) };
        }
        C::quants(chunk, &self.codes, block, step)
    }
}

/// Those of a whole chunk.
#[inline(always)]
pub fn write_indices<S: Simd, C: Quants>(chunk: Chunk<S>, out: &mut [Indices<S>; BLOCKS]) {
    if C::HAS_INDICES {
        eight_times(
            #[inline(always)]
            |block| C::write_indices(chunk, block, &mut out[block]),
        );
    }
}

/// Calls `step` with 0 to 7 as constants, which the compiler would not always make of a loop.
#[inline(always)]
pub fn eight_times(mut step: impl FnMut(usize)) {
    macro_rules! steps {
        ($($index:literal)*) => { $(step($index);)* };
    }
    steps!(0 1 2 3 4 5 6 7);
}

pub struct Q8_0;
/// Q4_0, Q4_1, Q5_0 and Q5_1.
pub struct Small<const BITS: usize, const MIN: bool>;
/// Q4_K and Q5_K.
pub struct AffineK<const BITS: usize>;
pub struct Q6K;

/// Evaluates `$body` with `$quants` as the layout of a quantised type.
macro_rules! with_quants {
    ($dtype:expr, |$quants:ident| $body:expr) => {
        with_quants!($dtype, $quants, $body, Q8_0: Q8_0, Q4_0: Small<4, false>, Q4_1: Small<4, true>, Q5_0: Small<5, false>,
            Q5_1: Small<5, true>, Q4_K: AffineK<4>, Q5_K: AffineK<5>, Q6_K: Q6K, Q2_K: Q2K, Q3_K: Q3K,
            TQ2_0: Tq2, TQ1_0: Tq1, MXFP4: Mxfp4, NVFP4: Nvfp4, IQ4_NL: Iq4Nl, IQ4_XS: Iq4Xs, IQ3_S: Gridded<Iq3S>,
            IQ3_XXS: Gridded<Iq3Xxs>, IQ2_S: Gridded<Iq2S>, IQ2_XS: Gridded<Iq2Xs>, IQ2_XXS: Gridded<Iq2Xxs>,
            IQ1_M: Gridded<Iq1M>, IQ1_S: Gridded<Iq1S>)
    };
    ($dtype:expr, $quants:ident, $body:expr, $($name:ident: $layout:ty),*) => {{
        use $crate::kernels::matmul::grid_quants::Gridded;
        use $crate::kernels::matmul::low_bit_quants::{Q2K, Q3K, Tq1, Tq2};
        use $crate::kernels::matmul::quants::{AffineK, Q6K, Q8_0, Small};
        use $crate::kernels::matmul::table_quants::{Iq4Nl, Iq4Xs, Mxfp4, Nvfp4};
        use $crate::weights::grids::{Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs};
        match $dtype {
            $($crate::weights::DType::$name => {
                type $quants = $layout;
                $body
            })*
            other => unreachable!("{other:?} is not quantised"),
        }
    }};
}
pub(super) use with_quants;

impl Quants for Q8_0 {
    type Open = Open<8, 1>;

    const LAYOUT: Layout = Layout::stored(DType::Q8_0, 2);
    const BITS: usize = 8;
    const STREAM_BYTES: usize = DType::Q8_0.bytes(BLOCK * LANES);

    #[inline(always)]
    fn quants<S: Simd>(chunk: Chunk<S>, _: &Codes<S>, block: usize, step: usize) -> S::I {
        let quants = chunk.field(block * DType::Q8_0.block_bytes() + 2 + 4 * step);
        if S::SIGNED_DOT { quants } else { chunk.s.xor(quants, chunk.s.splat_bits(0x8080_8080)) }
    }

    #[inline(always)]
    fn affine<S: Simd>(chunk: Chunk<S>, block: usize, _: usize) -> (S::F, S::F) {
        (chunk.half(block * DType::Q8_0.block_bytes()), S::F::zeroed())
    }
}

impl<const BITS: usize, const MIN: bool> Small<BITS, MIN> {
    const HALVES_BYTES: usize = if MIN { 4 } else { 2 };
    const BYTES: usize = Self::HALVES_BYTES + 4 * BITS;
}

impl<const BITS: usize, const MIN: bool> Quants for Small<BITS, MIN> {
    type Open = Open<BITS, 1>;

    const LAYOUT: Layout = Layout { bytes: Self::BYTES, head_bytes: Self::HALVES_BYTES, recoder: None };
    const BITS: usize = BITS;
    const STREAM_BYTES: usize = Self::BYTES * LANES;

    #[inline(always)]
    fn quants<S: Simd>(chunk: Chunk<S>, _: &Codes<S>, block: usize, step: usize) -> S::I {
        let start = block * Self::BYTES + Self::HALVES_BYTES;
        if BITS == 5 { chunk.dense(5, start, step) } else { chunk.bits(start + step % 4 * 4, step / 4 * 4, NIBBLES) }
    }

    #[inline(always)]
    fn affine<S: Simd>(chunk: Chunk<S>, block: usize, _: usize) -> (S::F, S::F) {
        let (s, scale) = (chunk.s, chunk.half(block * Self::BYTES));
        let middle = (1 << (BITS - 1)) as f32;
        (scale, if MIN { chunk.half(block * Self::BYTES + 2) } else { s.mul(scale, s.splat(-middle)) })
    }
}

impl<const BITS: usize> Quants for AffineK<BITS> {
    type Open = Open<BITS, 1>;

    const LAYOUT: Layout = Layout::stored(if BITS == 5 { DType::Q5_K } else { DType::Q4_K }, 4);
    const BITS: usize = BITS;
    const SUPER_BLOCKS: bool = true;
    const LEAD_BYTES: usize = if BITS == 5 { 256 } else { 448 };
    const STREAM_BYTES: usize = (2 + 4 * BITS) * LANES;

    #[inline(always)]
    fn quants<S: Simd>(chunk: Chunk<S>, _: &Codes<S>, block: usize, step: usize) -> S::I {
        match BITS {
            5 => chunk.dense(5, 16 + 20 * block, step),
            _ => chunk.bits(16 + block / 2 * 32 + 4 * step, block % 2 * 4, NIBBLES),
        }
    }

    #[inline(always)]
    fn affine<S: Simd>(chunk: Chunk<S>, block: usize, _: usize) -> (S::F, S::F) {
        let (s, byte) = (chunk.s, block % 4 * 8);
        let (scale, min) = match block {
            0..4 => (chunk.bits(4, byte, 63), chunk.bits(8, byte, 63)),
            _ => (
                s.xor(chunk.bits(12, byte, 15), chunk.bits(4, byte + 2, 48)),
                s.xor(chunk.bits(12, byte + 4, 15), chunk.bits(8, byte + 2, 48)),
            ),
        };
        (s.mul(chunk.half(0), s.to_float(scale)), s.mul(s.mul(chunk.half(2), s.splat(-1.0)), s.to_float(min)))
    }
}

impl Quants for Q6K {
    type Open = Open<6, 2, 1>;

    const LAYOUT: Layout = Layout::stored(DType::Q6_K, 2);
    const BITS: usize = 6;
    const GROUPS: usize = 2;
    const UNITS: usize = 1;
    const SUPER_BLOCKS: bool = true;
    const LEAD_BYTES: usize = 256;
    const STREAM_BYTES: usize = DType::Q6_K.block_bytes() * LANES / BLOCKS;

    #[inline(always)]
    fn quants<S: Simd>(chunk: Chunk<S>, _: &Codes<S>, block: usize, step: usize) -> S::I {
        chunk.dense(6, 18 + 24 * block, step)
    }

    #[inline(always)]
    fn affine<S: Simd>(chunk: Chunk<S>, block: usize, group: usize) -> (S::F, S::F) {
        chunk.centred_affine(2 * block + group, 32.0)
    }

    #[inline(always)]
    fn integer_scales<S: Simd>(chunk: Chunk<S>, block: usize) -> IntegerScales<S> {
        IntegerScales::centred(chunk.s, chunk.byte_pair(2, block), 32, chunk.half(0))
    }
}
