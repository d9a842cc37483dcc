//! KV policies. Each is a file in `policies/`, under its own name, with a struct `Options` that is a [`Rule`].

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::editor::{Action, Editor};
use super::scores;
use crate::error::{Error, Result};

/// Far above any context.
const MAX_TOKENS: usize = 1 << 30;

/// What a policy does to each full-attention layer.
pub(super) trait Rule {
    /// Names the first option that is out of range.
    fn check(&self) -> Result<(), String>;

    /// How many of the context's last queries [`Editor::attention`] is asked about.
    fn observed(&self) -> usize {
        0
    }

    /// Runs once, as the context ends.
    fn compress(&self, layer: &mut Editor);

    /// [`Self::maintain`] runs whenever the tokens seen reach a multiple of this.
    fn period(&self) -> Option<usize> {
        None
    }

    fn maintain(&self, _layer: &mut Editor) {}
}

macro_rules! policies {
    ($($name:ident $path:literal)*) => {
        $(#[path = $path] mod $name;)*

        /// In JSON, `{name: {option: value}}`.
        #[derive(Clone, Debug, Deserialize, Serialize)]
        #[expect(non_camel_case_types, reason = "they are the files' names")]
        pub enum Policy {
            $($name($name::Options)),*
        }

        impl Policy {
            fn all() -> Vec<Self> {
                vec![$(Self::$name(Default::default())),*]
            }

            pub(super) fn rule(&self) -> &(dyn Rule + Sync) {
                match self {
                    $(Self::$name(rule) => rule),*
                }
            }
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/policies.rs"));
each_file!(policies);

impl Policy {
    pub fn from_json(json: &str) -> Result<Self> {
        let policy: Self = serde_json::from_str(json)
            .map_err(|error| Error::Input(format!("That is no KV policy: {error}. Check its name and options.")))?;
        policy.rule().check().map_err(|fault| Error::Input(format!("The KV policy's {fault}.")))?;
        Ok(policy)
    }

    /// A list of every policy with its default options.
    pub fn defaults_json() -> String {
        serde_json::to_string(&Self::all()).expect("options are numbers")
    }

    pub fn observed(&self) -> usize {
        self.rule().observed()
    }
}

fn check_range<T: PartialOrd + std::fmt::Display>(
    name: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), String> {
    let fault = || format!("{name} must be from {} to {}, not {value}", range.start(), range.end());
    range.contains(&value).then_some(()).ok_or_else(fault)
}

fn check_tokens(name: &str, value: usize, least: usize) -> Result<(), String> {
    check_range(name, value, least..=MAX_TOKENS)
}

fn check_keep(keep: f64) -> Result<(), String> {
    let fault = || format!("keep is the share to keep, so it must be above 0 and at most 1, not {keep}");
    (keep > 0.0 && keep <= 1.0).then_some(()).ok_or_else(fault)
}

fn check_pool(pool: usize) -> Result<(), String> {
    (pool % 2 == 1 && pool < 1024).then_some(()).ok_or_else(|| format!("pool must be odd and below 1024, not {pool}"))
}

/// `floor(count * share)`, as decimals give it: 100 times 0.29 is 29.
fn share_of(count: usize, share: f64) -> usize {
    (count as f64 * share + 1e-9) as usize
}

/// The entries that a head keeps of the context.
fn kept(context: usize, keep: f64, protected: usize) -> usize {
    share_of(context, keep).max(protected).min(context)
}

/// Keeps the first `sinks` and the last `recent` positions, and of the others the best by score, `kept` in all.
/// `action(rank, count)` is that of one of these `count` others.
fn actions_by_score(
    scores: &[f64],
    (sinks, recent): (usize, usize),
    kept: usize,
    action: impl Fn(usize, usize) -> Action,
) -> Vec<Action> {
    let (mut actions, count) = (vec![Action::Keep; scores.len()], kept.saturating_sub(sinks + recent));
    for (rank, position) in scores::best_first(scores, sinks..scores.len().saturating_sub(recent)).enumerate() {
        actions[position] = if rank < count { action(rank, count) } else { Action::Evict };
    }
    actions
}
