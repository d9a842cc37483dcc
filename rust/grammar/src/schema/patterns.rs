//! A schema's `pattern` in the syntax of Rust's regexes.
//!
//! Validators use the regexes of ECMAScript, Python or Rust, which differ. So a pattern has two translations: what all
//! of them match, and what any might.

use std::cell::RefCell;
use std::rc::Rc;

use hashbrown::HashMap;
use infer_prof_core::{Error, Result};

use super::accepts::Mode;
use super::formats::Format;
use super::rules::{Id, Rules};
use crate::matcher::{Fault, Matcher};

const MAX_BYTES: usize = 4 << 20;
/// A repeat that may go further ends here.
const MAX_REPEAT: u32 = 1000;
const MAX_DEPTH: u32 = 60;
const NEVER: &str = "[a&&b]";
const ALWAYS: &str = "(?s:.*)";

/// What the pattern holds that can't be read.
type Unknown = &'static str;

pub struct Pattern {
    pub surely: String,
    pub possibly: String,
    /// The look-aheads at its start, each with whether it must match. They go with `surely`.
    pub aheads: Vec<(String, bool)>,
    /// What `surely` had to leave out.
    pub left_out: Option<Unknown>,
    /// Whether it is anchored at just one end, and so speaks of a part of the string.
    pub is_partial: bool,
}

#[derive(Default)]
pub struct Patterns<'a> {
    by_text: HashMap<&'a str, Rc<Pattern>>,
    matchers: HashMap<String, Rc<RefCell<Matcher>>>,
}

pub fn escaped(text: &str) -> String {
    text.chars()
        .map(|char| if char.is_alphanumeric() { char.into() } else { format!(r"\x{{{:X}}}", char as u32) })
        .collect()
}

enum Piece {
    Char(char),
    Class(String),
}

struct Translator<'t> {
    rest: &'t str,
    left_out: Option<Unknown>,
    /// Whether there was a `^`, and a `$`.
    anchors: [bool; 2],
}

impl Translator<'_> {
    fn take(&mut self, start: &str) -> bool {
        self.rest.strip_prefix(start).map(|rest| self.rest = rest).is_some()
    }

    fn char(&mut self) -> Result<char, Unknown> {
        let char = self.rest.chars().next().ok_or("an unclosed bracket or a last backslash")?;
        self.rest = &self.rest[char.len_utf8()..];
        Ok(char)
    }

    fn whole(&mut self, mode: Mode, aheads: &mut Vec<(String, bool)>) -> Result<String, Unknown> {
        let before = self.rest;
        self.take("^");
        while let Some(is) =
            [("(?=", true), ("(?!", false)].into_iter().find_map(|each| self.take(each.0).then_some(each.1))
        {
            aheads.push((format!("^{}", self.group(if is { mode } else { mode.flipped() }, 1)?), is));
        }
        self.anchors = [before.starts_with('^'), false];
        let is_anchored = before.starts_with('^') || (!aheads.is_empty() && mode == Mode::Surely);
        // A look-ahead that comes first holds only where the match starts, so all branches start there.
        let regex = match self.branches(mode, 0)? {
            regex if !aheads.is_empty() && mode == Mode::Surely => format!("^(?:{regex})"),
            regex if is_anchored => format!("^{regex}"),
            regex => regex,
        };
        if self.rest.is_empty() { Ok(regex) } else { Err("a bracket that closes nothing") }
    }

    fn group(&mut self, mode: Mode, depth: u32) -> Result<String, Unknown> {
        let inner = if depth > MAX_DEPTH { Err("too many brackets") } else { self.branches(mode, depth) }?;
        self.char().map(|_| format!("(?:{inner})"))
    }

    fn branches(&mut self, mode: Mode, depth: u32) -> Result<String, Unknown> {
        let mut regex = String::new();
        while !self.rest.is_empty() && !self.rest.starts_with(')') {
            if self.take("|") {
                regex.push('|');
            } else {
                regex += &self.atom(mode, depth)?;
                regex += &self.repeat(mode)?;
            }
        }
        Ok(regex)
    }

    fn leave_out(&mut self, what: Unknown, mode: Mode, possibly: &str) -> String {
        self.left_out = Some(what);
        if mode == Mode::Surely { NEVER.into() } else { possibly.into() }
    }

    fn atom(&mut self, mode: Mode, depth: u32) -> Result<String, Unknown> {
        let by_mode = |surely: &str, possibly: &str| String::from(if mode == Mode::Surely { surely } else { possibly });
        if self.take("^") || self.take(r"\A") {
            self.anchors[0] = true;
            return Ok("^".into());
        }
        if self.take("$") || self.take(r"\Z") || self.take(r"\z") {
            self.anchors[1] = true;
            return Ok(by_mode("$", r"(?:\n?$)"));
        }
        if self.take(r"\b") || self.take(r"\B") {
            return Ok(self.leave_out("a word boundary", mode, "(?:)"));
        }
        if ["(?=", "(?!", "(?<=", "(?<!"].iter().any(|start| self.take(start)) {
            self.group(mode, depth + 1)?;
            return Ok(self.leave_out("a look-around that is not at its start", mode, "(?:)"));
        }
        if self.counts().is_some() {
            return Err("a repeat of nothing, or of a repeat");
        }
        Ok(match self.char()? {
            '(' => {
                if self.take("?<") || self.take("?P<") {
                    while self.char()? != '>' {}
                } else if !self.take("?:") && self.rest.starts_with('?') {
                    return Err("a flag, or a group of a special kind");
                }
                self.group(mode, depth + 1)?
            }
            '[' => self.class(mode)?,
            '.' => by_mode(r"[^\n\r\x{2028}\x{2029}]", "(?s:.)"),
            '*' | '+' | '?' => return Err("a repeat of nothing, or of a repeat"),
            '{' if self.rest.starts_with(',') => return Err("a repeat without its least count"),
            '\\' if self.rest.starts_with(|char| matches!(char, '1'..='9')) => {
                self.rest = self.rest.trim_start_matches(|char: char| char.is_ascii_digit());
                self.leave_out("a back-reference", mode, ALWAYS)
            }
            '\\' => match self.escape(mode)? {
                Piece::Char(char) => escaped(&char.to_string()),
                Piece::Class(class) => class,
            },
            char => escaped(&char.to_string()),
        })
    }

    /// Takes `{least,most}`, if that comes next.
    fn counts(&mut self) -> Option<(u32, Option<u32>)> {
        let (inner, rest) = self.rest.strip_prefix('{')?.split_once('}')?;
        let (least, most) = inner.split_once(',').unwrap_or((inner, inner));
        let number = |text: &str| {
            let is_number = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
            is_number.then(|| text.parse().unwrap_or(u32::MAX))
        };
        let counts = (number(least)?, if most.is_empty() { None } else { Some(number(most)?) });
        self.rest = rest;
        Some(counts)
    }

    fn repeat(&mut self, mode: Mode) -> Result<String, Unknown> {
        let repeat = match ["*", "+", "?"].into_iter().find(|sign| self.take(sign)) {
            Some(sign) => sign.into(),
            None => match self.counts() {
                None => return Ok(String::new()),
                Some((least, Some(most))) if least > most => return Err("a repeat whose counts are swapped"),
                Some((least, Some(most))) if most <= MAX_REPEAT || mode == Mode::Surely => {
                    format!("{{{least},{}}}", most.min(MAX_REPEAT).max(least))
                }
                Some((least, _)) => format!("{{{least},}}"),
            },
        };
        self.take("?");
        Ok(repeat)
    }

    fn escape(&mut self, mode: Mode) -> Result<Piece, Unknown> {
        let letter = self.char()?;
        let mut code = |digits: usize| {
            let (code, rest) = self.rest.split_at_checked(digits).ok_or("an escape that is cut off")?;
            self.rest = rest;
            let char = u32::from_str_radix(code, 16).ok().and_then(char::from_u32);
            char.map(Piece::Char).ok_or("an escape that is no character, such as half of a surrogate pair")
        };
        let (surely, possibly) = match letter.to_ascii_lowercase() {
            'd' => ("0-9", r"\p{Nd}"),
            's' => (r" \t\n\r\f", r"\s\x1C-\x1F\x{FEFF}"),
            'w' => ("0-9A-Za-z_", r"0-9A-Za-z_\x{80}-\x{10FFFF}"),
            _ if letter == 'x' => return code(2),
            _ if letter == 'u' => return code(4),
            _ if letter == '0' && !self.rest.starts_with(|char: char| char.is_ascii_digit()) => {
                return Ok(Piece::Char('\0'));
            }
            _ => {
                return match "tnvfr".find(letter) {
                    Some(index) => Ok(Piece::Char(char::from(9 + index as u8))),
                    None if letter.is_ascii_alphanumeric() => {
                        Err(r"an escape that not all validators know, such as \p")
                    }
                    None => Ok(Piece::Char(letter)),
                };
            }
        };
        let is_negated = letter.is_ascii_uppercase();
        let chars = if (mode == Mode::Surely) != is_negated { surely } else { possibly };
        Ok(Piece::Class(format!("[{}{chars}]", if is_negated { "^" } else { "" })))
    }

    fn member(&mut self, mode: Mode) -> Result<Piece, Unknown> {
        match self.char()? {
            '\\' if self.take("b") => Ok(Piece::Char('\x08')),
            '\\' => self.escape(mode),
            char => Ok(Piece::Char(char)),
        }
    }

    fn class(&mut self, mode: Mode) -> Result<String, Unknown> {
        let (mut class, mode) = if self.take("^") { ("[^".to_owned(), mode.flipped()) } else { ("[".to_owned(), mode) };
        if self.rest.starts_with(']') {
            return Err("a class that starts with ], which validators read differently");
        }
        while !self.take("]") {
            let first = self.member(mode)?;
            let is_range = !self.rest.starts_with("-]") && self.take("-");
            let last = is_range.then(|| self.member(mode)).transpose()?;
            let dash = match (&first, &last) {
                (Piece::Char(first), Some(Piece::Char(last))) if first > last => {
                    return Err("a range that runs backwards");
                }
                (Piece::Char(_), Some(Piece::Char(_))) => "-",
                _ => r"\-",
            };
            let text = |piece| match piece {
                Piece::Char(char) => escaped(&char.to_string()),
                Piece::Class(class) => class,
            };
            class += &text(first);
            class.extend(last.map(|last| dash.to_owned() + &text(last)));
        }
        Ok(class + "]")
    }
}

impl Pattern {
    fn new(text: &str) -> Self {
        let translator = || Translator { rest: text, left_out: None, anchors: [false; 2] };
        let (mut own, mut aheads) = (translator(), Vec::new());
        match own
            .whole(Mode::Surely, &mut aheads)
            .and_then(|surely| Ok((surely, translator().whole(Mode::Possibly, &mut Vec::new())?)))
        {
            Ok((surely, possibly)) => {
                Self { surely, possibly, aheads, left_out: own.left_out, is_partial: own.anchors[0] != own.anchors[1] }
            }
            Err(what) => Self {
                surely: NEVER.into(),
                possibly: ALWAYS.into(),
                aheads: Vec::new(),
                left_out: Some(what),
                is_partial: false,
            },
        }
    }
}

impl<'a> Rules<'a> {
    pub fn pattern(&mut self, text: &'a str) -> Rc<Pattern> {
        self.patterns.by_text.entry(text).or_insert_with(|| Pattern::new(text).into()).clone()
    }

    pub fn too_complex(&self, blamed: Id) -> Error {
        self.refusal(self.origin(blamed), "its automaton is too large", "Use smaller counts, or anchor it with ^ and $")
    }

    pub fn unreadable(&self, blamed: Id, what: &str) -> Error {
        self.refusal(self.origin(blamed), &format!("it holds {what}"), "Write it without")
    }

    pub fn matcher(&mut self, blamed: Id, regex: &str) -> Result<Rc<RefCell<Matcher>>> {
        if let Some(matcher) = self.patterns.matchers.get(regex) {
            return Ok(matcher.clone());
        }
        let matcher = Matcher::new(regex, MAX_BYTES).map_err(|fault| match fault {
            Fault::Full => self.too_complex(blamed),
            Fault::Syntax(cause) => self.unreadable(blamed, &format!("an error ({cause})")),
        })?;
        self.work.spend(5000 + matcher.bytes() / 4)?;
        Ok(self.patterns.matchers.entry(regex.into()).or_insert(Rc::new(matcher.into())).clone())
    }

    fn is_in(&mut self, blamed: Id, regex: &str, text: &str) -> Result<bool> {
        self.work.spend(4 + text.len() / 2)?;
        self.matcher(blamed, regex)?.borrow_mut().is_in(text).map_err(|_| self.too_complex(blamed))
    }

    pub fn matches(&mut self, blamed: Id, pattern: &'a str, text: &str, mode: Mode) -> Result<bool> {
        let pattern = self.pattern(pattern);
        if mode == Mode::Possibly {
            return self.is_in(blamed, &pattern.possibly, text);
        }
        for (ahead, is) in &pattern.aheads {
            if self.is_in(blamed, ahead, text)? != *is {
                return Ok(false);
            }
        }
        self.is_in(blamed, &pattern.surely, text)
    }

    /// Refuses a listed value whose validity depends on what the pattern's translation leaves out.
    pub fn check_pattern(&mut self, blamed: Id, pattern: &'a str, text: &str) -> Result<()> {
        let Some(what) = self.pattern(pattern).left_out else { return Ok(()) };
        let answers =
            [self.matches(blamed, pattern, text, Mode::Surely)?, self.matches(blamed, pattern, text, Mode::Possibly)?];
        if answers[0] == answers[1] { Ok(()) } else { Err(self.unreadable(blamed, what)) }
    }

    pub fn has_format(&mut self, blamed: Id, format: &Format, text: &str) -> Result<bool> {
        self.is_in(blamed, &format!("^(?:{})$", format.wide), text)
    }
}
