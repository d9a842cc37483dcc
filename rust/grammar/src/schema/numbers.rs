//! The JSON text of the numbers between bounds, as integers of a fixed number of decimals.

use std::cmp::Ordering;

use infer_prof_core::{Error, Result};

use super::cases::Case;
use super::json::{HUGE, Json, Number, scaled};
use super::rules::{FRACTION, INTEGER, Rule, Rules, Types, Work};
use crate::dfa::{Dfa, Steps};

/// Any number, where nothing but the type is asked. With two digits in the exponent, a float holds it.
pub const ANY_NUMBER: &str = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,2})?";
const DECIMALS: (u32, u32) = (9, 21);
/// A float tells all numbers of so many digits apart.
const FLOAT_LIMIT: i128 = 10i128.pow(15) - 1;
/// The automaton has a state for each remainder. Beyond this, multiples are listed.
const MAX_MODULUS: i128 = 2000;
const MAX_LISTED: i128 = 10_000;

/// From `low` to `high`, with a point if there are `decimals`. All figures are scaled by those.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Range {
    decimals: u32,
    low: Option<i128>,
    high: Option<i128>,
    /// A divisor, a remainder, and whether the number must leave that or must not.
    remainders: Vec<(i128, i128, bool)>,
    needs_fraction: bool,
}

pub enum Numbers {
    Any,
    Ranges(Vec<Range>),
    /// Those that the rules accept.
    Among(Vec<Json>),
}

/// The last scaled number that every validator has within the bound.
fn inside(at: &Number, is_upper: bool, is_exclusive: bool, decimals: u32) -> i128 {
    let of = |plain: String, is_exclusive| match (scaled(&plain, decimals), is_upper, is_exclusive) {
        ((down, _), true, false) => down,
        ((_, up), true, true) => up - 1,
        ((_, up), false, false) => up,
        ((down, _), false, true) => down + 1,
    };
    let next = if is_upper { at.float.next_down() } else { at.float.next_up() };
    let as_float = (is_exclusive && decimals > 0 && next.is_finite()).then(|| of(next.to_string(), false));
    let all = [of(at.plain(), is_exclusive), of(at.exact(), is_exclusive)].into_iter().chain(as_float);
    (if is_upper { all.min() } else { all.max() }).expect("there are two")
}

impl Range {
    fn new(case: &Case, decimals: u32, limit: Option<i128>) -> Self {
        let side = |upper| case.bounds(upper).map(move |(at, is_exclusive)| inside(at, upper, is_exclusive, decimals));
        let (low, high) = (side(false).chain(limit.map(|limit| -limit)).max(), side(true).chain(limit).min());
        Self { decimals, low, high, remainders: Vec::new(), needs_fraction: false }
    }

    fn is_empty(&self) -> bool {
        let (low, high) = (self.low.unwrap_or(-HUGE), self.high.unwrap_or(HUGE));
        low > high || low >= HUGE || high <= -HUGE
    }

    /// The parts between the numbers, which are sorted.
    fn without(mut self, numbers: &[&Number]) -> Vec<Self> {
        let mut parts = Vec::new();
        for number in numbers {
            let (below, above) =
                (inside(number, true, true, self.decimals), inside(number, false, true, self.decimals));
            parts.push(Self { high: Some(self.high.map_or(below, |high| high.min(below))), ..self.clone() });
            self.low = self.low.max(Some(above));
        }
        parts.push(self);
        parts.retain(|part| !part.is_empty());
        parts
    }

    /// The multiples that are nearest to 0, and whether that is all of them.
    fn multiples(&self, step: i128) -> (Vec<Json>, bool) {
        let (low, high) = (self.low.unwrap_or(-HUGE), self.high.unwrap_or(HUGE));
        let (first, last) = (-(-low).div_euclid(step), high.div_euclid(step));
        let start = (-MAX_LISTED / 2).min(last + 1 - MAX_LISTED).max(first);
        let numbers =
            (start..=last.min(start + MAX_LISTED - 1)).map(|times| Number::of_scaled(times * step, self.decimals));
        (numbers.map(Json::Number).collect(), last - first < MAX_LISTED)
    }

    pub fn dfa(&self, work: &mut Work) -> Result<Dfa> {
        let digits = |size: i128| format!("{size:00$}", self.decimals as usize + 1).into_bytes();
        let side = |low: i128, high: Option<i128>| {
            high.is_none_or(|high| low <= high).then(|| (digits(low), high.map(digits)))
        };
        let positive = side(self.low.unwrap_or(0).max(0), self.high);
        let negative = side(self.high.map_or(1, |high| (-high).max(1)), self.low.map(|low| -low));
        let modulus = self.remainders.iter().map(|each| each.0).product();
        let mut reader = Reader { range: self, sides: [positive, negative], modulus, work };
        let runs: Vec<_> = b"-.0123456789".iter().map(|&byte| (byte, byte)).collect();
        Dfa::explore(&mut reader, vec![Read::START], &runs)
    }
}

impl<'a> Rules<'a> {
    pub fn numbers(&mut self, case: &Case<'a>, types: Types) -> Result<Numbers> {
        let (mut multiples, mut shares, mut excepted) = (Vec::new(), Vec::new(), Vec::new());
        for (id, rule) in &case.plain {
            match **rule {
                Rule::Multiple { of, is } => multiples.push((*id, of, is)),
                Rule::Share(share) => shares.push(share),
                Rule::Except(ref values) => excepted.extend(values.iter().filter_map(|value| value.number())),
                _ => {}
            }
        }
        excepted.sort_by(|a, b| a.compare(b));
        let bounds = || case.bounds(false).chain(case.bounds(true));
        if types == INTEGER | FRACTION && bounds().count() + multiples.len() + shares.len() + excepted.len() == 0 {
            return Ok(Numbers::Any);
        }
        let finest = multiples.iter().map(|each| each.1.decimals()).max().unwrap_or(0);
        let decimals = match multiples.iter().any(|each| each.2) {
            true => finest,
            false => bounds().map(|bound| bound.0.decimals() + 1).fold(finest.max(DECIMALS.0), u32::max),
        };
        let modulus = multiples.iter().map(|each| scaled(&each.1.plain(), finest).0).fold(1, i128::saturating_mul);
        // A float holds 0.25 exactly, but not 0.01, so by some validators 0.07 is no multiple of that.
        let is_exact = |of: &Number| (of.float * 1024.0).fract() == 0.0;
        if modulus > MAX_MODULUS || !multiples.iter().all(|each| is_exact(each.1)) {
            let Some(&(id, of, _)) = multiples.iter().find(|each| each.2) else {
                return Ok(Numbers::Among(Vec::new()));
            };
            let decimals = of.decimals().min(DECIMALS.1);
            return match Range::new(case, decimals, None).multiples(scaled(&of.plain(), decimals).1) {
                (_, false) if !is_exact(of) => Err(self.refusal(
                    self.origin(id),
                    "validators that divide floats refuse some of its multiples",
                    "Use an integer in smaller units, or bounds that hold at most 10,000 multiples",
                )),
                (values, _) => Ok(Numbers::Among(values)),
            };
        }
        let has_fractions = types & FRACTION != 0 && decimals > 0 && multiples.iter().all(|each| each.2);
        let mut ranges = Vec::new();
        for decimals in [(types & INTEGER != 0).then_some(0), has_fractions.then_some(decimals.min(DECIMALS.1))]
            .into_iter()
            .flatten()
        {
            let (unit, needs_fraction) = (10i128.pow(decimals), types & INTEGER == 0);
            let limit = match decimals {
                0 => multiples.iter().any(|each| !each.1.is_written_whole()).then_some(FLOAT_LIMIT / 1024),
                _ if needs_fraction || !shares.is_empty() || !multiples.is_empty() => Some(FLOAT_LIMIT),
                _ => Some(FLOAT_LIMIT * unit),
            };
            let mut range = Range { needs_fraction, ..Range::new(case, decimals, limit) };
            for &(_, of, is) in &multiples {
                // An integer is a multiple of a fraction in lowest terms if it is one of its numerator.
                let (mut top, mut bottom) = (scaled(&of.plain(), finest).0 * unit, 10i128.pow(finest));
                for prime in [2, 5] {
                    while top % prime == 0 && bottom % prime == 0 {
                        (top, bottom) = (top / prime, bottom / prime);
                    }
                }
                range.remainders.push((top, 0, is));
            }
            let of_share = |of: i128, part: i128| (of, part * (unit % of) % of, true);
            range.remainders.extend(shares.iter().map(|share| of_share(share.of.into(), share.part.into())));
            ranges.extend(range.without(&excepted));
        }
        Ok(Numbers::Ranges(ranges))
    }
}

/// What has been read of a number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Read {
    is_negative: bool,
    is_after_point: bool,
    /// Before the point, and then after it.
    digits: u8,
    /// Before the point: the first digit is 0. After it: all since the point are.
    is_zero: bool,
    /// The digits beside the same number of those of the least and the greatest size.
    order: [Ordering; 2],
    remainder: i128,
}

impl Read {
    const START: Self = Self {
        is_negative: false,
        is_after_point: false,
        digits: 0,
        is_zero: false,
        order: [Ordering::Equal; 2],
        remainder: 0,
    };
}

/// The digits of the least and the greatest size, with the decimals.
type Sizes = (Vec<u8>, Option<Vec<u8>>);

struct Reader<'r> {
    range: &'r Range,
    /// Of the numbers from 0 up, and of the negative ones.
    sides: [Option<Sizes>; 2],
    modulus: i128,
    work: &'r mut Work,
}

impl Reader<'_> {
    /// The part of each bound that the digits now being read stand beside. No upper bound is empty.
    fn parts(&self, read: &Read) -> Option<[&[u8]; 2]> {
        let (low, high) = self.sides[usize::from(read.is_negative)].as_ref()?;
        Some([&low[..], high.as_deref().unwrap_or_default()].map(|digits| {
            let (whole, fraction) = digits.split_at(digits.len().saturating_sub(self.range.decimals as usize));
            if read.is_after_point { fraction } else { whole }
        }))
    }

    /// If the part ends here, and that leaves the number within its bounds so far.
    fn ended(&self, read: &Read) -> Option<[Ordering; 2]> {
        let (parts, digits) = (self.parts(read)?, usize::from(read.digits));
        let order = [0, 1].map(|side| match parts[side] {
            [] => Ordering::Less,
            part if read.is_after_point => {
                read.order[side].then(b'0'.cmp(part[digits..].iter().max().unwrap_or(&b'0')))
            }
            part => digits.cmp(&part.len()).then(read.order[side]),
        });
        (digits > 0 && order[0].is_ge() && order[1].is_le()).then_some(order)
    }

    fn after_digit(&self, read: &Read, digit: u8) -> Option<Read> {
        let ([low, high], at) = (self.parts(read)?, usize::from(read.digits));
        let is_full = if read.is_after_point { at == low.len() } else { read.is_zero || (at > 0 && at == high.len()) };
        let beside = |side: usize, part: &[u8]| {
            part.get(at).map_or(Ordering::Equal, |own| read.order[side].then(digit.cmp(own)))
        };
        let is_zero = digit == b'0' && if read.is_after_point { read.is_zero } else { at == 0 };
        (!is_full).then(|| Read {
            // With no upper bound, all lengths beyond the lower bound's are alike.
            digits: if high.is_empty() { (at + 1).min(low.len() + 1) } else { at + 1 } as u8,
            is_zero,
            order: [beside(0, low), beside(1, high)],
            remainder: (10 * read.remainder + i128::from(digit - b'0')) % self.modulus,
            ..*read
        })
    }
}

impl Steps for Reader<'_> {
    type State = Read;
    type Error = Error;

    fn step(&mut self, read: &Read, byte: u8) -> Result<Option<(Read, bool)>> {
        self.work.spend(4)?;
        let next = match byte {
            b'-' => (*read == Read::START).then_some(Read { is_negative: true, ..*read }),
            b'.' if read.is_after_point || self.range.decimals == 0 => None,
            b'.' => self.ended(read).map(|order| Read {
                is_after_point: true,
                digits: 0,
                is_zero: self.range.needs_fraction,
                order,
                ..*read
            }),
            _ => self.after_digit(read, byte),
        };
        Ok(next.map(|next| (next, false)))
    }

    fn accepts(&mut self, read: &Read) -> Result<bool> {
        let Range { decimals, ref remainders, .. } = *self.range;
        let padding = if read.is_after_point { decimals - u32::from(read.digits) } else { 0 };
        let scaled = (0..padding).fold(read.remainder, |rest, _| 10 * rest % self.modulus)
            * if read.is_negative { -1 } else { 1 };
        Ok(read.is_after_point == (decimals > 0)
            && !(read.is_after_point && read.is_zero)
            && self.ended(read).is_some()
            && remainders.iter().all(|&(of, rest, is)| (scaled.rem_euclid(of) == rest) == is))
    }
}
