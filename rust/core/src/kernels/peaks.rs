//! Loops of nothing but one multiplying instruction, for each that a CPU may have, whether or not a kernel uses it.

use std::hint::black_box;
use std::time::Instant;

use super::isa::{Features as F, LANES};
use crate::cost::Kind;

/// One way to multiply and add.
pub struct Instruction {
    pub name: &'static str,
    needs: F,
    /// The widest numbers that it takes.
    kind: Kind,
    /// Runs so many rounds of independent chains, and returns the operations done.
    run: unsafe fn(usize) -> usize,
}

impl Instruction {
    /// Those of this CPU.
    pub fn available() -> impl Iterator<Item = &'static Self> {
        Self::of(F::detected())
    }

    pub(crate) fn of(features: F) -> impl Iterator<Item = &'static Self> {
        NATIVE.iter().chain(PORTABLE).filter(move |instruction| features.contains(instruction.needs))
    }

    /// Whether it can multiply numbers of that kind, once they are widened.
    pub fn serves(&self, kind: Kind) -> bool {
        self.kind <= kind && (self.kind, kind) != (Kind::F16, Kind::Bf16)
    }

    pub fn run(&self, rounds: usize) -> usize {
        assert!(F::detected().contains(self.needs) && rounds > 0);
        // SAFETY: the CPU has the instruction, and the loop ends.
        unsafe { (self.run)(rounds) }
    }
}

/// The features whose instruction is not clearly faster than the one that kernels can use in its place.
///
/// `vdpbf16ps` has twice the rate of f32 on Zen 4, and half of it on Emerald Rapids. Arm's matrix instructions differ as
/// much between cores. So a millisecond of timing decides, far from any CPU's real ratio.
pub fn slow_features() -> F {
    const CLEARLY_FASTER: f64 = 1.4;
    const RIVALS: [(F, &str, &str); 3] = [
        (F::AVX512_BF16, "AVX-512 BF16", "AVX-512 FMA"),
        (F::ARM_BF16, "BFMMLA", "NEON FMA"),
        (F::I8MM, "SMMLA", "NEON SDOT"),
    ];
    let is_slow = |names: [&str; 2]| {
        let rivals = names.map(|name| Instruction::available().find(|instruction| instruction.name == name));
        let [Some(own), Some(other)] = rivals else { return false };
        let mut best = [0.0f64; 2];
        for turn in 0..80 {
            let start = Instant::now();
            let operations = [own, other][turn % 2].run(4000);
            best[turn % 2] = best[turn % 2].max(operations as f64 / start.elapsed().as_secs_f64());
        }
        best[0] < CLEARLY_FASTER * best[1]
    };
    RIVALS.into_iter().filter(|&(_, own, other)| is_slow([own, other])).map(|(feature, ..)| feature).collect()
}

/// A loop that runs `$step` once for each of `$chains` as `\i`, with `$products` multiply-adds each time.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! instruction {
    ($name:literal, $needs:expr, $kind:ident, $products:expr, $setup:expr, [$($chain:literal)*], $step:expr, $end:expr) => {
        Instruction {
            name: $name,
            needs: $needs,
            kind: Kind::$kind,
            run: |rounds| {
                // SAFETY: the caller vouches for the features. It reads `OPERANDS`, and writes only registers that a
                // call may change.
                unsafe {
                    #[cfg(target_arch = "x86_64")]
                    std::arch::asm!(
                        $setup, ".p2align 6", "2:", $(concat!(".irp i, ", $chain, "\n", $step, "\n.endr"),)* "dec rcx", "jnz 2b", $end,
                        inout("rcx") rounds => _, in("rdx") &OPERANDS, clobber_abi("sysv64"), options(nostack, readonly),
                    );
                    #[cfg(target_arch = "aarch64")]
                    std::arch::asm!(
                        $setup, "2:", $(concat!(".irp i, ", $chain, "\n", $step, "\n.endr"),)* "subs x0, x0, 1", "b.ne 2b", $end,
                        inout("x0") rounds => _, in("x1") &OPERANDS, clobber_abi("C"), options(nostack, readonly),
                    );
                }
                2 * $products * [$($chain),*].len() * rounds
            },
        }
    };
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[repr(C, align(64))]
struct Operands {
    /// Small and not zero as numbers of any kind, so that no sum overflows or turns denormal.
    tile: [[u32; LANES]; 16],
    /// AMX's configuration: eight whole tiles.
    shapes: [[u8; 16]; 4],
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
static OPERANDS: Operands = {
    let mut shapes = [[0; 16]; 4];
    let mut tile = 0;
    while tile < 8 {
        (shapes[0][0], shapes[1][2 * tile], shapes[3][tile]) = (1, 64, 16);
        tile += 1;
    }
    Operands { tile: [[0x2e17_2d35; LANES]; 16], shapes }
};

#[cfg(target_arch = "x86_64")]
macro_rules! vector {
    ($name:literal, $needs:expr, $kind:ident, $products:expr, $register:literal, $step:expr) => {
        instruction!(
            $name, $needs, $kind, $products,
            concat!(".irp i, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\nvmovups ", $register, r"\i, [rdx]", "\n.endr"),
            [0 1 2 3 4 5 6 7 8 9 10 11 12], $step, "vzeroupper"
        )
    };
}

#[cfg(target_arch = "x86_64")]
macro_rules! tiles {
    ($name:literal, $needs:expr, $kind:ident, $depth:literal, $step:literal) => {
        instruction!(
            $name, $needs, $kind, 16 * 16 * $depth,
            "ldtilecfg [rdx + 1024]\nmov eax, 64\ntileloadd tmm6, [rdx + rax]\ntileloadd tmm7, [rdx + rax]",
            [0 1 2 3 4 5], concat!($step, r" tmm\i, tmm6, tmm7"), "tilerelease"
        )
    };
}

/// Without VNNI, pairs of products come in 16 bits. Those of full bytes must be widened at once.
#[cfg(target_arch = "x86_64")]
macro_rules! pairs {
    ($r:literal, widened) => {
        concat!(
            "vpmaddubsw ",
            $r,
            "13, ",
            $r,
            "14, ",
            $r,
            "15\nvpmaddwd ",
            $r,
            "13, ",
            $r,
            "13, ",
            $r,
            "15\nvpaddd ",
            $r,
            r"\i, ",
            $r,
            r"\i, ",
            $r,
            "13"
        )
    };
    ($r:literal) => {
        concat!("vpmaddubsw ", $r, "13, ", $r, "14, ", $r, "15\nvpaddw ", $r, r"\i, ", $r, r"\i, ", $r, "13")
    };
}

#[cfg(target_arch = "x86_64")]
static NATIVE: &[Instruction] = &[
    tiles!("AMX int8", F::AMX, Int8, 64, "tdpbssd"),
    tiles!("AMX bf16", F::AMX, Bf16, 32, "tdpbf16ps"),
    tiles!("AMX fp16", F::AMX_FP16, F16, 32, "tdpfp16ps"),
    vector!("AVX-512 VNNI", F::AVX512.union(F::AVX512_VNNI), Int8, 64, "zmm", r"vpdpbusd zmm\i, zmm14, zmm15"),
    vector!("AVX-512 BF16", F::AVX512.union(F::AVX512_BF16), Bf16, 32, "zmm", r"vdpbf16ps zmm\i, zmm14, zmm15"),
    vector!("AVX-512 FP16", F::AVX512.union(F::AVX512_FP16), F16, 32, "zmm", r"vfmadd231ph zmm\i, zmm14, zmm15"),
    vector!("AVX-512 16-bit sums", F::AVX512, Int6, 64, "zmm", pairs!("zmm")),
    vector!("AVX-512 widened sums", F::AVX512, Int8, 64, "zmm", pairs!("zmm", widened)),
    vector!("AVX-512 FMA", F::AVX512, F32, 16, "zmm", r"vfmadd231ps zmm\i, zmm14, zmm15"),
    vector!("AVX-VNNI", F::AVX_VNNI, Int8, 32, "ymm", r"{{vex}} vpdpbusd ymm\i, ymm14, ymm15"),
    vector!("AVX2 16-bit sums", F::AVX2, Int6, 32, "ymm", pairs!("ymm")),
    vector!("AVX2 widened sums", F::AVX2, Int8, 32, "ymm", pairs!("ymm", widened)),
    vector!("AVX2 FMA", F::AVX2, F32, 8, "ymm", r"vfmadd231ps ymm\i, ymm14, ymm15"),
    instruction!(
        "SSE2 16-bit products", F::empty(), Int8, 8, "movups xmm15, [rdx]",
        [0 1 2 3 4 5 6 7], "movaps xmm13, xmm15\npmaddwd xmm13, xmm15\npaddd xmm\\i, xmm13", ""
    ),
];

#[cfg(target_arch = "aarch64")]
macro_rules! vector {
    ($name:literal, $needs:expr, $kind:ident, $products:expr, $extension:literal, $step:expr) => {
        instruction!(
            $name, $needs, $kind, $products,
            concat!(".arch_extension ", $extension, "\n.irp i, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,31\n", r"ldr q\i, [x1]", "\n.endr"),
            [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23], $step, ""
        )
    };
}

#[cfg(target_arch = "aarch64")]
static NATIVE: &[Instruction] = &[
    vector!("SMMLA", F::I8MM, Int8, 32, "i8mm", r"smmla v\i\().4s, v31.16b, v31.16b"),
    vector!("BFMMLA", F::ARM_BF16, Bf16, 16, "bf16", r"bfmmla v\i\().4s, v31.8h, v31.8h"),
    vector!("NEON SDOT", F::NEON, Int8, 16, "dotprod", r"sdot v\i\().4s, v31.16b, v31.16b"),
    vector!("NEON FP16", F::NEON, F16, 8, "fp16", r"fmla v\i\().8h, v31.8h, v31.8h"),
    vector!("NEON 16-bit sums", F::empty(), Int8, 8, "simd", r"smlal v\i\().8h, v31.8b, v31.8b"),
    vector!("NEON FMA", F::empty(), F32, 4, "simd", r"fmla v\i\().4s, v31.4s, v31.4s"),
];

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
static NATIVE: &[Instruction] = &[];

static PORTABLE: &[Instruction] = &[Instruction {
    name: "multiply and add",
    needs: F::empty(),
    kind: Kind::F32,
    run: |rounds| {
        // Halving and adding one settles at 2.
        let (mut sums, (half, one)) = black_box(([1.5f32; 3 * LANES], (0.5, 1.0)));
        for _ in 0..rounds {
            sums.iter_mut().for_each(|sum| *sum = *sum * half + one);
        }
        2 * black_box(sums).len() * rounds
    },
}];
