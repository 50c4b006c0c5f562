//! Writing a document in normal form straight from a deserialiser, in one pass and without a tree.

use std::{borrow::Cow, fmt, ops::Range};

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor, value::MapAccessDeserializer},
};
use serde_json::{Map, Value};

use super::extended::{check_depth, check_name, is_marker, normalize};
use crate::KEY_FIELD;

/// The compact text of a value in normal form, without its `_id`, and that `_id` as it was given.
pub(crate) fn rewrite<'de, D: Deserializer<'de>>(
    json: D,
) -> Result<(String, Option<Value>), D::Error> {
    let mut output =
        Output { text: Vec::with_capacity(512), names: Vec::with_capacity(16), key: None };
    Rewrite { output: &mut output, depth: 1 }.deserialize(json)?;
    Ok((String::from_utf8(output.text).map_err(Error::custom)?, output.key))
}

struct Output {
    text: Vec<u8>,
    /// Where the names of the open objects are in the text.
    names: Vec<Range<usize>>,
    key: Option<Value>,
}

impl Output {
    fn write<E: Error>(&mut self, scalar: &(impl Serialize + ?Sized)) -> Result<(), E> {
        serde_json::to_writer(&mut self.text, scalar).map_err(E::custom)
    }

    fn write_text<E: Error>(&mut self, text: &str) -> Result<(), E> {
        // Without an early exit this is vectorised, and most text needs no escape.
        if text
            .bytes()
            .fold(false, |any, byte| any | (byte < b' ') | (byte == b'"') | (byte == b'\\'))
        {
            return self.write(text);
        }
        [b"\"", text.as_bytes(), b"\""].iter().for_each(|part| self.text.extend_from_slice(part));
        Ok(())
    }

    /// Ends a list in which every item is followed by a comma.
    fn close(&mut self, bracket: u8) {
        self.text.pop_if(|last| *last == b',');
        self.text.push(bracket);
    }
}

struct Rewrite<'a> {
    output: &'a mut Output,
    depth: usize,
}

impl Rewrite<'_> {
    fn inner(&mut self) -> Rewrite<'_> {
        Rewrite { output: self.output, depth: self.depth + 1 }
    }
}

/// A field's name, borrowed from the input where it can be.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Name<'a>(#[serde(borrow)] pub Cow<'a, str>);

impl std::fmt::Debug for Name<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Name").finish_non_exhaustive()
    }
}

impl<'de> DeserializeSeed<'de> for Rewrite<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Rewrite<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.output.write(&())
    }

    fn visit_bool<E: Error>(self, flag: bool) -> Result<(), E> {
        self.output.write(&flag)
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<(), E> {
        self.output.write(&number)
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<(), E> {
        normalize(&mut number.into()).map_err(E::custom)?;
        self.output.write(&number)
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<(), E> {
        self.output.write(&number)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        self.output.write_text(text)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        check_depth(self.depth).map_err(Error::custom)?;
        self.output.text.push(b'[');
        while items.next_element_seed(self.inner())?.is_some() {
            self.output.text.push(b',');
        }
        self.output.close(b']');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<(), A::Error> {
        let start = self.output.text.len();
        let outer_names = self.output.names.len();
        let twice = |name: &dyn fmt::Display| {
            Error::custom(format!("the field {name} appears twice in one object"))
        };
        self.output.text.push(b'{');
        while let Some(Name(name)) = fields.next_key()? {
            if is_marker(&name) {
                self.output.close(b'}');
                let earlier = self.output.text.split_off(start);
                self.output.names.truncate(outer_names);
                let mut whole: Map<_, _> =
                    serde_json::from_slice(&earlier).map_err(Error::custom)?;
                whole.insert(name.into_owned(), fields.next_value()?);
                whole.extend(Map::deserialize(MapAccessDeserializer::new(fields))?);
                let mut whole = whole.into();
                normalize(&mut whole).map_err(Error::custom)?;
                return self.output.write(&whole);
            }
            if self.depth == 1 && name == KEY_FIELD {
                if self.output.key.replace(fields.next_value()?).is_some() {
                    return Err(twice(&KEY_FIELD));
                }
                continue;
            }
            check_name(&name).and(check_depth(self.depth)).map_err(Error::custom)?;
            let name_start = self.output.text.len();
            self.output.write_text(&name)?;
            self.output.names.push(name_start..self.output.text.len());
            self.output.text.push(b':');
            fields.next_value_seed(self.inner())?;
            self.output.text.push(b',');
        }
        check_depth(self.depth).map_err(Error::custom)?;
        self.output.close(b'}');

        // Keeping either of two values would silently lose the other.
        let Output { text, names, .. } = self.output;
        let own = &mut names[outer_names..];
        let spelling = |name: &Range<usize>| (name.len(), &text[name.clone()]);
        own.sort_unstable_by_key(spelling);
        if let Some(pair) = own.windows(2).find(|pair| spelling(&pair[0]) == spelling(&pair[1])) {
            return Err(twice(&String::from_utf8_lossy(spelling(&pair[0]).1)));
        }
        names.truncate(outer_names);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(text: &str) -> serde_json::Result<(String, Option<Value>)> {
        rewrite(&mut serde_json::Deserializer::from_str(text))
    }

    #[test]
    fn it_agrees_with_normalising_a_tree() {
        for text in [
            r#"{ "a" : [ ], "b": { }, "\u0063\n": [1e2, -0, -7, ",", [null, true], {"_id": {"a": 1}}] }"#,
            r#"{"n": {"$numberInt": "1"}, "d": [{"$date": {"$numberLong": "0"}}], "$ref": "\/"}"#,
            r#"{"a": {"$scope": {"a": 1}, "$code": "a"}, "b": {"a": 1}}"#,
        ] {
            let mut tree: Value = serde_json::from_str(text).unwrap();
            normalize(&mut tree).unwrap();
            assert_eq!(rewritten(text).unwrap(), (tree.to_string(), None));
        }
        assert_eq!(
            rewritten(r#"{"a": 1, "_id": 2}"#).unwrap(),
            (r#"{"a":1}"#.into(), Some(2.into()))
        );
    }

    #[test]
    fn a_repeated_field_is_refused() {
        for text in [
            r#"{"a": 1, "b": {"a": 1}, "\u0061": 2}"#,
            r#"{"_id": 1, "_id": 2}"#,
            r#"{"b": [{"a": 1, "a": 1}]}"#,
        ] {
            assert!(rewritten(text).unwrap_err().to_string().contains("appears twice"), "{text}");
        }
    }
}
