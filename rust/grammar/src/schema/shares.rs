//! Values that must differ: unique items, and the keys that `minProperties` counts.
//!
//! To remember whole values would give each token a state of its own. So the values are split into shares that have
//! none in common, and each share is used once.

use std::rc::Rc;

use infer_prof_core::Result;

use super::accepts::Mode;
use super::cases::Case;
use super::json::Json;
use super::rules::*;

/// Up to so many values that must be there, the shares come in any order. A search sees every set of them.
pub const MAX_IN_ANY_ORDER: u32 = 11;
const MAX_NEEDED: u32 = 1000;

/// It is prime and no factor of 10, so that a number's share does not hang on how many decimals it is written with.
fn count(needed: u32, is_costly: bool) -> u32 {
    let least = match needed {
        _ if is_costly => needed.max(MAX_IN_ANY_ORDER),
        0 | 1 => 61,
        2 => 31,
        _ => needed.max(MAX_IN_ANY_ORDER),
    };
    (least..).find(|count| (2..*count).all(|factor| count % factor != 0)).expect("there is no last prime")
}

impl<'a> Rules<'a> {
    /// At least `needed` of them, if the values allow.
    pub fn shares(&mut self, case: &Case<'a>, blamed: Id, needed: u32, depth: u32) -> Result<Rc<[Id]>> {
        if needed > MAX_NEEDED {
            let why = format!("it can keep at most {MAX_NEEDED} values apart");
            return Err(self.refusal(self.origin(blamed), &why, "Ask for fewer"));
        }
        if let Some((values, ids)) = case.listed() {
            let mut distinct = Vec::<&Json>::new();
            self.work.spend(values.len().pow(2) / 16)?;
            for value in values {
                if !distinct.contains(value) && self.accepts_all(&ids, value, Mode::Surely)? {
                    distinct.push(value);
                }
            }
            let parts = distinct.len().min(count(needed, false) as usize);
            let part = |first| Rule::Listed(distinct.iter().skip(first).step_by(parts).copied().collect());
            return Ok((0..parts).map(part).map(|rule| self.derive(blamed, rule)).collect());
        }
        if case.types_to_write() == OBJECT && depth > 0 {
            for name in case.required() {
                let rules = self.of_property(case, name, Mode::Surely)?;
                let inner = self.case(&rules, Mode::Surely)?;
                let shares = self.shares(&inner, blamed, needed, depth - 1)?;
                if shares.len() > 2 {
                    let object = self.derive(blamed, Rule::Types { types: OBJECT, stated: false });
                    let mut by_property = |&share: &Id| {
                        let property = self.derive(blamed, Rule::Properties(Named::new(vec![(name, share)])));
                        self.derive(blamed, Rule::All(vec![object, property]))
                    };
                    return Ok(shares.iter().map(&mut by_property).collect());
                }
            }
        }
        // Strings of one pattern often start alike.
        let by_last = case.find(|rule| matches!(rule, Rule::Pattern { is: true, .. } | Rule::Format(_))).is_some();
        let is_wide = case.bounds(false).chain(case.bounds(true)).any(|bound| bound.0.float.abs() > 1000.0);
        let types = case.types_to_write();
        let is_costly = by_last
            || is_wide
            || types & FRACTION != 0
            || case.find(|rule| matches!(rule, Rule::Multiple { .. })).is_some();
        let of = if types & (STRING | NUMBER) != 0 {
            count(needed, is_costly)
        } else {
            1 + 2 * u32::from(types & BOOLEAN != 0)
        };
        Ok((0..of).map(|part| self.derive(blamed, Rule::Share(Share { part, of, by_last }))).collect())
    }
}
