//! What a schema asks of a value, one keyword a rule, in a form that is the same for all drafts.

use std::borrow::Cow;
use std::rc::Rc;

use hashbrown::HashMap;
use infer_prof_core::{Error, Result};

use super::formats::Format;
use super::json::{Json, Number, quoted};
use super::patterns::Patterns;

/// In units of about 20 ns. A count, unlike a clock, refuses the same schemas on every machine.
const MAX_WORK: usize = 24_000_000;

pub type Id = u32;
pub const ANYTHING: Id = 0;
pub const NOTHING: Id = 1;

pub type Types = u8;
pub const NULL: Types = 1;
pub const BOOLEAN: Types = 2;
pub const INTEGER: Types = 4;
/// A number that is no integer.
pub const FRACTION: Types = 8;
pub const NUMBER: Types = INTEGER | FRACTION;
pub const STRING: Types = 16;
pub const ARRAY: Types = 32;
pub const OBJECT: Types = 64;
pub const ALL_TYPES: Types = 127;

/// One of `of` parts of all values that have no value in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Share {
    pub part: u32,
    pub of: u32,
    /// Strings go by their last character, and not their first.
    pub by_last: bool,
}

pub struct Named<'a> {
    pub list: Vec<(&'a str, Id)>,
    pub by_name: HashMap<&'a str, Id>,
}

impl<'a> Named<'a> {
    pub fn new(list: Vec<(&'a str, Id)>) -> Rc<Self> {
        Rc::new(Self { by_name: list.iter().copied().collect(), list })
    }
}

pub enum Rule<'a> {
    All(Vec<Id>),
    Any(Vec<Id>),
    /// A choice that the schema only implies, so a few of its ways will do.
    Either(Vec<Id>),
    Not(Id),
    /// Some validators check it. So it is kept, and nothing may count on a value failing it.
    Doubtful(Id),
    /// One that is not `stated` only follows from another rule.
    Types {
        types: Types,
        stated: bool,
    },
    Listed(Vec<&'a Json>),
    Except(Vec<&'a Json>),
    Share(Share),
    /// Of a string's characters, an array's items or an object's properties.
    Count {
        of: Types,
        least: u32,
        most: u32,
    },
    Bound {
        at: &'a Number,
        is_upper: bool,
        is_exclusive: bool,
    },
    Multiple {
        of: &'a Number,
        is: bool,
    },
    Pattern {
        text: &'a str,
        is: bool,
    },
    Format(&'static Format),
    /// A string that is none of these.
    Unnamed(Vec<&'a str>),
    Item(u32, Id),
    /// From this index on.
    Items(u32, Id),
    Unique,
    Contains {
        rule: Id,
        least: u32,
        most: u32,
    },
    Properties(Rc<Named<'a>>),
    Matching(&'a str, Id),
    /// For the properties that are neither named nor matching.
    Others {
        named: Rc<Named<'a>>,
        patterns: Vec<&'a str>,
        rule: Id,
    },
    Required(Vec<&'a str>),
    Absent(&'a str),
    Names(Id),
    /// For the items or the properties that no rule under `owner` covers.
    Unevaluated {
        of: Types,
        owner: Id,
        rule: Id,
    },
}

impl Rule<'_> {
    /// The types that it says something about.
    pub fn concerns(&self) -> Types {
        match *self {
            Self::Count { of, .. } | Self::Unevaluated { of, .. } => of,
            Self::Bound { .. } | Self::Multiple { .. } => NUMBER,
            Self::Pattern { .. } | Self::Format(_) | Self::Unnamed(_) => STRING,
            Self::Item(..) | Self::Items(..) | Self::Unique | Self::Contains { .. } => ARRAY,
            Self::Properties(_) | Self::Matching(..) | Self::Others { .. } => OBJECT,
            Self::Required(_) | Self::Absent(_) | Self::Names(_) => OBJECT,
            _ => 0,
        }
    }

    /// The rules that it applies to the same value.
    pub fn in_place(&self) -> &[Id] {
        match self {
            Self::All(rules) | Self::Any(rules) | Self::Either(rules) => rules,
            Self::Not(rule) | Self::Doubtful(rule) => std::slice::from_ref(rule),
            _ => &[],
        }
    }
}

/// A place in the document. The root is 0.
pub type Site = u32;

#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub site: Site,
    pub keyword: &'a str,
}

pub struct Work(usize);

impl Work {
    /// For the next [`Self::spend`] to check.
    pub fn add(&mut self, units: usize) {
        self.0 = self.0.saturating_add(units);
    }

    pub fn spend(&mut self, units: usize) -> Result<()> {
        self.add(units);
        if self.0 > MAX_WORK { Err(too_large("it takes too long to compile")) } else { Ok(()) }
    }
}

pub fn too_large(why: &str) -> Error {
    Error::Input(format!(
        "The schema is too large for a mask: {why}. Leave out what you don't need, or use fewer choices, \
         simpler patterns and smaller minimums."
    ))
}

pub struct Rules<'a> {
    rules: Vec<(Rc<Rule<'a>>, Origin<'a>)>,
    /// Each one's parent, and its index or name there.
    sites: Vec<(Site, Result<Cow<'a, str>, usize>)>,
    /// Those that a validator may give to a number such as 1.0.
    pub whole_float: Types,
    pub patterns: Patterns<'a>,
    pub work: Work,
    /// Of the check of a value that is under way.
    pub depth: u32,
    /// What has been made of a rule: its negation, and its ways to fail.
    pub negations: HashMap<Id, Id>,
    pub failures: HashMap<Id, Rc<[Id]>>,
}

impl<'a> Rules<'a> {
    pub fn new(whole_float: Types) -> Self {
        let (patterns, negations, failures) = Default::default();
        let fixed = [Rule::All(Vec::new()), Rule::Types { types: 0, stated: true }];
        let rules = fixed.map(|rule| (rule.into(), Origin { site: 0, keyword: "" })).into();
        Self { rules, sites: vec![(0, Err(0))], whole_float, patterns, work: Work(0), depth: 0, negations, failures }
    }

    pub fn len(&self) -> usize {
        self.rules.len()
    }

    pub fn get(&self, id: Id) -> Rc<Rule<'a>> {
        self.rules[id as usize].0.clone()
    }

    pub fn origin(&self, id: Id) -> Origin<'a> {
        self.rules[id as usize].1
    }

    pub fn add(&mut self, rule: Rule<'a>, origin: Origin<'a>) -> Id {
        self.rules.push((rule.into(), origin));
        self.rules.len() as Id - 1
    }

    /// A rule that follows from another, and is blamed on it.
    pub fn derive(&mut self, from: Id, rule: Rule<'a>) -> Id {
        self.add(rule, self.origin(from))
    }

    pub fn replace(&mut self, id: Id, rule: Rule<'a>) {
        self.rules[id as usize].0 = rule.into();
    }

    pub fn named(&mut self, parent: Site, name: impl Into<Cow<'a, str>>) -> Site {
        self.sites.push((parent, Ok(name.into())));
        self.sites.len() as Site - 1
    }

    pub fn indexed(&mut self, parent: Site, index: usize) -> Site {
        self.sites.push((parent, Err(index)));
        self.sites.len() as Site - 1
    }

    pub fn path(&self, site: Site) -> String {
        let is_plain = |name: &str| {
            name.trim_start_matches('$').chars().all(|char| char.is_alphanumeric() || char == '_')
                && name.starts_with(|char: char| !char.is_numeric())
        };
        match &self.sites[site as usize] {
            _ if site == 0 => "$".into(),
            (parent, Ok(name)) if is_plain(name) => format!("{}.{name}", self.path(*parent)),
            (parent, Ok(name)) => format!("{}[{}]", self.path(*parent), quoted(name)),
            (parent, Err(index)) => format!("{}[{index}]", self.path(*parent)),
        }
    }

    pub fn refusal(&self, Origin { site, keyword }: Origin, why: &str, remedy: &str) -> Error {
        Error::Input(format!("The mask can't enforce {keyword} at {}: {why}. {remedy}.", self.path(site)))
    }
}
