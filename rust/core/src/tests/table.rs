//! What each class of CPU gets from the kernel table.

use crate::kernels::{Features as F, Kernel, sets_of};
use crate::weights::DType::{self, BF16, F16, Q4_K, Q8_0};

/// Decode, verifying a draft and prefill, for bf16 and for quantised weights, and then f16.
const WORK: [(DType, usize); 7] = [(BF16, 1), (BF16, 8), (BF16, 256), (Q4_K, 1), (Q8_0, 8), (Q4_K, 256), (F16, 256)];

/// The best set of a CPU that `has` features, of which some are `slow`, and its kernels.
fn chosen(has: F, slow: F) -> (&'static str, [&'static str; 7]) {
    let (name, features) = sets_of(has, slow).next().unwrap();
    (name, WORK.map(|(dtype, tokens)| Kernel::choose(features, dtype, tokens).name))
}

fn plain(floats: &'static str, quants: &'static str) -> [&'static str; 7] {
    [floats, floats, floats, quants, quants, quants, floats]
}

#[test]
fn a_cpu_without_vectors_gets_plain_rust() {
    assert_eq!(chosen(F::empty(), F::empty()), ("scalar", plain("scalar f32", "scalar int32")));
}

#[test]
#[should_panic(expected = "no kernel takes 0 tokens")]
fn work_that_no_kernel_takes_is_an_error() {
    Kernel::choose(F::empty(), BF16, 0);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn each_class_of_x86_gets_its_kernels() {
    let (none, skylake) = (F::empty(), F::AVX2 | F::AVX512);
    let cascade_lake = skylake | F::AVX512_VNNI;
    let zen_4 = cascade_lake | F::AVX512_BF16;
    let without_tiles = zen_4 | F::AVX_VNNI | F::AVX512_FP16;
    let (vnni, emerald_rapids) = (plain("avx512 f32", "avx512 vnni"), without_tiles | F::AMX);
    let mut with_bf16 = vnni;
    with_bf16[2] = "avx512 bf16";

    assert_eq!(chosen(F::AVX2, none), ("avx2", plain("avx2 f32", "avx2 int16")));
    assert_eq!(chosen(F::AVX2 | F::AVX_VNNI, none), ("avxvnni", plain("avx2 f32", "avx vnni")));
    assert_eq!(chosen(skylake, none), ("avx512", plain("avx512 f32", "avx512 int16")));
    assert_eq!(chosen(cascade_lake, none), ("avx512", vnni));
    assert_eq!(chosen(zen_4, none), ("avx512", with_bf16));
    assert_eq!(chosen(zen_4 | F::AVX_VNNI, none), ("avx512", with_bf16), "Zen 5");
    assert_eq!(chosen(without_tiles, F::AVX512_BF16), ("avx512", vnni));
    let tiles = ["amx bf16 x3", "amx bf16 x3", "amx bf16", "avx512 vnni", "amx int8", "amx bf16", "avx512 f32"];
    assert_eq!(chosen(emerald_rapids, F::AVX512_BF16), ("amx", tiles));
    let names: Vec<_> = sets_of(emerald_rapids, none).map(|set| set.0).collect();
    assert_eq!(names, ["amx", "avx512", "avxvnni", "avx2", "scalar"]);
}

#[test]
#[cfg(target_arch = "aarch64")]
fn each_class_of_arm_gets_its_kernels() {
    let (graviton_3, neon) = (F::NEON | F::I8MM | F::ARM_BF16, plain("neon f32", "neon sdot"));
    let mut matrices = neon;
    assert_eq!(chosen(F::NEON, F::empty()), ("neon", neon));
    assert_eq!(chosen(graviton_3, F::I8MM | F::ARM_BF16), ("i8mm", neon));
    matrices[5] = "smmla";
    assert_eq!(chosen(graviton_3, F::ARM_BF16), ("i8mm", matrices));
    matrices[2] = "bfmmla";
    assert_eq!(chosen(graviton_3, F::empty()), ("i8mm", matrices));
}
