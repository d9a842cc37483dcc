//! JSON schemas and regexes as token automata, whose states are worked out as they are met.
//!
//! A schema becomes a [`grammar`] over bytes, with no look at the vocabulary. A state is the set of [`places`] in it
//! that the output so far can have reached. Its mask comes from the tokens that lead on from those, and from a
//! [`search`] for the fewest tokens to the end.

mod dfa;
mod grammar;
mod lexeme;
mod matcher;
mod places;
mod schema;
mod search;
mod states;
mod vocabulary;

use std::sync::Arc;

use infer_prof_core::Result;
use infer_prof_core::decode::mask::Automaton;
pub use schema::{Json, Number};
pub use vocabulary::Vocabulary;

use crate::grammar::Grammar;
use crate::lexeme::Lexeme;
use crate::places::Places;
use crate::states::States;

/// Accepts the outputs that match as a whole.
pub fn from_regex(regex: &str, vocabulary: Arc<Vocabulary>) -> Result<Automaton> {
    let lexeme = Lexeme::new(matcher::whole(regex)?.into(), 0, None, &vocabulary.singles);
    let mut places = Places::new(Grammar { lexemes: vec![lexeme], ..Grammar::default() }, vocabulary.clone());
    let start = places.start_of_lexeme(0);
    Automaton::new(States::new(places, start), vocabulary.size())
}

/// Accepts only JSON that is valid under the schema. With `may_lead`, a space may come first.
pub fn from_schema(schema: &Json, vocabulary: Arc<Vocabulary>, may_lead: bool) -> Result<Automaton> {
    let mut places = Places::new(schema::compile(schema, &vocabulary.singles)?, vocabulary.clone());
    let start = places.start_of_value(0, may_lead);
    Automaton::new(States::new(places, start), vocabulary.size())
}
