//! Every fast path against a plain twin in f64, on every kernel set that the CPU has. All inputs are seeded.

mod attention;
mod cache;
mod ceilings;
mod draft;
mod gguf;
mod layers;
mod mask;
mod matmul;
mod model;
mod pool;
mod quantize;
mod recurrent;
mod screen;
mod table;
mod vector;

use crate::kernels::Isa;
use crate::ops::{Cpu, Rows};

fn every_cpu(threads: usize) -> impl Iterator<Item = Cpu> {
    Isa::under_test().into_iter().map(move |isa| Cpu::new(isa, threads).unwrap())
}

/// Uniform in ±`bound`.
fn random_rows(seed: u64, count: usize, width: usize, bound: f32) -> Rows {
    let (mut rng, mut rows) = (fastrand::Rng::with_seed(seed), Rows::default());
    rows.reshape(count, width).fill_with(|| (2.0 * rng.f32() - 1.0) * bound);
    rows
}

/// Removed when dropped.
struct TempFile(std::path::PathBuf);

impl TempFile {
    fn holding(bytes: &[u8]) -> Self {
        let path = std::env::temp_dir().join(format!("infer-prof-{}-{}", std::process::id(), fastrand::u64(..)));
        std::fs::write(&path, bytes).unwrap();
        Self(path)
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        std::fs::remove_file(&self.0).unwrap();
    }
}

/// A set that is left out by mistake would pass every other test. `INFER_PROF_EXPECT_ISA` names the best one due,
/// and the tests then run on it alone.
#[test]
fn the_best_kernel_set_is_the_expected_one() {
    let names: Vec<_> = Isa::under_test().into_iter().map(Isa::name).collect();
    println!("kernel sets under test: {names:?}");
    match std::env::var("INFER_PROF_EXPECT_ISA") {
        Ok(expected) => assert!(Isa::select(None).unwrap().name() == expected && names == [&expected]),
        Err(_) => assert!(names.contains(&"scalar")),
    }
    assert!(Isa::select(Some("mmx")).unwrap_err().to_string().contains("Choose one of"));
}
