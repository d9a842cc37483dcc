//! The instruction set extensions that kernels and ceilings are chosen by.

use std::sync::OnceLock;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Features: u32 {
        /// With FMA and F16C.
        const AVX2 = 1;
        const AVX_VNNI = 1 << 1;
        /// F, BW and VL.
        const AVX512 = 1 << 2;
        const AVX512_VNNI = 1 << 3;
        const AVX512_BF16 = 1 << 4;
        const AVX512_FP16 = 1 << 5;
        /// Tiles of bf16 and of int8, and the system's leave to use them.
        const AMX = 1 << 6;
        const AMX_FP16 = 1 << 7;
        /// With dotprod and fp16.
        const NEON = 1 << 8;
        const I8MM = 1 << 9;
        const ARM_BF16 = 1 << 10;
        /// Stand-ins in plain Rust, for the tile shapes of AVX-512 and for AMX. Only tests have them.
        const WIDE_MODEL = 1 << 30;
        const AMX_MODEL = 1 << 31;
    }
}

impl Features {
    /// Those of this CPU.
    pub fn detected() -> Self {
        static DETECTED: OnceLock<Features> = OnceLock::new();
        *DETECTED
            .get_or_init(|| found().into_iter().filter_map(|(feature, is_there)| is_there.then_some(feature)).collect())
    }
}

#[cfg(target_arch = "x86_64")]
fn found() -> [(Features, bool); 8] {
    use std::arch::x86_64::__cpuid_count;

    macro_rules! has {
        ($($name:tt)*) => { true $(&& is_x86_feature_detected!($name))* };
    }
    // Rust can't detect AMX yet. Every CPU with AVX-512 BF16 has both leaves.
    const TILES_BF16_INT8: u32 = 1 << 24 | 1 << 22 | 1 << 25;
    let amx = has!("avx512bf16") && __cpuid_count(7, 0).edx & TILES_BF16_INT8 == TILES_BF16_INT8 && may_use_tiles();
    [
        (Features::AVX2, has!("avx2" "fma" "f16c")),
        (Features::AVX_VNNI, has!("avxvnni")),
        (Features::AVX512, has!("avx512f" "avx512bw" "avx512vl")),
        (Features::AVX512_VNNI, has!("avx512vnni")),
        (Features::AVX512_BF16, has!("avx512bf16")),
        (Features::AVX512_FP16, has!("avx512fp16")),
        (Features::AMX, amx),
        (Features::AMX_FP16, amx && __cpuid_count(7, 1).eax >> 21 & 1 == 1),
    ]
}

/// Linux wants to be asked, once a process, and may refuse.
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
fn may_use_tiles() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes two numbers, and touches no memory.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

/// Other systems only have to save the tiles' state.
#[cfg(all(target_arch = "x86_64", not(target_os = "linux")))]
fn may_use_tiles() -> bool {
    // SAFETY: the caller found AVX-512, which needs XSAVE.
    unsafe { std::arch::x86_64::_xgetbv(0) >> 17 & 3 == 3 }
}

#[cfg(target_arch = "aarch64")]
fn found() -> [(Features, bool); 3] {
    use std::arch::is_aarch64_feature_detected as has;

    [
        (Features::NEON, has!("dotprod") && has!("fp16")),
        (Features::I8MM, has!("i8mm")),
        (Features::ARM_BF16, has!("bf16")),
    ]
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn found() -> [(Features, bool); 0] {
    []
}
