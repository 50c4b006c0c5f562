use serde_json::{Value, json};

use super::{super::shape::Field, Shape, merge};

fn merged(stored: Value, base: Value, mine: Value) -> Value {
    merge(&stored, &base, mine, None, true)
}

fn long(n: i64) -> Value {
    json!({ "$numberLong": n.to_string() })
}

#[test]
fn unknown_fields_survive_in_their_order_at_any_depth() {
    let result = merged(
        json!({"x": 1, "a": {"y": 2, "b": 1}, "gone": 1, "z": 3}),
        json!({"gone": 1, "a": {"b": 1}}),
        json!({"new": 1, "a": {"b": 2}}),
    );
    assert_eq!(result.to_string(), r#"{"x":1,"a":{"y":2,"b":2},"z":3,"new":1}"#);
}

#[test]
fn an_unchanged_value_keeps_its_stored_form() {
    let stored = json!({"n": long(5), "f": 2, "big": 9_007_199_254_740_993_i64, "s": ["b", "a"]});
    let read = json!({"n": 5, "f": 2.0, "big": 9_007_199_254_740_992.0, "s": ["a", "b"]});
    assert_eq!(merged(stored.clone(), read.clone(), read), stored);
}

#[test]
fn a_long_stays_long_when_it_changes() {
    assert_eq!(
        merged(
            json!({"a": long(5), "b": 1_i64 << 40, "c": 1, "d": [long(1)], "e": long(0)}),
            json!({"a": 5, "b": 1_i64 << 40, "c": 1, "d": [1]}),
            json!({"a": 6, "b": 7, "c": 2, "d": [3, 1], "e": 1}),
        ),
        json!({"a": long(6), "b": long(7), "c": 2, "d": [long(3), long(1)], "e": long(1)})
    );
}

#[test]
fn an_extended_json_value_is_replaced_whole() {
    let date = json!({"$date": "2020-01-01T00:00:00Z"});
    let id = json!({"$oid": "0".repeat(24)});
    assert_eq!(merged(date.clone(), date, id.clone()), id);
    assert_eq!(merged(json!({"a": 1, "x": 2}), json!({"a": 1}), id.clone()), id);
}

#[test]
fn an_absent_option_stays_absent_and_a_default_is_written() {
    let read = json!({"note": null, "archived": false});
    assert_eq!(merged(json!({}), read.clone(), read), json!({"archived": false}));
}

#[test]
fn a_field_that_was_read_from_an_alias_is_written_there() {
    const SHAPE: Shape = Shape {
        name: "Renamed",
        fields: &[Field {
            name: "new",
            rust_name: "new",
            stored_as: crate::documents::repository::types::Type::ANY,
            aliases: &["old"],
            shape: None,
        }],
        flattened: &[],
    };
    let save = |mine| merge(&json!({"old": 1}), &json!({"new": 1}), mine, Some(&SHAPE), true);
    assert_eq!(save(json!({"new": 2})), json!({"old": 2}));
    assert_eq!(save(json!({})), json!({}));
}

/// The unknown field of each element after a save of `(sku, n)` pairs over a, b and c.
fn unknown_after(mine: &[(&str, i32)]) -> String {
    let read = [("a", 1), ("b", 2), ("c", 3)];
    let known = |all: &[(&str, i32)]| all.iter().map(|(s, n)| json!({"sku": s, "n": n})).collect();
    let stored = read.iter().map(|(s, n)| json!({"sku": s, "n": n, "x": s})).collect();
    let result = merged(stored, known(&read), known(mine));
    result.as_array().unwrap().iter().map(|e| e["x"].as_str().unwrap_or("-")).collect()
}

#[test]
fn unknown_fields_follow_their_element() {
    assert_eq!(unknown_after(&[("a", 1), ("b", 9), ("c", 3)]), "abc");
    assert_eq!(unknown_after(&[("c", 3), ("a", 1), ("b", 2)]), "cab");
    assert_eq!(unknown_after(&[("b", 2), ("c", 3), ("d", 4)]), "bc-");
    assert_eq!(unknown_after(&[("d", 4), ("a", 1), ("b", 9), ("c", 3)]), "-abc");
    assert_eq!(unknown_after(&[("c", 8), ("b", 9)]), "cb");
    assert_eq!(unknown_after(&[("a", 2), ("b", 3), ("c", 4)]), "abc");
    assert_eq!(unknown_after(&[("a", 1), ("z", 9), ("c", 3)]), "abc");
    assert_eq!(unknown_after(&[("z", 9), ("c", 3)]), "-c");
}

#[test]
fn an_element_with_another_id_inherits_nothing() {
    let mine = json!([{"id": 2, "n": 1}]);
    let result =
        merged(json!([{"id": 1, "n": 1, "x": 1}]), json!([{"id": 1, "n": 1}]), mine.clone());
    assert_eq!(result, mine);
}

#[test]
fn a_set_that_is_read_in_another_order_keeps_the_right_elements() {
    assert_eq!(merged(json!(["b", "a", "b"]), json!(["a", "b"]), json!(["a"])), json!(["a"]));
    assert_eq!(
        merged(
            json!([{"n": 2, "x": "two"}, {"n": 1, "x": "one"}]),
            json!([{"n": 1}, {"n": 2}]),
            json!([{"n": 1}]),
        ),
        json!([{"n": 1, "x": "one"}])
    );
}

#[test]
fn an_element_that_was_rounded_on_reading_survives_a_push() {
    let result =
        merged(json!([0.1]), json!([f64::from(0.1_f32)]), json!([f64::from(0.1_f32), 2.0]));
    assert_eq!(result, json!([0.1, 2.0]));
}
