//! Reads the subschemas that the root leads to, by the draft that it declares, and checks their form.

use std::rc::Rc;

use hashbrown::HashMap;
use infer_prof_core::{Error, Result};

use super::formats;
use super::json::Json;
use super::references::{Found, References};
use super::rules::*;

/// Of `allOf`, `$ref` and the like, for one value.
const MAX_DEPTH: u32 = 200;
const LATEST: u32 = 2020;

/// The keywords that not all drafts have, with the first and the last that does.
fn drafts_of(keyword: &str) -> (u32, u32) {
    match keyword {
        "extends" | "divisibleBy" | "disallow" => (3, 3),
        "dependencies" => (3, 7),
        "additionalItems" => (3, 2019),
        "allOf" | "anyOf" | "oneOf" | "not" | "multipleOf" | "minProperties" | "maxProperties" => (4, LATEST),
        "const" | "contains" | "propertyNames" | "exclusiveMinimum" | "exclusiveMaximum" => (6, LATEST),
        "if" => (7, LATEST),
        "dependentRequired" | "dependentSchemas" | "unevaluatedItems" | "unevaluatedProperties" => (2019, LATEST),
        "prefixItems" => (LATEST, LATEST),
        _ => (3, LATEST),
    }
}

/// The oldest and the newest draft that a validator may read it by. Few know an address that is not the official one.
fn drafts(schema: &Json) -> (u32, u32) {
    let address = schema.get("$schema").and_then(Json::text).unwrap_or_default().trim_end_matches('#');
    let official = [
        (3, "http://json-schema.org/draft-03/schema"),
        (4, "http://json-schema.org/draft-04/schema"),
        (6, "http://json-schema.org/draft-06/schema"),
        (7, "http://json-schema.org/draft-07/schema"),
        (2019, "https://json-schema.org/draft/2019-09/schema"),
        (LATEST, "https://json-schema.org/draft/2020-12/schema"),
    ];
    let named = official.iter().find(|(_, own)| own.rsplit('/').nth(1).is_some_and(|name| address.contains(name)));
    match named {
        Some(&(draft, own)) if own == address => (draft, draft),
        Some(&(draft, _)) => (draft, LATEST),
        None => (LATEST, LATEST),
    }
}

struct Reader<'a> {
    rules: Rules<'a>,
    references: References<'a>,
    drafts: (u32, u32),
    ids: HashMap<*const Json, Id>,
    targets: HashMap<(Rc<str>, &'a str), Id>,
    waiting: Vec<(Id, Found<'a>)>,
}

/// With the root's rule.
pub fn read(schema: &Json) -> Result<(Rules<'_>, Id)> {
    let drafts = drafts(schema);
    let id_keywords: &[_] = match drafts {
        (..=4, ..=4) => &["id"],
        (..=4, _) => &["$id", "id"],
        _ => &["$id"],
    };
    let references = References::new(schema, id_keywords, drafts.1 <= 7);
    let (rules, (ids, targets, waiting)) =
        (Rules::new(if drafts.0 <= 4 { NUMBER } else { INTEGER }), Default::default());
    let mut reader = Reader { rules, references, drafts, ids, targets, waiting };
    let root = reader.schema(reader.references.root.clone());
    while let Some((id, at)) = reader.waiting.pop() {
        let rule = reader.rule(id, &at)?;
        reader.rules.replace(id, rule);
    }
    let mut depths = vec![None; reader.rules.len()];
    (0..depths.len() as Id).try_for_each(|id| depth(&reader.rules, id, 0, &mut depths).map(drop))?;
    Ok((reader.rules, root))
}

/// Refuses a rule that leads back to itself for the same value, on which a validator would never end.
fn depth(rules: &Rules, id: Id, above: u32, depths: &mut [Option<u32>]) -> Result<u32> {
    let too_deep = || Error::Input("The schema is nested too deeply for a mask. Flatten it.".into());
    match depths[id as usize].replace(u32::MAX) {
        Some(u32::MAX) => {
            let origin = Origin { keyword: "$ref", ..rules.origin(id) };
            Err(rules.refusal(origin, "it leads back to itself", "Put it inside a property or an array"))
        }
        Some(known) => Ok(*depths[id as usize].insert(known)),
        None if above > MAX_DEPTH => Err(too_deep()),
        None => {
            let mut own = 0;
            for &inner in rules.get(id).in_place() {
                own = own.max(1 + depth(rules, inner, above + 1, depths)?);
            }
            if own > MAX_DEPTH { Err(too_deep()) } else { Ok(*depths[id as usize].insert(own)) }
        }
    }
}

fn count(value: &Json) -> Option<u32> {
    value.number().filter(|number| number.is_whole() && number.float >= 0.0).map(|number| number.float as u32)
}

fn texts(value: &Json) -> Option<Vec<&str>> {
    value.items().unwrap_or(std::slice::from_ref(value)).iter().map(Json::text).collect()
}

fn types(value: &Json) -> Option<Types> {
    let names = ["null", "boolean", "integer", "number", "string", "array", "object", "any"];
    let of = |name: &str| names.iter().position(|own| *own == name);
    let types = [NULL, BOOLEAN, INTEGER, NUMBER, STRING, ARRAY, OBJECT, ALL_TYPES];
    texts(value)?.into_iter().try_fold(0, |all, name| Some(all | types[of(name)?]))
}

impl<'a> Reader<'a> {
    fn schema(&mut self, at: Found<'a>) -> Id {
        *self.ids.entry(at.json).or_insert_with(|| {
            let id = self.rules.add(Rule::All(Vec::new()), Origin { site: at.site, keyword: "" });
            self.waiting.push((id, at));
            id
        })
    }

    fn under(&mut self, outer: &Found<'a>, name: &'a str, json: &'a Json) -> Found<'a> {
        self.references.within(outer, json, self.rules.named(outer.site, name))
    }

    fn optional(&mut self, outer: &Found<'a>, name: &'a str) -> Option<Id> {
        let found = self.under(outer, name, outer.json.get(name)?);
        Some(self.schema(found))
    }

    fn schemas(&mut self, list: &Found<'a>) -> Result<Vec<Id>> {
        let items = self.expect(list, "a list of schemas", Json::items)?;
        let mut read = |(index, json)| {
            let found = self.references.within(list, json, self.rules.indexed(list.site, index));
            self.schema(found)
        };
        Ok(items.iter().enumerate().map(&mut read).collect())
    }

    fn by_name(&mut self, map: &Found<'a>) -> Result<Vec<(&'a str, Found<'a>)>> {
        let properties = self.expect(map, "an object", Json::properties)?;
        Ok(properties.iter().map(|(name, json)| (name.as_str(), self.under(map, name, json))).collect())
    }

    fn expect<T>(&self, at: &Found<'a>, what: &str, read: impl FnOnce(&'a Json) -> Option<T>) -> Result<T> {
        read(at.json).ok_or_else(|| {
            let (path, found) = (self.rules.path(at.site), at.json.to_string().chars().take(60).collect::<String>());
            Error::Input(format!("The schema is malformed at {path}: {found} is not {what}. Mend it."))
        })
    }

    fn rule(&mut self, id: Id, at: &Found<'a>) -> Result<Rule<'a>> {
        if let Some(flag) = at.json.flag() {
            return Ok(if flag { Rule::All(Vec::new()) } else { Rule::Types { types: 0, stated: true } });
        }
        let keywords = self.expect(at, "a schema", Json::properties)?;
        let (has_ref, mut all) = (at.json.get("$ref").is_some(), Vec::new());
        self.rules.work.spend(20 * keywords.len())?;
        for (keyword, value) in keywords {
            // Up to draft 7, a $ref hides all beside it.
            let (first, last) = drafts_of(keyword);
            let first = if has_ref && keyword != "$ref" { first.max(2019) } else { first };
            if (has_ref && keyword != "$ref" && self.drafts.1 <= 7) || (last == 3 && self.drafts.0 > 3) {
                continue;
            }
            // In draft 2019-09, Python's jsonschema does not count what such a schema checks as evaluated.
            let is_disputed = keyword == "format"
                || (keyword == "additionalProperties" && self.drafts.0 == 2019 && value.flag().is_none());
            let (origin, value) = (Origin { site: at.site, keyword }, self.under(at, keyword, value));
            for rule in self.keyword(id, at, origin, value)? {
                let rule = self.rules.add(rule, origin);
                let is_sure = first <= self.drafts.0 && self.drafts.1 <= last && !is_disputed;
                all.push(if is_sure { rule } else { self.rules.add(Rule::Doubtful(rule), origin) });
            }
        }
        Ok(Rule::All(all))
    }

    fn keyword(&mut self, owner: Id, at: &Found<'a>, origin: Origin<'a>, value: Found<'a>) -> Result<Vec<Rule<'a>>> {
        let (keyword, sibling) = (origin.keyword, |name: &str| at.json.get(name));
        let rule = match keyword {
            "$ref" => Rule::All(vec![self.target(at, origin, &value)?]),
            "$dynamicRef" | "$recursiveRef" | "disallow" => {
                return Err(self.rules.refusal(origin, "it is not implemented", "Use $ref or not in its place"));
            }
            "extends" if value.json.items().is_none() => Rule::All(vec![self.schema(value)]),
            "allOf" | "extends" => Rule::All(self.schemas(&value)?),
            "anyOf" => Rule::Any(self.schemas(&value)?),
            "oneOf" => {
                let branches = self.schemas(&value)?;
                self.rules.work.spend(branches.len().pow(2))?;
                let others: Vec<_> = branches.iter().map(|&branch| self.rules.add(Rule::Not(branch), origin)).collect();
                let only = |(index, &own)| Rule::All([&[own], &others[..index], &others[index + 1..]].concat());
                Rule::Any(branches.iter().enumerate().map(only).map(|rule| self.rules.add(rule, origin)).collect())
            }
            "not" => Rule::Not(self.schema(value)),
            "if" if sibling("then").or(sibling("else")).is_some() => {
                let condition = self.schema(value);
                let ways = [(condition, "then"), (self.rules.add(Rule::Not(condition), origin), "else")];
                let ways =
                    ways.map(|(first, name)| Rule::All(vec![first, self.optional(at, name).unwrap_or(ANYTHING)]));
                Rule::Either(ways.map(|way| self.rules.add(way, origin)).into())
            }
            "type" => Rule::Types { types: self.expect(&value, "a type or a list of types", types)?, stated: true },
            "enum" => Rule::Listed(self.expect(&value, "a list", Json::items)?.iter().collect()),
            "const" => Rule::Listed(vec![value.json]),
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" => {
                let of = [("Length", STRING), ("Items", ARRAY)].iter().find(|each| keyword.ends_with(each.0));
                let (of, count) = (of.map_or(OBJECT, |each| each.1), self.expect(&value, "a count", count)?);
                let (least, most) = if keyword.starts_with("min") { (count, u32::MAX) } else { (0, count) };
                Rule::Count { of, least, most }
            }
            "exclusiveMinimum" | "exclusiveMaximum" if value.json.flag().is_some() => {
                let (why, remedy) =
                    ("it is a flag, as in draft 4", "Give the bound itself, or name that draft in $schema");
                return if self.drafts.0 <= 4 { Ok(Vec::new()) } else { Err(self.rules.refusal(origin, why, remedy)) };
            }
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => {
                let is_upper = keyword.ends_with("aximum");
                let (at, is_own) = (self.expect(&value, "a number", Json::number)?, keyword.starts_with("exclusive"));
                let bound = |is_exclusive| Rule::Bound { at, is_upper, is_exclusive };
                // Up to draft 4, the exclusive keyword is a flag of this one. Either kind may be taken for the other.
                match (sibling(if is_upper { "exclusiveMaximum" } else { "exclusiveMinimum" }), self.drafts) {
                    (None | Some(Json::Bool(false)), _) | (Some(Json::Number(_)), (5.., _)) => bound(is_own),
                    (Some(Json::Bool(true)), (_, ..=4)) => bound(true),
                    _ => Rule::Doubtful(self.rules.add(bound(true), origin)),
                }
            }
            "multipleOf" | "divisibleBy" => {
                let positive = |json: &'a Json| json.number().filter(|number| number.float > 0.0);
                Rule::Multiple { of: self.expect(&value, "a number above 0", positive)?, is: true }
            }
            "pattern" => Rule::Pattern { text: self.expect(&value, "a string", Json::text)?, is: true },
            "format" => {
                let format = formats::named(self.expect(&value, "a string", Json::text)?, self.drafts.0 == 3);
                return Ok(format.map(Rule::Format).into_iter().collect());
            }
            "unevaluatedItems" => Rule::Unevaluated { of: ARRAY, owner, rule: self.schema(value) },
            "unevaluatedProperties" => Rule::Unevaluated { of: OBJECT, owner, rule: self.schema(value) },
            _ => {
                return Ok([self.of_arrays(at, origin, &value)?, self.of_objects(at, origin, value)?]
                    .into_iter()
                    .flatten()
                    .collect());
            }
        };
        Ok(vec![rule])
    }

    fn target(&mut self, at: &Found<'a>, origin: Origin, value: &Found<'a>) -> Result<Id> {
        let key = (at.base.clone(), self.expect(value, "a string", Json::text)?);
        if let Some(&id) = self.targets.get(&key) {
            return Ok(id);
        }
        let found = self.references.find(&mut self.rules, &key.0, key.1);
        let id = self.schema(found.map_err(|(why, remedy)| self.rules.refusal(origin, &why, remedy))?);
        Ok(*self.targets.entry(key).or_insert(id))
    }

    fn of_arrays(&mut self, at: &Found<'a>, origin: Origin<'a>, value: &Found<'a>) -> Result<Vec<Rule<'a>>> {
        let length = |name: &str| at.json.get(name).and_then(Json::items).map(|items| items.len() as u32);
        Ok(match origin.keyword {
            "prefixItems" | "items" if origin.keyword == "prefixItems" || value.json.items().is_some() => {
                self.schemas(value)?.into_iter().zip(0..).map(|(rule, index)| Rule::Item(index, rule)).collect()
            }
            "items" => {
                let (rule, prefix) = (self.schema(value.clone()), length("prefixItems").unwrap_or(0));
                // A draft without prefixItems has it for all items.
                let of_all =
                    (prefix > 0 && self.drafts.0 < LATEST).then(|| self.rules.add(Rule::Items(0, rule), origin));
                [Rule::Items(prefix, rule)].into_iter().chain(of_all.map(Rule::Doubtful)).collect()
            }
            "additionalItems" => {
                Vec::from_iter(length("items").map(|from| Rule::Items(from, self.schema(value.clone()))))
            }
            "uniqueItems" => Vec::from_iter(self.expect(value, "true or false", Json::flag)?.then_some(Rule::Unique)),
            "contains" => {
                let (rule, mut counts) = (self.schema(value.clone()), [1, u32::MAX]);
                for (name, own) in ["minContains", "maxContains"].into_iter().zip(&mut counts) {
                    if let Some(json) = at.json.get(name) {
                        let found = self.under(at, name, json);
                        *own = self.expect(&found, "a count", count)?;
                    }
                }
                match counts {
                    [least, most] if self.drafts.0 >= 2019 || counts == [1, u32::MAX] => {
                        vec![Rule::Contains { rule, least, most }]
                    }
                    [least, most] => {
                        vec![Rule::Doubtful(self.rules.add(Rule::Contains { rule, least: least.max(1), most }, origin))]
                    }
                }
            }
            _ => Vec::new(),
        })
    }

    fn of_objects(&mut self, at: &Found<'a>, origin: Origin<'a>, value: Found<'a>) -> Result<Vec<Rule<'a>>> {
        let names = |keyword: &str| {
            let properties = at.json.get(keyword).and_then(Json::properties).unwrap_or_default();
            properties.iter().map(|property| property.0.as_str())
        };
        Ok(match origin.keyword {
            "properties" => {
                let all = self.by_name(&value)?;
                // Draft 3 marks a property as required in its own schema.
                let marked = all.iter().filter(|each| each.1.json.get("required") == Some(&Json::Bool(true)));
                let marked: Vec<_> = marked.map(|each| each.0).collect();
                let required = (!marked.is_empty()).then(|| match self.drafts.1 {
                    3 => Rule::Required(marked),
                    _ => Rule::Doubtful(self.rules.add(Rule::Required(marked), origin)),
                });
                let named = Named::new(all.into_iter().map(|(name, found)| (name, self.schema(found))).collect());
                [Rule::Properties(named)].into_iter().chain(required).collect()
            }
            "patternProperties" => self
                .by_name(&value)?
                .into_iter()
                .map(|(text, found)| Rule::Matching(text, self.schema(found)))
                .collect(),
            "additionalProperties" => {
                let named = Named::new(names("properties").map(|name| (name, ANYTHING)).collect());
                vec![Rule::Others { named, patterns: names("patternProperties").collect(), rule: self.schema(value) }]
            }
            "required" if value.json.flag().is_some() => Vec::new(),
            "required" => {
                vec![Rule::Required(self.expect(&value, "a list of names", |json| json.items().and(texts(json)))?)]
            }
            "propertyNames" => vec![Rule::Names(self.schema(value))],
            "dependencies" | "dependentRequired" | "dependentSchemas" => {
                let mut rules = Vec::new();
                for (name, found) in self.by_name(&value)? {
                    let (present, then) = match texts(found.json) {
                        Some(others) => ([&[name], &others[..]].concat(), ANYTHING),
                        None => (vec![name], self.schema(found)),
                    };
                    let [object, present] = [Rule::Types { types: OBJECT, stated: false }, Rule::Required(present)]
                        .map(|rule| self.rules.add(rule, origin));
                    let ways = [Rule::Absent(name), Rule::All(vec![object, present, then])];
                    rules.push(Rule::Either(ways.map(|way| self.rules.add(way, origin)).into()));
                }
                rules
            }
            _ => Vec::new(),
        })
    }
}
