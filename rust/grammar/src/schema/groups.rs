//! The arrays and objects of a case.

use std::rc::Rc;

use hashbrown::HashSet;
use infer_prof_core::Result;

use super::accepts::Mode;
use super::cases::{Case, LOOK_DEPTH};
use super::json::quoted;
use super::rules::*;
use super::shapes::{Builder, FREE_NESTING, MAX_COUNT};
use super::shares::MAX_IN_ANY_ORDER;
use crate::grammar::{Group, MAX_SHORTEST, Member, NO_MOST};

const MAX_PROPERTIES: usize = 4096;
/// With up to so many patterns, a key may have two of them.
const MAX_PAIRED: usize = 3;

fn group(case: &Case, of: Types) -> Group {
    let (least, most) = case.counts(of);
    let most = if most == NO_MOST { most } else { most.min(MAX_COUNT) };
    Group { is_object: of == OBJECT, least, most, ..Group::default() }
}

impl<'a> Builder<'a, '_> {
    fn shares(&mut self, rules: &[Id], blamed: Id, needed: u32) -> Result<Rc<[Id]>> {
        let case = self.rules.case(rules, Mode::Surely)?;
        // The same rules must get the same shares, or a schema that holds itself would never end.
        let key = (case.ids(), needed);
        if !self.shares.contains_key(&key) {
            let shares = self.rules.shares(&case, blamed, needed, LOOK_DEPTH)?;
            self.shares.insert(key.clone(), shares);
        }
        Ok(self.shares[&key].clone())
    }

    fn item(&mut self, rules: &[Id], share: Option<Id>, nesting: u32) -> Result<Member> {
        Ok(Member { key: None, value: self.choice(&[rules, share.as_slice()].concat(), nesting - 1)? })
    }

    pub fn array(&mut self, case: &Case<'a>, nesting: u32) -> Result<Group> {
        let mut group = group(case, ARRAY);
        let (mut prefix, mut has_rest, mut contained) = (0, false, Vec::new());
        for (id, rule) in &case.plain {
            match **rule {
                Rule::Item(index, _) => prefix = prefix.max(index + 1),
                Rule::Items(from, _) => (prefix, has_rest) = (prefix.max(from), true),
                Rule::Contains { rule, least, most } => contained.push((*id, rule, least, most)),
                _ => {}
            }
        }
        // What must be contained comes first after the tuple, or else takes its places.
        let owed = contained.iter().map(|each| each.2).fold(0, u32::saturating_add);
        let beyond = self.rules.of_item(case, u32::MAX, Mode::Surely);
        let is_closed = prefix.saturating_add(owed) > group.most || self.is_empty(&beyond)?;
        let (mut next, mut extras) = (if is_closed { 0 } else { prefix }, Vec::new());
        for (id, rule, least, most) in contained {
            let others = (most != u32::MAX).then(|| self.rules.not(rule, id));
            extras.push((next..next.saturating_add(least), if least > most { NOTHING } else { rule }, others));
            next = if owed > group.most { 0 } else { next.saturating_add(least) };
        }
        let end = extras.iter().filter(|each| !each.0.is_empty()).map(|each| each.0.end).max().unwrap_or(0);
        group.least = group.least.max(end);
        let of_item = |rules: &Rules<'a>, index: u32| {
            let more = extras
                .iter()
                .filter_map(|(range, rule, others)| if range.contains(&index) { Some(*rule) } else { *others });
            rules.of_item(case, index, Mode::Surely).into_iter().chain(more).collect::<Vec<_>>()
        };

        let (rest, unique) = (of_item(&self.rules, u32::MAX), case.find(|rule| matches!(rule, Rule::Unique)));
        let unique = unique.filter(|_| group.most > 1 && u64::from(group.least) <= MAX_SHORTEST);
        let mut slots = prefix.max(end).min(group.most);
        let mut shares = None;
        match unique {
            Some(unique) if slots == 0 && group.least <= MAX_IN_ANY_ORDER => {
                for (share, bit) in self.shares(&rest, unique, group.least)?.iter().zip(0..) {
                    group.distinct.push((1 << bit, self.item(&rest, Some(*share), nesting)?));
                }
            }
            Some(unique) => {
                let like = if slots == 0 { &rest[..] } else { &[] };
                slots = slots.max(group.least);
                shares = (slots > 1).then(|| self.shares(like, unique, slots)).transpose()?;
            }
            None if prefix == 0 || has_rest || group.least > slots => group.rest.push(self.item(&rest, None, nesting)?),
            None => {}
        }
        if prefix > 0 && !has_rest {
            group.most = group.most.min(group.least.max(slots));
        }
        for index in 0..slots {
            let share = shares.as_ref().map(|shares| shares.get(index as usize).copied().unwrap_or(NOTHING));
            self.rules.work.spend(case.plain.len())?;
            group.slots.push((self.item(&of_item(&self.rules, index), share, nesting)?, true));
        }
        Ok(group)
    }

    fn is_empty(&mut self, rules: &[Id]) -> Result<bool> {
        self.rules.case(rules, Mode::Surely).map(|case| case.types() == 0)
    }

    pub fn object(&mut self, case: &Case<'a>, nesting: u32) -> Result<Group> {
        let (mut group, names, required) = (group(case, OBJECT), case.names(), case.required().collect::<HashSet<_>>());
        if names.len() > MAX_PROPERTIES {
            return Err(too_large(&format!("an object has over {MAX_PROPERTIES} properties")));
        }
        for name in &names {
            let rules = self.rules.of_property(case, name, Mode::Surely)?;
            if required.contains(name) || group.least == 0 || !self.is_empty(&rules)? {
                let member = Member { key: Some(self.name(quoted(name))?), value: self.choice(&rules, FREE_NESTING)? };
                group.slots.push((member, required.contains(name)));
            }
        }
        let needed = group.least.saturating_sub(required.len() as u32);
        let is_short = group.least as usize > group.slots.len();
        let blamed = case.find(|rule| matches!(rule, Rule::Count { of: OBJECT, least: 1.., .. })).unwrap_or(ANYTHING);
        for (key, value) in self.entries(case, names, is_short)? {
            let value = self.choice(&value, nesting - 1)?;
            let entry = |builder: &mut Self, share: &[Id]| {
                builder.choice(&[&key, share].concat(), 0).map(|key| Member { key: Some(key), value })
            };
            // A key that comes twice counts once.
            if needed > MAX_IN_ANY_ORDER {
                let missing = group.least.saturating_sub(group.slots.len() as u32);
                group.slots.iter_mut().for_each(|slot| slot.1 |= is_short);
                for share in self.shares(&key, blamed, missing)?.iter().take(missing as usize) {
                    group.slots.push((entry(self, &[*share])?, true));
                }
                break;
            }
            if needed > 1 {
                for (share, bit) in self.shares(&key, blamed, needed)?.iter().zip(0..) {
                    group.distinct.push((1 << bit, entry(self, &[*share])?));
                }
            }
            if needed <= 1 || !group.distinct.is_empty() {
                group.rest.push(entry(self, &[])?);
            }
        }
        Ok(group)
    }

    /// The rules of the key and of the value, for each kind of property that the schema does not name. An object that
    /// names some gets only those that have a pattern, unless it `is_short` of properties.
    fn entries(&mut self, case: &Case<'a>, mut names: Vec<&'a str>, is_short: bool) -> Result<Vec<(Vec<Id>, Vec<Id>)>> {
        let (mut patterns, mut of_keys, mut is_described) = (Vec::<(Id, &str)>::new(), Vec::new(), false);
        let is_map = names.is_empty();
        for (id, rule) in &case.plain {
            match **rule {
                Rule::Matching(text, _) if patterns.iter().all(|known| known.1 != text) => patterns.push((*id, text)),
                Rule::Others { rule, .. } => is_described |= !self.rules.case(&[rule], Mode::Surely)?.ids().is_empty(),
                Rule::Absent(name) => names.push(name),
                Rule::Names(rule) => of_keys.push(rule),
                _ => {}
            }
        }
        let mut kinds: Vec<_> = patterns.iter().map(|own| vec![own.1]).collect();
        if is_short || (is_map && (patterns.is_empty() || is_described)) {
            kinds.push(Vec::new());
        }
        for (index, own) in patterns.iter().enumerate().filter(|_| patterns.len() <= MAX_PAIRED) {
            kinds.extend(patterns[..index].iter().map(|other| vec![other.1, own.1]));
        }
        let (mut entries, blamed) = (Vec::new(), case.plain.first().map_or(ANYTHING, |first| first.0));
        for kind in kinds {
            let applies = |rule: &Rule| match *rule {
                Rule::Matching(text, rule) if kind.contains(&text) => Some(rule),
                Rule::Others { ref patterns, rule, .. } if !patterns.iter().any(|text| kind.contains(text)) => {
                    Some(rule)
                }
                _ => None,
            };
            let value: Vec<_> =
                case.rules().filter_map(applies).chain(self.rules.unevaluated(case, None, &kind)).collect();
            if !self.is_empty(&value)? {
                let mut key = vec![self.any_key];
                key.extend(
                    patterns
                        .iter()
                        .map(|&(id, text)| self.rules.derive(id, Rule::Pattern { text, is: kind.contains(&text) })),
                );
                key.extend((!names.is_empty()).then(|| self.rules.derive(blamed, Rule::Unnamed(names.clone()))));
                entries.push(([&key[..], &of_keys].concat(), value));
            }
        }
        Ok(entries)
    }
}
