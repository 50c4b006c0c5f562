//! Cutting a document's text down to some fields, without parsing the rest of it.

use std::fmt;

use lockstead_core::value::Name;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Appends an object with only the fields at some paths.
pub(crate) fn cut_down(
    object: &str,
    paths: &[&[String]],
    out: &mut String,
) -> serde_json::Result<()> {
    CutDown { paths, out }.deserialize(&mut serde_json::Deserializer::from_str(object))
}

struct CutDown<'a> {
    paths: &'a [&'a [String]],
    out: &'a mut String,
}

impl<'de> DeserializeSeed<'de> for CutDown<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for CutDown<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        use serde::de::Error;
        self.out.push('{');
        let start = self.out.len();
        while let Some(Name(name)) = fields.next_key()? {
            let own = self.paths.iter().filter_map(|path| path.split_first());
            let mut rests =
                own.filter(|(first, _)| **first == name).map(|(_, rest)| rest).peekable();
            let Some(is_wanted_whole) = rests.peek().map(|rest| rest.is_empty()) else {
                fields.next_value::<IgnoredAny>()?;
                continue;
            };
            let value = fields.next_value::<&RawValue>()?.get();
            // Only an object has fields further in.
            if !is_wanted_whole && !value.starts_with('{') {
                continue;
            }
            self.out.extend((self.out.len() > start).then_some(','));
            self.out.push_str(&serde_json::to_string(&name).map_err(A::Error::custom)?);
            self.out.push(':');
            match is_wanted_whole {
                true => self.out.push_str(value),
                false => cut_down(value, &rests.collect::<Vec<_>>(), self.out)
                    .map_err(A::Error::custom)?,
            }
        }
        self.out.push('}');
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use lockstead_core::FieldPath;

    use super::*;

    #[test]
    fn only_the_wanted_fields_are_kept_as_they_are_spelt() {
        let fields: Vec<FieldPath> =
            ["a", "o.x", "list.x", "q\""].map(|path| path.parse().unwrap()).into();
        let mut out = String::new();
        let body =
            r#"{"b":1,"a":{"$numberLong":"5"},"o":{"y":2,"x":[1.0]},"list":[{"x":1}],"q\"":null}"#;
        cut_down(body, &Vec::from_iter(fields.iter().map(FieldPath::names)), &mut out).unwrap();
        assert_eq!(out, r#"{"a":{"$numberLong":"5"},"o":{"x":[1.0]},"q\"":null}"#);
    }
}
