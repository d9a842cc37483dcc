//! The rules that meet at one value, and their split into cases that have no choice left.

use std::rc::Rc;

use hashbrown::HashSet;
use infer_prof_core::Result;

use super::accepts::Mode;
use super::json::{Json, Number};
use super::rules::*;

/// Of a choice that is only implied, and of several stated ones multiplied. With so many, later ways are left out.
const ENOUGH_IMPLIED: usize = 8;
const ENOUGH_STATED: usize = 512;
const MAX_SPLITS: usize = 300;
/// How far below a value a conflict is looked for.
pub const LOOK_DEPTH: u32 = 2;

#[derive(Clone, Default)]
pub struct Case<'a> {
    /// The rules that hold no other for the same value.
    pub plain: Vec<(Id, Rc<Rule<'a>>)>,
    /// The choices and negations that are not yet settled.
    pub open: Vec<Id>,
    /// All that the value must pass.
    seen: HashSet<Id>,
}

impl<'a> Case<'a> {
    pub fn of_one(id: Id, rule: Rc<Rule<'a>>) -> Self {
        Self { plain: vec![(id, rule)], ..Self::default() }
    }

    pub fn rules(&self) -> impl Iterator<Item = &Rule<'a>> {
        self.plain.iter().map(|each| &*each.1)
    }

    pub fn ids(&self) -> Vec<Id> {
        self.plain.iter().map(|each| each.0).chain(self.open.iter().copied()).collect()
    }

    pub fn find(&self, is_it: impl Fn(&Rule) -> bool) -> Option<Id> {
        self.plain.iter().find(|each| is_it(&each.1)).map(|each| each.0)
    }

    pub fn types(&self) -> Types {
        self.rules().fold(ALL_TYPES, |all, rule| if let Rule::Types { types, .. } = rule { all & types } else { all })
    }

    /// Without a stated type, the keywords tell what was meant.
    pub fn types_to_write(&self) -> Types {
        let meant = self.rules().fold(0, |all, rule| all | rule.concerns()) & self.types();
        let is_stated = self.find(|rule| matches!(rule, Rule::Types { stated: true, .. })).is_some();
        if is_stated || meant == 0 { self.types() } else { meant }
    }

    /// The shortest of its lists, and all its other rules.
    pub fn listed(&self) -> Option<(&[&'a Json], Vec<Id>)> {
        let lists = self
            .plain
            .iter()
            .filter_map(|(id, rule)| if let Rule::Listed(values) = &**rule { Some((values, *id)) } else { None });
        let (values, own) = lists.min_by_key(|list| list.0.len())?;
        Some((values, self.ids().into_iter().filter(|&id| id != own).collect()))
    }

    pub fn counts(&self, types: Types) -> (u32, u32) {
        self.rules().fold((0, u32::MAX), |all, rule| match *rule {
            Rule::Count { of, least, most } if of == types => (all.0.max(least), all.1.min(most)),
            _ => all,
        })
    }

    /// Each with whether it is exclusive.
    pub fn bounds(&self, upper: bool) -> impl Iterator<Item = (&'a Number, bool)> {
        self.rules().filter_map(move |rule| match *rule {
            Rule::Bound { at, is_upper, is_exclusive } if is_upper == upper => Some((at, is_exclusive)),
            _ => None,
        })
    }

    pub fn required(&self) -> impl Iterator<Item = &'a str> {
        self.rules().flat_map(|rule| if let Rule::Required(names) = rule { &names[..] } else { &[] }).copied()
    }

    /// Of the properties that are described or required, in the schema's order.
    pub fn names(&self) -> Vec<&'a str> {
        let described =
            self.rules().flat_map(|rule| if let Rule::Properties(own) = rule { &own.list[..] } else { &[] });
        let mut seen = HashSet::new();
        described.map(|each| each.0).chain(self.required()).filter(|name| seen.insert(*name)).collect()
    }
}

impl<'a> Rules<'a> {
    /// A value that passes the case `Surely` passes the rules. Any that `Possibly` passes them passes the case.
    pub fn case(&mut self, rules: &[Id], mode: Mode) -> Result<Case<'a>> {
        self.extended(&Case::default(), rules, mode)
    }

    pub fn extended(&mut self, case: &Case<'a>, rules: &[Id], mode: Mode) -> Result<Case<'a>> {
        let (mut case, mut waiting) = (case.clone(), Vec::from_iter(rules.iter().rev().copied()));
        self.work.spend(8 + case.seen.len() / 8)?;
        while let Some(id) = waiting.pop() {
            self.work.spend(1)?;
            if case.seen.insert(id) {
                let rule = self.get(id);
                match *rule {
                    Rule::Doubtful(_) if mode == Mode::Possibly => {}
                    Rule::All(_) | Rule::Doubtful(_) => waiting.extend(rule.in_place().iter().rev()),
                    Rule::Any(_) | Rule::Either(_) | Rule::Not(_) => case.open.push(id),
                    _ => case.plain.push((id, rule)),
                }
            }
        }
        Ok(case)
    }

    /// Whether some rule that the value passes under `owner`, and that every validator counts, `covers` a member.
    pub fn is_evaluated(&self, case: &Case, owner: Id, covers: &mut impl FnMut(&Rule<'a>) -> bool) -> bool {
        let (mut waiting, mut seen) = (vec![owner], HashSet::new());
        while let Some(id) = waiting.pop() {
            let rule = self.get(id);
            if case.seen.contains(&id) && seen.insert(id) && !matches!(*rule, Rule::Not(_) | Rule::Doubtful(_)) {
                if covers(&rule) {
                    return true;
                }
                waiting.extend(rule.in_place());
            }
        }
        false
    }

    pub fn of_item(&self, case: &Case<'a>, index: u32, mode: Mode) -> Vec<Id> {
        let own = |rule: &Rule| match *rule {
            Rule::Item(at, rule) if at == index => Some(rule),
            Rule::Items(from, rule) if from <= index => Some(rule),
            _ => None,
        };
        let any = |rule: &Rule| match *rule {
            Rule::Unevaluated { of: ARRAY, owner, rule } if mode == Mode::Surely => {
                (!self.is_evaluated(case, owner, &mut |rule| own(rule).is_some())).then_some(rule)
            }
            _ => own(rule),
        };
        case.rules().filter_map(any).collect()
    }

    pub fn of_property(&mut self, case: &Case<'a>, name: &str, mode: Mode) -> Result<Vec<Id>> {
        self.work.spend(case.plain.len())?;
        let (mut found, mut surely_matched) = (Vec::new(), Vec::new());
        for (id, rule) in &case.plain {
            match **rule {
                Rule::Properties(ref named) => found.extend(named.by_name.get(name)),
                Rule::Matching(text, rule) if self.matches(*id, text, name, mode.flipped())? => {
                    found.push(rule);
                    surely_matched.extend(self.matches(*id, text, name, Mode::Surely)?.then_some(text));
                }
                Rule::Others { ref named, ref patterns, rule } if !named.by_name.contains_key(name) => {
                    let mut is_other = true;
                    for text in patterns {
                        is_other = is_other && !self.matches(*id, text, name, mode)?;
                    }
                    found.extend(is_other.then_some(rule));
                }
                Rule::Absent(own) if own == name => found.push(NOTHING),
                Rule::Names(rule) if !self.accepts(rule, &Json::String(name.into()), mode)? => found.push(NOTHING),
                _ => {}
            }
        }
        if mode == Mode::Surely {
            found.extend(self.unevaluated(case, Some(name), &surely_matched));
        }
        Ok(found)
    }

    /// The rules of `unevaluatedProperties` for a name that has these patterns.
    pub fn unevaluated(&self, case: &Case<'a>, name: Option<&str>, patterns: &[&str]) -> Vec<Id> {
        let mut covers = |rule: &Rule| match rule {
            Rule::Properties(named) => name.is_some_and(|name| named.by_name.contains_key(name)),
            Rule::Matching(text, _) => patterns.contains(text),
            _ => matches!(rule, Rule::Others { .. }),
        };
        let own = |rule: &Rule| match *rule {
            Rule::Unevaluated { of: OBJECT, owner, rule } if !self.is_evaluated(case, owner, &mut covers) => Some(rule),
            _ => None,
        };
        case.rules().filter_map(own).collect()
    }

    /// True only if no value of these `types` passes. It finds the plain conflicts, not all.
    pub fn is_empty(&mut self, case: &Case<'a>, types: Types, depth: u32) -> Result<bool> {
        self.work.spend(2 * case.plain.len())?;
        let mut types = types & case.types();
        if let Some((values, ids)) = case.listed().filter(|_| types != 0) {
            for value in values {
                if self.accepts_all(&ids, value, Mode::Possibly)? {
                    return Ok(false);
                }
            }
            return Ok(true);
        }
        let crosses = |low: (&Number, bool), high: (&Number, bool)| match low.0.compare(high.0) {
            order if order.is_eq() => low.1 || high.1,
            order => order.is_gt(),
        };
        if case.bounds(false).any(|low| case.bounds(true).any(|high| crosses(low, high))) {
            types &= !NUMBER;
        }
        for of in [STRING, ARRAY, OBJECT] {
            types &= if case.counts(of).0 > case.counts(of).1 { !of } else { ALL_TYPES };
        }
        if types == 0 || depth == 0 || (types != OBJECT && types != ARRAY) {
            return Ok(types == 0);
        }
        let mut members = Vec::new();
        if types == ARRAY {
            members.extend((0..case.counts(ARRAY).0.min(4)).map(|index| self.of_item(case, index, Mode::Possibly)));
        }
        for name in case.required().filter(|_| types == OBJECT) {
            members.push(self.of_property(case, name, Mode::Possibly)?);
        }
        for rules in members.into_iter().filter(|rules| !rules.is_empty()) {
            // One rule seldom conflicts with itself.
            let (inner, depth) = (self.case(&rules, Mode::Possibly)?, if rules.len() > 1 { depth - 1 } else { 0 });
            if self.is_empty(&inner, ALL_TYPES, depth)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Adds cases whose values all pass `case`. One with listed values keeps its open rules, to try each value on.
    pub fn split(&mut self, mut case: Case<'a>, depth: usize, out: &mut Vec<Case<'a>>) -> Result<()> {
        if depth > MAX_SPLITS {
            return Err(too_large(&format!("over {MAX_SPLITS} choices meet at one value")));
        }
        if depth > 0 && self.is_empty(&case, case.types_to_write(), LOOK_DEPTH)? {
            return Ok(());
        }
        let rank = |rule: &Rule| u8::from(!matches!(rule, Rule::Any(_))) + u8::from(matches!(rule, Rule::Not(_)));
        case.open.sort_by_key(|&id| rank(&self.get(id)));
        while case.listed().is_none() && !case.open.is_empty() {
            let (id, before) = (case.open.remove(0), out.len());
            let rule = self.get(id);
            let ways = match *rule {
                Rule::Not(other) => match self.ways_to_fail(&case, other)? {
                    Some(ways) => ways,
                    None => continue,
                },
                _ => rule.in_place().to_vec(),
            };
            let is_multiplied = case.open.first().is_some_and(|&next| rank(&self.get(next)) == 0);
            for way in ways {
                let has_enough = match *rule {
                    Rule::Any(_) => is_multiplied && out.len() > before && out.len() >= ENOUGH_STATED,
                    _ => out.len() - before >= ENOUGH_IMPLIED,
                };
                if !has_enough {
                    let narrower = self.extended(&case, &[way], Mode::Surely)?;
                    self.split(narrower, depth + 1, out)?;
                }
            }
            return Ok(());
        }
        out.push(case);
        Ok(())
    }
}
