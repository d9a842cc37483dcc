//! The screened head against the whole one.

use super::matmul::linear;
use super::{every_cpu, random_rows};
use crate::kernels::vector::argmax;
use crate::memory::Arena;
use crate::ops::linear::Then;
use crate::ops::screen::Screen;
use crate::ops::{Cpu, Rows};
use crate::weights::{DType, quantize};

const ROWS: usize = 1003;
const COLS: usize = 64;

/// The best token of each row of `x`, which must be that of the whole head, and the share of rows that were read.
fn screened(cpu: &mut Cpu, dtype: DType, weights: &[f32], x: &Rows, cap: Option<f32>) -> (Vec<Option<usize>>, f32) {
    let mut bytes = vec![0; dtype.bytes(weights.len())];
    quantize(dtype, weights, &mut bytes);
    let head = linear(cpu, dtype, COLS, &bytes);
    let mut arena = Arena::new(Screen::size(ROWS, COLS).unwrap()).unwrap();
    let screen = Screen::new(&head.matrix, cpu, &mut arena, |_| Ok(())).unwrap();
    let (mut all, mut some) = (Rows::default(), Rows::default());
    head.apply(cpu, x, cap.map_or(Then::Nothing, Then::SoftCap), &mut all);
    let cost = screen.apply(&head, cpu, x, cap, &mut some);

    assert!(some.iter().zip(&*all).all(|(some, all)| some.to_bits() == all.to_bits() || *some == f32::NEG_INFINITY));
    let [best, expected] =
        [&some, &all].map(|rows| rows.chunks(ROWS).map(|row| argmax(cpu.isa, row)).collect::<Vec<_>>());
    assert_eq!(best, expected, "{} {dtype:?}", cpu.isa.name());
    let read = some.row(0).chunks(16).filter(|panel| panel[0] != f32::NEG_INFINITY).count();
    let coarse_bytes = Screen::size(ROWS, COLS).unwrap() - 4 * COLS;
    assert_eq!(cost.stored_bytes, coarse_bytes + head.matrix.bytes() / ROWS.div_ceil(16) * read);
    (best, read as f32 / ROWS.div_ceil(16) as f32)
}

#[test]
fn it_finds_the_best_logit_from_few_rows_even_if_all_share_a_large_mean() {
    let weights: Vec<_> = random_rows(1, ROWS, COLS, 1.0).iter().map(|weight| weight + 3.0).collect();
    for mut cpu in every_cpu(2) {
        for (dtype, tokens) in
            [(DType::BF16, 1), (DType::F16, 1), (DType::Q8_0, 1), (DType::BF16, 9), (DType::Q8_0, 16)]
        {
            let (_, share) = screened(&mut cpu, dtype, &weights, &random_rows(tokens as u64, tokens, COLS, 1.0), None);
            assert!(tokens > 1 || share < 0.3, "{share}");
        }
    }
}

#[test]
fn the_bound_holds_where_the_input_lines_up_with_a_row_s_error() {
    // Row 500 wins by what the coarse copy drops: its small values round to zero beside each block's large one.
    let mut weights = vec![0.0; ROWS * COLS];
    for (row, large, small) in [(20, 1.7, 0.0), (500, 1.0, 0.03)] {
        weights[row * COLS..][..COLS].chunks_mut(32).for_each(|block| (block.fill(small), block[0] = large).1);
    }
    // The same through the input's own rounding, which drops its small values.
    let mut outliers = vec![0.0; ROWS * COLS];
    outliers[20 * COLS] = 0.2;
    outliers[500 * COLS..][..COLS].chunks_mut(32).for_each(|block| block[1..].fill(1.0));
    let spiky: Vec<_> = (0..COLS).map(|col| if col % 32 == 0 { 1.0 } else { 0.0039 }).collect();
    for mut cpu in every_cpu(1) {
        for (weights, x) in [(&weights, &[1.0; COLS][..]), (&outliers, &spiky)] {
            assert_eq!(screened(&mut cpu, DType::BF16, weights, &Rows::from_values(x, COLS), None).0, [Some(500)]);
        }
    }
}

#[test]
fn ties_go_to_the_first_row_and_damage_is_not_hidden() {
    let (mut weights, x) = (random_rows(2, ROWS, COLS, 1.0), random_rows(3, 1, COLS, 1.0));
    for (row, factor) in [(1002, 9.0), (700, 9.0), (90, 5.0)] {
        weights.row_mut(row).iter_mut().zip(&*x).for_each(|(weight, x)| *weight = factor * x);
    }
    for mut cpu in every_cpu(2) {
        assert_eq!(screened(&mut cpu, DType::BF16, &weights, &x, None).0, [Some(700)]);
        // The cap makes all three equal.
        assert_eq!(screened(&mut cpu, DType::BF16, &weights, &x, Some(5.0)).0, [Some(90)]);
        let (mut damaged, mut nan) = (weights.clone(), x.clone());
        (damaged[333 * COLS + 5], nan[7]) = (f32::NAN, f32::NAN);
        assert_eq!(screened(&mut cpu, DType::BF16, &damaged, &x, None).0, [None]);
        assert_eq!(screened(&mut cpu, DType::BF16, &weights, &nan, Some(5.0)).0, [None]);
    }
}
