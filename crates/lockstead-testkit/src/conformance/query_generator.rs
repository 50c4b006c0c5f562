//! Random documents and statements.

use lockstead::{Body, Key, Revision, StoredDocument, Value, json};
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};

pub(super) struct Generator {
    pub rng: StdRng,
    pub is_tidy: bool,
}

impl Generator {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.rng).unwrap().clone()
    }

    fn scalar(&mut self) -> Value {
        let common = json!([-1, 0, 1, 1.0, 2, 2.5, "", "a", "ab", "b", "B"]);
        let regular = json!([
            {"$numberLong": "2"}, 9_007_199_254_740_993_i64, 9_007_199_254_740_992.0, -0.0, "é", "a\0",
            {"$numberDecimal": "2.5"}, {"$numberDecimal": "0.1"}, 0.1, {"$numberDouble": "NaN"},
            {"$numberDouble": "-Infinity"}, {"$symbol": "a"}, {"$oid": "000000000000000000000001"},
            {"$date": "2020-01-01T00:00:00Z"}, {"$date": {"$numberLong": "-1"}},
            {"$binary": {"base64": "AQ==", "subType": "00"}}, {"$timestamp": {"t": 1, "i": 1}},
            "2020-01-01T00:00:00Z", "2019-12-31T19:00:00-05:00", "2020-01-02T09:00:00+23:00", "2020-01-01",
            {"$date": "2020-01-01T00:00:00Z"}, {"$date": "2020-01-01T11:00:00Z"}, {"$date": "2031-01-01T00:00:00Z"},
            {"$oid": "000000000000000000000000"}, {"$binary": {"base64": "", "subType": "00"}},
        ]);
        let odd = json!([null, null, true, false, {"$minKey": 1}, {"$regularExpression": {"pattern": "a", "options": ""}}]);
        let pool = match self.rng.random_range(0..10) {
            0..2 if !self.is_tidy => odd,
            2..4 => regular,
            _ => common,
        };
        self.pick(pool.as_array().unwrap())
    }

    fn array(&mut self, element: fn(&mut Self) -> Value) -> Value {
        (0..self.rng.random_range(0..4)).map(|_| element(self)).collect()
    }

    fn object(&mut self) -> Value {
        let names = self.pick(&[&["x"][..], &["x"], &["x", "y"], &["y"], &[]]);
        names.iter().map(|name| (*name, self.value())).collect()
    }

    fn value(&mut self) -> Value {
        match self.rng.random_range(0..10) {
            0 if !self.is_tidy => self.array(Self::value),
            1 if !self.is_tidy => self.object(),
            _ => self.scalar(),
        }
    }

    fn key(&mut self, n: usize) -> Value {
        match n % 12 {
            0 => json!(n),
            1 => json!({ "$oid": format!("{n:024x}") }),
            2 if n == 26 => Value::Null,
            2 if n == 14 => json!(true),
            2 => json!({ self.pick(&["p", "q"]): self.pick(&[json!(1), json!("a")]), "n": n }),
            _ => json!(format!("{}{n}", self.pick(&["a", "b"]))),
        }
    }

    pub(super) fn documents(&mut self) -> Vec<StoredDocument> {
        let document = |n| {
            // `c` is never an array: MongoDB refuses a document with two in one index.
            let mut body = json!({
                "a": self.value(),
                "b": self.value(),
                "c": self.scalar(),
                "o": if self.is_tidy || self.rng.random_bool(0.8) { self.object() } else { self.array(Self::object) },
                "tags": if self.rng.random_bool(0.8) { self.array(Self::value) } else { self.scalar() },
                "kids": self.array(|g| if g.rng.random_bool(0.8) { g.object() } else { g.value() }),
            });
            body.as_object_mut().unwrap().retain(|_, _| self.rng.random_bool(0.88));
            StoredDocument {
                key: Key::new(self.key(n)).unwrap(),
                revision: Revision(0),
                body: Body::split(body).unwrap().1,
            }
        };
        (0..90).map(document).collect()
    }

    fn path(&mut self) -> &'static str {
        self.pick(&[
            "a",
            "a",
            "b",
            "b",
            "c",
            "c",
            "o.x",
            "o.x",
            "a.x",
            "META().id",
            "tags[0]",
            "LOWER(b)",
            "c + 1",
        ])
    }

    fn test(&mut self, subject: &str) -> String {
        let not = self.pick(&["", "", "NOT "]);
        match self.rng.random_range(0..12) {
            0..3 => format!("{subject} = {}", self.value()),
            3..6 => {
                format!("{subject} {} {}", self.pick(&["!=", "<", "<=", ">", ">="]), self.value())
            }
            6 => format!("{} {} {subject}", self.scalar(), self.pick(&["<", ">="])),
            7 => format!("{subject} {not}BETWEEN {} AND {}", self.scalar(), self.scalar()),
            8 => format!("{subject} {not}IN {}", self.array(Self::scalar)),
            9 => format!("{subject} {not}LIKE '{}'", self.pick(&["a%", "%b", "_", "a", "b1%"])),
            _ => format!("{subject} IS {not}{}", self.pick(&["NULL", "MISSING", "VALUED"])),
        }
    }

    fn condition(&mut self, depth: u32) -> String {
        match self.rng.random_range(0..12) {
            0..3 if depth > 0 => {
                format!("({} AND {})", self.condition(depth - 1), self.condition(depth - 1))
            }
            3..5 if depth > 0 => {
                format!("({} OR {})", self.condition(depth - 1), self.condition(depth - 1))
            }
            5 if depth > 0 => format!("NOT ({})", self.condition(depth - 1)),
            6 | 7 => {
                let quantifier = self.pick(&["ANY", "ANY", "ANY", "EVERY", "ANY AND EVERY"]);
                let (array, element) =
                    self.pick(&[("tags", "e"), ("tags", "e"), ("kids", "e.x"), ("o.x", "e")]);
                let mut test = self.test(element);
                if self.rng.random_bool(0.3) {
                    test = format!("{test} {} {}", self.pick(&["AND", "OR"]), {
                        let other = self.pick(&[element, element, "a"]);
                        self.test(other)
                    });
                }
                format!("{quantifier} e IN {array} SATISFIES {test} END")
            }
            8 => format!("ARRAY_CONTAINS(tags, {})", self.scalar()),
            _ => {
                let path = self.path();
                self.test(path)
            }
        }
    }

    fn filter(&mut self) -> String {
        match self.rng.random_range(0..10) {
            0 => String::new(),
            1 | 2 => format!("WHERE {} = {}", self.pick(&["b", "c"]), self.scalar()),
            3 => format!("WHERE b IN {} AND {}", self.array(Self::scalar), self.test("c")),
            _ => format!("WHERE {}", self.condition(2)),
        }
    }

    /// A value that is worked out from a document.
    fn computed(&mut self) -> String {
        let path = self.pick(&["a", "b", "c", "o.x"]);
        let form = self.pick(&[
            "@",
            "@",
            "@",
            "@",
            "@ + c",
            "@ * 2 - 1",
            "- @ / 2",
            "@ || 'b'",
            "TYPE(@)",
            "IFMISSINGORNULL(@, c)",
            "CASE WHEN @ > 1 THEN c ELSE 0 END",
            "GREATEST(@, 1)",
            "ROUND(@)",
            "1 WITHIN @",
            "tags[0:1]",
            "ARRAY k.x FOR k IN kids WHEN k.x != @ END",
            "FIRST t FOR t IN tags WHEN IS_NUMBER(t) END",
        ]);
        form.replace('@', path)
    }

    /// A query that groups, unnests or has `DISTINCT`, with `#` for its collection.
    pub(super) fn reduction(&mut self) -> String {
        let filter = if self.rng.random_bool(0.5) { self.filter() } else { String::new() };
        let [first, second] = [self.computed(), self.computed()];
        let function = self.pick(&["COUNT", "SUM", "AVG", "MIN", "MAX", "ARRAY_AGG"]);
        let aggregate = format!("{function}({}{second})", self.pick(&["", "", "DISTINCT "]));
        let order = self.pick(&["", "ORDER BY v", "ORDER BY v DESC"]);
        match self.rng.random_range(0..8) {
            0 => format!("SELECT {aggregate} AS v, COUNT(*) FROM # {filter}"),
            1 => format!("SELECT DISTINCT {first} AS v FROM # {filter} {order}"),
            2 => format!(
                "SELECT u AS v, c FROM # {}UNNEST tags u WHERE {} {order}",
                self.pick(&["", "LEFT "]),
                self.test("u")
            ),
            3 => format!(
                "SELECT u.x, {aggregate} AS v FROM # UNNEST kids u {filter} GROUP BY u.x {order}"
            ),
            4 => format!(
                "SELECT {aggregate} AS v FROM # {filter} GROUP BY c, {first} HAVING COUNT(*) > 1 {order}"
            ),
            _ => format!(
                "SELECT {first} AS g, {aggregate} AS v FROM # {filter} GROUP BY {first} {order}"
            ),
        }
    }

    /// An `UPDATE` or a `DELETE`, with `#` for its collection.
    pub(super) fn mutation(&mut self) -> String {
        let filter = self.filter();
        match self.rng.random_range(0..6) {
            0 => format!("DELETE FROM # WHERE c = {}", self.pick(&["2.5", "'ab'", "-1"])),
            1 => format!(
                "UPDATE # SET k.x = c FOR k IN kids WHEN {} END UNSET b {filter}",
                self.test("k.x")
            ),
            _ => format!(
                "UPDATE # SET {} = {} {filter}",
                self.pick(&["a", "b", "o.x", "tags[0]"]),
                self.computed()
            ),
        }
    }

    pub(super) fn clauses(&mut self) -> String {
        let filter = self.filter();
        let terms: Vec<_> = (0..self.rng.random_range(0..3))
            .map(|_| format!("{}{}", self.path(), self.pick(&["", " DESC"])))
            .collect();
        if terms.is_empty() { filter } else { format!("{filter} ORDER BY {}", terms.join(", ")) }
    }
}
