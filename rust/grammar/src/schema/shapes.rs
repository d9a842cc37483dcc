//! Builds the grammar: one choice for each list of rules that meet at a value.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use infer_prof_core::{Error, Result};

use super::accepts::Mode;
use super::cases::Case;
use super::json::Json;
use super::numbers::{ANY_NUMBER, Numbers, Range};
use super::rules::*;
use super::strings::Text;
use crate::dfa::Dfa;
use crate::grammar::{Choice, Grammar, MAX_SHORTEST, Shape};
use crate::lexeme::{Lexeme, NEVER, Singles, UNSURE};
use crate::matcher;

/// The levels of arrays and objects in a value that the schema says nothing about.
pub const FREE_NESTING: u32 = 2;
/// A larger maximum of characters, items or properties is taken as this.
pub const MAX_COUNT: u32 = 1 << 20;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Language {
    Texts(Vec<String>),
    Strings(Text),
    Range(Range),
    AnyNumber,
}

pub struct Builder<'a, 's> {
    pub rules: Rules<'a>,
    pub any_key: Id,
    pub shares: HashMap<(Vec<Id>, u32), Rc<[Id]>>,
    grammar: Grammar,
    singles: &'s Singles,
    choices: HashMap<(Vec<Id>, u32), u32>,
    names: HashMap<String, u32>,
    dfas: HashMap<Language, Arc<Dfa>>,
    lexemes: HashMap<(*const Dfa, u32, u32), u32>,
    waiting: VecDeque<(u32, Case<'a>, u32)>,
    /// By choice: its first rules, and the first of its choices and negations.
    blamed: HashMap<u32, (Vec<Id>, Option<Id>)>,
}

impl<'a, 's> Builder<'a, 's> {
    pub fn new(mut rules: Rules<'a>, singles: &'s Singles) -> Self {
        let any_key = rules.derive(ANYTHING, Rule::Types { types: STRING, stated: true });
        let sign = if b"\",:[]{}".iter().all(|&byte| singles[byte as usize]) { 1 } else { 1 + UNSURE };
        let (shares, choices, names, dfas, lexemes, waiting, blamed) = Default::default();
        let grammar = Grammar { sign, ..Grammar::default() };
        Self { rules, any_key, shares, grammar, singles, choices, names, dfas, lexemes, waiting, blamed }
    }

    pub fn build(mut self, root: Id) -> Result<Grammar> {
        self.choice(&[root], FREE_NESTING)?;
        while let Some((choice, case, nesting)) = self.waiting.pop_front() {
            self.grammar.choices[choice as usize].shapes = self.shapes(case, nesting)?;
        }
        let size = self.grammar.groups.iter().map(|group| 8 + group.members().count()).sum::<usize>();
        while self.grammar.shorten() || self.grammar.cut_tuples() {
            self.rules.work.spend(size + self.grammar.choices.len())?;
        }
        if self.grammar.choices[0].shortest == NEVER {
            return Err(self.why_none());
        }
        self.grammar.drop_idle_limits();
        self.grammar.add_last_levels();
        Ok(self.grammar)
    }

    fn add_choice(&mut self, shapes: Vec<Shape>) -> u32 {
        self.grammar.choices.push(Choice { shapes, shortest: NEVER });
        self.grammar.choices.len() as u32 - 1
    }

    /// It is filled later, since it may hold itself. `nesting` counts only if there is no rule.
    pub fn choice(&mut self, rules: &[Id], nesting: u32) -> Result<u32> {
        let case = self.rules.case(rules, Mode::Surely)?;
        let ids = case.ids();
        let key = if ids.is_empty() { (ids, nesting) } else { (ids, FREE_NESTING) };
        if let Some(&choice) = self.choices.get(&key) {
            return Ok(choice);
        }
        self.rules.work.spend(60)?;
        let choice = self.add_choice(Vec::new());
        self.blamed.insert(
            choice,
            (rules.iter().copied().filter(|&id| id > NOTHING).take(3).collect(), case.open.first().copied()),
        );
        self.waiting.push_back((choice, case, key.1));
        Ok(*self.choices.entry(key).or_insert(choice))
    }

    pub fn name(&mut self, quoted: String) -> Result<u32> {
        if let Some(&choice) = self.names.get(&quoted) {
            return Ok(choice);
        }
        let shapes = Vec::from_iter(self.lexeme(Language::Texts(vec![quoted.clone()]), ANYTHING, (0, u32::MAX))?);
        let choice = self.add_choice(shapes);
        Ok(*self.names.entry(quoted).or_insert(choice))
    }

    /// None if it has no text.
    fn lexeme(&mut self, language: Language, blamed: Id, (least, most): (u32, u32)) -> Result<Option<Shape>> {
        let dfa = match self.dfas.get(&language) {
            Some(dfa) => dfa.clone(),
            None => {
                let dfa = match &language {
                    Language::Texts(texts) => Dfa::of_texts(texts.clone()),
                    Language::Strings(text) => self.rules.strings(blamed, text)?,
                    Language::Range(range) => range.dfa(&mut self.rules.work)?,
                    Language::AnyNumber => matcher::whole(ANY_NUMBER)?,
                };
                self.dfas.entry(language).or_insert(dfa.into()).clone()
            }
        };
        let key = (Arc::as_ptr(&dfa), least, most);
        if !self.lexemes.contains_key(&key) {
            self.rules.work.spend(50 + (least as usize + 1) * dfa.bytes() / 4)?;
            let most = (most != u32::MAX).then_some(most.min(MAX_COUNT));
            self.lexemes.insert(key, self.grammar.lexemes.len() as u32);
            self.grammar.lexemes.push(Lexeme::new(dfa, least, most, self.singles));
        }
        Ok(Some(Shape::Lexeme(self.lexemes[&key])).filter(|&shape| self.grammar.shortest(shape) != NEVER))
    }

    fn string(&mut self, case: &Case<'a>) -> Result<Option<Shape>> {
        let is_pattern = |rule: &Rule| matches!(rule, Rule::Pattern { .. });
        let blamed = case.find(is_pattern).or(case.find(|rule| rule.concerns() == STRING)).unwrap_or(ANYTHING);
        for is_wide in [false, true] {
            let text = self.rules.text(case, is_wide);
            if let Some(shape) = self.lexeme(Language::Strings(text), blamed, case.counts(STRING))? {
                return Ok(Some(shape));
            }
        }
        for (id, rule) in &case.plain {
            if let Rule::Pattern { text, is: true } = **rule
                && let Some(what) = self.rules.pattern(text).left_out
                && case.find(|rule| matches!(rule, Rule::Share(_))).is_none()
            {
                return Err(self.rules.unreadable(*id, what));
            }
        }
        Ok(None)
    }

    fn shapes(&mut self, whole: Case<'a>, nesting: u32) -> Result<Vec<Shape>> {
        let (mut cases, mut shapes, mut texts) = (Vec::new(), Vec::new(), Vec::new());
        self.rules.split(whole, 0, &mut cases)?;
        for case in cases {
            let mut types = if case.listed().is_some() { 0 } else { case.types_to_write() };
            let (listed, ids) = case.listed().unwrap_or((&[], case.ids()));
            let constants = [(NULL, Json::Null), (BOOLEAN, Json::Bool(true)), (BOOLEAN, Json::Bool(false))];
            let mut values: Vec<_> =
                constants.into_iter().filter(|each| each.0 & types != 0).map(|each| each.1).collect();
            if types & STRING != 0 {
                shapes.extend(self.string(&case)?);
            }
            match (types & NUMBER != 0).then(|| self.rules.numbers(&case, types & NUMBER)).transpose()? {
                Some(Numbers::Any) => shapes.extend(self.lexeme(Language::AnyNumber, ANYTHING, (0, u32::MAX))?),
                Some(Numbers::Among(numbers)) => values.extend(numbers),
                Some(Numbers::Ranges(ranges)) => {
                    for range in ranges {
                        shapes.extend(self.lexeme(Language::Range(range), ANYTHING, (0, u32::MAX))?);
                    }
                }
                None => {}
            }
            for value in listed.iter().copied().chain(&values) {
                self.rules.work.spend(10)?;
                texts.extend(self.rules.accepts_all(&ids, value, Mode::Surely)?.then(|| value.to_string()));
            }
            for rule in case.rules() {
                types &= match rule {
                    Rule::Share(share) if share.part > 0 => 0,
                    Rule::Except(values) => values.iter().fold(ALL_TYPES, |types, value| match value {
                        Json::Array(_) => types & !ARRAY,
                        Json::Object(_) => types & !OBJECT,
                        _ => types,
                    }),
                    _ => ALL_TYPES,
                };
            }
            for kind in [ARRAY, OBJECT].into_iter().filter(|kind| kind & types != 0 && nesting > 0) {
                let group = if kind == ARRAY { self.array(&case, nesting) } else { self.object(&case, nesting) }?;
                shapes.push(Shape::Group(self.grammar.groups.len() as u32));
                self.grammar.groups.push(group);
            }
        }
        if !texts.is_empty() {
            shapes.extend(self.lexeme(Language::Texts(texts), ANYTHING, (0, u32::MAX))?);
        }
        let mut seen = HashSet::new();
        shapes.retain(|&shape| seen.insert(shape));
        Ok(shapes)
    }

    /// Follows the values that must be there to one that can't.
    fn why_none(&self) -> Error {
        let (grammar, mut choice, mut seen) = (&self.grammar, 0, HashSet::new());
        let no_value = |why: String| Error::Input(format!("No value fits the schema: {why}. Mend it."));
        let mut path = "$".to_owned();
        loop {
            let (ref rules, open) = self.blamed[&choice];
            let mut paths: Vec<_> = rules.iter().map(|&id| self.rules.path(self.rules.origin(id).site)).collect();
            paths.dedup();
            path = if paths.is_empty() { path } else { paths.join(" and ") };
            if !seen.insert(choice) {
                return no_value(format!("{path} must hold itself without end"));
            }
            let Some(&Shape::Group(group)) = grammar.choices[choice as usize].shapes.first() else {
                return match open.filter(|&open| ["oneOf", "not", "if"].contains(&self.rules.origin(open).keyword)) {
                    Some(open) => {
                        let why = "it finds no value that is sure to pass";
                        self.rules.refusal(
                            self.rules.origin(open),
                            why,
                            "Check that one exists, or leave the keyword out",
                        )
                    }
                    None => no_value(format!("none meets all the keywords at {path}")),
                };
            };
            let group = &grammar.groups[group as usize];
            let required = group.slots.iter().filter(|slot| slot.1).map(|slot| slot.0);
            let counted = group.members().filter(|_| group.least as usize > group.slots.len());
            let is_never = |choice: &u32| grammar.choices[*choice as usize].shortest == NEVER;
            let is_too_long =
                grammar.rest(group, Default::default(), 0) != NEVER || u64::from(group.least) > MAX_SHORTEST;
            choice = match required.chain(counted).map(|member| member.value).find(is_never) {
                _ if is_too_long => return too_large(&format!("its shortest output has over {MAX_SHORTEST} bytes")),
                Some(inner) => inner,
                None => {
                    return no_value(format!("the mask can't write as many items or properties as {path} asks for"));
                }
            };
        }
    }
}
