//! Picks the next token from a row of logits.

use crate::error::{Error, Result};
use crate::kernels::{Isa, vector};

/// Applied in transformers' order: temperature, top-k, top-p.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: usize,
    /// 1 is off.
    pub top_p: f32,
    pub seed: u64,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, seed: 0 };
}

/// A token this far below the best, in nats, is under 1e-13 as likely, so all of them together don't count.
const NEGLIGIBLE: f32 = 30.0;

#[derive(Clone)]
pub struct Sampler {
    settings: Sampling,
    rng: fastrand::Rng,
    /// Each candidate's logit, later its weight, and its id.
    candidates: Vec<(f32, u32)>,
}

impl Sampler {
    pub fn new(settings: Sampling) -> Result<Self> {
        let Sampling { temperature, top_p, .. } = settings;
        if !(0.0..f32::INFINITY).contains(&temperature) {
            return Err(Error::Input(format!("A temperature of {temperature} is impossible. Use 0 (greedy) or more.")));
        }
        if !(top_p > 0.0 && top_p <= 1.0) {
            return Err(Error::Input(format!("A top_p of {top_p} is impossible. Use a value above 0 and up to 1.")));
        }
        Ok(Self { settings, rng: fastrand::Rng::with_seed(settings.seed), candidates: Vec::new() })
    }

    pub fn is_greedy(&self) -> bool {
        self.settings.temperature == 0.0
    }

    pub fn pick(&mut self, isa: Isa, logits: &[f32]) -> Result<u32> {
        let best = vector::argmax(isa, logits).ok_or_else(Error::non_finite_logits)?;
        let Sampling { temperature, top_k, top_p, .. } = self.settings;
        if self.is_greedy() {
            return Ok(best as u32);
        }
        let (candidates, largest) = (&mut self.candidates, logits[best]);
        candidates.clear();
        candidates
            .extend(logits.iter().copied().zip(0..).filter(|&(logit, _)| largest - logit <= NEGLIGIBLE * temperature));
        let best_first = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let cut = (1..candidates.len()).contains(&top_k);
        if cut {
            candidates.select_nth_unstable_by(top_k, best_first);
            candidates.truncate(top_k);
        }
        if cut || top_p < 1.0 {
            candidates.sort_unstable_by(best_first);
        }
        candidates.iter_mut().for_each(|candidate| candidate.0 = ((candidate.0 - largest) / temperature).exp());
        let total = |candidates: &[(f32, u32)]| candidates.iter().map(|candidate| f64::from(candidate.0)).sum::<f64>();
        let kept = 1 + reaching(candidates, f64::from(top_p) * total(candidates));
        Ok(candidates[reaching(&candidates[..kept], self.rng.f64() * total(&candidates[..kept]))].1)
    }
}

/// The first candidate at which the weights add up to `goal`, or else the last.
fn reaching(candidates: &[(f32, u32)], goal: f64) -> usize {
    let mut sum = 0.0;
    let reached = candidates.iter().position(|candidate| {
        sum += f64::from(candidate.0);
        sum >= goal
    });
    reached.unwrap_or(candidates.len() - 1)
}
