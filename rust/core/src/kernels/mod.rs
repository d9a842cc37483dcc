//! All SIMD code. Each kernel is written once against [`isa::Simd`], and an [`Isa`] picks the instructions at run time.
//!
//! A vector's 16 lanes are 16 *outputs*. No sum ever crosses lanes, so an output adds its terms in the same order
//! whatever the tile, the token count or the thread count, and comes out the same bit for bit.

#![expect(clippy::needless_range_loop, reason = "a tile's indices address arrays and raw pointers alike")]

pub mod attention;
pub mod block;
mod codes;
mod float_tile;
mod input;
mod integer_tile;
mod isa;
pub mod mask;
mod matmul;
mod matrix;
mod open_codes;
pub mod page;
pub mod probe;
pub mod search;
mod tile;
pub mod vector;

pub use input::{FEW_TOKENS, Input};
pub(crate) use isa::prefetch;
pub use isa::{Isa, LANES};
pub use matmul::{Strip, Sums};
pub use matrix::Matrix;
