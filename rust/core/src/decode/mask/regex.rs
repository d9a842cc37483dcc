//! From a regex to a token automaton: a DFA over bytes, taken a token at a time.

use regex_automata::dfa::dense::{BuildError, Builder as DfaBuilder, Config};
use regex_automata::dfa::{Automaton as _, StartKind};
use regex_automata::nfa::thompson;
use regex_automata::util::start;
use regex_automata::{Anchored, MatchKind};

use super::automaton::Automaton;
use super::builder::{Builder, too_large};
use super::trie::Trie;
use crate::error::{Error, Result};
use crate::timing::Stopwatch;

/// For the regex's NFA, for its DFA, and for the scratch in between.
const MAX_BYTES: usize = 64 << 20;
/// Each is a byte tried or an edge found, and takes a few nanoseconds.
const MAX_STEPS: usize = 1 << 29;

fn refusal(error: BuildError) -> Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    let nfa = causes.clone().find_map(|cause| cause.downcast_ref::<thompson::BuildError>());
    if error.is_size_limit_exceeded() || nfa.is_some_and(|error| error.size_limit().is_some()) {
        return too_large(&format!("its regex needs over {} MiB", MAX_BYTES >> 20));
    }
    // A syntax error quotes the regex first.
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    let cause = cause.lines().last().unwrap_or_default().trim_start_matches("error: ");
    Error::Input(format!("The regex can't be used: {cause}. Write it in the syntax of Rust's regex crate."))
}

impl Automaton {
    /// Accepts the outputs that match as a whole. `tokens[id]` is what the id decodes to, or empty if it is not allowed.
    pub fn from_regex(
        regex: &str,
        tokens: &[impl AsRef<[u8]>],
        vocab_size: usize,
        watch: &mut Stopwatch,
    ) -> Result<Self> {
        let mut builder = Builder::new(vocab_size)?;
        // The default stops at the first branch that matches, so `a|ab` would never take `ab`.
        let config = Config::new().match_kind(MatchKind::All).start_kind(StartKind::Anchored).accelerate(false);
        let dfa = DfaBuilder::new()
            .configure(config.dfa_size_limit(Some(MAX_BYTES)).determinize_size_limit(Some(MAX_BYTES)))
            .thompson(thompson::Config::new().nfa_size_limit(Some(MAX_BYTES)))
            .build(regex)
            .map_err(refusal)?;
        let start = dfa.start_state(&start::Config::new().anchored(Anchored::Yes)).expect("anchored starts are built");
        let trie = Trie::new(&tokens[..tokens.len().min(vocab_size)]);

        let (mut states, mut numbers) = (vec![start], hashbrown::HashMap::<_, u64>::from([(start, 0)]));
        let (mut goals, mut edges, mut steps) = (Vec::new(), Vec::new(), 0);
        let mut number = 0;
        while let Some(&state) = states.get(number) {
            edges.clear();
            let step = |state, byte| Some(dfa.next_state(state, byte)).filter(|&next| !dfa.is_dead_state(next));
            steps += trie.walk(state, step, |ids, next| {
                let next = *numbers.entry(next).or_insert_with(|| {
                    states.push(next);
                    states.len() as u64 - 1
                });
                edges.extend(ids.iter().map(|&id| next << 32 | u64::from(id)));
            });
            steps += edges.len();
            if steps > MAX_STEPS {
                return Err(too_large(&format!("it takes over {MAX_STEPS} steps with this vocabulary")));
            }
            builder.add_state(&mut edges)?;
            goals.extend(dfa.is_match_state(dfa.next_eoi_state(state)).then_some(number));
            watch.poll()?;
            number += 1;
        }
        Ok(builder.finish(&goals))
    }
}
