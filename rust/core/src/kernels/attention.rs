//! Softmax attention of a few query rows, over pages of f16 keys and values and over blocks of codes.

use std::ops::Range;

use half::f16;

use super::block::{Block, GROUP, Widened};
use super::isa::{Isa, LANES, Simd, with_simd};
use super::matmul::float_tile::{F16, FloatTile};
use super::matmul::input::FloatChunk;
use super::matmul::tile::{DEPTH, NOTHING_UPCOMING, Product, multiply};
use super::page::{PAGE, Page};
use super::vector::{across, exp, scalar_exp, scale_by};
use crate::memory::grown;

/// The most keys whose scores are held at once. The softmax is rescaled between spans.
const SPAN: usize = DEPTH;
const CHUNK_BYTES: usize = DEPTH * LANES * size_of::<f16>();
const MEMORY_PAGE_HALVES: usize = 4096 / size_of::<f16>();
/// A block is prefetched this many blocks before its turn.
const BLOCKS_AHEAD: usize = SPAN / GROUP;

/// Query rows that share a KV head, with their softmax so far.
#[derive(Default)]
pub struct Rows {
    head_dim: usize,
    /// The slots that each row may see.
    visible: Vec<Range<usize>>,
    /// `[chunk][row]`
    queries: Vec<FloatChunk>,
    scores: Vec<FloatChunk>,
    /// The sum of each row's values, weighted by `exp(score - largest)`.
    weighted: Vec<FloatChunk>,
    largest: Vec<f32>,
    totals: Vec<f32>,
    widened: Widened,
}

/// What one row has gathered from the keys that it has seen.
pub struct Gathered<'a> {
    pub largest: f32,
    pub total: f32,
    pub weighted: &'a [f32],
}

impl Rows {
    /// Starts again with each row's query and visible slots.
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
        self.widened.rows = count;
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

    /// Takes in the `keys` that each row may see. `page(n)` holds the slots from `n * PAGE` on, up to `end`.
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
        for span in spans(keys) {
            with_simd!(isa, |s| {
                let pages = Pages { page: &page, head, head_dim: self.head_dim, span: span.clone(), end };
                self.score(s, &pages);
                for row in 0..self.visible.len() {
                    self.weigh(s, row, self.within(row, &span), span.len());
                }
                self.gather(s, &pages);
            });
        }
    }

    /// Takes in a `range` of the `blocks`, all of which every row sees.
    pub fn attend_blocks(&mut self, isa: Isa, blocks: &[Block], range: Range<usize>) {
        let (rows, stride) = (self.visible.len(), self.weighted_stride());
        let ahead = |index: usize| &blocks[(index + BLOCKS_AHEAD).min(blocks.len() - 1)];
        for span in pieces(range, SPAN / GROUP) {
            with_simd!(isa, |s| {
                let (width, places) = (span.len() * GROUP, span.clone().zip((0..).step_by(GROUP)));
                self.clear_scores(width);
                for (index, place) in places.clone() {
                    let (block, scores) = (&blocks[index], &mut bytemuck::cast_slice_mut(&mut self.scores)[place..]);
                    block.score(s, ahead(index), bytemuck::cast_slice(&self.queries), scores, &mut self.widened);
                    for row in (0..rows).filter(|_| block.tokens() < GROUP) {
                        scores[row * SPAN..][block.tokens()..GROUP].fill(f32::NEG_INFINITY);
                    }
                }
                for row in 0..rows {
                    self.weigh(s, row, 0..width, width);
                }
                for (index, place) in places {
                    let weights = &bytemuck::cast_slice(&self.scores)[place..];
                    let sums = (bytemuck::cast_slice_mut(&mut self.weighted), stride);
                    blocks[index].gather(s, ahead(index), weights, sums, &mut self.widened);
                }
            });
        }
    }

    /// Adds to each slot of `sums` the share of every row's attention that it gets.
    pub fn add_attention<'a>(&mut self, isa: Isa, head: usize, sums: &mut [f32], page: impl Fn(usize) -> &'a Page) {
        let end = sums.len();
        // The first round finds each row's largest score and total. In the second, weighing changes neither.
        for is_known in [false, true] {
            for span in spans(0..end) {
                with_simd!(isa, |s| {
                    self.score(s, &Pages { page: &page, head, head_dim: self.head_dim, span: span.clone(), end });
                    for row in 0..self.visible.len() {
                        let total = self.totals[row];
                        self.weigh(s, row, self.within(row, &span), span.len());
                        if is_known {
                            self.totals[row] = total;
                            let (weights, share) = (&self.scores[row].0[..span.len()], 1.0 / total);
                            sums[span.start..].iter_mut().zip(weights).for_each(|(sum, x)| *sum += x * share);
                        }
                    }
                });
            }
        }
    }

    #[inline(always)]
    fn clear_scores(&mut self, width: usize) {
        for scores in &mut self.scores[..self.visible.len()] {
            scores.0[..width].fill(0.0);
        }
    }

    #[inline(always)]
    fn score<'a, S: Simd>(&mut self, s: S, pages: &Pages<impl Fn(usize) -> &'a Page>) {
        let (dim, rows, span) = (self.head_dim, self.visible.len(), &pages.span);
        // A stream stalls wherever it enters memory whose address is not yet translated. This starts those look-ups
        // side by side, for this span and the next.
        for part in pieces(span.start..pages.end.min(span.end + span.len()), PAGE) {
            let (keys, values) = (pages.page)(part.start / PAGE).head(pages.head);
            keys.iter()
                .chain(values)
                .step_by(MEMORY_PAGE_HALVES)
                .for_each(|half| s.prefetch((&raw const *half).cast()));
        }
        self.clear_scores(span.len());
        for part in pieces(span.clone(), PAGE) {
            let keys = &pages.holding(&part).head(pages.head).0[part.start % PAGE * dim..];
            for chunk in 0..dim.div_ceil(DEPTH) {
                let product = Product {
                    weights: keys[chunk * DEPTH * LANES..].as_ptr().cast(),
                    ahead: pages.after_keys(part.end)[chunk * DEPTH * LANES..].as_ptr().cast(),
                    ahead_bytes: CHUNK_BYTES,
                    ahead_stride: dim * LANES * size_of::<f16>(),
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
    }

    #[inline(always)]
    fn gather<'a, S: Simd>(&mut self, s: S, pages: &Pages<impl Fn(usize) -> &'a Page>) {
        for part in pieces(pages.span.clone(), PAGE) {
            let page = pages.holding(&part);
            let product = Product {
                weights: page.head(pages.head).1[part.start % PAGE * LANES..].as_ptr().cast(),
                ahead: pages.after_values(part.end).as_ptr().cast(),
                ahead_bytes: CHUNK_BYTES,
                ahead_stride: page.slots() * LANES * size_of::<f16>(),
                panel_stride: page.slots() * LANES * size_of::<f16>(),
                panels: self.head_dim.div_ceil(LANES),
                input: self.scores.as_ptr().cast::<f32>().wrapping_add(part.start - pages.span.start).cast(),
                tokens: self.visible.len(),
                out_stride: self.weighted_stride(),
                out: self.weighted.as_mut_ptr().cast(),
                depth: part.len(),
                upcoming: NOTHING_UPCOMING,
            };
            // SAFETY: as in `score`, and both the page and the weighted sums are padded to whole panels.
            unsafe { multiply::<S, FloatTile<F16>>(s, &product) };
        }
    }

    /// The scores of a span that a row sees.
    #[inline(always)]
    fn within(&self, row: usize, span: &Range<usize>) -> Range<usize> {
        let within = |slot: usize| slot.clamp(span.start, span.end) - span.start;
        within(self.visible[row].start)..within(self.visible[row].end)
    }

    /// Turns a row's `width` scores into weights, and rescales what it has gathered to its new largest score.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, s: S, row: usize, seen: Range<usize>, width: usize) {
        let scores = &mut self.scores[row].0[..width];
        if seen.is_empty() {
            return scores.fill(0.0);
        }
        let hide = |scores: &mut [f32], with: f32| {
            scores[..seen.start].fill(with);
            scores[seen.end..].fill(with);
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
            let (factor, stride) = (scalar_exp(self.largest[row] - largest), self.weighted_stride());
            scale_by(&mut bytemuck::cast_slice_mut(&mut self.weighted)[row * stride..][..stride], factor);
            self.totals[row] *= factor;
        }
        self.largest[row] = largest;
        self.totals[row] += across(s.lanes(total), |a, b| a + b);
    }
}

/// One head's part of the pages under a span. Pages lie anywhere, so each product prefetches the matrix that the next
/// one reads: the span's keys, then its values, then the keys that follow, up to `end`.
struct Pages<'p, F> {
    page: &'p F,
    head: usize,
    head_dim: usize,
    span: Range<usize>,
    end: usize,
}

impl<'a, F: Fn(usize) -> &'a Page> Pages<'_, F> {
    #[inline(always)]
    fn holding(&self, part: &Range<usize>) -> &'a Page {
        let page = (self.page)(part.start / PAGE);
        assert!(page.head_dim() == self.head_dim && part.start % PAGE + part.len() <= page.slots());
        page
    }

    #[inline(always)]
    fn matrices(&self, slot: usize) -> (&'a [f16], &'a [f16]) {
        (self.page)(slot / PAGE).head(self.head)
    }

    #[inline(always)]
    fn after_keys(&self, slot: usize) -> &'a [f16] {
        if slot < self.span.end { self.matrices(slot).0 } else { self.matrices(self.span.start).1 }
    }

    #[inline(always)]
    fn after_values(&self, slot: usize) -> &'a [f16] {
        if slot < self.span.end { self.matrices(slot).1 } else { self.matrices(slot.min(self.end - 1)).0 }
    }
}

/// In whole panels.
fn spans(keys: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    pieces(keys.start / LANES * LANES..keys.end.next_multiple_of(LANES), SPAN)
}

/// Cuts `range` at the multiples of `size`.
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    (range.start / size..range.end.div_ceil(size))
        .map(move |n| range.start.max(n * size)..range.end.min((n + 1) * size))
}
