//! A JSON value whose numbers are exact and whose properties keep their order.

use std::cmp::Ordering;
use std::fmt::{self, Display};

/// Scaled numbers are cut off here.
pub const HUGE: i128 = 10i128.pow(37);

#[derive(Clone)]
pub enum Json {
    Null,
    Bool(bool),
    Number(Number),
    String(String),
    Array(Vec<Json>),
    Object(Vec<(String, Json)>),
}

/// Validators compare integers exactly, and anything else as the nearest float.
#[derive(Clone)]
pub struct Number {
    text: String,
    pub float: f64,
}

impl Number {
    /// From a number of JSON.
    pub fn new(text: String) -> Self {
        Self { float: text.parse().unwrap_or(f64::NAN), text }
    }

    pub fn of_scaled(scaled: i128, decimals: u32) -> Self {
        let (unit, sign) = (10i128.pow(decimals), if scaled < 0 { "-" } else { "" });
        let (whole, fraction) = (scaled.abs() / unit, scaled.abs() % unit);
        let fraction = format!(".{fraction:00$}", decimals as usize);
        Self::new(format!("{sign}{whole}{}", fraction.trim_end_matches('0').trim_end_matches('.')))
    }

    pub fn is_written_whole(&self) -> bool {
        !self.text.contains(['.', 'e', 'E'])
    }

    pub fn is_whole(&self) -> bool {
        self.is_written_whole() || self.float.fract() == 0.0
    }

    /// Without an exponent, in the fewest digits.
    pub fn plain(&self) -> String {
        if self.is_written_whole() { self.text.clone() } else { self.float.to_string() }
    }

    /// All the digits of a whole one.
    pub fn exact(&self) -> String {
        if self.is_written_whole() || !self.is_whole() { self.plain() } else { format!("{:.0}", self.float + 0.0) }
    }

    pub fn decimals(&self) -> u32 {
        self.plain().split_once('.').map_or(0, |parts| parts.1.len() as u32)
    }

    pub fn compare(&self, other: &Self) -> Ordering {
        self.float.partial_cmp(&other.float).unwrap_or(Ordering::Equal).then_with(|| {
            if self.float.abs() < 2f64.powi(53) {
                return Ordering::Equal;
            }
            let (own, other) = (self.exact(), other.exact());
            let by_size = own.len().cmp(&other.len()).then(own.cmp(&other));
            if self.float < 0.0 { by_size.reverse() } else { by_size }
        })
    }
}

/// A number without an exponent, times 10 to the `decimals`: rounded down and up.
pub fn scaled(plain: &str, decimals: u32) -> (i128, i128) {
    let (whole, fraction) =
        plain.trim_start_matches('-').split_once('.').unwrap_or((plain.trim_start_matches('-'), ""));
    let kept = whole.bytes().chain(fraction.bytes().chain(std::iter::repeat(b'0')).take(decimals as usize));
    let down = kept.fold(0, |sum: i128, digit| (10 * sum + i128::from(digit - b'0')).min(HUGE));
    let up = down + i128::from(fraction.bytes().skip(decimals as usize).any(|digit| digit != b'0'));
    if plain.starts_with('-') { (-up, -down) } else { (down, up) }
}

impl Json {
    pub fn get(&self, name: &str) -> Option<&Self> {
        self.properties()?.iter().find(|property| property.0 == name).map(|property| &property.1)
    }

    pub fn properties(&self) -> Option<&[(String, Self)]> {
        if let Self::Object(properties) = self { Some(properties) } else { None }
    }

    pub fn items(&self) -> Option<&[Self]> {
        if let Self::Array(items) = self { Some(items) } else { None }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    pub fn number(&self) -> Option<&Number> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }

    pub fn flag(&self) -> Option<bool> {
        if let &Self::Bool(flag) = self { Some(flag) } else { None }
    }
}

impl PartialEq for Json {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Null, Self::Null) => true,
            (Self::Bool(a), Self::Bool(b)) => a == b,
            (Self::Number(a), Self::Number(b)) => a.compare(b).is_eq(),
            (Self::String(a), Self::String(b)) => a == b,
            (Self::Array(a), Self::Array(b)) => a == b,
            (Self::Object(a), Self::Object(b)) => {
                a.len() == b.len() && a.iter().all(|(name, value)| other.get(name) == Some(value))
            }
            _ => false,
        }
    }
}

pub fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

impl Display for Json {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Null => out.write_str("null"),
            Self::Bool(flag) => flag.fmt(out),
            Self::Number(number) => out.write_str(&number.text),
            Self::String(text) => out.write_str(&quoted(text)),
            Self::Array(items) => write!(out, "[{}]", items.iter().map(Self::to_string).collect::<Vec<_>>().join(", ")),
            Self::Object(properties) => {
                let each = properties.iter().map(|(name, value)| format!("{}: {value}", quoted(name)));
                write!(out, "{{{}}}", each.collect::<Vec<_>>().join(", "))
            }
        }
    }
}
