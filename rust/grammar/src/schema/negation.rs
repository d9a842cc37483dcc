//! `not`, and with it `oneOf` and `if`: rules under which a value is sure to fail another.

use std::rc::Rc;

use infer_prof_core::Result;

use super::accepts::Mode;
use super::cases::{Case, LOOK_DEPTH};
use super::rules::*;

impl<'a> Rules<'a> {
    pub fn not(&mut self, id: Id, blamed: Id) -> Id {
        self.negations.get(&id).copied().unwrap_or_else(|| {
            let negation = self.derive(blamed, Rule::Not(id));
            *self.negations.entry(id).or_insert(negation)
        })
    }

    /// None if all values of the case fail `other` as it is.
    pub fn ways_to_fail(&mut self, case: &Case<'a>, other: Id) -> Result<Option<Vec<Id>>> {
        let both = self.extended(case, &[other], Mode::Possibly)?;
        if self.is_empty(&both, ALL_TYPES, LOOK_DEPTH)? {
            return Ok(None);
        }
        let (other, written, names) = (self.case(&[other], Mode::Possibly)?, case.types_to_write(), case.names());
        self.work.spend(names.len())?;
        let mut ways = Vec::new();
        for id in other.ids() {
            let (rule, own) = (self.get(id), self.failures(id)?);
            // A way that costs no output is the only one needed.
            let free = match *rule {
                Rule::Types { types, .. } if types & written == 0 => Some(0),
                Rule::Required(ref own) if written == OBJECT => own.iter().position(|name| !names.contains(name)),
                _ => None,
            };
            match (free, &*rule) {
                (Some(index), _) => return Ok(Some(vec![own[index]])),
                (_, Rule::Others { .. } | Rule::Matching(..)) => {
                    for name in &names {
                        let rules = self.of_property(&Case::of_one(id, rule.clone()), name, Mode::Possibly)?;
                        ways.extend(rules.first().map(|&inner| self.failing_property(id, name, inner)));
                    }
                }
                (_, Rule::Required(_) | Rule::Types { .. }) => drop(ways.splice(..0, own.iter().copied())),
                _ => ways.extend(own.iter()),
            }
        }
        Ok(Some(ways))
    }

    fn typed(&mut self, from: Id, types: Types, rules: impl IntoIterator<Item = Rule<'a>>) -> Id {
        let all = [Rule::Types { types, stated: false }].into_iter().chain(rules);
        let all = all.map(|rule| self.derive(from, rule)).collect();
        self.derive(from, Rule::All(all))
    }

    fn failing_property(&mut self, from: Id, name: &'a str, rule: Id) -> Id {
        let named = Named::new(vec![(name, self.not(rule, from))]);
        self.typed(from, OBJECT, [Rule::Required(vec![name]), Rule::Properties(named)])
    }

    /// The ways to fail one rule that hold in any case. Some rules have none.
    fn failures(&mut self, id: Id) -> Result<Rc<[Id]>> {
        if let Some(known) = self.failures.get(&id) {
            return Ok(known.clone());
        }
        let (rule, before) = (self.get(id), self.len());
        let simple = match *rule {
            Rule::Bound { at, is_upper, is_exclusive } => {
                vec![Rule::Bound { at, is_upper: !is_upper, is_exclusive: !is_exclusive }]
            }
            Rule::Multiple { of, is } => vec![Rule::Multiple { of, is: !is }],
            Rule::Pattern { text, is } => vec![Rule::Pattern { text, is: !is }],
            Rule::Count { of, least, most } => {
                let fewer = least.checked_sub(1).map(|most| Rule::Count { of, least: 0, most });
                let more = most.checked_add(1).map(|least| Rule::Count { of, least, most: u32::MAX });
                fewer.into_iter().chain(more).collect()
            }
            Rule::Required(ref names) => names.iter().map(|name| Rule::Absent(name)).collect(),
            Rule::Absent(name) => vec![Rule::Required(vec![name])],
            Rule::Contains { rule, least: 1.., .. } => vec![Rule::Items(0, self.not(rule, id))],
            _ => Vec::new(),
        };
        let ways: Rc<[Id]> = match *rule {
            Rule::Not(inner) => [inner].into(),
            Rule::Any(ref ways) | Rule::Either(ref ways) => {
                let none = ways.iter().map(|&way| self.not(way, id)).collect();
                [self.derive(id, Rule::All(none))].into()
            }
            Rule::Types { types, .. } => [self.typed(id, ALL_TYPES & !types, [])].into(),
            Rule::Listed(ref values) => [self.derive(id, Rule::Except(values.clone()))].into(),
            Rule::Properties(ref named) => {
                named.list.iter().map(|each| self.failing_property(id, each.0, each.1)).collect()
            }
            Rule::Item(index, inner) | Rule::Items(index, inner) => {
                let item = Rule::Item(index, self.not(inner, id));
                [self.typed(id, ARRAY, [Rule::Count { of: ARRAY, least: index + 1, most: u32::MAX }, item])].into()
            }
            _ => simple.into_iter().map(|way| self.typed(id, rule.concerns(), [way])).collect(),
        };
        self.work.spend(5 * (self.len() - before))?;
        Ok(self.failures.entry(id).or_insert(ways).clone())
    }
}
