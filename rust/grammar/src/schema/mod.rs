//! From a JSON schema to a grammar of which every output is valid. It may allow less than the schema, and never more.
//!
//! The schema is [`read`] into [`rules`]. The rules that meet at a value are split into [`cases`], in which no choice
//! is left, and each case gives [`shapes`].

mod accepts;
mod cases;
mod formats;
mod groups;
mod json;
mod negation;
mod numbers;
mod patterns;
mod read;
mod references;
mod rules;
mod shapes;
mod shares;
mod strings;

use infer_prof_core::Result;
pub use json::{Json, Number};

use crate::grammar::Grammar;
use crate::lexeme::Singles;

pub fn compile(schema: &Json, singles: &Singles) -> Result<Grammar> {
    let (rules, root) = read::read(schema)?;
    shapes::Builder::new(rules, singles).build(root)
}
