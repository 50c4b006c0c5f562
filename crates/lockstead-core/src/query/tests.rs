use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::{Value, json};

use super::*;
use crate::{Body, Document, Result, Revision};

fn bound(statement: &str) -> Result<Query> {
    statement.parse::<Query>()?.bind(&Parameters::positional(["it's"]).with("n", 2))
}

fn select(results: &str) -> Value {
    let body = json!({
        "n": 5, "s": "Straße", "null": null, "empty": [], "tags": ["a", "b"], "a.b": 1,
        "kids": [{"age": 3}, {"age": 17}], "long": {"$numberLong": "7"},
        "at": {"$date": "2020-01-01T00:00:00Z"},
    });
    let document =
        Document { key: "k".into(), revision: Revision(1), body: Body::split(body).unwrap().1 };
    let query = bound(&format!("SELECT {results} FROM things t")).unwrap();
    Row::new(&document).unwrap().project(&query.projection).unwrap()
}

#[test]
fn expressions_follow_sqlpp() {
    let yes = Some(json!(true));
    let no = Some(json!(false));
    let null = Some(Value::Null);
    for (expression, expected) in [
        ("n = 5.0", &yes),
        ("n = '5'", &no),
        ("s > n", &yes),
        ("tags = 'a'", &no),
        ("gone = 1", &None),
        ("`null` = 1", &null),
        ("NOT (gone = 1)", &None),
        ("gone IS NULL", &None),
        ("gone IS NOT NULL", &None),
        ("gone IS NOT VALUED AND `null` IS NOT VALUED", &yes),
        ("`null`.x", &None),
        ("gone AND null", &None),
        ("gone OR null", &null),
        ("gone AND false", &no),
        ("gone OR n", &yes),
        ("1 NOT IN [2, null]", &null),
        ("null IN []", &no),
        ("[1, null] = [1, null]", &null),
        ("[1, null] = [2, null]", &no),
        ("[1, null] < [2, null]", &yes),
        ("n BETWEEN 9 AND null", &null),
        ("n NOT BETWEEN 1 AND 4", &yes),
        ("s LIKE 'S%a_e'", &yes),
        ("s LIKE 's%'", &no),
        (r"'50%' LIKE '50\\%' AND '500' NOT LIKE '50\\%'", &yes),
        ("n LIKE '5'", &null),
        ("EVERY e IN empty SATISFIES false END", &yes),
        ("ANY AND EVERY e IN empty SATISFIES true END", &no),
        ("ANY e IN n SATISFIES true END", &null),
        ("ANY k IN kids SATISFIES k.age > n END", &yes),
        ("ARRAY_CONTAINS(tags, 'b') AND ARRAY_LENGTH(tags) = $n", &yes),
        ("UPPER(s)", &Some(json!("STRAßE"))),
        ("tags[-1]", &Some(json!("b"))),
        ("tags[2]", &None),
        ("t.`a.b`", &Some(json!(1))),
        ("long", &Some(json!(7))),
        (r#"at > {"$date": {"$numberLong": "5"}}"#, &yes),
        ("at > '2100-01-01T00:00:00Z'", &no),
        ("at = '2020-01-01T01:00:00+01:00' AND at IN ['2020-01-01T00:00:00.000Z']", &yes),
        ("at BETWEEN '2019-12-31T00:00:00Z' AND '2020-01-02T00:00:00Z'", &yes),
        (r#"'2021-01-01T00:00:00Z' > at"#, &yes),
        ("at > '2019-01-01'", &null),
        ("NOT (at < 5)", &null),
        ("at != 5", &yes),
        (r#"at > {"$oid": "000000000000000000000001"}"#, &null),
        ("at.`$date`", &None),
        ("$1 = 'it''s' AND META(t).id = _id", &yes),
    ] {
        assert_eq!(
            select(&format!("{expression} AS r")).get("r"),
            expected.as_ref(),
            "{expression}"
        );
    }
}

#[test]
fn results_are_named_as_couchbase_names_them() {
    let expected = json!({"n": 5, "$1": "a", "id": "k", "$2": 2, "age": 17});
    assert_eq!(select("t.n, tags[0], META().id, ARRAY_LENGTH(tags), kids[1].*, gone"), expected);
    assert_eq!(select("*")["t"]["n"], 5);
}

#[test]
fn what_is_not_supported_is_refused_by_name_and_place() {
    let deep = format!("SELECT {}1{} FROM t", "(".repeat(100), ")".repeat(100));
    for (statement, expected) in [
        ("SELECT a FROM t GROUP BY a", "column 17: GROUP BY is not supported"),
        ("SELECT a\nFROM t JOIN u", "line 2, column 8: JOIN is not supported"),
        ("SELECT DISTINCT a FROM t", "column 8: DISTINCT is not supported"),
        ("SELECT SUM(a) FROM t", "column 8: the function SUM is not supported"),
        ("SELECT a + 1 FROM t", "column 10: arithmetic (+)"),
        ("SELECT a, COUNT(*) FROM t", "needs GROUP BY"),
        ("SELECT META().cas FROM t", "only META().id"),
        ("SELECT a FROM t WHERE a IN (1, 2)", "column 28: IN takes an array"),
        ("SELECT a FROM t WHERE a = 'x", "column 27: this ' is never closed"),
        ("SELECT a FROM t WHERE a = “x”", "typographic quote"),
        ("SELECT order FROM t", "write `order` in backticks"),
        ("SELECT a, b.a FROM t", "two results are named `a`"),
        ("SELECT a FROM t WHERE a = $2", "parameter $2"),
        ("DELETE FROM t", "column 1: DELETE is not supported"),
        (&deep, "nested deeper than the limit of 64"),
    ] {
        let message = bound(statement).unwrap_err().to_string();
        assert!(message.contains(expected), "{statement}: {message}");
    }
}

#[test]
fn a_short_statement_cannot_ask_for_endless_work() {
    let nested = |level: &str, core: &str, end: &str, times| {
        format!("SELECT a FROM t WHERE {}{core}{}", level.repeat(times), end.repeat(times))
    };
    let body = Body::split(json!({ "a": "x".repeat(1 << 20) })).unwrap().1;
    let document = Document { key: "k".into(), revision: Revision(1), body };
    for statement in [
        nested("ANY v IN [0, 1, 2, 3, 4, 5, 6, 7, 8, 9] SATISFIES ", "a != a", " END", 20),
        nested("ANY v IN [0, 1, 2, 3, 4, 5, 6, 7, 8, 9] SATISFIES ", "a LIKE '%x_y%'", " END", 2),
        nested("ANY v IN [0, 1, 2, 3, 4, 5, 6, 7, 8, 9] SATISFIES ", "LOWER(a) = ''", " END", 2),
        nested("ANY a IN [[a, a, a, a]] SATISFIES ", "FALSE", " END", 20),
    ] {
        let filter = bound(&statement).unwrap().filter.unwrap();
        let verdict = Row::new(&document).unwrap().satisfies(&!filter);
        assert!(verdict.unwrap_err().to_string().contains("16 million steps"));
    }

    let steps = nested("(", "a", &format!("){}", ".b".repeat(20)), 20);
    assert!(bound(&steps).unwrap_err().to_string().contains("nested deeper"));
    let repeats: Query =
        nested("", &format!("a IN [{}1]", "$1, ".repeat(999)), "", 0).parse().unwrap();
    let refusal = repeats.bind(&Parameters::positional(["x".repeat(1 << 20)])).unwrap_err();
    assert!(refusal.to_string().contains("counted at each use"));
}

#[test]
fn the_builder_and_the_parser_make_the_same_query() {
    let built = Query::from("beers".parse::<crate::CollectionName>().unwrap())
        .select([("name", field("name"))])
        .filter(field("brewery.city").eq("Ghent").and(!field("abv").between(1, 4.5)))
        .order_by(field("abv").desc())
        .limit(3);
    let text = "SELECT name FROM default:beers b WHERE b.brewery.city = 'Ghent' \
        AND abv NOT BETWEEN 1 AND 4.5 ORDER BY abv DESC LIMIT 3;";
    assert_eq!(built, bound(text).unwrap());
}

#[test]
fn only_what_ranges_cannot_say_is_left_to_the_evaluator() {
    let residual = |condition: &str| {
        let query = bound(&format!("SELECT a FROM t WHERE {condition}")).unwrap();
        Pushdown::of(&query.filter.unwrap()).residual.map(|expr| expr.to_string())
    };
    assert_eq!(residual("a = 1 AND NOT (b < 2 OR c IS NULL) AND ARRAY_CONTAINS(d, 1)"), None);
    assert_eq!(residual("a = 1 AND LOWER(b) = 'x'").unwrap(), r#"LOWER(b) = "x""#);
    assert!(residual("ANY k IN kids SATISFIES k.a = 1 AND k.b = 2 END").is_some());
}

fn token_soup() -> impl Strategy<Value = String> {
    let words = "SELECT FROM WHERE ORDER BY LIMIT OFFSET AND OR NOT IN IS NULL LIKE BETWEEN ANY \
        EVERY SATISFIES END AS META LOWER COUNT a t `b` 'c' \"é\" 1 1e999 $1 ( ) [ ] { } , . : * - \
        = < ; ' ` \\ /* --";
    let word = prop::sample::select(words.split(' ').collect::<Vec<_>>());
    prop::collection::vec(word, 0..12).prop_map(|words| words.join(" "))
}

proptest! {
    #![proptest_config(Config {
        cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn the_parser_never_panics(soup in token_soup(), noise in ".{0,24}") {
        let starts = ["", "SELECT ", "SELECT a FROM ", "SELECT a FROM t WHERE "];
        for statement in starts.iter().flat_map(|s| [format!("{s}{soup}"), format!("{s}{noise}")]) {
            if let Err(error) = bound(&statement) {
                prop_assert!(error.to_string().starts_with("query"), "{error}");
            }
        }
    }
}
