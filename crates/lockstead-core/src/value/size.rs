//! Estimates of the memory that values take, allocator included. They err on the high side.

use serde_json::Value;

/// What the allocator adds to a small block.
const BLOCK: usize = 32;
const VALUE: usize = size_of::<Value>();

/// A field's name and hash, and its place in its object's table.
const FIELD: usize = BLOCK + 64;

/// The least that an array or an object with anything in it allocates.
const CONTAINER: usize = BLOCK + 4 * VALUE;

/// About how many bytes a copy of a value takes.
pub fn size(value: &Value) -> usize {
    VALUE
        + match value {
            Value::String(text) => BLOCK + text.len(),
            Value::Array(items) => BLOCK + items.iter().map(size).sum::<usize>(),
            Value::Object(fields) => {
                let field_size = |(name, value): (&String, _)| FIELD + name.len() + size(value);
                CONTAINER + fields.iter().map(field_size).sum::<usize>()
            }
            _ => 0,
        }
}

/// About how many bytes JSON text takes once it is parsed. It need not be valid.
pub fn parsed_size(json: &[u8]) -> usize {
    let mut total = VALUE + json.len();
    let mut in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => {
                in_string = !in_string;
                total += BLOCK / 2;
            }
            b'\\' => _ = bytes.next(),
            _ if in_string => {}
            // Short arrays and objects have room for more than they hold.
            b',' => total += VALUE + VALUE / 4,
            b':' => total += FIELD,
            b'[' | b'{' => total += CONTAINER + VALUE,
            _ => {}
        }
    }
    total
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_estimate_from_text_covers_the_value_and_ignores_punctuation_in_strings() {
        let many = |value: Value| Value::from(vec![value; 100]);
        for value in [many(json!(0)), many(json!([[]])), many(json!({ "a": "b", "c": [1, 2] }))] {
            assert!(parsed_size(value.to_string().as_bytes()) >= size(&value), "{value}");
        }
        let text = json!("\"[,:".repeat(1000)).to_string();
        assert!(parsed_size(text.as_bytes()) < 2 * text.len());
    }
}
