//! Public data sets, which are not part of this repository. `docs/testing.md` lists them.

use std::{fs, path::PathBuf};

use lockstead::{Value, json};
use lockstead_core::value;
use lockstead_testkit::named;

use crate::{Cases, main_job::PORTERS, shell::Shell};

pub const CASES: Cases = named![
    couchbases_own_statements_give_its_rows,
    the_beer_sample_gives_the_porters_that_a_plain_filter_finds,
    mongoexport_files_survive_two_stores_unchanged,
];

pub fn folder() -> PathBuf {
    std::env::var_os("LOCKSTEAD_TEST_DATA").unwrap_or_default().into()
}

fn lines(name: &str) -> Vec<Value> {
    fs::read_to_string(folder().join(name))
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn couchbases_own_statements_give_its_rows(shell: &Shell) {
    let files = folder().join("sqlpp");
    shell.run(&format!("for file in '{}'/*.jsonl; do lockstead import s/$(basename \"$file\" .jsonl) \"$file\"; done", files.display()));
    let cases = [lines("sqlpp/cases.jsonl"), lines("sqlpp/more-cases.jsonl")].concat();
    assert!(!cases.is_empty());
    for case in cases {
        shell.write("statement", case["statement"].as_str().unwrap());
        let rows = json!(shell.rows(r#"lockstead query s "$(cat statement)""#));
        // Couchbase prints 2.0 as 2, and sorts an object's fields.
        assert!(value::compare(&rows, &case["results"]).is_eq(), "{case}: {rows}");
    }
}

fn the_beer_sample_gives_the_porters_that_a_plain_filter_finds(shell: &Shell) {
    let file = folder().join("beer_sample.json");
    let all: Vec<Value> = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    shell.write("lockstead.toml", "services.pub.collections.beers.indexes = [{ name = 'by_style', fields = ['style', 'abv'] }]");
    assert!(
        shell
            .run(&format!("lockstead apply; lockstead import pub/beers '{}'", file.display()))
            .contains("Imported 7303 documents")
    );

    let mut porters: Vec<_> = all
        .iter()
        .filter(|beer| beer["style"] == "Porter" && beer["abv"].as_f64() > Some(6.0))
        .collect();
    porters.sort_by(|a, b| {
        (a["abv"].as_f64(), a["name"].as_str())
            .partial_cmp(&(b["abv"].as_f64(), b["name"].as_str()))
            .unwrap()
    });
    let expected: Vec<_> =
        porters.iter().map(|beer| json!({"abv": beer["abv"], "name": beer["name"]})).collect();
    assert_eq!(shell.rows(PORTERS), expected);
    assert_eq!(
        shell.rows(&format!("{PORTERS} --explain --json"))[0]["index"],
        "by_style (style, abv)"
    );

    let mut exported = shell.rows("lockstead export pub/beers");
    exported.iter_mut().for_each(|document| drop(document.as_object_mut().unwrap().remove("_id")));
    assert!(exported == all);
}

fn mongoexport_files_survive_two_stores_unchanged(shell: &Shell) {
    for name in ["products", "covers"] {
        let file = folder().join(format!("{name}.json"));
        shell.run(&format!(
            "lockstead --store first.db import s/{name} '{}'; lockstead --store first.db export s/{name} > once
            lockstead import s/{name} once; lockstead export s/{name} | cmp once",
            file.display()
        ));
        // As text, in which the order of fields counts and 4 is not 4.0.
        let sorted = |documents: Vec<Value>| {
            documents.iter().map(Value::to_string).collect::<std::collections::BTreeSet<_>>()
        };
        assert!(sorted(shell.rows("cat once")) == sorted(lines(&format!("{name}.json"))), "{name}");
    }
}
