use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::{Value, json};

use super::*;
use crate::{Body, Document, MemoryAccount, Result, Revision};

fn bound(statement: &str) -> Result<Query> {
    bound_statement(statement)?.try_into()
}

fn bound_statement(statement: &str) -> Result<Statement> {
    statement.parse::<Statement>()?.bind(&Parameters::positional(["it's"]).with("n", 2))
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
fn computed_values_follow_sqlpp() {
    for (expression, expected) in [
        ("1 + 2 * n - 6 / 4", "9.5"),
        (
            "[6 / 3, 7 % -4, 1 / 0, 2 ^ 3, - n, 2.5 * 2, n + 'a', long + 1]",
            "[2,3,null,8,-5,5.0,null,8]",
        ),
        ("9223372036854775807 + 1", "9.223372036854776e+18"),
        (r#"{"$numberDecimal": "0.10"} * 3 + 0.2"#, r#"{"$numberDecimal":"0.50"}"#),
        (r#"ROUND({"$numberDecimal": "2.665"}, 2)"#, r#"{"$numberDecimal":"2.66"}"#),
        ("[ROUND(1250, -2), CEIL(-0.5), TRUNC(1e300, 400)]", "[1200,0,1e+300]"),
        ("SQRT(-1)", r#""NaN""#),
        ("n + gone", ""),
        ("s || '!' || 1", "null"),
        ("CASE n WHEN 4 THEN 'a' WHEN 5.0 THEN 'b' END", r#""b""#),
        ("CASE WHEN gone THEN 1 END", "null"),
        ("[tags[1:], tags[:-1], tags[0:0], n[0:1]]", r#"[["b"],["a"],[],null]"#),
        ("tags[0:3]", ""),
        ("{s || 'n': n, gone: 1, 'x': gone, t.n}", r#"{"Straßen":5,"n":5}"#),
        ("{n: 1}", "null"),
        ("{'$date': MILLIS_TO_UTC(n * 100)} > at", "false"),
        ("t.['a' || '.b']", "1"),
        (
            "[17 WITHIN kids, 18 NOT WITHIN kids, 1 WITHIN n, EXISTS empty]",
            "[true,true,null,false]",
        ),
        ("[n IN (4, 5), n IN (5), 'a' IN (t.tags)]", "[true,true,true]"),
        ("ANY v WITHIN kids SATISFIES v = 3 END", "true"),
        ("ARRAY [i, a, k.age] FOR i:a IN tags, k IN kids WHEN i > 0 END", r#"[[1,"b",17]]"#),
        ("ARRAY k.gone FOR k IN kids END", "[]"),
        ("FIRST k FOR k IN empty END", ""),
        ("OBJECT UPPER(k): v + 1 FOR k:v IN kids[0] END", r#"{"AGE":4}"#),
        ("OBJECT v: 1 FOR v IN [n] END", "null"),
        ("[first, object, value, set, keys, index] = [1, 2, 3, 4, 5, 6]", "null"),
        (
            "[SUBSTR(s, 3, 2), SUBSTR(s, 7), SPLIT('a b', ''), REPLACE('ab', '', '-')]",
            r#"["a",null,["a"," ","b"],"-a-b-"]"#,
        ),
        (
            r"[REGEXP_LIKE('ab', 'a|b'), REGEXP_LIKE('é', '\\w'), REGEXP_CONTAINS(s, '(' || s)]",
            "[false,false,null]",
        ),
        (
            "[STR_TO_MILLIS(at), STR_TO_MILLIS('1970-01-01 01:00:00+01:00'), STR_TO_MILLIS('soon')]",
            "[1577836800000,0,null]",
        ),
    ] {
        let row = select(&format!("{expression} AS r"));
        assert_eq!(
            row.get("r").map(Value::to_string).unwrap_or_default(),
            expected,
            "{expression}"
        );
    }
}

#[test]
fn an_expression_reads_back_from_its_own_text() {
    let condition = "CASE a WHEN - (b + 1) * 2 THEN c[1:] || d.[e] END NOT WITHIN \
        OBJECT k: FIRST x FOR x WITHIN v END FOR k:v IN {f: g} WHEN EXISTS h END";
    let parse =
        |text: &str| Query::parse_condition("t".parse().unwrap(), text).unwrap().filter.unwrap();
    assert_eq!(parse(&parse(condition).to_string()), parse(condition));
}

fn document(key: &str, body: Value) -> Document {
    Document { key: key.into(), revision: Revision(1), body: Body::split(body).unwrap().1 }
}

#[test]
fn rows_are_unnested_grouped_and_made_distinct() {
    let documents = [
        document("a", json!({ "g": 1.0, "n": 2, "list": [3, 1] })),
        document("b", json!({ "g": 1, "n": 2, "list": [] })),
        document("c", json!({ "g": null, "n": "x", "list": 7 })),
        document("d", json!({ "n": null })),
    ];
    for (statement, expected) in [
        (
            "SELECT g, COUNT(*) c, COUNT(n) n, SUM(n) s FROM t GROUP BY g",
            r#"{"c":1,"n":0,"s":null} {"g":null,"c":1,"n":1,"s":null} {"g":1,"c":2,"n":2,"s":4}"#,
        ),
        (
            "SELECT RAW [AVG(n), MIN(n), MAX(n), SUM(DISTINCT n), COUNT(DISTINCT g)] FROM t",
            r#"[2,2,"x",2,1]"#,
        ),
        (
            "SELECT RAW [ARRAY_AGG(n), ARRAY_AGG(DISTINCT n), ARRAY_AGG(gone)] FROM t",
            r#"[[null,2,2,"x"],[null,2,"x"],null]"#,
        ),
        (
            "SELECT RAW k FROM t GROUP BY TYPE(n) AS k HAVING COUNT(*) = 1 ORDER BY 1 DESC",
            r#""string" "null""#,
        ),
        (
            "SELECT SUM(n) AS n FROM t GROUP BY g ORDER BY SUM(n) DESC, g",
            r#"{"n":4} {"n":null} {"n":null}"#,
        ),
        ("SELECT DISTINCT RAW n FROM t", r#"null 2 "x""#),
        ("SELECT RAW e FROM t UNNEST list e", "3 1"),
        ("SELECT RAW META().id FROM t LEFT UNNEST list e WHERE e IS MISSING", r#""b" "c" "d""#),
    ] {
        let plan = Reduction::of(&mut bound(statement).unwrap()).unwrap().unwrap();
        let mut reducer =
            Reducer::new(plan.into(), None, usize::MAX, MemoryAccount::default().empty());
        documents.iter().for_each(|one| reducer.add(one, 1, &Meter::default()).unwrap());
        reducer.finish(Meter::default).unwrap();
        let rows: Vec<_> = std::iter::from_fn(|| reducer.pop()).map(|row| row.json).collect();
        assert_eq!(rows.join(" "), expected, "{statement}");
    }
}

#[test]
fn assignments_read_the_document_as_it_was() {
    let before = document("k", json!({ "a": 1, "b": 2, "l": [{ "x": 1 }, { "x": 2, "m": [5] }] }));
    for (clauses, expected) in [
        ("SET a = b, b = a UNSET l", r#"{"a":2,"b":1}"#),
        ("SET o.x = 1, a.x = 1, l[2] = 1, l = MISSING", r#"{"a":1,"b":2}"#),
        (
            "SET o = IFMISSING(o, {}), o.x = 1, t.['a' || 'b'] = 3 UNSET l, a, b",
            r#"{"o":{"x":1},"ab":3}"#,
        ),
        (
            "SET e.x = i + 7 FOR i:e IN l WHEN e.x > a END UNSET a, b, e.m FOR e IN l END",
            r#"{"l":[{"x":1},{"x":8}]}"#,
        ),
        (
            "SET l[0] = 0, e.m[i] = v + e.x FOR e IN l FOR i:v IN e.m END UNSET a, b",
            r#"{"l":[0,{"x":2,"m":[7]}]}"#,
        ),
        (
            "SET l[0] = 0, e.m[i] = v + e.x FOR i:v IN e.m FOR e IN l END UNSET a, b",
            r#"{"l":[0,{"x":2,"m":[7]}]}"#,
        ),
        ("SET a = SQRT(-1) UNSET l, b", r#"{"a":{"$numberDouble":"NaN"}}"#),
    ] {
        let Statement::Mutation(mut update) =
            bound_statement(&format!("UPDATE t {clauses}")).unwrap()
        else {
            panic!()
        };
        let after = Row::new(&before).unwrap().assigned(update.action.assignments(), true).unwrap();
        assert_eq!(after.to_string(), expected, "{clauses}");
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
        ("SELECT a\nFROM t LEFT JOIN u", "line 2, column 13: a query reads one collection: JOIN"),
        (
            "SELECT a FROM t WHERE a IN (SELECT RAW b FROM u)",
            "column 29: subqueries are not supported",
        ),
        ("SELECT a FROM (SELECT 1) u", "subqueries are not supported"),
        ("SELECT a FROM t UNION SELECT a FROM u", "column 17: UNION is not supported"),
        (
            "SELECT LENGHT(a) FROM t",
            "column 8: the function LENGHT is not supported; did you mean `LENGTH`?",
        ),
        ("SELECT SUBSTR(a) FROM t", "write SUBSTR(text, start [, length])"),
        ("SELECT a.b, COUNT(*) FROM t", "a.b differs within a group"),
        ("SELECT a FROM t WHERE COUNT(*) > 1", "use HAVING"),
        ("SELECT SUM(MAX(a)) FROM t", "cannot stand in another aggregate"),
        ("SELECT META().expiration FROM t", "there are `id` and `cas`"),
        ("SELECT a", "has no FROM"),
        ("SELECT a FROM t USE KEYS k", "USE KEYS cannot read a document"),
        ("SELECT a FROM b.t", "bucket.scope.collection"),
        ("SELECT REGEXP_LIKE(a, 'a)(b') FROM t", "regular expression is not valid: unopened group"),
        ("SELECT NOW_STR('%Y')", "as an example"),
        ("SELECT a FROM t WHERE a = 'x", "column 27: this ' is never closed"),
        ("SELECT a FROM t WHERE a = “x”", "typographic quote"),
        ("SELECT order FROM t", "write `order` in backticks"),
        ("SELECT a, b.a FROM t", "two results are named `a`"),
        ("SELECT a FROM t WHERE a = $2", "parameter $2"),
        ("DELETE FROM t", "DELETE changes documents"),
        ("INSERT INTO t VALUES (1)", "INSERT is not supported; a statement is"),
        ("UPDATE t SET _id = 1", "key cannot be changed"),
        ("UPDATE t SET a = SUM(a)", "an aggregate cannot stand in UPDATE"),
        ("UPDATE t UNSET a[0]", "ARRAY_REMOVE"),
        ("UPDATE t WHERE a = 1", "expected SET or UNSET"),
        ("DELETE FROM t ORDER BY a", "take no ORDER"),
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
        nested(
            "ANY v IN [0, 1, 2, 3, 4, 5, 6, 7, 8, 9] SATISFIES ",
            "REGEXP_LIKE(a, 'x*y')",
            " END",
            2,
        ),
        nested("REPLACE(", "a", ", 'x', a)", 2),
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
    assert_eq!(residual("a > $n * 60 AND b = UPPER($1 || '!')"), None);
    assert_eq!(residual("a = 1 AND LOWER(b) = 'x'").unwrap(), r#"LOWER(b) = "x""#);
    assert!(residual("ANY k IN kids SATISFIES k.a = 1 AND k.b = 2 END").is_some());
}

fn token_soup() -> impl Strategy<Value = String> {
    let words = "SELECT FROM WHERE ORDER BY LIMIT OFFSET AND OR NOT IN IS NULL LIKE BETWEEN ANY \
        EVERY SATISFIES END AS META LOWER COUNT a t `b` 'c' \"é\" 1 1e999 $1 ( ) [ ] { } , . : * - \
        = < ; ' ` \\ /* -- + || CASE WHEN THEN ARRAY FIRST OBJECT FOR WITHIN UNNEST GROUP HAVING \
        DISTINCT RAW SUM USE KEYS SET UNSET RETURNING";
    let word = prop::sample::select(words.split(' ').collect::<Vec<_>>());
    prop::collection::vec(word, 0..12).prop_map(|words| words.join(" "))
}

proptest! {
    #![proptest_config(Config {
        cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn the_parser_never_panics(soup in token_soup(), noise in ".{0,24}") {
        let starts = ["", "SELECT ", "SELECT a FROM ", "SELECT a FROM t WHERE ", "UPDATE t SET "];
        for statement in starts.iter().flat_map(|s| [format!("{s}{soup}"), format!("{s}{noise}")]) {
            if let Err(error) = bound(&statement) {
                prop_assert!(error.to_string().starts_with("query"), "{error}");
            }
        }
    }
}
