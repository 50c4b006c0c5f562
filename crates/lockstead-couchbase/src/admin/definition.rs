//! Between declared indexes and Couchbase's definitions. Pure.
//!
//! The server reports a definition in its own spelling, so it is parsed rather than compared as text.

use lockstead_core::{
    FieldPath, IndexField, IndexShape, IndexSpec,
    query::{Comparison, Expr, Function, Parameters, Query},
};
use serde_json::Value;

use crate::{
    place::Place,
    query::quoted,
    scan::condition::{ELEMENT, element, path},
};

/// The statement that creates an index, up to its `WITH`.
pub(super) fn create(place: &Place, IndexSpec { name, shape }: &IndexSpec) -> String {
    // To 7.2, the bare name of the collection or the bucket means the whole document.
    let path = |field: &FieldPath| match field.names().first() {
        Some(first) if *first == place.collection || *first == place.bucket => {
            format!("self.{}", path(field))
        }
        _ => path(field),
    };
    let key = |field: &IndexField| match field {
        IndexField::Value(own) => path(own),
        IndexField::Elements(array, inner) => format!(
            "DISTINCT ARRAY {} FOR {ELEMENT} IN {} END",
            element(inner.as_ref()),
            path(array)
        ),
    };
    let mut keys: Vec<_> = shape.fields.iter().map(key).collect();
    // A definition takes no parameters. A JSON string is a SQL++ string too.
    let filter = match (keys.first(), shape.unique_among.as_slice()) {
        (None, _) | (_, []) => String::new(),
        (Some(tag), [only]) => format!(" WHERE {tag} = {}", Value::from(only.as_str())),
        (Some(tag), all) => format!(" WHERE {tag} IN {}", Value::from(all)),
    };
    // A sort takes in the documents that lack the field, and goes by id last. Only an index with both can serve it.
    if shape.fields.iter().all(|field| matches!(field, IndexField::Value(_))) {
        if let Some(first) = keys.first_mut().filter(|_| filter.is_empty()) {
            first.push_str(" INCLUDE MISSING");
        }
        keys.push("META().id".to_owned());
    }
    format!("CREATE INDEX {} ON {place} ({}){filter}", quoted(name.as_str()), keys.join(", "))
}

fn parsed(text: &str) -> Option<Expr> {
    let text = text.replace("(self.`", "(`");
    Query::parse_condition("index".parse().ok()?, &text).ok()?.bind(&Parameters::new()).ok()?.filter
}

fn field(key: &str) -> Option<IndexField> {
    let key = key.strip_suffix(" INCLUDE MISSING").unwrap_or(key);
    let Some(array) = key.strip_prefix("(distinct (array ").or(key.strip_prefix("(all (array "))
    else {
        return parsed(key)?.as_path().map(IndexField::Value);
    };
    let (mapped, binding) = array.strip_suffix(" end))")?.rsplit_once(" for `")?;
    let any = parsed(&format!("ANY `{binding} SATISFIES {mapped} END"))?;
    let (_, _, array, condition) = any.as_quantified()?;
    let (Expr::Variable(_), names) = condition.root_and_names() else { return None };
    let inner = if names.is_empty() { None } else { Some(FieldPath::new(names)?) };
    Some(IndexField::Elements(array.as_path()?, inner))
}

/// The field and the values of a condition that picks some types.
fn tags(condition: &str) -> Option<(IndexField, Vec<String>)> {
    let (field, values) = match parsed(condition)? {
        Expr::Compare(Comparison::Equal, left, right) => match (*left, *right) {
            (Expr::Literal(value), field) | (field, Expr::Literal(value)) => (field, vec![value]),
            _ => return None,
        },
        Expr::Call(Function::In, arguments) => match <[Expr; 2]>::try_from(arguments).ok()? {
            [field, Expr::Literal(Value::Array(values))] => (field, values),
            _ => return None,
        },
        _ => return None,
    };
    let mut tags: Vec<_> =
        values.iter().map(|tag| tag.as_str().map(str::to_owned)).collect::<Option<_>>()?;
    tags.sort();
    Some((IndexField::Value(field.as_path()?), tags))
}

/// The shape of an index, if Lockstead's queries can use it as they would a declared one.
pub(super) fn shape(keys: &[String], condition: Option<&str>) -> Option<IndexShape> {
    let keys = match keys {
        [fields @ .., last] if last == "(meta().`id`)" && !fields.is_empty() => fields,
        all => all,
    };
    let mut fields: Vec<_> = keys.iter().map(|key| field(key)).collect::<Option<_>>()?;
    let mut unique_among = Vec::new();
    if let Some(condition) = condition {
        let (tag, tags) = tags(condition)?;
        // Spring Data's indexes leave the tag out of their keys, which comes to the same.
        if fields.first() != Some(&tag) {
            fields.insert(0, tag);
        }
        unique_among = tags;
    }
    Some(IndexShape { fields, unique: false, unique_among })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_servers_spelling_reads_back_as_a_shape() {
        for (keys, condition, expected) in [
            (&["`a`", "(`o`.`x`)"][..], None, Some("(a, o.x)")),
            (&["(distinct (array `v` for `v` in `tags` end))"], None, Some("(tags[])")),
            (
                &["(distinct (array (`k`.`x`) for `k` in (`o`.`kids`) end))"],
                None,
                Some("(o.kids[].x)"),
            ),
            (&["`name`"], Some(r#"(`_class` = "Beer")"#), Some("(_class, name) among Beer")),
            (&["`t`", "`name`"], Some(r#"(`t` in ["b", "a"])"#), Some("(t, name) among a, b")),
            (&["`name`"], Some("(5 < `abv`)"), None),
            (&["((self.`c`).`x`) INCLUDE MISSING", "(meta().`id`)"], None, Some("(c.x)")),
            (&["lower(`name`)"], None, None),
        ] {
            let keys: Vec<_> = keys.iter().map(ToString::to_string).collect();
            assert_eq!(shape(&keys, condition).map(|shape| shape.to_string()).as_deref(), expected);
        }
    }
}
