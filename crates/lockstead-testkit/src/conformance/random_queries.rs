//! Random documents and queries: a store, with and without indexes, must answer as a plain filter
//! and sort with the reference evaluator does.

use lockstead::{
    Body, Key, StoredDocument, Value, json,
    query::{Expr, Parameters, Query},
};
use lockstead_core::{Revision, query::Row, value};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::{Cases, import};
use crate::{named_async, world::World};

pub(super) const CASES: Cases = named_async![
    random_queries_over_mixed_values_match_the_evaluator,
    random_queries_over_tidy_values_match_the_evaluator,
];

const MANIFEST: &str = "[services.shop.collections]
plain = {}
indexed.indexes = [
  { name = 'a', fields = ['a'] },
  { name = 'b_c', fields = ['b', 'c'] },
  { name = 'nested', fields = ['o.x'] },
  { name = 'c_tags', fields = ['c', 'tags[]'] },
  { name = 'tags', fields = ['tags[]'] },
  { name = 'kids', fields = ['kids[].x'] },
]";

async fn random_queries_over_mixed_values_match_the_evaluator(world: &World) {
    compare(world, Generator { rng: StdRng::seed_from_u64(seed()), is_tidy: false }).await;
}

/// Without odd values in sorted fields, stores take their short cuts.
async fn random_queries_over_tidy_values_match_the_evaluator(world: &World) {
    compare(world, Generator { rng: StdRng::seed_from_u64(seed()), is_tidy: true }).await;
}

fn seed() -> u64 {
    std::env::var("LOCKSTEAD_SEED").map_or(1, |seed| seed.parse().unwrap())
}

async fn compare(world: &World, mut generator: Generator) {
    let client = world.declaring(MANIFEST).await;
    let mut documents = generator.documents();
    for name in ["plain", "indexed"] {
        import(
            &client.collection(name),
            documents.iter().map(StoredDocument::to_line).collect::<Result<String, _>>().unwrap(),
        )
        .await
        .unwrap();
    }
    // Overwrites and deletions, so that stale index entries would show.
    for (document, other) in documents.iter_mut().zip(generator.documents()).step_by(5) {
        document.body = other.body;
        for name in ["plain", "indexed"] {
            client
                .collection(name)
                .upsert(&document.key, document.body.json().unwrap())
                .await
                .unwrap();
        }
    }
    for document in documents.drain(..4) {
        for name in ["plain", "indexed"] {
            assert!(client.collection(name).delete(&document.key).await.unwrap());
        }
    }

    let mut informative = 0;
    for _ in 0..300 {
        let clauses = generator.clauses();
        let offset = generator.rng.random_range(0..3);
        let limit = generator.rng.random_range(1..12);
        let statement = |name: &str| format!("SELECT META().id FROM {name} {clauses}");
        let expected = reference(&statement("plain"), &documents);
        informative += usize::from(!expected.is_empty() && expected.len() < documents.len());
        for name in ["plain", "indexed"] {
            let select = |tail: &str| {
                client.service.query(&(statement(name) + tail), &Parameters::new()).unwrap()
            };
            let context = format!("seed {}: {}", seed(), statement(name));
            assert_eq!(select("").all().await.unwrap(), expected, "{context}");
            assert_eq!(select("").count().await.unwrap(), expected.len() as u64, "{context}");
            let window: Vec<_> = expected.iter().skip(offset).take(limit).cloned().collect();
            assert_eq!(
                select(&format!(" LIMIT {limit} OFFSET {offset}")).all().await.unwrap(),
                window,
                "{context} ({offset}, {limit})"
            );

            let mut paged = Vec::new();
            let mut cursor = None;
            while paged.len() < expected.len().min(3 * limit) {
                let page = select("").page(limit, cursor.as_deref()).await.unwrap();
                paged.extend(page.rows);
                assert_eq!(
                    page.next.is_some(),
                    paged.len() < expected.len(),
                    "{context} (pages of {limit})"
                );
                cursor = page.next;
            }
            assert_eq!(paged, expected[..paged.len()], "{context} (pages of {limit})");
        }
    }
    assert!(informative > 100, "only {informative} queries kept some documents and not others");
}

fn reference(statement: &str, documents: &[StoredDocument]) -> Vec<Value> {
    let query = statement.parse::<Query>().unwrap().bind(&Parameters::new()).unwrap();
    let row = |document| Row::new(document).unwrap();
    let mut kept: Vec<_> = documents
        .iter()
        .filter(|d| query.filter.as_ref().is_none_or(|f| row(*d).satisfies(f).unwrap()))
        .collect();
    kept.sort_by(|a, b| {
        let directed = |order: std::cmp::Ordering, descending| {
            if descending { order.reverse() } else { order }
        };
        let pairs = row(a)
            .sort_values(&query.order)
            .unwrap()
            .into_iter()
            .zip(row(b).sort_values(&query.order).unwrap());
        let by_terms = query.order.iter().zip(pairs).map(|(term, pair)| {
            let order = match pair {
                _ if term.expr == Expr::Key => a.key.cmp(&b.key),
                (Some(x), Some(y)) => value::compare(&x, &y),
                (x, y) => x.is_some().cmp(&y.is_some()),
            };
            directed(order, term.descending)
        });
        let by_key = directed(a.key.cmp(&b.key), query.descending_keys());
        by_terms.chain([by_key]).find(|order| order.is_ne()).unwrap_or(by_key)
    });
    kept.into_iter().map(|document| row(document).project(&query.projection).unwrap()).collect()
}

struct Generator {
    rng: StdRng,
    is_tidy: bool,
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

    fn documents(&mut self) -> Vec<StoredDocument> {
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

    fn clauses(&mut self) -> String {
        let filter = match self.rng.random_range(0..10) {
            0 => String::new(),
            1 | 2 => format!("WHERE {} = {}", self.pick(&["b", "c"]), self.scalar()),
            3 => format!("WHERE b IN {} AND {}", self.array(Self::scalar), self.test("c")),
            _ => format!("WHERE {}", self.condition(2)),
        };
        let terms: Vec<_> = (0..self.rng.random_range(0..3))
            .map(|_| format!("{}{}", self.path(), self.pick(&["", " DESC"])))
            .collect();
        if terms.is_empty() { filter } else { format!("{filter} ORDER BY {}", terms.join(", ")) }
    }
}
