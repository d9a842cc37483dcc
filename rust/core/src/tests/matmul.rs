use half::{bf16, f16};

use super::{TempFile, every_cpu, gguf, random_rows};
use crate::cost::Kind;
use crate::kernels::Matrix;
use crate::memory::Arena;
use crate::model::spec::Activation;
use crate::ops::linear::{Linear, Then, gated};
use crate::ops::{Cpu, Rows};
use crate::pool::Pool;
use crate::weights::{Checkpoint, DType, dequantize, quantize};

/// Stored rows. Codes are `fill`, or else random, so that every bit of the format counts.
fn stored(dtype: DType, rows: usize, cols: usize, fill: Option<u8>) -> Vec<u8> {
    let mut bytes = vec![fill.unwrap_or(0); dtype.bytes(rows * cols)];
    if !dtype.is_quantized() {
        quantize(dtype, &random_rows(1, rows, cols, 1.0), &mut bytes);
        return bytes;
    }
    let mut rng = fastrand::Rng::with_seed(2);
    if fill.is_none() {
        rng.fill(&mut bytes);
    }
    let halves: &[usize] = match dtype {
        DType::Q6_K => &[208],
        DType::Q4_1 | DType::Q5_1 | DType::Q4_K | DType::Q5_K => &[0, 2],
        _ => &[0],
    };
    for block in bytes.chunks_mut(dtype.block_bytes()) {
        halves.iter().for_each(|&at| block[at..at + 2].copy_from_slice(&f16::from_f32(rng.f32() - 0.5).to_le_bytes()));
    }
    bytes
}

/// The packed matrix, and its values by the plain reader.
fn matrix(dtype: DType, rows: usize, cols: usize, fill: Option<u8>) -> (Linear, Vec<f32>) {
    let (bytes, mut values) = (stored(dtype, rows, cols, fill), vec![0.0; rows * cols]);
    dequantize(dtype, &bytes, &mut values);
    let file = TempFile::holding(&gguf::file(dtype, rows, cols, &bytes));
    let tensor = Checkpoint::open(std::slice::from_ref(&file.0)).unwrap().tensor("t", None).unwrap();
    let mut arena = Arena::new(Matrix::size(dtype, rows, cols)).unwrap();
    let matrix = Matrix::pack(&tensor, dtype, &mut arena, &Pool::new(2).unwrap(), |_| Ok(())).unwrap();
    (Linear { matrix, bias: None }, values)
}

/// The input as that kind of instruction takes it.
fn rounded(kind: Kind, row: &[f32]) -> Vec<f32> {
    let to_bytes = |block: &[f32]| {
        let largest = block.iter().fold(1e-30f32, |largest, x| largest.max(x.abs()));
        block.iter().map(|x| (x * (127.0 / largest)).round_ties_even() * (largest / 127.0)).collect::<Vec<_>>()
    };
    match kind {
        Kind::F32 => row.to_vec(),
        Kind::Bf16 => row.iter().map(|&x| bf16::from_f32(x).to_f32()).collect(),
        Kind::Int8 | Kind::Int6 => row.chunks(32).flat_map(to_bytes).collect(),
    }
}

fn product(cpu: &mut Cpu, linear: &Linear, x: &Rows) -> (Rows, Kind) {
    let mut out = Rows::default();
    let kind = linear.apply(cpu, x, Then::Nothing, &mut out).kind;
    (out, kind)
}

fn assert_matches_twin(cpu: &mut Cpu, (linear, weights): &(Linear, Vec<f32>), x: &Rows) {
    let (out, kind) = product(cpu, linear, x);
    let largest_weight = f64::from(weights.iter().fold(0f32, |largest, w| largest.max(w.abs())));
    for token in 0..x.count() {
        let input = rounded(kind, x.row(token));
        let bound = 1e-6 * largest_weight * input.iter().map(|&x| f64::from(x.abs())).sum::<f64>();
        for (row, (weights, &got)) in weights.chunks(x.width()).zip(out.row(token)).enumerate() {
            let expected: f64 = weights.iter().zip(&input).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum();
            let case = (cpu.isa.name(), linear.matrix.dtype(), x.count(), x.width(), token, row);
            assert!((f64::from(got) - expected).abs() <= bound, "{case:?}: {got} for {expected}");
        }
    }
}

/// Columns that end inside a chunk and inside a pair, where the type allows it.
fn widths(dtype: DType) -> [usize; 2] {
    match dtype.block_values() {
        1 => [3, 301],
        32 => [32, 352],
        _ => [256, 512],
    }
}

#[test]
fn every_type_and_tile_size_matches_the_twin() {
    for (dtype, cols) in DType::ALL.into_iter().flat_map(|dtype| widths(dtype).map(|cols| (dtype, cols))) {
        let matrix = matrix(dtype, if cols < 300 { 7 } else { 70 }, cols, None);
        for mut cpu in every_cpu(2) {
            for tokens in (1..=13).chain([17, 29]) {
                assert_matches_twin(&mut cpu, &matrix, &random_rows(tokens as u64, tokens, cols, 2.0));
            }
        }
    }
}

#[test]
fn extreme_codes_and_inputs_do_not_overflow() {
    for dtype in DType::ALL.into_iter().filter(|dtype| dtype.is_quantized()) {
        for fill in [0x00, 0x7f, 0x80, 0xff] {
            let matrix = matrix(dtype, 16, 256, Some(fill));
            for (mut cpu, tokens) in
                every_cpu(1).flat_map(|cpu| [1, 3, 9].map(|tokens| (Cpu::new(cpu.isa, 1).unwrap(), tokens)))
            {
                let rows: Vec<_> = (0..tokens).flat_map(|token| [[1.0, -1.0, 0.0][token % 3]; 256]).collect();
                assert_matches_twin(&mut cpu, &matrix, &Rows::from_values(&rows, 256));
            }
        }
    }
}

#[test]
fn a_token_gets_the_same_bits_in_any_company() {
    for dtype in DType::ALL {
        let cols = widths(dtype)[1];
        let ((linear, _), x) = (matrix(dtype, 70, cols, None), random_rows(3, 40, cols, 1.0));
        for (mut one_thread, mut three) in every_cpu(1).zip(every_cpu(3)) {
            let (alone, kind) = product(&mut one_thread, &linear, &Rows::from_values(x.row(0), cols));
            for tokens in [2, 5, 16, 40] {
                let (together, their_kind) =
                    product(&mut three, &linear, &Rows::from_values(&x[..tokens * cols], cols));
                assert!(their_kind == kind || (their_kind == Kind::Bf16 && tokens == 40));
                assert!(
                    their_kind != kind || together.row(0) == alone.row(0),
                    "{dtype:?} {tokens} {}",
                    three.isa.name()
                );
            }
        }
    }
}

#[test]
fn packed_rows_read_back_as_they_were_stored() {
    for dtype in DType::ALL {
        let cols = widths(dtype)[1];
        let ((linear, values), mut row) = (matrix(dtype, 19, cols, None), vec![0.0; cols]);
        for (index, expected) in values.chunks(cols).enumerate() {
            linear.matrix.read_row(index, &mut row);
            assert_eq!(row, expected, "{dtype:?}");
        }
    }
}

#[test]
fn the_gated_product_equals_its_separate_steps_on_mixed_types_with_a_bias() {
    let (mut gate, up) = (matrix(DType::BF16, 70, 64, None).0, matrix(DType::Q4_0, 70, 64, None).0);
    for (mut cpu, tokens) in every_cpu(2).map(|cpu| (cpu, 1)).chain(every_cpu(2).map(|cpu| (cpu, 20))) {
        let (x, bias, mut out) = (random_rows(4, tokens, 64, 1.0), random_rows(5, 1, 70, 1.0), Rows::default());
        gate.bias = None;
        let (gates, ups) = (product(&mut cpu, &gate, &x).0, product(&mut cpu, &up, &x).0);
        gate.bias = Some(bias.to_vec());
        gated(&mut cpu, &x, &gate, &up, Activation::Silu, &mut out);
        for (index, got) in out.iter().enumerate() {
            let gate = gates[index] + bias[index % 70];
            let expected = gate / (1.0 + (-gate).exp()) * ups[index];
            assert!((got - expected).abs() <= 1e-5 * expected.abs(), "{got} for {expected}");
        }
    }
}

#[test]
fn a_nan_in_the_input_reaches_the_output() {
    for dtype in [DType::BF16, DType::Q8_0, DType::Q4_0] {
        let (linear, mut x) = (matrix(dtype, 16, 64, None).0, random_rows(6, 20, 64, 1.0));
        x[40] = f32::NAN;
        for mut cpu in every_cpu(1) {
            let out = product(&mut cpu, &linear, &x).0;
            assert!(out.row(0).iter().all(|value| value.is_nan()) && out.row(1).iter().all(|value| value.is_finite()));
        }
    }
}
