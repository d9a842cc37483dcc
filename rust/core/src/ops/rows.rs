//! A matrix of activations, one row a token.

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};

use crate::kernels::LANES;
use crate::memory::grown;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LANES]);

/// Dereferences to all its values. Its memory only ever grows, so the token loop does not allocate.
#[derive(Clone, Default)]
pub struct Rows {
    lines: Vec<Line>,
    count: usize,
    width: usize,
}

impl Rows {
    pub fn from_values(values: &[f32], width: usize) -> Self {
        let mut rows = Self::default();
        rows.reshape(values.len() / width, width).copy_from_slice(values);
        rows
    }

    /// Takes a new shape, and leaves the values to be written.
    pub fn reshape(&mut self, count: usize, width: usize) -> &mut [f32] {
        grown(&mut self.lines, (count * width).div_ceil(LANES));
        (self.count, self.width) = (count, width);
        self
    }

    pub fn copy_from(&mut self, other: &Self) {
        self.reshape(other.count, other.width).copy_from_slice(other);
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self[index * self.width..][..self.width]
    }

    pub fn row_mut(&mut self, index: usize) -> &mut [f32] {
        let width = self.width;
        &mut self[index * width..][..width]
    }

    /// Keeps the last row of every `run`.
    pub fn keep_last_of(&mut self, run: usize) {
        let (kept, width) = (self.count / run, self.width);
        for index in 0..kept {
            let last = (index + 1) * run - 1;
            self.copy_within(last * width..(last + 1) * width, index * width);
        }
        self.count = kept;
    }
}

impl Deref for Rows {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.count * self.width]
    }
}

impl DerefMut for Rows {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.count * self.width]
    }
}
