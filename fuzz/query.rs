//! Any text is refused, or is a statement that can be printed, planned and evaluated.

#![no_main]
#![allow(clippy::unwrap_used)]

use std::sync::LazyLock;

use lockstead_core::{
    Body, Document, Key, MemoryAccount, Revision,
    query::{Meter, Parameters, Pushdown, Query, Reducer, Reduction, Row, Statement},
};
use serde_json::json;

static DOCUMENT: LazyLock<Document> = LazyLock::new(|| {
    let body =
        json!({ "a": 1, "b": "Straße", "c": [1.5, null, { "a": [true] }], "d": { "a": i64::MIN } });
    Document { key: Key::from("k"), revision: Revision(1), body: Body::split(body).unwrap().1 }
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    let condition = Query::parse_condition("things".parse().unwrap(), text);
    for statement in [text.parse(), condition.map(Statement::Query)].into_iter().flatten() {
        let Ok(mut statement) = statement.bind(&Parameters::positional([json!(1), json!(["x"])]))
        else {
            continue;
        };
        let row = Row::new(&DOCUMENT).unwrap();
        let (query, assignments) = statement.parts();
        let _ = row.assigned(assignments, true);
        let Ok(mut query) = query.clone().started_at(0) else { continue };
        if let Ok(Some(plan)) = Reduction::of(&mut query) {
            let mut reducer = Reducer::new(plan.into(), None, 3, MemoryAccount::default().empty());
            let _ = reducer
                .add(&DOCUMENT, 2, &Meter::default())
                .and_then(|()| reducer.finish(Meter::default));
            assert!(std::iter::from_fn(|| reducer.pop()).count() <= 3);
        }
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
