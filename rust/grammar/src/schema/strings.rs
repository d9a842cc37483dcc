//! The JSON text of the strings whose values have some patterns, lack others, and are of some length.

use std::cell::RefCell;
use std::rc::Rc;

use infer_prof_core::{Error, Result};
use regex_automata::Anchored;
use regex_automata::hybrid::LazyStateID;

use super::cases::Case;
use super::patterns::escaped;
use super::rules::{Id, Rule, Rules, Share, Work};
use crate::dfa::{self, Dfa, Steps};
use crate::matcher::{Full, Matcher};

/// Where in a string's text a byte is due. It has no control characters but the escaped ones, and no `\u`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum At {
    Open,
    Char,
    Escape,
    /// Inside a character: the bytes left, and the range of the next.
    Within(u8, u8, u8),
    Closed,
}

const fn within(left: u8) -> At {
    At::Within(left, 0x80, 0xBF)
}

/// All but the first.
const INSIDE: [At; 11] = [
    At::Char,
    At::Escape,
    At::Closed,
    within(1),
    within(2),
    within(3),
    At::Within(1, 0xA0, 0xBF),
    At::Within(2, 0xA0, 0xBF),
    At::Within(2, 0x80, 0x9F),
    At::Within(3, 0x90, 0xBF),
    At::Within(3, 0x80, 0x8F),
];

impl At {
    /// With the byte of the value, if this is one.
    fn after(self, byte: u8) -> Option<(Self, Option<u8>)> {
        let next = match (self, byte) {
            (Self::Open, b'"') => return Some((Self::Char, None)),
            (Self::Char, b'"') => return Some((Self::Closed, None)),
            (Self::Char, b'\\') => return Some((Self::Escape, None)),
            (Self::Escape, _) => {
                let index = br#""\/bfnrt"#.iter().position(|&own| own == byte)?;
                return Some((Self::Char, Some(b"\"\\/\x08\x0C\n\r\t"[index])));
            }
            (Self::Char, 0x20..0x7F) => Self::Char,
            (Self::Char, 0xC2) => Self::Within(1, 0xA0, 0xBF),
            (Self::Char, 0xC3..=0xDF) => within(1),
            (Self::Char, 0xE0) => Self::Within(2, 0xA0, 0xBF),
            (Self::Char, 0xED) => Self::Within(2, 0x80, 0x9F),
            (Self::Char, 0xE1..=0xEF) => within(2),
            (Self::Char, 0xF0) => Self::Within(3, 0x90, 0xBF),
            (Self::Char, 0xF1..=0xF3) => within(3),
            (Self::Char, 0xF4) => Self::Within(3, 0x80, 0x8F),
            (Self::Within(1, first, last), _) if (first..=last).contains(&byte) => Self::Char,
            (Self::Within(left, first, last), _) if (first..=last).contains(&byte) => within(left - 1),
            _ => return None,
        };
        Some((next, Some(byte)))
    }

    fn differs_from_last(byte: u8) -> bool {
        let kind = |at: Self, byte| at.after(byte).map(|(next, value)| (next, value.filter(|_| at == Self::Escape)));
        INSIDE.iter().any(|&at| kind(at, byte) != kind(at, byte.saturating_sub(1)))
    }
}

/// What a string must be like, but for its length.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Text {
    /// Each with whether it must be found.
    regexes: Vec<(String, bool)>,
    shares: Vec<Share>,
}

impl<'a> Rules<'a> {
    /// Unless it `is_wide`, a pattern matches the whole string, and a format has its usual form.
    pub fn text(&mut self, case: &Case<'a>, is_wide: bool) -> Text {
        let mut own = Text::default();
        let none_of = |names: Vec<&str>| {
            let regex = format!("^(?:{})$", names.iter().map(|name| escaped(name)).collect::<Vec<_>>().join("|"));
            (!names.is_empty()).then_some((regex, false))
        };
        for rule in case.rules() {
            match *rule {
                Rule::Pattern { text, is: false } => own.regexes.push((self.pattern(text).possibly.clone(), false)),
                Rule::Pattern { text, is: true } => {
                    let pattern = self.pattern(text);
                    let (surely, is_whole) = (&pattern.surely, !is_wide && !pattern.is_partial);
                    own.regexes.push((if is_whole { format!("^(?:{surely})$") } else { surely.clone() }, true));
                    own.regexes.extend(pattern.aheads.iter().cloned());
                }
                Rule::Format(format) => {
                    own.regexes.push((format!("^(?:{})$", if is_wide { &format.wide } else { &format.usual }), true));
                }
                Rule::Except(ref values) => {
                    own.regexes.extend(none_of(values.iter().filter_map(|each| each.text()).collect()))
                }
                Rule::Unnamed(ref names) => own.regexes.extend(none_of(names.clone())),
                Rule::Share(share) => own.shares.push(share),
                _ => {}
            }
        }
        own
    }

    pub fn strings(&mut self, blamed: Id, text: &Text) -> Result<Dfa> {
        let mut matchers = Vec::new();
        for (regex, is) in &text.regexes {
            matchers.push((self.matcher(blamed, regex)?, *is));
        }
        let bytes = || matchers.iter().map(|each| each.0.borrow().bytes()).sum::<usize>();
        let (before, differs) = (bytes(), |byte| matchers.iter().any(|each| each.0.borrow().differs_from_last(byte)));
        let runs = dfa::runs(|byte| !text.shares.is_empty() || At::differs_from_last(byte) || differs(byte));
        let mut watch = Watch { matchers: &matchers, shares: &text.shares, work: &mut self.work };
        let explored = watch.start().and_then(|start| {
            let seeds = INSIDE.iter().map(|&at| (at, Vec::new())).chain([(At::Open, start)]);
            Dfa::explore(&mut watch, seeds.collect(), &runs)
        });
        let mut dfa = explored.map_err(|error| error.unwrap_or_else(|| self.too_complex(blamed)))?;
        dfa.plain = INSIDE.len() as u32;
        self.work.spend(bytes().saturating_sub(before) / 2).map(|()| dfa)
    }
}

/// What is known of one regex or share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Seen {
    /// Whatever follows.
    Met,
    At(LazyStateID),
    /// Whether the share would be met if the string ended here.
    SoFar(bool),
}

struct Watch<'w> {
    matchers: &'w [(Rc<RefCell<Matcher>>, bool)],
    shares: &'w [Share],
    work: &'w mut Work,
}

/// None is a regex that ran out of memory.
type Stop = Option<Error>;

fn full(_: Full) -> Stop {
    None
}

impl Watch<'_> {
    fn start(&self) -> Result<Vec<Seen>, Stop> {
        let regexes =
            self.matchers.iter().map(|each| each.0.borrow_mut().start(Anchored::No).map(Seen::At).map_err(full));
        regexes.chain(self.shares.iter().map(|share| Ok(Seen::SoFar(share.has_byte(0))))).collect()
    }

    /// None if it can no longer be met.
    fn after(&self, index: usize, seen: Seen, byte: u8, ends_char: bool) -> Result<Option<Seen>, Stop> {
        Ok(match seen {
            Seen::At(state) => {
                let (matcher, is) = &self.matchers[index];
                match matcher.borrow_mut().next(state, byte).map_err(full)? {
                    next if next.is_match() || next.is_dead() => (next.is_match() == *is).then_some(Seen::Met),
                    next => Some(Seen::At(next)),
                }
            }
            Seen::SoFar(_) if ends_char => match self.shares[index - self.matchers.len()] {
                share if share.by_last => Some(Seen::SoFar(share.has_byte(byte))),
                share => share.has_byte(byte).then_some(Seen::Met),
            },
            _ => Some(seen),
        })
    }

    fn is_met_at_end(&self, index: usize, seen: Seen) -> Result<bool, Stop> {
        let Seen::At(state) = seen else { return Ok(seen != Seen::SoFar(false)) };
        let (matcher, is) = &self.matchers[index];
        Ok(matcher.borrow_mut().matches_at_end(state).map_err(full)? == *is)
    }
}

impl Steps for Watch<'_> {
    /// The list is empty once all is met, and the string is like any other.
    type State = (At, Vec<Seen>);
    type Error = Stop;

    fn step(&mut self, (at, all): &Self::State, byte: u8) -> Result<Option<(Self::State, bool)>, Stop> {
        let Some((next, value)) = at.after(byte) else { return Ok(None) };
        let mut now = Vec::new();
        for (index, &seen) in all.iter().enumerate() {
            let after = match value {
                Some(byte) => self.after(index, seen, byte, next == At::Char)?,
                None if next == At::Closed => self.is_met_at_end(index, seen)?.then_some(Seen::Met),
                None => Some(seen),
            };
            self.work.spend(1)?;
            let Some(after) = after else { return Ok(None) };
            now.push(after);
        }
        self.work.spend(3)?;
        if now.iter().all(|&seen| seen == Seen::Met) {
            now.clear();
        }
        Ok(Some(((next, now), *at == At::Char && next != At::Closed)))
    }

    fn accepts(&mut self, state: &Self::State) -> Result<bool, Stop> {
        self.work.spend(20)?;
        Ok(state.0 == At::Closed)
    }
}
