//! The types that weights are stored in, with ggml's block layouts.

#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DType {
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q4_K,
    Q5_K,
    Q6_K,
}

use DType::*;

impl DType {
    pub const ALL: [Self; 11] = [F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K];

    pub fn name(self) -> String {
        format!("{self:?}")
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.name().eq_ignore_ascii_case(name))
    }

    pub const fn block_values(self) -> usize {
        match self {
            F32 | F16 | BF16 => 1,
            Q8_0 | Q4_0 | Q4_1 | Q5_0 | Q5_1 => 32,
            Q4_K | Q5_K | Q6_K => 256,
        }
    }

    pub const fn block_bytes(self) -> usize {
        match self {
            F32 => 4,
            F16 | BF16 => 2,
            Q8_0 => 34,
            Q4_0 => 18,
            Q4_1 => 20,
            Q5_0 => 22,
            Q5_1 => 24,
            Q4_K => 144,
            Q5_K => 176,
            Q6_K => 210,
        }
    }

    pub const fn is_quantized(self) -> bool {
        self.block_values() > 1
    }

    /// The size of `values` values, which must be whole blocks.
    pub const fn bytes(self, values: usize) -> usize {
        values / self.block_values() * self.block_bytes()
    }
}
