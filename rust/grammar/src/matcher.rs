//! A regex, taken a byte at a time.

use infer_prof_core::decode::mask::too_large;
use infer_prof_core::{Error, Result};
use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, Config, DFA};
use regex_automata::nfa::thompson;
use regex_automata::util::start;
use regex_automata::{Anchored, MatchKind};

use crate::dfa::{self, Dfa, Steps};

/// For a regex that is the whole output.
const MAX_BYTES: usize = 64 << 20;

pub struct Matcher {
    dfa: DFA,
    cache: Cache,
}

/// A regex that needs more memory than it was given.
pub struct Full;

pub enum Fault {
    Full,
    Syntax(String),
}

impl Matcher {
    pub fn new(regex: &str, most_bytes: usize) -> Result<Self, Fault> {
        // The default stops at the first branch that matches, so `a|ab` would never take `ab`. Clearing the cache would
        // number the states anew.
        let config = Config::new().match_kind(MatchKind::All).minimum_cache_clear_count(Some(0));
        let nfa =
            thompson::Config::new().nfa_size_limit(Some(most_bytes)).which_captures(thompson::WhichCaptures::None);
        match DFA::builder().configure(config.cache_capacity(most_bytes)).thompson(nfa).build(regex) {
            Ok(dfa) => Ok(Self { cache: dfa.create_cache(), dfa }),
            Err(error) => {
                let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
                let nfa = causes.clone().find_map(|cause| cause.downcast_ref::<thompson::BuildError>());
                // A syntax error quotes the regex first.
                let cause = causes.last().map(ToString::to_string).unwrap_or_default();
                let cause = cause.lines().last().unwrap_or_default().trim_start_matches("error: ");
                let is_full = nfa.is_some_and(|error| error.size_limit().is_some()) || cause.contains("cache capacity");
                Err(if is_full { Fault::Full } else { Fault::Syntax(cause.into()) })
            }
        }
    }

    pub fn start(&mut self, anchored: Anchored) -> Result<LazyStateID, Full> {
        self.dfa.start_state(&mut self.cache, &start::Config::new().anchored(anchored)).map_err(|_| Full)
    }

    /// The state tells of a match that ended before this byte.
    pub fn next(&mut self, state: LazyStateID, byte: u8) -> Result<LazyStateID, Full> {
        self.dfa.next_state(&mut self.cache, state, byte).map_err(|_| Full)
    }

    pub fn matches_at_end(&mut self, state: LazyStateID) -> Result<bool, Full> {
        self.dfa.next_eoi_state(&mut self.cache, state).map(|state| state.is_match()).map_err(|_| Full)
    }

    pub fn is_in(&mut self, text: &str) -> Result<bool, Full> {
        let mut state = self.start(Anchored::No)?;
        for byte in text.bytes() {
            state = self.next(state, byte)?;
            if state.is_match() || state.is_dead() {
                return Ok(state.is_match());
            }
        }
        self.matches_at_end(state)
    }

    pub fn differs_from_last(&self, byte: u8) -> bool {
        self.dfa.byte_classes().get(byte) != self.dfa.byte_classes().get(byte.saturating_sub(1))
    }

    /// It grows with the work that was done.
    pub fn bytes(&self) -> usize {
        self.cache.memory_usage() + self.dfa.get_nfa().memory_usage()
    }
}

impl Steps for Matcher {
    type State = LazyStateID;
    type Error = Full;

    fn step(&mut self, &state: &LazyStateID, byte: u8) -> Result<Option<(LazyStateID, bool)>, Full> {
        Ok(Some((self.next(state, byte)?, false)).filter(|next| !next.0.is_dead()))
    }

    fn accepts(&mut self, &state: &LazyStateID) -> Result<bool, Full> {
        self.matches_at_end(state)
    }
}

/// Accepts the texts that match as a whole.
pub fn whole(regex: &str) -> Result<Dfa> {
    let full = || too_large(&format!("its regex needs over {} MiB", MAX_BYTES >> 20));
    let mut matcher = Matcher::new(regex, MAX_BYTES).map_err(|fault| match fault {
        Fault::Full => full(),
        Fault::Syntax(cause) => {
            Error::Input(format!("The regex can't be used: {cause}. Write it in the syntax of Rust's regex crate."))
        }
    })?;
    let runs = dfa::runs(|byte| matcher.differs_from_last(byte));
    matcher.start(Anchored::Yes).and_then(|start| Dfa::explore(&mut matcher, vec![start], &runs)).map_err(|_| full())
}
