//! A small product on each of a set's kernels, against plain arithmetic.

use bytemuck::Zeroable;

use super::{Input, Matrix, Strips, Sums};
use crate::kernels::isa::{Isa, LANES};
use crate::memory::Arena;
use crate::pool::Pool;
use crate::weights::{DType, Tensor};

const ROWS: usize = 3 * LANES;
const COLS: usize = 512;
/// Of the outputs' typical size. Rounding the input to 8 bits costs under half of it, and a wrong tile far more.
const TOLERANCE: f32 = 0.04;

/// Takes a few milliseconds.
pub fn agrees_with_reference(isa: Isa) -> bool {
    let (pool, mut input) = (Pool::new(1).expect("one thread starts none"), Input::default());
    let mut rng = fastrand::Rng::with_seed(0);
    [DType::BF16, DType::Q8_0, DType::Q6_K].into_iter().all(|dtype| {
        let tensor = Tensor::random(DType::BF16, ROWS, COLS, 0, -1.0..1.0);
        let Ok(matrix) = Arena::new(Matrix::size(dtype, ROWS, COLS))
            .and_then(|mut arena| Matrix::pack(&tensor, dtype, isa, &mut arena, &pool, |_| Ok(())))
        else {
            return false;
        };
        let mut weights = vec![0.0; ROWS * COLS];
        weights.chunks_mut(COLS).enumerate().for_each(|(row, out)| matrix.read_row(row, out));
        [1, 9, 16, 53].into_iter().all(|tokens| {
            let x: Vec<f32> = (0..tokens * COLS).map(|_| 2.0 * rng.f32() - 1.0).collect();
            input.set(isa, &pool, &x, COLS, [dtype].into_iter());
            let strips = Strips::new(isa, 1, ROWS, tokens);
            (0..strips.count()).map(|index| strips.get(index)).all(|strip| {
                let mut sums = vec![Sums::zeroed(); tokens * strip.panels()];
                matrix.multiply(isa, &input, strip, &mut sums);
                let rows = || strip.first_rows().flat_map(|first| weights[first * COLS..].chunks(COLS).take(LANES));
                let dot = |x: &[f32], row: &[f32]| x.iter().zip(row).map(|(x, weight)| x * weight).sum::<f32>();
                let expected = x.chunks(COLS).flat_map(|x| rows().map(move |row| dot(x, row)));
                let most = TOLERANCE * (COLS as f32).sqrt() / 3.0;
                sums.iter().flat_map(|sums| sums.0).zip(expected).all(|(got, expected)| (got - expected).abs() < most)
            })
        })
    })
}
