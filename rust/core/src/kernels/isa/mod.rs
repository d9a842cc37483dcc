//! The few operations that kernels are built from, and one module for each instruction set that provides them.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use bytemuck::{Pod, cast};

use crate::error::{Error, Result};

pub const LANES: usize = 16;

/// Vectors of 16 lanes. A value of the type proves that the CPU has the instructions.
///
/// Methods become single instructions only when inlined into [`Self::enter`], so everything between the two is
/// `#[inline(always)]`, closures included.
pub trait Simd: Copy {
    /// 16 `f32`.
    type F: Pod;
    /// 16 lanes of 32 bits.
    type I: Pod;

    /// The most tokens in a float tile and in an integer tile, for the sums to stay in registers.
    const FLOAT_TOKENS: usize;
    const INTEGER_TOKENS: usize;
    /// The most tokens with which a tile has registers for two panels.
    const PAIRED_TOKENS: usize;
    /// [`Self::dot_codes`] sums in 16 bits, so it must be finished before they overflow.
    const NARROW_SUMS: bool = false;
    /// There is a [`Self::dot_signed`]. Without one, [`Self::dot_codes`] takes codes up to 255.
    const SIGNED_DOT: bool = true;
    /// There is a [`Self::dot_bf16`].
    const BF16_DOT: bool = false;

    /// Calls `work` in a function of its own that is compiled for this instruction set.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::F;
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// A NaN in `b` is kept, here and in `min`.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    fn widen_f16(self, halves: &[u16; LANES]) -> Self::F;
    fn to_float(self, a: Self::I) -> Self::F;

    fn splat_bits(self, bits: u32) -> Self::I;
    fn add_int(self, a: Self::I, b: Self::I) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn shl(self, a: Self::I, bits: u32) -> Self::I;
    fn shr(self, a: Self::I, bits: u32) -> Self::I;
    fn shr_signed(self, a: Self::I, bits: u32) -> Self::I;

    /// The lanes of `a` whose bits are set, and the others of `b`. The lanes' bits start at `first`, 0 or 16.
    #[inline(always)]
    fn select(self, bits: u32, first: usize, a: Self::F, b: Self::F) -> Self::F {
        let own_bits: [u32; LANES] = std::array::from_fn(|lane| 1 << lane);
        let set = self.and(self.splat_bits(bits >> first), cast(own_bits));
        let mask = self.shr_signed(self.add_int(set, self.splat_bits(i32::MAX as u32)), 31);
        cast(self.xor(cast(b), self.and(mask, self.xor(cast(a), cast(b)))))
    }

    /// Adds to each lane the dot product of its four small unsigned `codes` with its four signed `bytes`.
    fn dot_codes(self, sums: Self::I, codes: Self::I, bytes: Self::I) -> Self::I;

    /// Turns the sums of [`Self::dot_codes`] into one `i32` a lane.
    #[inline(always)]
    fn finish_sums(self, sums: Self::I) -> Self::I {
        sums
    }

    /// Adds to each `i32` lane the dot product of four signed `codes` with four `bytes` from -127 to 127.
    fn dot_signed(self, _sums: Self::I, _codes: Self::I, _bytes: Self::I) -> Self::I {
        unreachable!("SIGNED_DOT is off")
    }

    /// Each byte's magnitude, and a mask of the bytes that are negative. Only sets with narrow sums need it.
    fn split_signs(self, _codes: Self::I) -> (Self::I, Self::I) {
        unreachable!("NARROW_SUMS is off")
    }

    /// [`Self::dot_signed`] less the magnitudes of the negative codes, from what [`Self::split_signs`] gave.
    ///
    /// Flipping a byte's bits gives one less than negating it, but does not compete with the multiplies for a port.
    #[inline(always)]
    fn dot_flipped(self, sums: Self::I, magnitudes: Self::I, negative: Self::I, bytes: Self::I) -> Self::I {
        let pairs = self.dot_codes(self.splat_bits(0), magnitudes, self.xor(bytes, negative));
        self.add_int(sums, self.finish_sums(pairs))
    }

    /// Hides a value from the optimiser, at no cost. Left alone, it regroups integer sums until they spill.
    #[inline(always)]
    fn pinned(self, a: Self::I) -> Self::I {
        a
    }

    /// Adds to each lane the dot product of two pairs of bf16.
    fn dot_bf16(self, _sums: Self::F, _a: Self::I, _b: Self::I) -> Self::F {
        unreachable!("BF16_DOT is off")
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        prefetch(address);
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::F {
        bytemuck::pod_read_unaligned(bytemuck::bytes_of(values))
    }

    #[inline(always)]
    fn lanes(self, a: Self::F) -> [f32; LANES] {
        cast(a)
    }
}

/// Asks for a cache line. Any address will do, as nothing is read.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    // SAFETY: a prefetch never faults and changes no state.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Applies an intrinsic to each of the registers that make up a vector.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! each_register {
    ([$($index:literal),*], |$i:ident| $intrinsic:expr) => {
        // SAFETY: the caller holds the value that proves the CPU to have the instruction, which touches only registers.
        unsafe { [$({ let $i = $index; $intrinsic }),*] }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use each_register;

/// A kernel set that this CPU can run.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    Portable(portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    /// AVX-512's tile shapes and choice of instructions in plain Rust, so that any x86 CPU tests those paths.
    #[cfg(all(test, target_arch = "x86_64"))]
    Wide(portable::Portable<true>),
}

/// Evaluates `$body`, compiled for the instruction set, with `$s` as its [`Simd`].
macro_rules! with_simd {
    ($isa:expr, |$s:ident| $body:expr) => {
        match $isa {
            $crate::kernels::Isa::Portable($s) => $s.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::Isa::Avx2($s) => $s.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::Isa::Avx512($s) => $s.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            $crate::kernels::Isa::Neon($s) => $s.enter(
                #[inline(always)]
                || $body,
            ),
            #[cfg(all(test, target_arch = "x86_64"))]
            $crate::kernels::Isa::Wide($s) => $s.enter(
                #[inline(always)]
                || $body,
            ),
        }
    };
}
pub(crate) use with_simd;

impl Isa {
    /// Best first.
    pub fn available() -> Vec<Self> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Self::Neon),
            Some(Self::Portable(portable::Portable)),
            #[cfg(all(test, target_arch = "x86_64"))]
            Some(Self::Wide(portable::Portable)),
        ];
        sets.into_iter().flatten().collect()
    }

    /// The set of that name, or the best one.
    pub fn select(name: Option<&str>) -> Result<Self> {
        let sets = Self::available();
        let Some(name) = name else { return Ok(sets[0]) };
        sets.iter().copied().find(|isa| isa.name() == name).ok_or_else(|| {
            let names = sets.iter().map(|isa| isa.name()).collect::<Vec<_>>().join(", ");
            Error::Input(format!("This CPU has no kernel set {name:?}. Choose one of {names}."))
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable(_) => "scalar",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            #[cfg(all(test, target_arch = "x86_64"))]
            Self::Wide(_) => "wide",
        }
    }

    pub(crate) fn has_bf16_dot(self) -> bool {
        fn of<S: Simd>(_: S) -> bool {
            S::BF16_DOT
        }
        with_simd!(self, |s| of(s))
    }
}
