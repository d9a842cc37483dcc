//! Finds what a `$ref` names, within the one document. Nothing is fetched.

use std::rc::Rc;

use fluent_uri::{Uri, UriRef};
use hashbrown::HashMap;
use percent_encoding::percent_decode_str;

use super::json::Json;
use super::rules::{Rules, Site};

/// The keywords whose values hold subschemas by name, and those that hold none.
const BY_NAME: [&str; 6] =
    ["properties", "patternProperties", "definitions", "$defs", "dependencies", "dependentSchemas"];
const DATA: [&str; 4] = ["enum", "const", "default", "examples"];

/// A subschema, and the address that references in it start from.
#[derive(Clone)]
pub struct Found<'a> {
    pub json: &'a Json,
    pub site: Site,
    pub base: Rc<str>,
}

pub struct References<'a> {
    pub root: Found<'a>,
    id_keywords: &'static [&'static str],
    /// Whether a `$ref` hides all beside it.
    hides: bool,
    /// The subschemas that have an id or an anchor. Most documents never need them.
    by_address: Option<HashMap<String, Found<'a>>>,
}

/// An address that is no URI stands for itself.
fn joined(base: &str, address: &str) -> Rc<str> {
    let joined = || UriRef::parse(address).ok()?.resolve_against(&Uri::parse(base).ok()?).ok();
    if address.is_empty() { base.into() } else { joined().map_or(address.into(), |uri| uri.as_str().into()) }
}

fn split(address: &str) -> (&str, &str) {
    address.split_once('#').unwrap_or((address, ""))
}

impl<'a> References<'a> {
    pub fn new(json: &'a Json, id_keywords: &'static [&'static str], hides: bool) -> Self {
        let root = Found { json, site: 0, base: "schema:///".into() };
        let mut references = Self { root, id_keywords, hides: false, by_address: None };
        (references.root, references.hides) = (references.within(&references.root, json, 0), hides);
        references
    }

    fn id(&self, json: &'a Json) -> Option<&'a str> {
        let id = self.id_keywords.iter().find_map(|keyword| json.get(keyword)?.text());
        id.filter(|_| !(self.hides && json.get("$ref").is_some()))
    }

    pub fn within(&self, outer: &Found, json: &'a Json, site: Site) -> Found<'a> {
        Found { json, site, base: self.id(json).map_or(outer.base.clone(), |id| joined(&outer.base, split(id).0)) }
    }

    fn index(&self, rules: &mut Rules<'a>, at: Found<'a>, is_by_name: bool, out: &mut HashMap<String, Found<'a>>) {
        let anchors = [self.id(at.json).map(|id| split(id).1), at.json.get("$anchor").and_then(Json::text)];
        for anchor in anchors.into_iter().flatten().chain((at.site == 0).then_some("")) {
            out.entry(format!("{}#{anchor}", at.base)).or_insert(at.clone());
        }
        for (index, item) in at.json.items().unwrap_or_default().iter().enumerate() {
            let site = rules.indexed(at.site, index);
            self.index(rules, self.within(&at, item, site), false, out);
        }
        for (name, value) in at.json.properties().unwrap_or_default() {
            if is_by_name || !DATA.contains(&name.as_str()) {
                let site = rules.named(at.site, name);
                self.index(rules, self.within(&at, value, site), !is_by_name && BY_NAME.contains(&name.as_str()), out);
            }
        }
    }

    fn at_address(&mut self, rules: &mut Rules<'a>, address: &str) -> Option<Found<'a>> {
        if self.by_address.is_none() {
            let mut all = HashMap::new();
            self.index(rules, self.root.clone(), false, &mut all);
            self.by_address = Some(all);
        }
        self.by_address.as_ref()?.get(address).cloned()
    }

    /// The error says why there is none, and what to do.
    pub fn find(
        &mut self,
        rules: &mut Rules<'a>,
        base: &str,
        target: &str,
    ) -> Result<Found<'a>, (String, &'static str)> {
        let nothing = || (format!("there is nothing at {target:?}"), "Check its spelling");
        let (document, fragment) = split(target);
        let document = joined(base, document);
        let mut at = match document == self.root.base {
            true => self.root.clone(),
            false => (self.at_address(rules, &format!("{document}#")))
                .ok_or_else(|| (format!("{target:?} is not in the schema"), "Copy it into $defs"))?,
        };
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return self.at_address(rules, &format!("{document}#{fragment}")).ok_or_else(nothing);
        }
        for step in percent_decode_str(fragment).decode_utf8_lossy().split('/').skip(1) {
            let (json, site) = match (at.json.items(), step.parse::<usize>()) {
                (Some(items), Ok(index)) => (items.get(index), rules.indexed(at.site, index)),
                _ => {
                    rules.work.add(at.json.properties().unwrap_or_default().len() / 4);
                    let name = step.replace("~1", "/").replace("~0", "~");
                    (at.json.get(&name), rules.named(at.site, name))
                }
            };
            at = self.within(&at, json.ok_or_else(nothing)?, site);
        }
        Ok(at)
    }
}
