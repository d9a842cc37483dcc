use crate::ceilings;
use crate::cost::Kind;
use crate::kernels::peaks::Instruction;
use crate::pool::Pool;
use crate::timing::Stopwatch;

#[test]
fn every_instruction_of_this_cpu_runs_and_counts_its_rounds() {
    for instruction in Instruction::available() {
        assert_eq!(instruction.run(30), 3 * instruction.run(10), "{}", instruction.name);
    }
}

#[test]
fn a_narrower_format_never_has_a_lower_peak() {
    let peaks = ceilings::peak_flops(&Pool::new(1).unwrap(), 1, &mut Stopwatch::default()).unwrap();
    let [f32, f16, bf16, int8, int6] = Kind::ALL.map(|kind| peaks[kind as usize].samples[0]);
    assert!(0.0 < f32 && f32 <= f16.min(bf16) && f16.max(bf16) <= int8 && int8 <= int6);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_ceiling_draws_on_instructions_that_no_kernel_uses() {
    use crate::kernels::Features;

    let serving = |features, kind| -> Vec<_> {
        Instruction::of(features).filter(|each| each.serves(kind)).map(|each| each.name).collect()
    };
    let emerald_rapids = Features::all() - Features::AMX_FP16;
    assert_eq!(serving(emerald_rapids, Kind::F32), ["AVX-512 FMA", "AVX2 FMA", "multiply and add"]);
    assert_eq!(serving(emerald_rapids, Kind::F16)[0], "AVX-512 FP16");
    assert_eq!(serving(emerald_rapids, Kind::Bf16)[..3], ["AMX bf16", "AVX-512 BF16", "AVX-512 FMA"]);
    assert_eq!(serving(emerald_rapids, Kind::Int6)[0], "AMX int8");
    assert_eq!(serving(Features::AVX2 | Features::AVX512 | Features::AVX512_VNNI, Kind::Int8)[0], "AVX-512 VNNI");
    assert_eq!(serving(Features::AVX2, Kind::Int8)[0], "AVX2 widened sums");
}

#[test]
fn memory_is_read_after_an_eviction_that_changes_no_value() {
    let (pool, lines) = (Pool::new(2).unwrap(), vec![[7; 16]; 100]);
    crate::kernels::probe::evict(&lines);
    assert_eq!(crate::kernels::probe::read::<4>(crate::kernels::Isa::available()[0], &lines, true), 7 * 16 * 100);
    let samples = ceilings::memory_bandwidth(&pool, 1 << 16, 2, &mut Stopwatch::default()).unwrap();
    assert!(samples.len() == 2 && samples.iter().all(|rate| rate.is_finite() && *rate > 0.0));
}
