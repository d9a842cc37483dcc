//! Feeding sequences to a model, and the decode loop.

mod decoder;
mod sampler;
mod sequences;

pub use decoder::Decoder;
pub use sampler::{Sampler, Sampling};
pub use sequences::{CHUNK_TOKENS, Feed, Sequences};
