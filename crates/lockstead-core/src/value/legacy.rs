//! The older spellings of Extended JSON that `mongoimport` still takes by default.

use serde_json::{Map, Value, json};

/// Rewrites the fields of one marked object in today's spelling.
pub(super) fn modernize(fields: &mut Map<String, Value>) {
    if let (Some(Value::String(bytes)), Some(Value::String(subtype))) =
        (fields.get("$binary"), fields.get("$type"))
    {
        fields["$binary"] = json!({ "base64": bytes, "subType": format!("{subtype:0>2}") });
        fields.shift_remove("$type");
    }
    match fields.get_mut("$date") {
        Some(Value::String(text)) if ends_in_offset_without_colon(text) => {
            text.insert(text.len() - 2, ':');
        }
        Some(millis) if millis.is_i64() => *millis = json!({ "$numberLong": millis.to_string() }),
        _ => {}
    }
}

/// As in `2011-06-15T00:00:00.000-0700`.
fn ends_in_offset_without_colon(text: &str) -> bool {
    text.as_bytes().last_chunk::<5>().is_some_and(|[sign, digits @ ..]| {
        matches!(sign, b'+' | b'-') && digits.iter().all(u8::is_ascii_digit)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::normalize;

    #[test]
    fn old_spellings_mean_what_the_new_ones_do() {
        let binary = json!({ "$binary": { "base64": "AQID", "subType": "03" } });
        for (mut old, new) in [
            (json!({ "$binary": "AQID", "$type": "03" }), binary.clone()),
            (json!({ "$type": "3", "$binary": "AQID" }), binary),
            (
                json!({ "$date": "2011-06-15T00:00:00.000-0700" }),
                json!({ "$date": "2011-06-15T07:00:00Z" }),
            ),
            (json!({ "$date": 86_400_000 }), json!({ "$date": "1970-01-02T00:00:00Z" })),
            (json!({ "$date": -1 }), json!({ "$date": { "$numberLong": "-1" } })),
        ] {
            normalize(&mut old).unwrap();
            assert_eq!(old, new);
        }
    }
}
