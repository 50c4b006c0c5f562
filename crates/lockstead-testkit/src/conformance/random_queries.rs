//! Random documents and queries: a store, with and without indexes, must answer as a plain filter
//! and sort with the reference evaluator does.

use lockstead::{
    Body, MemoryAccount, StoredDocument, Value, json,
    query::{Action, Expr, Mutation, Parameters, Query},
    seam::Backend,
};
use lockstead_core::{
    query::{Meter, Reducer, Reduction, Row},
    value,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{Cases, export, import, query_generator::Generator};
use crate::{
    named_async,
    world::{Client, World},
};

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

    compare_reductions(&client, &mut generator, &documents).await;
    let mut informative = 0;
    for _ in 0..300 {
        let clauses = generator.clauses();
        let offset = [0, 1, 2, 25][generator.rng.random_range(0..4)];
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
    compare_mutations(&client, &mut generator, documents).await;
}

fn matching<'a>(filter: Option<&Expr>, documents: &'a [StoredDocument]) -> Vec<&'a StoredDocument> {
    let keeps =
        |one: &&StoredDocument| filter.is_none_or(|f| Row::new(one).unwrap().satisfies(f).unwrap());
    documents.iter().filter(keeps).collect()
}

/// A store may count documents together, and give them in any order. The reference takes them singly.
async fn compare_reductions(
    client: &Client,
    generator: &mut Generator,
    documents: &[StoredDocument],
) {
    let mut informative = 0;
    for _ in 0..100 {
        let template = generator.reduction();
        let mut query = template
            .replace('#', "plain")
            .parse::<Query>()
            .unwrap()
            .bind(&Parameters::new())
            .unwrap();
        let plan = Reduction::of(&mut query).unwrap().unwrap();
        let mut reducer =
            Reducer::new(plan.clone().into(), None, usize::MAX, MemoryAccount::default().empty());
        for document in matching(plan.document_filter.as_ref(), documents).into_iter().rev() {
            reducer.add(document, 1, &Meter::default()).unwrap();
        }
        reducer.finish(Meter::default).unwrap();
        let expected: Vec<Value> =
            std::iter::from_fn(|| reducer.pop()).map(|row| row.json.parse().unwrap()).collect();
        informative += usize::from(expected.len() > 1);
        for name in ["plain", "indexed"] {
            let statement = template.replace('#', name);
            let selection = client.service.query(&statement, &Parameters::new()).unwrap();
            let mut paged = Vec::new();
            let mut cursor = None;
            loop {
                let page = selection.page(1 + expected.len() / 2, cursor.as_deref()).await.unwrap();
                paged.extend(page.rows);
                let Some(next) = page.next else { break };
                cursor = Some(next);
            }
            for rows in [selection.all().await.unwrap(), paged] {
                // Inside an array or an object, a server may spell equal numbers either way.
                let is_equal = value::compare(&json!(rows), &json!(expected)).is_eq();
                assert!(
                    is_equal,
                    "seed {}: {statement}\n{}\n{}",
                    seed(),
                    json!(rows),
                    json!(expected)
                );
            }
        }
    }
    assert!(informative > 40, "only {informative} reductions had several rows");
}

async fn compare_mutations(
    client: &Client,
    generator: &mut Generator,
    mut documents: Vec<StoredDocument>,
) {
    let has_bson_types = client.faults.capabilities().has_bson_types;
    let mut changed = 0;
    for _ in 0..12 {
        let template = generator.mutation();
        let mutation = template
            .replace('#', "plain")
            .parse::<Mutation>()
            .unwrap()
            .bind(&Parameters::new())
            .unwrap();
        let matches = matching(mutation.query.filter.as_ref(), &documents);
        let keys: Vec<_> = matches.into_iter().map(|document| document.key.clone()).collect();
        documents.retain_mut(|document| match &mutation.action {
            _ if !keys.contains(&document.key) => true,
            Action::Delete => false,
            Action::Update(assignments) => {
                let fields =
                    Row::new(document).unwrap().assigned(assignments, has_bson_types).unwrap();
                document.body = Body::split(fields).unwrap().1;
                true
            }
        });
        for name in ["plain", "indexed"] {
            let mutator =
                client.service.mutate(&template.replace('#', name), &Parameters::new()).unwrap();
            let progress = mutator.run().await.unwrap();
            assert_eq!(progress.matched, keys.len() as u64, "seed {}: {template}", seed());
            changed += progress.changed;
        }
    }
    documents.sort_by(|a, b| a.key.cmp(&b.key));
    let expected: Vec<_> = documents.iter().map(|document| document.to_line().unwrap()).collect();
    for name in ["plain", "indexed"] {
        assert_eq!(export(&client.collection(name)).await, expected, "seed {}", seed());
    }
    assert!(changed > 50, "only {changed} documents changed");
}

fn reference(statement: &str, documents: &[StoredDocument]) -> Vec<Value> {
    let query = statement.parse::<Query>().unwrap().bind(&Parameters::new()).unwrap();
    let row = |document| Row::new(document).unwrap();
    let mut kept = matching(query.filter.as_ref(), documents);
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
