//! The decode loop, one step a call, so that the caller's clock sees each token arrive.

use std::sync::Arc;
use std::time::Instant;

use super::draft::{Drafter, Drafting, Target};
use super::mask::{Automaton, Cursor};
use super::{Feed, Sampler, Sampling, Sequences};
use crate::cache::Policy;
use crate::cost::Cost;
use crate::error::{Error, Result};
use crate::kernels::Isa;
use crate::memory::check_room;
use crate::model::{Model, Wanted, Workspace};
use crate::ops::Rows;
use crate::timing::{Component, Stopwatch};

/// A screened head that saves nothing is given up after a few steps, and then tried again about every 50.
const MOST_CREDIT: f32 = 2.0;
const CREDIT_A_STEP: f32 = 0.01;

#[derive(Clone)]
pub struct Settings {
    pub batch: usize,
    pub sampling: Sampling,
    /// Compresses as the prefill ends.
    pub kv: Option<Policy>,
    /// This and all that follows is for a batch of 1.
    pub new_tokens: Option<usize>,
    pub stops: Vec<u32>,
    pub mask: Option<Arc<Automaton>>,
    /// Whether `new_tokens` is the mask's budget.
    pub budgeted: bool,
    pub draft: Option<Drafting>,
}

impl Default for Settings {
    fn default() -> Self {
        let (kv, new_tokens, stops, mask, draft) = Default::default();
        Self { batch: 1, sampling: Sampling::GREEDY, kv, new_tokens, stops, mask, budgeted: true, draft }
    }
}

/// Of all steps so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct DraftCounts {
    pub passes: usize,
    pub passes_with_draft: usize,
    pub drafted: usize,
    pub accepted: usize,
    pub emitted: usize,
}

pub struct Decoder {
    pub sequences: Sequences,
    pub counts: DraftCounts,
    /// The tokens so far at which the budget ruled out the likeliest token that was valid.
    pub budget_overrides: usize,
    sampler: Sampler,
    kv: Option<Policy>,
    /// The tokens that may still be emitted. A stop id takes it to 0, as does a mask that allows no more.
    left: usize,
    stops: Vec<u32>,
    cursor: Option<Cursor>,
    drafter: Option<Box<dyn Drafter>>,
    /// The last pass's tokens and logits, and the tokens that were picked from those. The last of each sequence is not
    /// yet in its cache.
    fed: Vec<u32>,
    logits: Rows,
    picked: Vec<u32>,
    /// What the head was given, and whether `logits` has only the best of each row.
    hidden: Rows,
    is_screened: bool,
    /// What asking for only the best has saved of late, in heads. Where the bounds rule out too little, it runs out.
    credit: f32,
}

impl Decoder {
    pub fn new(model: &Model, settings: Settings) -> Result<Self> {
        let Settings { batch, sampling, kv, new_tokens, mut stops, mask, budgeted, draft } = settings;
        let sequences = Sequences::new(model, batch, kv.as_ref().map_or(0, Policy::observed))?;
        let sampler = Sampler::new(sampling)?;
        if batch > 1 && (new_tokens.is_some() || !stops.is_empty() || mask.is_some() || draft.is_some()) {
            return Err(Error::Input("A limit, stop ids, a mask and a draft each need a batch of 1.".into()));
        }
        if draft.is_some() && !sampler.is_greedy() {
            return Err(Error::Input("A draft can only be verified greedily. Use temperature 0, or no draft.".into()));
        }
        if let Some(mask) = &mask {
            if mask.vocab_size() != model.spec.vocab_size {
                return Err(Error::Input(format!(
                    "The automaton is for a vocabulary of {}, but the model's has {}. Build it for this model.",
                    mask.vocab_size(),
                    model.spec.vocab_size
                )));
            }
            stops.retain(|&stop| mask.can_stop(stop));
        }
        let cursor = mask.map(|mask| Cursor::new(mask, new_tokens.filter(|_| budgeted))).transpose()?;
        let left = if cursor.as_ref().is_none_or(Cursor::can_go_on) { new_tokens.unwrap_or(usize::MAX) } else { 0 };
        let (drafter, (counts, fed, logits, picked, hidden, is_screened)) =
            (draft.map(|draft| draft.drafter(model)).transpose()?, Default::default());
        let credit = MOST_CREDIT;
        Ok(Self {
            sequences,
            counts,
            budget_overrides: 0,
            sampler,
            kv,
            left,
            stops,
            cursor,
            drafter,
            fed,
            logits,
            picked,
            hidden,
            is_screened,
            credit,
        })
    }

    /// `[sequences, vocabulary]`: those that the last tokens were picked from.
    pub fn logits(&mut self, model: &Model, space: &mut Workspace) -> &[f32] {
        if std::mem::take(&mut self.is_screened) {
            model.all_logits(&mut space.cpu, &self.hidden, &mut self.logits);
        }
        let (end, width) = (self.picked.len(), self.logits.width());
        &self.logits[end.saturating_sub(self.sequences.count()) * width..end * width]
    }

    /// A copy that goes on from here, without drafting.
    pub fn fork(&self) -> Self {
        let Self { sequences, sampler, kv, stops, cursor, fed, logits, picked, hidden, .. } = self;
        let (sequences, sampler, kv, stops) = (sequences.clone(), sampler.clone(), kv.clone(), stops.clone());
        let (cursor, fed, logits, picked) = (cursor.clone(), fed.clone(), logits.clone(), picked.clone());
        Self {
            sequences,
            sampler,
            kv,
            stops,
            cursor,
            drafter: None,
            fed,
            logits,
            picked,
            hidden: hidden.clone(),
            ..*self
        }
    }

    pub fn is_done(&self) -> bool {
        self.left == 0
    }

    /// Whether the mask is at a goal.
    pub fn is_complete(&self) -> Option<bool> {
        self.cursor.as_ref().map(Cursor::is_complete)
    }

    /// Adds context to each sequence, and computes no logits.
    pub fn extend(
        &mut self,
        model: &Model,
        space: &mut Workspace,
        prompts: &[Vec<u32>],
        watch: &mut Stopwatch,
    ) -> Result<()> {
        self.feed(model, space, prompts, Wanted::None, watch)
    }

    /// Feeds each sequence its prompt, which ends the context, and picks its first token.
    pub fn prefill(
        &mut self,
        model: &Model,
        space: &mut Workspace,
        prompts: &[Vec<u32>],
        watch: &mut Stopwatch,
    ) -> Result<&[u32]> {
        self.feed(model, space, prompts, Wanted::Last, watch)?;
        self.hidden.copy_from(space.head_input().0);
        if let Some(policy) = self.kv.take() {
            self.sequences.compress(space, &policy, watch)?;
        }
        if !self.is_done() {
            self.pick(space.cpu.isa, watch)?;
            self.tell_drafter(watch);
        }
        Ok(&self.picked)
    }

    /// Feeds the tokens last picked, with a draft if there is one, and picks the next.
    pub fn step(&mut self, model: &Model, space: &mut Workspace, watch: &mut Stopwatch) -> Result<&[u32]> {
        let batch = self.sequences.count();
        if self.is_done() || self.picked.len() < batch {
            return Err(Error::Input("There is no token to go on from. Prefill first, and stop when done.".into()));
        }
        self.fed.clear();
        self.fed.extend_from_slice(&self.picked[self.picked.len() - batch..]);
        let start = Instant::now();
        self.add_draft(model, space, watch)?;
        let drafted = self.fed.len() - batch;
        let only_best = self.sampler.is_greedy() && self.cursor.is_none() && self.credit > 0.0;
        self.sequences.step(model, space, &self.fed, only_best, watch)?;
        space.swap_logits(&mut self.logits);
        let (head_input, share_read) = space.head_input();
        self.credit = (self.credit + 1.0 - share_read + CREDIT_A_STEP).min(MOST_CREDIT);
        self.hidden.copy_from(head_input);
        self.is_screened = only_best;
        self.drafter.iter_mut().for_each(|drafter| drafter.timed(drafted, start.elapsed().as_secs_f64()));

        self.picked.clear();
        self.pick(space.cpu.isa, watch)?;
        let mut accepted = 0;
        while accepted < drafted && !self.is_done() && self.picked[accepted] == self.fed[accepted + 1] {
            self.pick(space.cpu.isa, watch)?;
            accepted += 1;
        }
        self.sequences.accept(space, self.picked.len() / batch, watch);
        self.tell_drafter(watch);

        self.counts.passes += 1;
        self.counts.passes_with_draft += usize::from(drafted > 0);
        self.counts.drafted += drafted;
        self.counts.accepted += accepted;
        self.counts.emitted += self.picked.len();
        Ok(&self.picked)
    }

    fn feed(
        &mut self,
        model: &Model,
        space: &mut Workspace,
        prompts: &[Vec<u32>],
        wanted: Wanted,
        watch: &mut Stopwatch,
    ) -> Result<()> {
        let batch = self.sequences.count();
        if prompts.len() != batch {
            return Err(Error::Input(format!("{} prompts came for a batch of {batch}. Give one each.", prompts.len())));
        }
        prompts.iter().enumerate().try_for_each(|(sequence, ids)| self.sequences.check(model, sequence, ids))?;
        if batch > 1 {
            let growth = prompts.iter().enumerate().map(|(index, ids)| self.sequences.cache(index).growth(ids.len()));
            check_room(growth.fold(2 * batch * model.spec.vocab_size * size_of::<f32>(), usize::saturating_add))?;
        }
        self.drafter.iter_mut().try_for_each(|drafter| drafter.read(&prompts[0], space, watch))?;
        self.picked.clear();
        self.is_screened = false;
        self.logits.reshape(if wanted == Wanted::None { 0 } else { batch }, model.spec.vocab_size);
        prompts.iter().enumerate().try_for_each(|(sequence, ids)| {
            let mut keep = |logits: &Rows| self.logits.row_mut(sequence).copy_from_slice(logits);
            self.sequences.feed(model, space, Feed { sequence, ..Feed::new(ids, wanted) }, watch, &mut keep)
        })
    }

    /// A draft ends before the limit, a maintenance point, a stop id or a token that the mask forbids.
    fn add_draft(&mut self, model: &Model, space: &mut Workspace, watch: &mut Stopwatch) -> Result<()> {
        let Some(drafter) = &mut self.drafter else { return Ok(()) };
        let room = self.left.min(self.sequences.room(model)).saturating_sub(1);
        let target =
            Target { model, sequences: &mut self.sequences, space, hidden: self.hidden.row(self.picked.len() - 1) };
        let (cost, draft) = (drafter.propose(target, room, &mut self.fed)?, &self.fed[1..]);
        let allowed = self.cursor.as_ref().map_or(draft.len(), |cursor| cursor.allowed_run(draft));
        self.fed.truncate(1 + draft[..allowed].iter().take_while(|token| !self.stops.contains(token)).count());
        watch.rows = self.fed.len();
        watch.lap(Component::Draft, cost);
        Ok(())
    }

    fn tell_drafter(&mut self, watch: &mut Stopwatch) {
        if let Some(drafter) = &mut self.drafter {
            self.picked.iter().for_each(|&token| drafter.push(token));
            watch.lap(Component::Draft, Cost::default());
        }
    }

    /// Picks a token for each sequence, from the next rows of logits.
    fn pick(&mut self, isa: Isa, watch: &mut Stopwatch) -> Result<()> {
        watch.rows = self.sequences.count();
        if self.cursor.is_some() {
            self.pick_allowed(isa, watch)?;
        } else {
            for _ in 0..watch.rows {
                self.picked.push(self.sampler.pick(isa, self.logits.row(self.picked.len()))?);
            }
            watch.lap(Component::Sample, Cost::elementwise(watch.rows * self.logits.width(), 1, 1));
        }
        let has_ended = self.picked.last().is_some_and(|token| self.stops.contains(token))
            || !self.cursor.as_ref().is_none_or(Cursor::can_go_on);
        self.left = if has_ended { 0 } else { self.left - 1 };
        Ok(())
    }

    /// Greedy decoding finds the best allowed token without writing a logit, and all of that is the mask's lap.
    fn pick_allowed(&mut self, isa: Isa, watch: &mut Stopwatch) -> Result<()> {
        let (cursor, logits) = (self.cursor.as_mut().expect("there is a mask"), self.logits.row_mut(self.picked.len()));
        let allowed = cursor.allowed(&self.stops);
        let (mask_bytes, count) = allowed.size();
        let valid = Some(cursor.valid(&self.stops)).filter(|valid| valid.size().1 > count);
        let wanted = valid.map(|valid| valid.argmax(isa, logits)).transpose()?.flatten();
        let granted = wanted.filter(|&token| allowed.contains(token));
        self.budget_overrides += usize::from(wanted != granted);
        let (token, cost) = if self.sampler.is_greedy() {
            let token = match granted {
                Some(token) => token,
                None => allowed.argmax(isa, logits)?.expect("a row ends before nothing is allowed"),
            };
            (token, Cost::stored(mask_bytes) + Cost::elementwise(count, 1, 1))
        } else {
            allowed.apply(isa, logits);
            watch.lap(Component::Mask, Cost::stored(mask_bytes) + Cost::elementwise(logits.len() - count, 0, 1));
            let token = self.sampler.pick(isa, logits)?;
            watch.lap(Component::Sample, Cost::elementwise(logits.len(), 1, 1));
            (token, Cost::default())
        };
        if !self.stops.contains(&token) {
            cursor.advance(token)?;
        }
        self.picked.push(token);
        watch.lap(Component::Mask, cost);
        Ok(())
    }
}
