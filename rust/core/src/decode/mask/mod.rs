//! The budgeted mask: a token is allowed only if a goal stays within reach of the tokens that remain.

mod allowed;
mod automaton;
mod graph;
mod table;

use std::sync::Arc;

pub use allowed::Allowed;
pub use automaton::{Automaton, Survey};
pub use graph::{Fitting, Graph, too_large};

use crate::error::Result;

/// More than any distance.
pub const NO_BUDGET: usize = usize::MAX;

/// One sequence's way through an automaton.
#[derive(Clone)]
pub struct Cursor {
    automaton: Arc<Automaton>,
    state: usize,
    remaining: usize,
}

impl Cursor {
    /// Without a budget it only keeps the output a valid prefix.
    pub fn new(automaton: Arc<Automaton>, budget: Option<usize>) -> Result<Self> {
        let remaining = budget.unwrap_or(NO_BUDGET);
        automaton.check_budget(remaining)?;
        Ok(Self { automaton, state: 0, remaining })
    }

    pub fn allowed<'a>(&self, stops: &'a [u32]) -> Allowed<'a> {
        self.automaton.allowed(self.state, self.remaining, stops)
    }

    /// What would be allowed if there were no budget.
    pub fn valid<'a>(&self, stops: &'a [u32]) -> Allowed<'a> {
        self.automaton.allowed(self.state, NO_BUDGET, stops)
    }

    pub fn is_complete(&self) -> bool {
        self.automaton.is_goal(self.state)
    }

    /// Whether any token but a stop is allowed. Short of a goal, the last step has made sure of one.
    pub fn can_go_on(&self) -> bool {
        !self.is_complete() || self.allowed(&[]).size().1 > 0
    }

    pub fn advance(&mut self, token: u32) -> Result<()> {
        self.state = self.automaton.advance(self.state, token, self.remaining)?;
        self.remaining -= 1;
        Ok(())
    }

    /// How many of the `tokens` are allowed, one after the other.
    pub fn allowed_run(&self, tokens: &[u32]) -> usize {
        let mut state = self.state;
        let mut step = |(taken, &token): (usize, &u32)| {
            self.automaton.next(state, token, self.remaining - taken).map(|next| state = next).is_some()
        };
        tokens.iter().enumerate().take_while(|&item| step(item)).count()
    }
}
