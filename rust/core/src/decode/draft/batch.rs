//! Drafts for many rows under one token budget, and the time that they take.

use std::hint::black_box;
use std::time::Instant;

use super::text::{Search, Text};
use crate::error::Result;
use crate::kernels::attention::pieces;
use crate::timing::Stopwatch;

/// The rows whose look-ups wait for memory together.
const ROWS_AT_ONCE: usize = 16;

pub struct Batch {
    texts: Vec<Text>,
    /// Each row's longest draft.
    caps: Vec<usize>,
    /// The tokens that the rows have in the step before any draft.
    reserved: usize,
    drafts: Vec<Vec<u32>>,
}

impl Batch {
    pub fn new(texts: Vec<Text>, caps: Vec<usize>, reserved: usize) -> Self {
        assert_eq!(texts.len(), caps.len());
        Self { drafts: vec![Vec::new(); texts.len()], texts, caps, reserved }
    }

    pub fn rows(&self) -> usize {
        self.texts.len()
    }

    /// What the reserved tokens leave of the budget goes to the rows in order.
    pub fn draft(&mut self, search: Search, budget: Option<usize>) -> &[Vec<u32>] {
        let mut left = budget.map_or(usize::MAX, |budget| budget.saturating_sub(self.reserved));
        for rows in pieces(0..self.rows(), ROWS_AT_ONCE) {
            let (texts, caps) = (&mut self.texts[rows.clone()], &self.caps[rows.clone()]);
            if matches!(search, Search::Index) {
                let searched = if left > 0 { texts.len() } else { 0 };
                texts[..searched].iter().for_each(Text::prefetch_slots);
                texts.iter_mut().for_each(Text::update_index);
                texts[..searched].iter().zip(caps).for_each(|(text, &cap)| text.prefetch_match(cap));
            }
            for ((text, &cap), draft) in texts.iter().zip(caps).zip(&mut self.drafts[rows]) {
                draft.clear();
                let room = cap.min(left);
                if let Some(found) = (room > 0).then(|| text.find(search)).flatten() {
                    draft.extend_from_slice(&found.after[..room.min(found.after.len())]);
                }
                left -= draft.len();
            }
        }
        &self.drafts
    }

    /// Returns the seconds that it took.
    pub fn rebuild_index(&mut self) -> f64 {
        self.texts.iter_mut().for_each(Text::clear_index);
        let start = Instant::now();
        self.texts.iter_mut().for_each(Text::update_index);
        start.elapsed().as_secs_f64()
    }

    pub fn index_bytes(&self) -> usize {
        self.texts.iter().map(Text::index_bytes).sum()
    }

    /// Seconds for the same step, again and again. In each, the index has yet to enter the last token.
    pub fn time(
        &mut self,
        search: Search,
        budget: Option<usize>,
        repeat: usize,
        watch: &mut Stopwatch,
    ) -> Result<Vec<f64>> {
        let rewind = |text: &mut Text| {
            let last = text.generated.tokens.pop();
            text.generated.forget_index();
            text.update_index();
            text.generated.tokens.extend(last);
        };
        let sample = |_| {
            watch.poll()?;
            self.texts.iter_mut().filter(|_| matches!(search, Search::Index)).for_each(rewind);
            Ok(self.timed(&[], search, budget))
        };
        (0..repeat).map(sample).collect()
    }

    /// Seconds for appending a token to each row, if there are any, and drafting.
    pub fn timed(&mut self, tokens: &[u32], search: Search, budget: Option<usize>) -> f64 {
        let start = Instant::now();
        self.texts.iter_mut().zip(tokens).for_each(|(text, &token)| text.push(token));
        black_box(self.draft(search, budget));
        start.elapsed().as_secs_f64()
    }
}
