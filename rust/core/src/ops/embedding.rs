//! Looks up each token's row of a table.

use std::sync::Arc;

use super::linear::Linear;
use super::{Cpu, Rows};
use crate::cost::Cost;
use crate::error::Result;
use crate::kernels::vector;
use crate::memory::Region;
use crate::weights::{DType, Tensor, dequantize};

const TASK_TOKENS: usize = 8;

pub enum Table {
    /// The head's own weights.
    Tied(Arc<Linear>),
    /// Stays in its file, as a token needs only one row.
    File(Tensor),
    /// Random rows. A large table has fewer than the vocabulary, and tokens take turns with them.
    Memory { dtype: DType, cols: usize, data: Region },
}

impl Table {
    fn shape(&self) -> (DType, usize) {
        match self {
            Self::Tied(head) => (head.matrix.dtype(), head.matrix.cols()),
            Self::File(tensor) => (tensor.dtype, tensor.cols),
            Self::Memory { dtype, cols, .. } => (*dtype, *cols),
        }
    }

    fn read(&self, row: usize, out: &mut [f32]) -> Result<()> {
        match self {
            Self::Tied(head) => head.matrix.read_row(row, out),
            Self::File(tensor) => tensor.read(row, out)?,
            Self::Memory { dtype, cols, data } => {
                let bytes = dtype.bytes(*cols);
                dequantize(*dtype, &data[row * bytes % data.len()..][..bytes], out);
            }
        }
        Ok(())
    }

    /// Writes `table[token] * scale` for each token.
    pub fn look_up(&self, cpu: &Cpu, tokens: &[u32], scale: f32, out: &mut Rows) -> Result<Cost> {
        let ((dtype, cols), isa) = (self.shape(), cpu.isa);
        cpu.pool.try_for_chunks(out.reshape(tokens.len(), cols), TASK_TOKENS * cols, |task, rows| {
            for (row, &token) in rows.chunks_exact_mut(cols).zip(&tokens[task * TASK_TOKENS..]) {
                self.read(token as usize, row)?;
                vector::scale(isa, scale, row);
            }
            Ok(())
        })?;
        Ok(Cost::elementwise(out.len(), 1, 1) + Cost::stored(dtype.bytes(out.len())))
    }
}
