//! From a method's name to its query.
//!
//! A field's own name may hold `_and_` or end in `_in`, so every reading of the name is tried, and
//! exactly one must fit.

use heck::ToSnakeCase;
use lockstead_core::suggestion;

use super::{
    keywords::{KEYWORDS, Operator},
    statement::{Parameter, Statement, Verb},
};
use crate::{
    declaration::Declaration,
    fields::{Kind, Storage},
};

const VERBS: [(&str, Verb); 10] = [
    ("find", Verb::Find),
    ("get", Verb::Find),
    ("read", Verb::Find),
    ("query", Verb::Find),
    ("search", Verb::Find),
    ("stream", Verb::Find),
    ("count", Verb::Count),
    ("exists", Verb::Exists),
    ("delete", Verb::Delete),
    ("remove", Verb::Delete),
];

/// Something that a name can mention: a field, or a nested path that the struct declares.
struct Property {
    word: String,
    expression: String,
    kind: Kind,
}

#[derive(Clone, Copy)]
struct Term<'a> {
    /// `AND` or `OR`, or nothing for the first term.
    joint: &'static str,
    property: &'a Property,
    operator: Operator,
    ignores_case: bool,
}

#[derive(Clone, Default)]
struct Reading<'a> {
    terms: Vec<Term<'a>>,
    order: Vec<(&'a Property, bool)>,
}

/// The query that `name` stands for, given how many arguments the method has for it.
pub(super) fn parse(name: &str, document: &Declaration, given: usize) -> Result<Statement, String> {
    let (verb, limit, rest) = subject(name)?;
    let properties = properties(document);
    let mut search = Search { properties: &properties, readings: Vec::new(), stuck: (rest, false) };
    match (word(rest, "by"), word(rest, "order_by").or(word(rest, "by_order_by"))) {
        (_, Some(order)) => search.order(order, &Reading::default()),
        (Some(terms), _) => search.terms(terms, "", &Reading::default()),
        _ if rest.is_empty() => search.readings.push(Reading::default()),
        _ => return Err(format!("expected `_by_` or `_order_by_` before `{}`", &rest[1..])),
    }
    let Some(first) = search.readings.first() else { return Err(search.fault(document)) };
    let fitting = search.readings.iter().filter(|reading| reading.arguments() == given);
    let mut statements: Vec<_> =
        fitting.map(|r| r.statement(verb, limit)).collect::<Result<_, _>>()?;
    statements.dedup_by(|a, b| a.text == b.text);
    match statements.as_slice() {
        [a, b, ..] => Err(format!(
            "`{name}` is ambiguous: it reads as \"{}\" and as \"{}\"; say which with #[query(\"…\")]",
            a.text, b.text
        )),
        _ => statements.pop().ok_or_else(|| {
            let wanted = first.arguments();
            let plural = if wanted == 1 { "" } else { "s" };
            format!("`{name}` needs {wanted} argument{plural} for its conditions, but has {given}")
        }),
    }
}

/// Reads `find`, `find_all`, `find_first` or `find_top_10`, and returns the rest too.
fn subject(name: &str) -> Result<(Verb, Option<u32>, &str), String> {
    let (first, rest) = name.split_at(name.find('_').unwrap_or(name.len()));
    let Some(&(_, verb)) = VERBS.iter().find(|(known, _)| *known == first) else {
        let nearest = suggestion(first, VERBS.map(|(known, _)| known));
        return Err(format!(
            "without #[query(\"…\")], a name starts with find, count, exists or delete, not `{first}`{nearest}"
        ));
    };
    let Some(rest) = rest.strip_prefix("_first").or(rest.strip_prefix("_top")) else {
        return Ok((verb, None, word(rest, "all").or(word(rest, "one")).unwrap_or(rest)));
    };
    let digits = rest.strip_prefix('_').unwrap_or(rest);
    let (number, after) = digits.split_at(digits.find('_').unwrap_or(digits.len()));
    match number.parse() {
        Ok(limit) => Ok((verb, Some(limit), after)),
        Err(_) if rest.is_empty() || rest.starts_with('_') => Ok((verb, Some(1), rest)),
        Err(_) => Err(format!("expected a number or `_by_` before `{rest}`")),
    }
}

fn properties(document: &Declaration) -> Vec<Property> {
    let quoted = |name: &String| format!("`{}`", name.replace('\\', "\\\\").replace('`', "``"));
    let named = || document.structure.with(Storage::Named);
    let own = named().map(|field| Property {
        word: field.name().trim_matches('_').to_owned(),
        expression: quoted(&field.stored),
        kind: field.kind,
    });
    let mut all: Vec<_> = own.collect();
    for path in document.paths() {
        // A path into the elements of an array counts as far as the array.
        let names = &path.names[..path.arrays.first().map_or(path.names.len(), |last| last + 1)];
        let mut words: Vec<_> = names.iter().map(|name| name.to_snake_case()).collect();
        if let Some(field) = named().find(|field| field.stored == names[0]) {
            words[0] = field.name().trim_matches('_').to_owned();
        }
        let expression = names.iter().map(quoted).collect::<Vec<_>>().join(".");
        if all.iter().all(|known| known.expression != expression) {
            let kind = if path.arrays.is_empty() { Kind::Unknown } else { Kind::Array };
            all.push(Property { word: words.join("_"), expression, kind });
        }
    }
    all
}

/// What follows `_word` at the start of `text`, if that is a whole word there. An empty word is
/// always there.
fn word<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    if word.is_empty() {
        return Some(text);
    }
    let rest = text.strip_prefix('_')?.strip_prefix(word)?;
    (rest.is_empty() || rest.starts_with('_')).then_some(rest)
}

/// Every spelling of every keyword.
fn keywords() -> impl Iterator<Item = (String, Operator)> {
    KEYWORDS.iter().flat_map(|&(words, operator)| {
        let with_is = words.iter().filter(|w| !["", "is"].contains(w)).map(|w| format!("is_{w}"));
        words.iter().map(|&w| w.to_owned()).chain(with_is).map(move |w| (w, operator))
    })
}

struct Search<'a> {
    properties: &'a [Property],
    readings: Vec<Reading<'a>>,
    /// The furthest place at which a field was expected, and whether that was in the order.
    stuck: (&'a str, bool),
}

impl<'a> Search<'a> {
    fn reach(&mut self, rest: &'a str, is_order: bool) {
        if rest.len() <= self.stuck.0.len() {
            self.stuck = (rest, is_order);
        }
    }

    fn terms(&mut self, text: &'a str, joint: &'static str, before: &Reading<'a>) {
        self.reach(text, false);
        for property in self.properties {
            let Some(text) = word(text, &property.word) else { continue };
            for (keyword, operator) in keywords() {
                let Some(text) = word(text, &keyword) else { continue };
                for case in ["", "ignore_case", "ignoring_case"] {
                    let Some(text) = word(text, case) else { continue };
                    let mut reading = before.clone();
                    reading.terms.push(Term {
                        joint,
                        property,
                        operator,
                        ignores_case: !case.is_empty(),
                    });
                    self.after_term(text, reading);
                }
            }
        }
    }

    fn after_term(&mut self, mut text: &'a str, mut reading: Reading<'a>) {
        for (name, joint) in [("and", " AND "), ("or", " OR ")] {
            if let Some(rest) = word(text, name) {
                self.terms(rest, joint, &reading);
            }
        }
        if let Some(rest) = word(text, "all_ignore_case") {
            let texts = reading.terms.iter_mut().filter(|term| term.property.kind == Kind::Text);
            texts.for_each(|term| term.ignores_case = true);
            text = rest;
        }
        match word(text, "order_by") {
            Some(rest) => self.order(rest, &reading),
            None if text.is_empty() => self.readings.push(reading),
            None => {}
        }
    }

    fn order(&mut self, text: &'a str, before: &Reading<'a>) {
        self.reach(text, true);
        for property in self.properties {
            let Some(text) = word(text, &property.word) else { continue };
            for direction in ["", "asc", "desc"] {
                let Some(text) = word(text, direction) else { continue };
                let mut reading = before.clone();
                reading.order.push((property, direction == "desc"));
                if text.is_empty() {
                    self.readings.push(reading);
                } else if let Some(rest) = word(text, "and") {
                    self.order(rest, &reading);
                } else if !direction.is_empty() {
                    self.order(text, &reading);
                }
            }
        }
    }

    /// Says what could not be read, and the nearest field, with its keyword, that could have been.
    fn fault(&self, document: &Declaration) -> String {
        let text = self.stuck.0.trim_start_matches('_');
        let is_order = self.stuck.1;
        let endings: Vec<_> = match is_order {
            true => ["", "asc", "desc"].map(str::to_owned).into(),
            false => keywords().flat_map(|(k, _)| [k.clone(), joined(&k, "ignore_case")]).collect(),
        };
        let joints = ["_and_", "_or_", "_order_by_", "_all_ignore_case"];
        let cuts = joints.iter().flat_map(|joint| text.match_indices(joint)).map(|(at, _)| at);
        let parts: Vec<_> = cuts.chain([text.len()]).map(|end| &text[..end]).collect();
        let known = self.properties.iter().flat_map(|p| endings.iter().map(|e| joined(&p.word, e)));
        let pairs = known.flat_map(|known| parts.iter().map(move |part| (*part, known.clone())));
        let nearest = pairs.min_by_key(|(part, known)| strsim::damerau_levenshtein(part, known));
        let name = &document.structure.ident;
        match nearest {
            Some((part, known)) if !part.is_empty() => {
                let mut fault =
                    format!("`{part}` names no field of `{name}`; did you mean `{known}`?");
                let is_nested = self.properties.iter().any(|property| {
                    property.kind == Kind::Unknown
                        && part.starts_with(&format!("{}_", property.word))
                });
                if is_nested || document.structure.with(Storage::Flattened).count() > 0 {
                    fault += " (A name reaches a nested or flattened field only if an index or `public` names it; #[query] reaches any.)";
                }
                fault
            }
            _ => format!("the name ends where a field of `{name}` should follow"),
        }
    }
}

fn joined(first: &str, second: &str) -> String {
    format!("{first}_{second}").trim_matches('_').to_owned()
}

impl Reading<'_> {
    fn arguments(&self) -> usize {
        self.terms.iter().map(|term| term.operator.arguments()).sum()
    }

    fn statement(&self, verb: Verb, limit: Option<u32>) -> Result<Statement, String> {
        let mut text = String::new();
        let mut parameters = Vec::new();
        let mut used = 0;
        for &Term { joint, property, operator, ignores_case } in &self.terms {
            let parameter = |nth, form| {
                let name = (parameters.len() + 1).to_string();
                parameters.push(Parameter { name: name.clone(), argument: used + nth, form });
                format!("${name}")
            };
            text += joint;
            text +=
                &operator.condition(&property.expression, property.kind, ignores_case, parameter);
            used += operator.arguments();
        }
        for (place, (property, descending)) in self.order.iter().enumerate() {
            text += if place == 0 { " ORDER BY " } else { ", " };
            text += &property.expression;
            text += if *descending { " DESC" } else { "" };
        }
        if let Some(limit) = limit {
            text += if text.is_empty() { "ORDER BY META().id" } else { "" };
            text += &format!(" LIMIT {limit}");
        }
        Ok(Statement {
            verb: Some(verb),
            text,
            is_whole: false,
            parameters,
            has_window: limit.is_some(),
            paths: Vec::new(),
        })
    }
}
