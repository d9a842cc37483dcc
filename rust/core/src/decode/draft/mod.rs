//! Drafts without a second model: what followed the last few tokens the first time that they occurred.

mod batch;
mod drafter;
mod index;
mod text;

pub use batch::Batch;
pub use drafter::{Drafter, Drafting};
pub use text::{Search, Text};
