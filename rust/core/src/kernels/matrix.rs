//! Weights in panels of 16 rows: the one layout that every kernel set reads, at the stored size.

use std::ops::Range;

use super::isa::LANES;
use crate::error::Result;
use crate::memory::{Arena, Region};
use crate::pool::Pool;
use crate::weights::{DType, Tensor, dequantize};

/// Packing reads about this much at a time, which stays in an L2 cache.
const PACK_BYTES: usize = 128 << 10;
/// The tasks that a thread does between two reports of progress: under a second even when it quantises.
const PACK_TASKS: usize = 64;

pub struct Matrix {
    dtype: DType,
    rows: usize,
    cols: usize,
    pub(super) data: Region,
}

/// A row's bytes in a panel. Float rows are padded to whole pairs.
fn row_bytes(dtype: DType, cols: usize) -> usize {
    dtype.bytes(cols.next_multiple_of(2))
}

/// The bytes of a block that hold f16 scales, and where its word of fifth bits is if that needs reordering.
fn block_fields(dtype: DType) -> (Range<usize>, Option<usize>) {
    match dtype {
        DType::Q8_0 | DType::Q4_0 => (0..2, None),
        DType::Q4_1 | DType::Q4_K | DType::Q5_K => (0..4, None),
        DType::Q5_0 => (0..2, Some(2)),
        DType::Q5_1 => (0..4, Some(4)),
        DType::Q6_K => (208..210, None),
        DType::F32 | DType::F16 | DType::BF16 => unreachable!("floats have no blocks"),
    }
}

/// Moves bit `4 * step + byte` to bit `8 * byte + step`, or back.
fn reorder_fifth_bits(word: &mut [u8], back: bool) {
    let bits: u32 = bytemuck::pod_read_unaligned(word);
    let moved = (0..32).fold(0u32, |moved, stored| {
        let packed = stored % 4 * 8 + stored / 4;
        moved | if back { (bits >> packed & 1) << stored } else { (bits >> stored & 1) << packed }
    });
    word.copy_from_slice(&moved.to_le_bytes());
}

fn reorder_row(dtype: DType, row: &mut [u8], back: bool) {
    if dtype.is_quantized()
        && let (_, Some(at)) = block_fields(dtype)
    {
        row.chunks_exact_mut(dtype.block_bytes()).for_each(|block| reorder_fifth_bits(&mut block[at..at + 4], back));
    }
}

/// Calls `field(offset, width)` for each field of a row. The field of lane `n` lies at `16 * offset + n * width`.
#[inline(always)]
fn for_each_field(dtype: DType, bytes: usize, mut field: impl FnMut(usize, usize)) {
    match dtype {
        DType::F16 => (0..bytes / 2).for_each(|index| field(2 * index, 2)),
        DType::F32 | DType::BF16 => (0..bytes / 4).for_each(|index| field(4 * index, 4)),
        _ => {
            let (size, (halves, _)) = (dtype.block_bytes(), block_fields(dtype));
            let words = if halves.start == 0 { halves.end..size } else { 0..halves.start };
            for block in (0..bytes).step_by(size) {
                halves.clone().step_by(2).for_each(|offset| field(block + offset, 2));
                words.clone().step_by(4).for_each(|offset| field(block + offset, 4));
            }
        }
    }
}

/// Fills whole panels with the rows from `first` on, and with zeros past the last.
fn pack_panels(tensor: &Tensor, dtype: DType, first: usize, panels: &mut [u8]) -> Result<()> {
    let (stored, padded) = (dtype.bytes(tensor.cols), row_bytes(dtype, tensor.cols));
    let count = (panels.len() / padded).min(tensor.rows - first);
    let mut source = vec![0; panels.len()];
    tensor.read_as(dtype, first, &mut source[..count * stored])?;
    if padded > stored {
        for row in (0..count).rev() {
            source.copy_within(row * stored..(row + 1) * stored, row * padded);
            source[row * padded + stored..(row + 1) * padded].fill(0);
        }
    }
    reorder_row(dtype, &mut source, false);
    for (panel, source) in panels.chunks_exact_mut(LANES * padded).zip(source.chunks_exact(LANES * padded)) {
        for_each_field(
            dtype,
            padded,
            #[inline(always)]
            |offset, width| {
                for (lane, out) in panel[LANES * offset..][..LANES * width].chunks_exact_mut(width).enumerate() {
                    out.copy_from_slice(&source[lane * padded + offset..][..width]);
                }
            },
        );
    }
    Ok(())
}

impl Matrix {
    /// The bytes that a matrix takes.
    pub fn size(dtype: DType, rows: usize, cols: usize) -> usize {
        rows.next_multiple_of(LANES) * row_bytes(dtype, cols)
    }

    /// Reads `tensor`, converting it to `dtype` if need be. `progress` hears of the bytes done, and may end it.
    pub fn pack(
        tensor: &Tensor,
        dtype: DType,
        arena: &mut Arena,
        pool: &Pool,
        mut progress: impl FnMut(usize) -> Result<()>,
    ) -> Result<Self> {
        let (rows, cols, padded) = (tensor.rows, tensor.cols, row_bytes(dtype, tensor.cols));
        assert!(cols.is_multiple_of(dtype.block_values()));
        let task_bytes = PACK_BYTES.next_multiple_of(LANES * padded);
        let job_bytes = task_bytes * PACK_TASKS * pool.threads();
        let mut data = arena.take(Self::size(dtype, rows, cols));
        for (job, data) in data.chunks_mut(job_bytes).enumerate() {
            progress(job * job_bytes)?;
            pool.try_for_chunks(data, task_bytes, |task, panels| {
                pack_panels(tensor, dtype, (job * job_bytes + task * task_bytes) / padded, panels)
            })?;
        }
        Ok(Self { dtype, rows, cols, data })
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    pub fn bytes(&self) -> usize {
        self.data.len()
    }

    pub(super) fn panel_bytes(&self) -> usize {
        LANES * row_bytes(self.dtype, self.cols)
    }

    /// One row's values, so that a tied head also serves as the embedding table.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        let (panel, lane) = (&self.data[row / LANES * self.panel_bytes()..][..self.panel_bytes()], row % LANES);
        let mut bytes = vec![0; row_bytes(self.dtype, self.cols)];
        for_each_field(
            self.dtype,
            bytes.len(),
            #[inline(always)]
            |offset, width| bytes[offset..][..width].copy_from_slice(&panel[LANES * offset + lane * width..][..width]),
        );
        reorder_row(self.dtype, &mut bytes, true);
        dequantize(self.dtype, &bytes[..self.dtype.bytes(self.cols)], out);
    }
}
