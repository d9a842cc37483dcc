//! Drafts in the decode loop. A wrong one costs real time, so each is cut to the length that is expected to pay best.

use super::text::{Search, Text, shared_end};
use crate::error::{Error, Result};
use crate::kernels::FEW_TOKENS;

#[derive(Clone, Copy, Debug)]
pub struct Drafting {
    pub max_ngram: usize,
    pub max_draft: usize,
    /// Without it, every draft is as long as the rule allows.
    pub adaptive: bool,
}

/// Before anything is known: how often a match of 1, 2, ... tokens predicts the next. The last is for all longer ones.
const PRIOR_RATES: [f64; 8] = [0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.8, 0.9];
/// The prior counts as this many observations, and each new one leaves this much of the earlier ones' weight.
const PRIOR_WEIGHT: f64 = 4.0;
const MEMORY: f64 = 0.97;
/// Before any is timed: what each drafted token adds to a pass, as a share of a plain one.
const PRIOR_TOKEN_COST: f64 = 0.15;
/// How far one timing moves an estimate towards itself, and the most that it counts as, since a pass can be held up.
const LEARNING: f64 = 0.25;
const OUTLIER: f64 = 1.5;

#[derive(Clone)]
pub struct Drafter {
    settings: Drafting,
    pub text: Text,
    /// The token that should come next, and the length of the match that says so. Checking it needs no pass, so the
    /// rates go on learning while drafts are suspended.
    guess: Option<(u32, usize)>,
    /// By length of match: the right guesses, and all.
    guesses: [(f64, f64); PRIOR_RATES.len()],
    plain_seconds: Option<f64>,
    /// By length of draft: a pass's time as a multiple of a plain one's, if any was timed.
    costs: [Option<f64>; FEW_TOKENS],
}

fn moved(estimate: f64, towards: f64) -> f64 {
    estimate + LEARNING * (towards.min(OUTLIER * estimate) - estimate)
}

impl Drafter {
    pub fn new(settings: Drafting) -> Result<Self> {
        if !(1..FEW_TOKENS).contains(&settings.max_draft) {
            return Err(Error::Input(format!(
                "max_draft must be from 1 to {}, not {}: a longer pass would not give the same bits as single steps.",
                FEW_TOKENS - 1,
                settings.max_draft
            )));
        }
        let (text, (guesses, costs)) = (Text::new(Vec::new(), Vec::new(), settings.max_ngram)?, Default::default());
        Ok(Self { settings, text, guess: None, guesses, plain_seconds: None, costs })
    }

    /// Takes a token that was emitted.
    pub fn push(&mut self, token: u32) {
        if let Some((guess, length)) = self.guess {
            let (right, all) = &mut self.guesses[length - 1];
            (*right, *all) = (MEMORY * *right + f64::from(guess == token), MEMORY * *all + 1.0);
        }
        self.text.push(token);
        self.text.update_index();
        let generated = &self.text.generated.tokens;
        let found = self.text.find(Search::Index);
        self.guess = found.map(|found| (found.after[0], shared_end(found.before, generated, PRIOR_RATES.len())));
    }

    /// Takes the time of a pass with that many drafted tokens.
    pub fn timed(&mut self, drafted: usize, seconds: f64) {
        match self.plain_seconds {
            _ if !self.settings.adaptive => {}
            Some(plain) if drafted > 0 => self.costs[drafted] = Some(moved(self.cost(drafted), seconds / plain)),
            Some(plain) => self.plain_seconds = Some(moved(plain, seconds).min(OUTLIER * seconds)),
            None => self.plain_seconds = Some(seconds),
        }
    }

    /// Up to `room` tokens that may follow.
    pub fn propose(&self, room: usize) -> &[u32] {
        let Some((found, (_, matched))) = self.text.find(Search::Index).zip(self.guess) else { return &[] };
        let most = room.min(self.settings.max_draft).min(found.after.len());
        &found.after[..if self.settings.adaptive { self.best_length(matched, most) } else { most }]
    }

    /// The one that gives the most tokens a second. The first pass is plain, to have a time to compare with.
    fn best_length(&self, matched: usize, most: usize) -> usize {
        let (mut best, mut best_speed, mut chance, mut tokens) = (0, 1.0, 1.0, 1.0);
        for length in (1..=most).filter(|_| self.plain_seconds.is_some()) {
            chance *= self.rate(matched + length - 1);
            tokens += chance;
            if tokens / self.cost(length) > best_speed {
                (best, best_speed) = (length, tokens / self.cost(length));
            }
        }
        best
    }

    fn rate(&self, matched: usize) -> f64 {
        let class = matched.min(PRIOR_RATES.len()) - 1;
        (self.guesses[class].0 + PRIOR_WEIGHT * PRIOR_RATES[class]) / (self.guesses[class].1 + PRIOR_WEIGHT)
    }

    /// A length that was never timed has the cost a token of the nearest that was.
    fn cost(&self, length: usize) -> f64 {
        let timed = self.costs.iter().enumerate().filter_map(|(other, cost)| Some((other, (*cost)?)));
        let nearest = timed.min_by_key(|&(other, _)| other.abs_diff(length));
        1.0 + length as f64 * nearest.map_or(PRIOR_TOKEN_COST, |(other, cost)| (cost - 1.0).max(0.0) / other as f64)
    }
}
