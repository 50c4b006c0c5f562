//! Any text is refused, or is a query that can be printed, planned and evaluated.

#![no_main]
#![allow(clippy::unwrap_used)]

use std::sync::LazyLock;

use lockstead_core::{
    Body, Document, Key, Revision,
    query::{Parameters, Pushdown, Query, Row},
};
use serde_json::json;

static DOCUMENT: LazyLock<Document> = LazyLock::new(|| {
    let body =
        json!({ "a": 1, "b": "Straße", "c": [1.5, null, { "a": [true] }], "d": { "a": i64::MIN } });
    Document { key: Key::from("k"), revision: Revision(1), body: Body::split(body).unwrap().1 }
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    let condition = Query::parse_condition("things".parse().unwrap(), text);
    for query in [text.parse::<Query>(), condition].into_iter().flatten() {
        let Ok(query) = query.bind(&Parameters::positional([json!(1), json!(["x"])])) else {
            continue;
        };
        let row = Row::new(&DOCUMENT).unwrap();
        let _ = (query.window(), row.project(&query.projection), row.sort_values(&query.order));
        if let Some(filter) = &query.filter {
            assert!(!filter.to_string().is_empty());
            // What is left for the evaluator must not drop a row that the whole condition keeps.
            let residual = Pushdown::of(filter).residual;
            assert!(
                row.satisfies(filter) != Ok(true)
                    || residual.is_none_or(|rest| row.satisfies(&rest) != Ok(false))
            );
        }
    }
});
