//! Whether a given value passes a rule. Validators differ, so the question is either "surely?" or "possibly?".

use infer_prof_core::Result;

use super::cases::Case;
use super::json::{HUGE, Json, Number, scaled};
use super::rules::*;

/// It keeps the check within a small thread's stack.
const MAX_DEPTH: u32 = 400;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Surely,
    Possibly,
}

impl Mode {
    pub fn flipped(self) -> Self {
        if self == Self::Surely { Self::Possibly } else { Self::Surely }
    }
}

/// Some validators divide floats, and some decimals.
fn is_multiple(number: &Number, of: &Number, mode: Mode) -> bool {
    let decimals = number.decimals().max(of.decimals());
    let (whole, step) = (scaled(&number.plain(), decimals).0, scaled(&of.plain(), decimals).0);
    if whole.abs() >= HUGE || step >= HUGE {
        return mode == Mode::Possibly;
    }
    let both_whole = number.is_written_whole() && of.is_written_whole();
    let answers =
        [whole % step == 0, if both_whole { whole % step == 0 } else { (number.float / of.float).fract() == 0.0 }];
    if mode == Mode::Surely { answers[0] && answers[1] } else { answers[0] || answers[1] }
}

impl Share {
    /// The byte is the last of the character that counts, or 0 for an empty string.
    pub fn has_byte(self, byte: u8) -> bool {
        u32::from(byte) % self.of == self.part
    }

    fn has(self, value: &Json) -> bool {
        match value {
            Json::String(text) => {
                let end = if self.by_last { text.len() } else { text.chars().next().map_or(0, char::len_utf8) };
                self.has_byte(text.as_bytes()[..end].last().copied().unwrap_or(0))
            }
            Json::Number(number) => {
                let (down, up) = scaled(&number.exact(), 0);
                down == up && down.abs() < HUGE && down.rem_euclid(self.of.into()) == i128::from(self.part)
            }
            &Json::Bool(flag) => self.has_byte(1 + u8::from(flag)),
            _ => self.part == 0,
        }
    }
}

impl<'a> Rules<'a> {
    pub fn accepts_all(&mut self, rules: &[Id], value: &Json, mode: Mode) -> Result<bool> {
        self.each(rules.iter().map(|&rule| (rule, value)), mode)
    }

    fn each<'v>(&mut self, pairs: impl IntoIterator<Item = (Id, &'v Json)>, mode: Mode) -> Result<bool> {
        for (rule, value) in pairs {
            if !self.accepts(rule, value, mode)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn count<'v>(&mut self, mut pairs: impl Iterator<Item = (Id, &'v Json)>, mode: Mode, enough: u32) -> Result<u32> {
        let mut count = 0;
        while let Some((rule, value)) = pairs.next().filter(|_| count < enough) {
            count += u32::from(self.accepts(rule, value, mode)?);
        }
        Ok(count)
    }

    pub fn accepts(&mut self, id: Id, value: &Json, mode: Mode) -> Result<bool> {
        if self.depth == MAX_DEPTH {
            return Err(too_large("a listed value and its rules nest too deeply"));
        }
        self.depth += 1;
        let accepts = self.accepts_at_depth(id, value, mode);
        self.depth -= 1;
        accepts
    }

    fn accepts_at_depth(&mut self, id: Id, value: &Json, mode: Mode) -> Result<bool> {
        self.work.spend(1)?;
        let rule = self.get(id);
        let types = match value {
            Json::Null => NULL,
            Json::Bool(_) => BOOLEAN,
            Json::Number(number) if number.is_written_whole() => INTEGER,
            Json::Number(number) if number.is_whole() => self.whole_float,
            Json::Number(_) => FRACTION,
            Json::String(_) => STRING,
            Json::Array(_) => ARRAY,
            Json::Object(_) => OBJECT,
        };
        let (items, properties) = (value.items().unwrap_or_default(), value.properties().unwrap_or_default());
        Ok(match (&*rule, value) {
            (Rule::All(rules), _) => self.accepts_all(rules, value, mode)?,
            (Rule::Any(rules) | Rule::Either(rules), _) => {
                self.count(rules.iter().map(|&id| (id, value)), mode, 1)? > 0
            }
            (&Rule::Not(rule), _) => !self.accepts(rule, value, mode.flipped())?,
            (&Rule::Doubtful(rule), _) => mode == Mode::Possibly || self.accepts(rule, value, mode)?,
            (&Rule::Types { types: allowed, .. }, _) if mode == Mode::Surely => types & !allowed == 0,
            (&Rule::Types { types: allowed, .. }, _) => types & allowed != 0,
            (Rule::Listed(values) | Rule::Except(values), _) => {
                self.work.spend(values.len() / 8)?;
                values.contains(&value) == matches!(*rule, Rule::Listed(_))
            }
            (Rule::Share(share), _) => share.has(value),
            _ if rule.concerns() & types == 0 => true,
            (&Rule::Count { least, most, .. }, _) => {
                let count = value.text().map_or(items.len() + properties.len(), |text| text.chars().count());
                (least as usize..=most as usize).contains(&count)
            }
            (&Rule::Bound { at, is_upper, is_exclusive }, Json::Number(number)) => match number.compare(at) {
                order if order.is_eq() => !is_exclusive,
                order => order.is_lt() == is_upper,
            },
            (&Rule::Multiple { of, is }, Json::Number(number)) => {
                self.work.spend(20)?;
                is_multiple(number, of, if is { mode } else { mode.flipped() }) == is
            }
            (&Rule::Pattern { text, is }, Json::String(own)) => {
                self.check_pattern(id, text, own)?;
                self.matches(id, text, own, if is { mode } else { mode.flipped() })? == is
            }
            (Rule::Format(format), Json::String(own)) => self.has_format(id, format, own)?,
            (Rule::Unnamed(names), Json::String(own)) => !names.contains(&own.as_str()),
            (&Rule::Item(index, rule), _) => self.each(items.get(index as usize).map(|item| (rule, item)), mode)?,
            (&Rule::Items(from, rule), _) => {
                self.each(items.iter().skip(from as usize).map(|item| (rule, item)), mode)?
            }
            (Rule::Unique, _) => {
                self.work.spend(items.len().pow(2) / 8)?;
                items.iter().enumerate().all(|(index, item)| !items[..index].contains(item))
            }
            (&Rule::Contains { rule, least, most }, _) => {
                let pairs = items.iter().map(|item| (rule, item));
                self.count(pairs.clone(), mode, least)? >= least && self.count(pairs, mode.flipped(), u32::MAX)? <= most
            }
            (Rule::Required(names), _) => names.iter().all(|name| value.get(name).is_some()),
            // The rest give each item or property its rules.
            _ => {
                let case = match *rule {
                    Rule::Unevaluated { .. } if mode == Mode::Possibly => return Ok(true),
                    Rule::Unevaluated { owner, .. } => self.case(&[owner], mode)?,
                    _ => Case::of_one(id, rule.clone()),
                };
                let mut pairs = Vec::new();
                for (item, index) in items.iter().zip(0..) {
                    pairs.extend(self.of_item(&case, index, mode).into_iter().map(|rule| (rule, item)));
                }
                for (name, own) in properties {
                    pairs.extend(self.of_property(&case, name, mode)?.into_iter().map(|rule| (rule, own)));
                }
                self.each(pairs, mode)?
            }
        })
    }
}
