//! Softmax attention of a few query rows over pages of f16 keys and values, as two products on the matmul's tiles.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::float_tile::{F16, FloatTile};
use super::input::FloatChunk;
use super::isa::{Isa, LANES, Simd, with_simd};
use super::tile::{DEPTH, NOTHING_UPCOMING, Product, multiply};
use super::vector::{across, exp, scale_by};
use crate::memory::grown;

/// The positions in a page.
pub const PAGE: usize = 128;
/// The most keys whose scores are held at once. The softmax is rescaled between spans.
const SPAN: usize = DEPTH;
const MEMORY_PAGE_HALVES: usize = 4096 / size_of::<f16>();

/// Two steps of a panel, which keeps a page on cache lines.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f16; 2 * LANES]);

/// The keys and values of [`PAGE`] positions. For each head it holds two f16 matrices in panels: the keys, with
/// positions as lanes, then the values, with channels as lanes.
#[derive(Clone)]
pub struct Page {
    head_dim: usize,
    lines: Box<[Line]>,
}

fn head_halves(head_dim: usize) -> usize {
    PAGE * (head_dim + head_dim.next_multiple_of(LANES))
}

impl Page {
    /// `head_dim` must be even.
    pub fn new(heads: usize, head_dim: usize) -> Self {
        assert!(head_dim.is_multiple_of(2));
        Self { head_dim, lines: vec![Line::zeroed(); heads * head_halves(head_dim) / (2 * LANES)].into() }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.lines)
    }

    /// Stores one position's keys and values, for all heads.
    pub fn write(&mut self, slot: usize, keys: &[f32], values: &[f32]) {
        let dim = self.head_dim;
        let heads =
            bytemuck::cast_slice_mut::<_, [f16; LANES]>(&mut self.lines).chunks_exact_mut(head_halves(dim) / LANES);
        let mut halves = [f16::ZERO; DEPTH];
        for ((head, key), value) in heads.zip(keys.chunks_exact(dim)).zip(values.chunks_exact(dim)) {
            let (key_panels, value_panels) = head.split_at_mut(PAGE / LANES * dim);
            for (out, key) in key_panels[slot / LANES * dim..][..dim].chunks_mut(DEPTH).zip(key.chunks(DEPTH)) {
                halves[..key.len()].convert_from_f32_slice(key);
                out.iter_mut().zip(&halves).for_each(|(out, half)| out[slot % LANES] = *half);
            }
            for (panel, value) in value_panels.chunks_exact_mut(PAGE).zip(value.chunks(LANES)) {
                panel[slot][..value.len()].convert_from_f32_slice(value);
            }
        }
    }

    /// One head's key matrix and value matrix.
    fn head(&self, head: usize) -> (&[f16], &[f16]) {
        let halves = head_halves(self.head_dim);
        bytemuck::cast_slice(&self.lines)[head * halves..][..halves].split_at(PAGE * self.head_dim)
    }
}

/// Query rows that share a KV head, with their softmax so far.
#[derive(Default)]
pub struct Rows {
    head_dim: usize,
    /// The positions that each row may see.
    visible: Vec<Range<usize>>,
    /// `[chunk][row]`
    queries: Vec<FloatChunk>,
    scores: Vec<FloatChunk>,
    /// The sum of each row's values, weighted by `exp(score - largest)`.
    weighted: Vec<FloatChunk>,
    largest: Vec<f32>,
    totals: Vec<f32>,
}

/// What one row has gathered from the keys that it has seen.
pub struct Gathered<'a> {
    pub largest: f32,
    pub total: f32,
    pub weighted: &'a [f32],
}

impl Rows {
    /// Starts again with each row's query and visible positions.
    pub fn start<'a>(
        &mut self,
        head_dim: usize,
        scale: f32,
        rows: impl ExactSizeIterator<Item = (&'a [f32], Range<usize>)>,
    ) {
        let (count, chunks) = (rows.len(), head_dim.div_ceil(DEPTH));
        self.head_dim = head_dim;
        self.visible.clear();
        let queries = grown(&mut self.queries, chunks * count);
        for (row, (query, visible)) in rows.enumerate() {
            self.visible.push(visible);
            for (chunk, query) in query.chunks(DEPTH).enumerate() {
                queries[chunk * count + row].0.iter_mut().zip(query).for_each(|(out, value)| *out = value * scale);
            }
        }
        assert_eq!(self.visible.len(), count);
        grown(&mut self.scores, count);
        let stride = self.weighted_stride();
        bytemuck::cast_slice_mut(grown(&mut self.weighted, (count * stride).div_ceil(DEPTH))).fill(0.0f32);
        grown(&mut self.largest, count).fill(f32::NEG_INFINITY);
        grown(&mut self.totals, count).fill(0.0);
    }

    fn weighted_stride(&self) -> usize {
        self.head_dim.next_multiple_of(LANES)
    }

    pub fn gathered(&self, row: usize) -> Gathered<'_> {
        let weighted = &bytemuck::cast_slice(&self.weighted)[row * self.weighted_stride()..][..self.head_dim];
        Gathered { largest: self.largest[row], total: self.totals[row], weighted }
    }

    /// Takes in the `keys` that each row may see. `page(n)` holds the positions from `n * PAGE` on, up to `end`.
    ///
    /// Spans are cut at fixed positions, and a key that a row does not see adds an exact zero. So a row's result does
    /// not depend on the rows beside it.
    pub fn attend<'a>(
        &mut self,
        isa: Isa,
        head: usize,
        keys: Range<usize>,
        end: usize,
        page: impl Fn(usize) -> &'a Page,
    ) {
        let keys = keys.start / LANES * LANES..keys.end.next_multiple_of(LANES);
        for span in pieces(keys, SPAN) {
            with_simd!(isa, |s| self.attend_span(s, head, span.clone(), end, &page));
        }
    }

    #[inline(always)]
    fn attend_span<'a, S: Simd>(
        &mut self,
        s: S,
        head: usize,
        span: Range<usize>,
        end: usize,
        page: &impl Fn(usize) -> &'a Page,
    ) {
        let (dim, rows) = (self.head_dim, self.visible.len());
        let matrices = |position: usize| {
            let page = page(position / PAGE);
            assert_eq!(page.head_dim, dim);
            page.head(head)
        };
        // Pages lie anywhere, so each product prefetches the matrix that the next one reads: the span's keys, then
        // its values, then the keys that follow.
        let after_keys =
            |position: usize| if position < span.end { matrices(position).0 } else { matrices(span.start).1 };
        let after_values = |position: usize| {
            if position < span.end { matrices(position).1 } else { matrices(position.min(end - 1)).0 }
        };
        // A stream stalls wherever it enters memory whose address is not yet translated. This starts those look-ups
        // side by side, for this span and the next.
        for part in pieces(span.start..end.min(span.end + span.len()), PAGE) {
            let (keys, values) = matrices(part.start);
            keys.iter()
                .chain(values)
                .step_by(MEMORY_PAGE_HALVES)
                .for_each(|half| s.prefetch((&raw const *half).cast()));
        }
        for scores in &mut self.scores[..rows] {
            scores.0[..span.len()].fill(0.0);
        }
        for part in pieces(span.clone(), PAGE) {
            let keys = &matrices(part.start).0[part.start % PAGE * dim..];
            for chunk in 0..dim.div_ceil(DEPTH) {
                let product = Product {
                    weights: keys[chunk * DEPTH * LANES..].as_ptr().cast(),
                    ahead: after_keys(part.end)[chunk * DEPTH * LANES..].as_ptr().cast(),
                    panel_stride: dim * LANES * size_of::<f16>(),
                    panels: part.len() / LANES,
                    input: self.queries[chunk * rows..].as_ptr().cast(),
                    tokens: rows,
                    out: self.scores.as_mut_ptr().cast::<f32>().wrapping_add(part.start - span.start),
                    out_stride: SPAN,
                    depth: DEPTH.min(dim - chunk * DEPTH),
                    upcoming: NOTHING_UPCOMING,
                };
                // SAFETY: the part is whole panels of one page and lies in the span, and `start` sized the rows.
                unsafe { multiply::<S, FloatTile<F16>>(s, &product) };
            }
        }
        for row in 0..rows {
            self.weigh(s, row, &span);
        }
        for part in pieces(span.clone(), PAGE) {
            let product = Product {
                weights: matrices(part.start).1[part.start % PAGE * LANES..].as_ptr().cast(),
                ahead: after_values(part.end).as_ptr().cast(),
                panel_stride: PAGE * LANES * size_of::<f16>(),
                panels: dim.div_ceil(LANES),
                input: self.scores.as_ptr().cast::<f32>().wrapping_add(part.start - span.start).cast(),
                tokens: rows,
                out_stride: self.weighted_stride(),
                out: self.weighted.as_mut_ptr().cast(),
                depth: part.len(),
                upcoming: NOTHING_UPCOMING,
            };
            // SAFETY: as above, and both the page and the weighted sums are padded to whole panels.
            unsafe { multiply::<S, FloatTile<F16>>(s, &product) };
        }
    }

    /// Turns a row's scores into weights, and rescales what it has gathered to its new largest score.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, s: S, row: usize, span: &Range<usize>) {
        let within = |position: usize| position.clamp(span.start, span.end) - span.start;
        let (first, end) = (within(self.visible[row].start), within(self.visible[row].end));
        let scores = &mut self.scores[row].0[..span.len()];
        if first >= end {
            return scores.fill(0.0);
        }
        let hide = |scores: &mut [f32], with: f32| {
            scores[..first].fill(with);
            scores[end..].fill(with);
        };
        hide(scores, f32::NEG_INFINITY);
        let mut largest = s.splat(self.largest[row]);
        for vector in scores.as_chunks().0 {
            largest = s.max(largest, s.load(vector));
        }
        let largest = across(s.lanes(largest), |a, b| if a > b { a } else { b });
        for vector in scores.as_chunks_mut().0 {
            *vector = s.lanes(exp(s, s.add(s.load(vector), s.splat(-largest))));
        }
        hide(scores, 0.0);
        let mut total = s.splat(0.0);
        for vector in scores.as_chunks().0 {
            total = s.add(total, s.load(vector));
        }
        if self.totals[row] > 0.0 && largest > self.largest[row] {
            let (factor, stride) = ((self.largest[row] - largest).max(-60.0).exp(), self.weighted_stride());
            scale_by(&mut bytemuck::cast_slice_mut(&mut self.weighted)[row * stride..][..stride], factor);
            self.totals[row] *= factor;
        }
        self.largest[row] = largest;
        self.totals[row] += across(s.lanes(total), |a, b| a + b);
    }
}

/// Cuts `range` at the multiples of `size`.
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    (range.start / size..range.end.div_ceil(size))
        .map(move |n| range.start.max(n * size)..range.end.min((n + 1) * size))
}
