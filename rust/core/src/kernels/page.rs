//! Keys and values as f16, laid out for attention's products.

use bytemuck::{Pod, Zeroable};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::isa::LANES;
use super::matmul::tile::DEPTH;

/// The slots in a whole page.
pub const PAGE: usize = 128;

/// Two steps of a panel, which keeps a page on cache lines.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f16; 2 * LANES]);

type Step = [f16; LANES];

/// The keys and values of up to [`PAGE`] slots. For each head it holds two f16 matrices in panels: the keys, with
/// slots as lanes, then the values, with channels as lanes.
#[derive(Clone)]
pub struct Page {
    head_dim: usize,
    slots: usize,
    lines: Box<[Line]>,
}

/// One head's key and value from one slot, on their way to another.
#[derive(Default)]
pub struct Entry {
    key: Vec<f16>,
    value: Vec<Step>,
}

impl Entry {
    pub fn widen(&self, key: &mut [f32], value: &mut [f32]) {
        self.key.convert_to_f32_slice(key);
        self.value.as_flattened()[..value.len()].convert_to_f32_slice(value);
    }
}

fn slot_halves(head_dim: usize) -> usize {
    head_dim + head_dim.next_multiple_of(LANES)
}

impl Page {
    /// `head_dim` must be even, and `slots` whole panels.
    pub fn new(heads: usize, head_dim: usize, slots: usize) -> Self {
        assert!(head_dim.is_multiple_of(2) && slots.is_multiple_of(LANES) && (1..=PAGE).contains(&slots));
        let lines = vec![Line::zeroed(); slots * Self::slot_bytes(heads, head_dim) / size_of::<Line>()].into();
        Self { head_dim, slots, lines }
    }

    pub fn slot_bytes(heads: usize, head_dim: usize) -> usize {
        heads * slot_halves(head_dim) * size_of::<f16>()
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim
    }

    pub fn slots(&self) -> usize {
        self.slots
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.lines)
    }

    /// Takes room for that many slots, and keeps the entries that fit.
    pub fn resize(&mut self, slots: usize) {
        if slots == self.slots {
            return;
        }
        let (dim, kept) = (self.head_dim, slots.min(self.slots));
        let heads = self.bytes() / self.slots / Self::slot_bytes(1, dim);
        let mut page = Self::new(heads, dim, slots);
        for head in 0..heads {
            let ((keys, values), (new_keys, new_values)) = (self.steps(head), page.steps_mut(head));
            new_keys[..kept / LANES * dim].copy_from_slice(&keys[..kept / LANES * dim]);
            for (new, old) in new_values.chunks_exact_mut(slots).zip(values.chunks_exact(self.slots)) {
                new[..kept].copy_from_slice(&old[..kept]);
            }
        }
        *self = page;
    }

    /// Stores one slot's keys and values, for all heads.
    pub fn write(&mut self, slot: usize, keys: &[f32], values: &[f32]) {
        let (dim, slots) = (self.head_dim, self.slots);
        let mut halves = [f16::ZERO; DEPTH];
        for (head, (key, value)) in keys.chunks_exact(dim).zip(values.chunks_exact(dim)).enumerate() {
            let (key_panels, value_panels) = self.steps_mut(head);
            for (out, key) in key_panels[slot / LANES * dim..][..dim].chunks_mut(DEPTH).zip(key.chunks(DEPTH)) {
                halves[..key.len()].convert_from_f32_slice(key);
                out.iter_mut().zip(&halves).for_each(|(out, half)| out[slot % LANES] = *half);
            }
            for (panel, value) in value_panels.chunks_exact_mut(slots).zip(value.chunks(LANES)) {
                panel[slot][..value.len()].convert_from_f32_slice(value);
            }
        }
    }

    pub fn get(&self, head: usize, slot: usize, entry: &mut Entry) {
        let (dim, (keys, values)) = (self.head_dim, self.steps(head));
        entry.key.clear();
        entry.key.extend(keys[slot / LANES * dim..][..dim].iter().map(|step| step[slot % LANES]));
        entry.value.clear();
        entry.value.extend(values.chunks_exact(self.slots).map(|panel| panel[slot]));
    }

    pub fn put(&mut self, head: usize, slot: usize, entry: &Entry) {
        let (dim, slots) = (self.head_dim, self.slots);
        let (keys, values) = self.steps_mut(head);
        keys[slot / LANES * dim..].iter_mut().zip(&entry.key).for_each(|(step, half)| step[slot % LANES] = *half);
        values.chunks_exact_mut(slots).zip(&entry.value).for_each(|(panel, step)| panel[slot] = *step);
    }

    /// One head's key matrix and value matrix.
    pub(super) fn head(&self, head: usize) -> (&[f16], &[f16]) {
        let (keys, values) = self.steps(head);
        (keys.as_flattened(), values.as_flattened())
    }

    fn steps(&self, head: usize) -> (&[Step], &[Step]) {
        let (panels, steps) = (self.slots / LANES, self.slots / LANES * slot_halves(self.head_dim));
        bytemuck::cast_slice(&self.lines)[head * steps..][..steps].split_at(panels * self.head_dim)
    }

    fn steps_mut(&mut self, head: usize) -> (&mut [Step], &mut [Step]) {
        let (panels, steps) = (self.slots / LANES, self.slots / LANES * slot_halves(self.head_dim));
        bytemuck::cast_slice_mut(&mut self.lines)[head * steps..][..steps].split_at_mut(panels * self.head_dim)
    }
}
