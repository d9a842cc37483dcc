//! Kernel sets: the names that users choose by, each for the features that its kernels may use.

use std::sync::OnceLock;

use super::{Features as F, Portable, Simd};
use crate::error::{Error, Result};
use crate::kernels::{matmul, peaks};

const AVX512_INTEGERS: F = F::AVX2.union(F::AVX512).union(F::AVX512_VNNI);

/// Best first: a name, what the CPU must have, and what is used besides if it has it.
const SETS: [(&str, F, F); 7] = [
    ("amx", AVX512_INTEGERS.union(F::AMX), F::empty()),
    ("avx512", F::AVX2.union(F::AVX512), F::AVX512_VNNI.union(F::AVX512_BF16)),
    ("avxvnni", F::AVX2.union(F::AVX_VNNI), F::empty()),
    ("avx2", F::AVX2, F::empty()),
    ("i8mm", F::NEON.union(F::I8MM), F::ARM_BF16),
    ("neon", F::NEON, F::empty()),
    ("scalar", F::empty(), F::empty()),
];

/// The sets of a CPU, without the features that it `has` but that are `slow` on it.
pub fn sets_of(has: F, slow: F) -> impl Iterator<Item = (&'static str, F)> {
    let usable = SETS.into_iter().filter(move |&(_, needs, _)| has.contains(needs));
    usable.map(move |(name, needs, more)| (name, (needs | more & has) - slow))
}

/// The widest vectors of a set, for all work but matrix products.
#[derive(Clone, Copy, Debug)]
pub enum Vectors {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(super::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(super::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(super::Neon),
    #[cfg(all(test, target_arch = "x86_64"))]
    Wide(Portable<true>),
}

/// A kernel set that this CPU can run.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    name: &'static str,
    features: F,
    pub(crate) vectors: Vectors,
}

impl Isa {
    fn new((name, features): (&'static str, F)) -> Self {
        fn within<S: Simd>(features: F) -> Option<S> {
            S::detect().filter(|_| features.contains(S::NEEDS))
        }
        assert!((F::detected() | F::WIDE_MODEL | F::AMX_MODEL).contains(features));
        let widest_first = [
            #[cfg(target_arch = "x86_64")]
            within(features).map(Vectors::Avx512),
            #[cfg(target_arch = "x86_64")]
            within(features).map(Vectors::Avx2),
            #[cfg(target_arch = "aarch64")]
            within(features).map(Vectors::Neon),
            #[cfg(all(test, target_arch = "x86_64"))]
            features.contains(F::WIDE_MODEL).then_some(Vectors::Wide(Portable)),
            Some(Vectors::Portable(Portable)),
        ];
        Self { name, features, vectors: widest_first.into_iter().flatten().next().expect("the last is always there") }
    }

    /// Best first.
    pub fn available() -> Vec<Self> {
        static SLOW: OnceLock<F> = OnceLock::new();
        sets_of(F::detected(), *SLOW.get_or_init(peaks::slow_features)).map(Self::new).collect()
    }

    /// Sets that reach every kernel that this CPU can run, slow or not, and the stand-ins for those that it can't.
    #[cfg(test)]
    pub fn under_test() -> Vec<Self> {
        let without = [F::empty(), F::AVX512_BF16, F::AVX512_BF16 | F::AVX512_VNNI];
        let mut sets = Vec::new();
        for set in without.into_iter().flat_map(|slow| sets_of(F::detected(), slow)) {
            sets.extend((!sets.contains(&set)).then_some(set));
        }
        if cfg!(target_arch = "x86_64") {
            sets.extend([("wide model", F::WIDE_MODEL), ("amx model", F::WIDE_MODEL | F::AMX_MODEL)]);
        }
        // An emulator is slow, and is run once for each set.
        let only = std::env::var("INFER_PROF_EXPECT_ISA").ok();
        sets.into_iter().filter(|(name, _)| only.as_ref().is_none_or(|only| only == name)).map(Self::new).collect()
    }

    /// The set of that name, or the best one.
    pub fn select(name: Option<&str>) -> Result<Self> {
        let sets = Self::available();
        let isa = sets.iter().copied().find(|isa| name.is_none_or(|name| isa.name == name)).ok_or_else(|| {
            let names = sets.iter().map(|isa| isa.name).collect::<Vec<_>>().join(", ");
            Error::Input(format!("This CPU has no kernel set {:?}. Choose one of {names}.", name.unwrap_or_default()))
        })?;
        static AMX_AGREES: OnceLock<bool> = OnceLock::new();
        if isa.features.contains(F::AMX) && !AMX_AGREES.get_or_init(|| matmul::agrees_with_reference(isa)) {
            return Err(Error::Input(
                "The AMX kernels give wrong results on this CPU. Set INFER_PROF_ISA=avx512, and report it.".into(),
            ));
        }
        Ok(isa)
    }

    pub fn name(self) -> &'static str {
        self.name
    }

    pub(crate) fn features(self) -> F {
        self.features
    }
}
