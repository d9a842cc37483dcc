//! A matrix times an [`Input`], one strip of panels at a time.

use std::cell::UnsafeCell;
use std::ptr::slice_from_raw_parts;

use bytemuck::{Pod, Zeroable};

use super::codes::{AffineK, BLOCK, BLOCKS, Chunk, Codes, Q6K, Q8_0, Small};
use super::float_tile::{Bf16, Bf16Tile, F16, F32, FloatTile, Floats, widen};
use super::input::{FEW_TOKENS, Input, Needs};
use super::integer_tile::IntegerTile;
use super::isa::{Isa, LANES, Simd, with_simd};
use super::matrix::Matrix;
use super::open_codes::{Open, OpenBlock, unpack};
use super::tile::{DEPTH, NOTHING_UPCOMING, PREFETCH_BYTES, Product, Tile, multiply};
use crate::cost::Kind;
use crate::weights::DType;

/// With few tokens, a thread reads this many distant streams, which memory serves faster than one.
const STREAMS: usize = 2;

/// With many tokens, a strip is four panels, which share each fetch of the input. A matrix of fewer rows than this
/// has strips of two, or threads would wait long for the last.
const WIDE_ROWS: usize = 4096;

/// One token's results for one panel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Sums(pub [f32; LANES]);

/// The panels that one task multiplies.
#[derive(Clone, Copy)]
pub struct Strip {
    first: usize,
    step: usize,
    count: usize,
}

impl Strip {
    pub fn panels(self) -> usize {
        self.count
    }

    /// The matrix row of each panel's first lane.
    pub fn first_rows(self) -> impl Iterator<Item = usize> {
        (0..self.count).map(move |panel| (self.first + panel * self.step) * LANES)
    }
}

/// Weights of one chunk in their open form: one panel of floats, or two of codes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Scratch([[OpenBlock; BLOCKS]; 2]);

thread_local! {
    static SCRATCH: Box<UnsafeCell<Scratch>> = Box::new(UnsafeCell::new(Scratch::zeroed()));
}

impl Matrix {
    fn strip_panels(&self, tokens: usize) -> usize {
        match tokens {
            ..=STREAMS => STREAMS,
            _ if tokens <= FEW_TOKENS => 1,
            _ if self.rows() < WIDE_ROWS => 2,
            _ => 4,
        }
    }

    /// The number of strips for that many tokens. Together they cover each row once.
    pub fn strips(&self, tokens: usize) -> usize {
        self.rows().div_ceil(LANES * self.strip_panels(tokens))
    }

    pub fn strip(&self, tokens: usize, index: usize) -> Strip {
        let (panels, strips, width) = (self.rows().div_ceil(LANES), self.strips(tokens), self.strip_panels(tokens));
        assert!(index < strips);
        match tokens {
            ..=FEW_TOKENS => Strip { first: index, step: strips, count: (panels - index).div_ceil(strips) },
            _ => Strip { first: index * width, step: 1, count: width.min(panels - index * width) },
        }
    }

    /// The instructions that [`Self::multiply`] uses for that many tokens.
    pub fn kind(&self, isa: Isa, tokens: usize) -> Kind {
        match Needs::of(isa, self.dtype(), tokens) {
            Needs::Floats => Kind::F32,
            Needs::Bf16 => Kind::Bf16,
            Needs::Bytes if self.dtype() == DType::Q8_0 => Kind::Int8,
            Needs::Bytes => Kind::Int6,
        }
    }

    /// Writes the products with the strip's rows, as `[token][panel]`.
    pub fn multiply(&self, isa: Isa, input: &Input, strip: Strip, out: &mut [Sums]) {
        let needs = Needs::of(isa, self.dtype(), input.tokens);
        assert!(input.ready[needs as usize] && input.cols == self.cols() && input.tokens * strip.count == out.len());
        assert!(strip.first_rows().all(|row| row < self.rows()));
        out.fill(Sums::zeroed());
        let work = Work {
            matrix: self,
            whole: Product {
                weights: self.data[strip.first * self.panel_bytes()..].as_ptr(),
                ahead: std::ptr::null(),
                ahead_bytes: self.dtype().bytes(DEPTH * LANES),
                panel_stride: strip.step * self.panel_bytes(),
                panels: strip.count,
                input: match needs {
                    Needs::Floats => input.floats.as_ptr().cast(),
                    Needs::Bf16 => input.bf16.as_ptr().cast(),
                    Needs::Bytes => input.bytes.as_ptr().cast(),
                },
                tokens: input.tokens,
                out: out.as_mut_ptr().cast(),
                out_stride: strip.count * LANES,
                depth: self.cols().next_multiple_of(2),
                upcoming: NOTHING_UPCOMING,
            },
        };
        // SAFETY: the checks above make the strip, the input and the sums fit the matrix, and `needs` names the form
        // that the type's tiles read.
        with_simd!(isa, |s| unsafe { work.run(s, needs) })
    }
}

/// A strip's product over the full depth. Its unsafe methods need `whole` to be valid in the layouts that they name.
struct Work<'a> {
    matrix: &'a Matrix,
    whole: Product,
}

impl Work<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, s: S, needs: Needs) {
        // SAFETY: each arm names its type's layout.
        unsafe {
            match self.matrix.dtype() {
                DType::BF16 if S::BF16_DOT && needs == Needs::Bf16 => self.direct::<S, Bf16Tile>(s),
                DType::BF16 => self.floats::<S, Bf16>(s),
                DType::F16 => self.floats::<S, F16>(s),
                DType::F32 => self.floats::<S, F32>(s),
                DType::Q8_0 => self.codes::<S, Q8_0, Open<8, 1>>(s),
                DType::Q4_0 => self.codes::<S, Small<4, false>, Open<4, 1>>(s),
                DType::Q4_1 => self.codes::<S, Small<4, true>, Open<4, 1>>(s),
                DType::Q5_0 => self.codes::<S, Small<5, false>, Open<5, 1>>(s),
                DType::Q5_1 => self.codes::<S, Small<5, true>, Open<5, 1>>(s),
                DType::Q4_K => self.codes::<S, AffineK<4>, Open<4, 1>>(s),
                DType::Q5_K => self.codes::<S, AffineK<5>, Open<5, 1>>(s),
                DType::Q6_K => self.codes::<S, Q6K, Open<6, 2>>(s),
            }
        }
    }

    /// Calls `visit` for each chunk of each run of `panels` panels, with the weights that follow as upcoming.
    #[inline(always)]
    fn for_each_part(&self, input_stride: usize, panels: usize, mut visit: impl FnMut(Product)) {
        let (whole, chunk_bytes) = (&self.whole, self.whole.ahead_bytes);
        // A few tokens read a strip from end to end, and the first of their tiles takes a whole chunk at once.
        let is_streamed = whole.tokens <= FEW_TOKENS;
        let lead = if is_streamed && whole.tokens > STREAMS { chunk_bytes } else { PREFETCH_BYTES };
        let weights = |chunk, panel| whole.weights.wrapping_add(panel * whole.panel_stride + chunk * chunk_bytes);
        for chunk in 0..whole.depth.div_ceil(DEPTH) {
            for panel in (0..whole.panels).step_by(panels) {
                let next =
                    if panel + panels < whole.panels { weights(chunk, panel + panels) } else { weights(chunk + 1, 0) };
                visit(Product {
                    weights: weights(chunk, panel),
                    ahead: weights(chunk, panel).wrapping_add(lead),
                    panels: panels.min(whole.panels - panel),
                    input: whole.input.wrapping_add(chunk * whole.tokens * input_stride),
                    out: whole.out.wrapping_add(panel * LANES),
                    depth: DEPTH.min(whole.depth - chunk * DEPTH),
                    upcoming: if is_streamed { NOTHING_UPCOMING } else { slice_from_raw_parts(next, chunk_bytes) },
                    ..*whole
                });
            }
        }
    }

    /// Tiles read the weights where they lie.
    #[inline(always)]
    unsafe fn direct<S: Simd, K: Tile<S>>(&self, s: S) {
        self.for_each_part(
            K::INPUT_STRIDE,
            STREAMS,
            #[inline(always)]
            // SAFETY: a part lies within the whole.
            |part| unsafe { multiply::<S, K>(s, &part) },
        );
    }

    #[inline(always)]
    unsafe fn floats<S: Simd, W: Floats>(&self, s: S) {
        // A tile of two panels spreads the widening over enough sums, and its scratch would not fit an L1 cache.
        if S::PAIRED_TOKENS >= S::FLOAT_TOKENS || self.whole.tokens <= FEW_TOKENS {
            // SAFETY: the caller's promise.
            return unsafe { self.direct::<S, FloatTile<W>>(s) };
        }
        let scratch = SCRATCH.with(|scratch| scratch.get());
        self.for_each_part(
            <FloatTile<W> as Tile<S>>::INPUT_STRIDE,
            1,
            #[inline(always)]
            // SAFETY: a part lies within the whole, and the scratch is this thread's own and takes all of it.
            |part| unsafe {
                widen::<S, W>(s, part.weights, &mut bytemuck::cast_slice_mut(&mut (*scratch).0)[..part.depth]);
                multiply::<S, FloatTile<F32<false>>>(s, &Product { weights: scratch.cast(), ..part });
            },
        );
    }

    #[inline(always)]
    unsafe fn codes<S: Simd, C: Codes, O: Codes>(&self, s: S) {
        // Unpacking into scratch first pays only when many tiles share it.
        if self.whole.tokens <= FEW_TOKENS {
            // SAFETY: the caller's promise.
            return unsafe { self.direct::<S, IntegerTile<C>>(s) };
        }
        let scratch = SCRATCH.with(|scratch| scratch.get()).cast::<[OpenBlock; BLOCKS]>();
        self.for_each_part(
            <IntegerTile<O> as Tile<S>>::INPUT_STRIDE,
            if S::PAIRED_TOKENS >= S::INTEGER_TOKENS { 2 } else { 1 },
            #[inline(always)]
            // SAFETY: a part lies within the whole, and the scratch is this thread's own and takes both its panels.
            |part| unsafe {
                for panel in 0..part.panels {
                    let chunk = Chunk::new(s, part.weights.add(panel * part.panel_stride));
                    unpack::<S, C>(s, chunk, &mut (&mut *scratch.add(panel))[..part.depth / BLOCK]);
                }
                let (weights, panel_stride) = (scratch.cast(), size_of::<[OpenBlock; BLOCKS]>());
                multiply::<S, IntegerTile<O>>(s, &Product { weights, panel_stride, ..part });
            },
        );
    }
}
