//! Which kernel multiplies which weights with how many tokens, on which CPU.

use std::ops::RangeInclusive;

use super::input::{FEW_TOKENS, Form};
use super::work::{self, Work};
use crate::kernels::isa::{self, Features, Isa, Portable, Simd};
use crate::weights::DType;

#[derive(Clone, Copy)]
enum Weights {
    Floats,
    Bf16,
    Quants,
}

/// One way to multiply, with all that it takes.
pub struct Kernel {
    pub name: &'static str,
    needs: Features,
    weights: Weights,
    tokens: RangeInclusive<usize>,
    /// Of the activations.
    pub form: Form,
    /// Needs the features, and work that the kernel [takes](Self::takes), with input in its form.
    pub(super) run: unsafe fn(&Work),
}

const ANY: RangeInclusive<usize> = 1..=usize::MAX;
const MANY: RangeInclusive<usize> = FEW_TOKENS + 1..=usize::MAX;

const fn floats<S: Simd>(name: &'static str) -> Kernel {
    Kernel { name, needs: S::NEEDS, weights: Weights::Floats, tokens: ANY, form: Form::Floats, run: work::floats::<S> }
}

const fn quants<S: Simd>(name: &'static str) -> Kernel {
    Kernel { name, needs: S::NEEDS, weights: Weights::Quants, tokens: ANY, form: Form::Bytes, run: work::quants::<S> }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::*;
    use crate::kernels::matmul::amx::{self, Unit};

    pub const fn dot_bf16<S: Simd>(name: &'static str) -> Kernel {
        Kernel {
            name,
            needs: S::NEEDS,
            weights: Weights::Bf16,
            tokens: MANY,
            form: Form::Bf16,
            run: work::dot_bf16::<S>,
        }
    }

    /// Scales for each 32 values would leave the tiles idle, so a long prompt widens quantised weights to bf16.
    pub const fn amx_bf16<U: Unit>(weights: Weights) -> Kernel {
        Kernel { name: "amx bf16", needs: U::NEEDS, weights, tokens: MANY, form: Form::Bf16, run: amx::bf16::<U> }
    }

    /// One token too, so that decoding and verifying a draft give bit-identical logits.
    pub const fn amx_split<U: Unit>() -> Kernel {
        let (tokens, run) = (1..=FEW_TOKENS, amx::split_bf16::<U>);
        Kernel { name: "amx bf16 x3", needs: U::NEEDS, weights: Weights::Bf16, tokens, form: Form::SplitBf16, run }
    }

    /// Gives VNNI's bits. With fewer tokens, storing a tile for each block costs more than it saves.
    pub const fn amx_int8<U: Unit>() -> Kernel {
        let (tokens, run) = (8..=FEW_TOKENS, amx::int8::<U>);
        Kernel { name: "amx int8", needs: U::NEEDS, weights: Weights::Quants, tokens, form: Form::Bytes, run }
    }
}

#[cfg(target_arch = "x86_64")]
static NATIVE: &[Kernel] = &[
    x86::amx_bf16::<super::amx::Hardware>(Weights::Bf16),
    x86::amx_bf16::<super::amx::Hardware>(Weights::Quants),
    x86::amx_split::<super::amx::Hardware>(),
    x86::amx_int8::<super::amx::Hardware>(),
    x86::dot_bf16::<isa::Avx512<true, true>>("avx512 bf16"),
    quants::<isa::Avx512<true>>("avx512 vnni"),
    quants::<isa::Avx512>("avx512 int16"),
    floats::<isa::Avx512>("avx512 f32"),
    quants::<isa::Avx2<true>>("avx vnni"),
    quants::<isa::Avx2>("avx2 int16"),
    floats::<isa::Avx2>("avx2 f32"),
];

#[cfg(target_arch = "aarch64")]
static NATIVE: &[Kernel] = &[
    Kernel {
        name: "bfmmla",
        needs: Features::NEON.union(Features::ARM_BF16),
        weights: Weights::Bf16,
        tokens: MANY,
        form: Form::Bf16,
        run: super::mmla::bf16,
    },
    Kernel {
        name: "smmla",
        needs: Features::NEON.union(Features::I8MM),
        weights: Weights::Quants,
        tokens: MANY,
        form: Form::Bytes,
        run: super::mmla::quants,
    },
    quants::<isa::Neon>("neon sdot"),
    floats::<isa::Neon>("neon f32"),
];

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
static NATIVE: &[Kernel] = &[];

static PORTABLE: &[Kernel] = &[
    #[cfg(all(test, target_arch = "x86_64"))]
    x86::amx_bf16::<super::amx::Model>(Weights::Bf16),
    #[cfg(all(test, target_arch = "x86_64"))]
    x86::amx_bf16::<super::amx::Model>(Weights::Quants),
    #[cfg(all(test, target_arch = "x86_64"))]
    x86::amx_split::<super::amx::Model>(),
    #[cfg(all(test, target_arch = "x86_64"))]
    x86::amx_int8::<super::amx::Model>(),
    #[cfg(all(test, target_arch = "x86_64"))]
    x86::dot_bf16::<Portable<true>>("wide bf16"),
    #[cfg(all(test, target_arch = "x86_64"))]
    quants::<Portable<true>>("wide int32"),
    #[cfg(all(test, target_arch = "x86_64"))]
    floats::<Portable<true>>("wide f32"),
    quants::<Portable>("scalar int32"),
    floats::<Portable>("scalar f32"),
];

impl Kernel {
    pub(super) fn takes(&self, dtype: DType, tokens: usize) -> bool {
        self.tokens.contains(&tokens)
            && match self.weights {
                Weights::Floats => !dtype.is_quantized(),
                Weights::Bf16 => dtype == DType::BF16,
                Weights::Quants => dtype.is_quantized(),
            }
    }

    /// The first row that fits.
    pub(crate) fn choose(features: Features, dtype: DType, tokens: usize) -> &'static Self {
        let fits = |kernel: &&Self| features.contains(kernel.needs) && kernel.takes(dtype, tokens);
        NATIVE.iter().chain(PORTABLE).find(fits).unwrap_or_else(|| panic!("no kernel takes {tokens} tokens"))
    }
}

impl Isa {
    pub fn kernel(self, dtype: DType, tokens: usize) -> &'static Kernel {
        Kernel::choose(self.features(), dtype, tokens)
    }

    /// Whether bf16 weights are kept [in 12 bits](super::packed). That takes cores with time to spare while they wait
    /// for memory, which Arm's narrow vectors and wide memory may not leave.
    pub fn packs_bf16(self) -> bool {
        self.features().intersects(Features::AVX2 | Features::WIDE_MODEL)
    }

    /// The most panels in a strip of many tokens, and the strips that each thread should have if they are that wide.
    ///
    /// A strip's panels share each fetch of the input, which AMX uses up far faster. But threads wait for the last.
    pub(super) fn widest_strips(self) -> (usize, usize) {
        if self.features().intersects(Features::AMX | Features::AMX_MODEL) { (8, 4) } else { (4, 32) }
    }
}
