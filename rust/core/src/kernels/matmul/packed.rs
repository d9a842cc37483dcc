//! bf16 weights in about 12 bits each, without loss.
//!
//! A value's high byte is its sign and most of its exponent, and in one matrix 16 such bytes cover nearly all values. So
//! a value keeps its low byte, and 4 bits that pick the high one. A group of 8 values of each of a panel's rows is three
//! lines: the nibbles, and the low bytes of each half. Where a half has any other high byte, all 64 lie in a side list.

use bytemuck::{Pod, Zeroable, cast};

use super::float_tile::Bf16;
use super::input::FloatChunk;
use super::tile::{DEPTH, LINE_BYTES};
use super::work::{STREAM_LEAD_BYTES, STREAMS, Work};
use crate::kernels::isa::{Isa, LANES, Simd, with_simd};

/// The values of a row in a group, and the bytes of a panel's.
pub const GROUP: usize = 8;
pub const GROUP_BYTES: usize = 3 * LINE_BYTES;
/// With more halves than this in the side list, its branch and its bytes eat the gain.
const MOST_ESCAPED: f64 = 0.125;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line([u8; LINE_BYTES]);

/// The halves of a chunk that are in the side list, and where the first of them is.
#[derive(Clone, Copy, Default)]
struct Escapes {
    halves: u64,
    first: usize,
}

/// All of a packed matrix but its groups.
#[derive(Clone)]
pub struct Packed {
    table: [u8; 16],
    /// Of a panel.
    chunks: usize,
    /// `[panel][chunk]`
    escapes: Vec<Escapes>,
    side: Vec<Line>,
}

/// Two steps of a plain panel.
type Half = [[u16; 2 * LANES]; 2];

/// The step and the place in it of a half's byte. Every CPU interleaves bytes within runs of 16.
#[inline(always)]
fn place(byte: usize) -> (usize, usize) {
    (byte / 8 % 2, byte / 16 * 8 + byte % 8)
}

impl Packed {
    /// An empty one for a matrix of which `sample` is a part, or None if that would not pay.
    pub fn suited_to(sample: &[u8], cols: usize) -> Option<Self> {
        let mut counts = [0usize; 256];
        sample.iter().skip(1).step_by(2).for_each(|&high| counts[usize::from(high)] += 1);
        let mut commonest: Vec<u8> = (0..=u8::MAX).collect();
        commonest.sort_by_key(|&high| std::cmp::Reverse(counts[usize::from(high)]));
        let table = *commonest.first_chunk().expect("there are 256");
        let others = commonest[16..].iter().map(|&high| counts[usize::from(high)]).sum::<usize>();
        let pays = (others * LINE_BYTES) as f64 <= MOST_ESCAPED * (sample.len() / 2) as f64;
        let (chunks, escapes, side) = (cols.div_ceil(DEPTH), Vec::new(), Vec::new());
        (pays && cols.is_multiple_of(GROUP)).then_some(Self { table, chunks, escapes, side })
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.escapes) + size_of_val(&*self.side)
    }

    /// Packs one plain panel into `groups`, and adds it to the lists.
    pub fn push_panel(&mut self, isa: Isa, plain: &[u8], groups: &mut [u8]) {
        let (plain, groups) = (plain.as_chunks::<{ 4 * LINE_BYTES }>().0, groups.as_chunks_mut::<GROUP_BYTES>().0);
        with_simd!(isa, |_s| for (plain, groups) in plain.chunks(DEPTH / GROUP).zip(groups.chunks_mut(DEPTH / GROUP)) {
            let mut escapes = Escapes { halves: 0, first: self.side.len() };
            for (index, (plain, group)) in plain.iter().zip(groups).enumerate() {
                let mut lines = [[0; LINE_BYTES]; 3];
                for (half, values) in cast::<_, [Half; 2]>(*plain).iter().enumerate() {
                    let (mut highs, mut codes) = ([0; LINE_BYTES], [u8::MAX; LINE_BYTES]);
                    for byte in 0..LINE_BYTES {
                        [lines[1 + half][byte], highs[byte]] = values[place(byte).0][place(byte).1].to_le_bytes();
                    }
                    for (code, known) in (0..).zip(self.table) {
                        for byte in 0..LINE_BYTES {
                            codes[byte] = if highs[byte] == known { code } else { codes[byte] };
                        }
                    }
                    if codes.iter().fold(0, |all, code| all | code) > 15 {
                        escapes.halves |= 1 << (2 * index + half);
                        self.side.push(Line(highs));
                    }
                    for byte in 0..LINE_BYTES {
                        lines[0][byte] |= (codes[byte] & 15) << (4 * half);
                    }
                }
                *group = cast(lines);
            }
            self.escapes.push(escapes);
        })
    }

    /// Joins the lists of runs of panels, in order.
    pub fn joined(self, runs: &[Self]) -> Self {
        let mut side = Vec::with_capacity(runs.iter().map(|run| run.side.len()).sum());
        let mut escapes = Vec::with_capacity(runs.iter().map(|run| run.escapes.len()).sum());
        for run in runs {
            escapes.extend(run.escapes.iter().map(|each| Escapes { first: side.len() + each.first, ..*each }));
            side.extend_from_slice(&run.side);
        }
        Self { escapes, side, ..self }
    }

    /// The bytes of one row as they were stored. `groups` are those of its panel.
    pub fn read_row(&self, row: usize, groups: &[u8], out: &mut [u8]) {
        let (escapes, lane) = (&self.escapes[row / LANES * self.chunks..], row % LANES);
        for (index, out) in out.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            let (group, half, bit) = (&groups[index / 2 * GROUP_BYTES..], index % 2, index % (DEPTH / 4));
            let listed = escapes[index / (DEPTH / 4)].place(bit).map(|place| &self.side[place].0);
            for (value, out) in out.as_chunks_mut::<2>().0.iter_mut().enumerate() {
                let byte = lane / 4 * 16 + value / 2 * 8 + lane % 4 * 2 + value % 2;
                let high = listed.map_or(self.table[usize::from(group[byte] >> (4 * half) & 15)], |highs| highs[byte]);
                *out = [group[(1 + half) * LINE_BYTES + byte], high];
            }
        }
    }

    /// Also asks for what the panel's next chunks will need of the lists.
    ///
    /// # Safety
    /// `groups` must point to those of that chunk of that panel.
    #[inline(always)]
    pub unsafe fn chunk<S: Simd>(&self, s: S, panel: usize, chunk: usize, groups: *const u8) -> PackedChunk<S> {
        let escapes = &self.escapes[panel * self.chunks + chunk];
        s.prefetch((&raw const *escapes).cast::<u8>().wrapping_add(LINE_BYTES));
        let next = self.side.as_ptr().wrapping_add(escapes.first + escapes.halves.count_ones() as usize);
        (0..3).for_each(|line| s.prefetch(next.wrapping_add(line).cast()));
        PackedChunk { s, table: cast([self.table; 4]), groups, escapes: *escapes, side: self.side.as_ptr() }
    }
}

impl Escapes {
    /// Where the high bytes of the chunk's `half`th half are in the side list, if there.
    #[inline(always)]
    fn place(self, half: usize) -> Option<usize> {
        (self.halves >> half & 1 == 1).then(|| self.first + (self.halves & !(u64::MAX << half)).count_ones() as usize)
    }
}

#[derive(Clone, Copy)]
pub struct PackedChunk<S: Simd> {
    s: S,
    table: S::I,
    groups: *const u8,
    escapes: Escapes,
    side: *const Line,
}

impl<S: Simd> PackedChunk<S> {
    /// Calls `take(step, pairs)` for the four steps of a group, which the chunk must have.
    #[inline(always)]
    unsafe fn group(&self, group: usize, mut take: impl FnMut(usize, S::I)) {
        // SAFETY: the caller's promise.
        let line = |line| unsafe { self.groups.add(group * GROUP_BYTES + line * LINE_BYTES).cast::<S::I>().read() };
        let s = self.s;
        for half in 0..2 {
            let highs = if self.escapes.halves >> (2 * group + half) & 1 == 0 {
                s.look_up(self.table, s.and(s.shr(line(0), 4 * half as u32), s.splat_bits(0x0f0f_0f0f)))
            } else {
                #[cold]
                fn place(escapes: Escapes, half: usize) -> usize {
                    escapes.place(half).unwrap_or_default()
                }
                // SAFETY: the list has a line for each bit that is set.
                unsafe { self.side.add(place(self.escapes, 2 * group + half)).cast::<S::I>().read() }
            };
            let [first, second] = s.zip_bytes(line(1 + half), highs);
            take(2 * half, first);
            take(2 * half + 1, second);
        }
    }

    /// Calls `take(step, pairs)` for the first `depth` values, which the chunk must have.
    #[inline(always)]
    pub unsafe fn read(&self, depth: usize, mut take: impl FnMut(usize, S::I)) {
        for group in 0..(depth / GROUP).min(DEPTH / GROUP) {
            // SAFETY: the caller's promise.
            unsafe {
                self.group(
                    group,
                    #[inline(always)]
                    |step, pairs| take(4 * group + step, pairs),
                )
            };
        }
    }
}

/// Multiplies `T` tokens with up to [`STREAMS`] panels, which take turns group by group and are unpacked in registers.
///
/// # Safety
/// `work` must be valid, with a packed matrix and `T` tokens of f32.
#[inline(always)]
pub unsafe fn stream<S: Simd, const T: usize>(s: S, work: &Work) {
    let (whole, packed) = (work.whole, work.matrix.packed.as_ref().expect("the caller's promise"));
    assert!(whole.panels <= STREAMS);
    for chunk in 0..whole.depth.div_ceil(DEPTH) {
        // SAFETY: the input has this chunk.
        let input = unsafe { &*whole.input.cast::<[FloatChunk; T]>().add(chunk) };
        // SAFETY: each is one of the strip's panels.
        let panels: [_; STREAMS] = std::array::from_fn(|panel| unsafe {
            let panel = panel.min(whole.panels - 1);
            let groups = whole.weights.add(panel * whole.panel_stride + chunk * whole.ahead_bytes);
            packed.chunk(s, work.strip.panel(panel), chunk, groups)
        });
        for group in 0..DEPTH.min(whole.depth - chunk * DEPTH) / GROUP {
            for (panel, weights) in panels[..whole.panels].iter().enumerate() {
                let ahead = weights.groups.wrapping_add(group * GROUP_BYTES + STREAM_LEAD_BYTES);
                (0..3).for_each(|line| s.prefetch(ahead.wrapping_add(line * LINE_BYTES)));
                // SAFETY: the panel has this group, and `T` tokens have its sums.
                unsafe {
                    let mut sums: [S::F; T] = std::array::from_fn(|t| whole.sums::<S>(t, panel).read());
                    weights.group(
                        group,
                        #[inline(always)]
                        |step, pairs| {
                            for which in 0..2 {
                                for t in 0..T {
                                    let value = s.splat(input[t].0[group * GROUP + 2 * step + which]);
                                    sums[t] = s.mul_add(Bf16::widen(s, pairs, which), value, sums[t]);
                                }
                            }
                        },
                    );
                    (0..T).for_each(|t| whole.sums::<S>(t, panel).write(sums[t]));
                }
            }
        }
    }
}
