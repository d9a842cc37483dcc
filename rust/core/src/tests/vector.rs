use super::random_rows;
use crate::kernels::{Isa, vector};

fn assert_follows(apply: impl Fn(Isa, &mut [f32]), twin: impl Fn(f64) -> f64, absolute: f64) {
    let inputs = [&random_rows(1, 1, 997, 12.0)[..], &[0.0, 1e-8, 80.0, -80.0, 1e4, -1e4]].concat();
    for isa in Isa::under_test() {
        let mut values = [&inputs[..], &[f32::NAN]].concat();
        apply(isa, &mut values);
        assert!(values.pop().unwrap().is_nan());
        for (&input, &got) in inputs.iter().zip(&values) {
            let expected = twin(input.into());
            assert!(
                (f64::from(got) - expected).abs() <= absolute + 1e-6 * expected.abs(),
                "{input}: {got} for {expected}"
            );
        }
    }
}

#[test]
fn activations_and_the_soft_cap_follow_their_formulas() {
    let root = (2.0 / std::f64::consts::PI).sqrt();
    assert_follows(vector::gelu, |x| x / 2.0 * (1.0 + (root * (x + 0.044715 * x.powi(3))).tanh()), 1e-7);
    assert_follows(vector::silu, |x| x / (1.0 + (-x).exp()), 1e-7);
    assert_follows(|isa, values| vector::soft_cap(isa, 30.0, values), |x| 30.0 * (x / 30.0).tanh(), 1e-5);
}

#[test]
fn rms_norm_matches_its_twin_at_ragged_widths() {
    for (isa, width) in Isa::under_test().into_iter().flat_map(|isa| [1, 15, 16, 77].map(|width| (isa, width))) {
        let (x, weight, mut out) = (random_rows(2, 1, width, 3.0), random_rows(3, 1, width, 1.0), vec![0.0; width]);
        vector::rms_norm(isa, Some(&x), Some(&weight), 0.01, &mut out);
        let rms = (x.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / width as f64 + 0.01).sqrt();
        assert!((0..width).all(|i| (f64::from(out[i]) - f64::from(x[i] * weight[i]) / rms).abs() < 1e-6));
    }
}

#[test]
fn argmax_takes_the_first_of_equals_and_refuses_what_is_not_finite() {
    for (isa, len) in Isa::under_test().into_iter().flat_map(|isa| [2, 16, 1025, 2077].map(|len| (isa, len))) {
        for at in [0, len / 2, len - 1] {
            let with = |value| {
                let mut values = vec![f32::NEG_INFINITY; len];
                (values[len - 1], values[at]) = (-5.0, value);
                vector::argmax(isa, &values)
            };
            assert_eq!([with(-5.0), with(3.0), with(f32::NAN), with(f32::INFINITY)], [Some(at), Some(at), None, None]);
        }
        assert_eq!(vector::argmax(isa, &vec![f32::NEG_INFINITY; len]), None);
    }
}
