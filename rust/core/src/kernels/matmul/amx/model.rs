//! The instructions in plain Rust, with the checks that the CPU makes, so that any machine tests the tile logic.

use bytemuck::cast;
use half::bf16;

use super::{ROWS, Shapes, Unit};
use crate::kernels::isa::{Features, LANES, Portable};

#[derive(Default)]
pub struct Model {
    shapes: Shapes,
    tiles: [[[u32; LANES]; ROWS]; 8],
}

impl Model {
    fn dot(&mut self, [c, a, b]: [usize; 3], add: impl Fn(u32, u32, u32) -> u32) {
        let [(rows, bytes), (a_rows, a_bytes), (steps, b_bytes)] = [c, a, b].map(|tile| self.shapes[tile]);
        assert!(c != a && c != b && a != b && rows > 0 && (a_rows, a_bytes, b_bytes) == (rows, 4 * steps, bytes));
        for (row, step) in (0..rows).flat_map(|row| (0..steps).map(move |step| (row, step))) {
            for lane in 0..bytes / 4 {
                self.tiles[c][row][lane] =
                    add(self.tiles[c][row][lane], self.tiles[a][row][step], self.tiles[b][step][lane]);
            }
        }
    }
}

impl Unit for Model {
    type Simd = Portable<true>;
    const NEEDS: Features = Features::AMX_MODEL;

    unsafe fn configure(&mut self, shapes: Shapes) {
        assert!(shapes.iter().all(|(rows, bytes)| (1..=ROWS).contains(rows) && (1..=4 * LANES).contains(bytes)));
        *self = Self { shapes, tiles: [[[f32::NAN.to_bits(); LANES]; ROWS]; 8] };
    }

    unsafe fn zero<const T: usize>(&mut self) {
        self.tiles[T] = Default::default();
    }

    unsafe fn load<const T: usize>(&mut self, from: *const u8, stride: usize) {
        for row in 0..self.shapes[T].0 {
            // SAFETY: the caller vouches for the rows.
            unsafe { from.add(row * stride).copy_to(self.tiles[T][row].as_mut_ptr().cast(), self.shapes[T].1) };
        }
    }

    unsafe fn store<const T: usize>(&mut self, to: *mut u8, stride: usize) {
        for row in 0..self.shapes[T].0 {
            // SAFETY: the caller vouches for the rows.
            unsafe { to.add(row * stride).copy_from(self.tiles[T][row].as_ptr().cast(), self.shapes[T].1) };
        }
    }

    unsafe fn dot_bf16<const C: usize, const A: usize, const B: usize>(&mut self) {
        let term = |a: u32, b: u32, shift: u32| f32::from_bits(a >> shift << 16) * f32::from_bits(b >> shift << 16);
        self.dot([C, A, B], |sum, a, b| (f32::from_bits(sum) + term(a, b, 0) + term(a, b, 16)).to_bits());
    }

    unsafe fn dot_bytes<const C: usize, const A: usize, const B: usize>(&mut self) {
        self.dot([C, A, B], |sum, a, b| {
            let terms = a.to_le_bytes().into_iter().zip(b.to_le_bytes());
            terms.fold(sum, |sum, (a, b)| sum.wrapping_add_signed(i32::from(a as i8) * i32::from(b)))
        });
    }

    unsafe fn round_pairs(first: [f32; LANES], second: [f32; LANES]) -> [i32; LANES] {
        std::array::from_fn(|lane| cast([bf16::from_f32(first[lane]), bf16::from_f32(second[lane])]))
    }
}
