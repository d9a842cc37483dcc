//! Every entry stays at 16 bits.

use serde::{Deserialize, Serialize};

use super::{Editor, Rule};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Options {}

impl Rule for Options {
    fn check(&self) -> Result<(), String> {
        Ok(())
    }

    fn compress(&self, _: &mut Editor) {}
}
