//! The `workflow` area: empty tasks against the store's own durable writes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use lockstead::{
    Service, Store, Value, json,
    lock::DEFAULT_LEASE,
    workflow::{Attempt, ClaimOptions, Graph, RunState, Task, Workflows},
};

use crate::{
    mongo::Site,
    options::Options,
    report::{Better, Report, Row},
    rounds::{WARM_UP, interleave, rate},
};

const WORKERS: usize = 16;
const TASKS: usize = 10;

/// Enough that the workers always find a task.
const RUNS_IN_FLIGHT: usize = 32;

fn task(place: usize) -> Task {
    Task::new(place.to_string(), "empty")
}

fn chain(tasks: usize) -> Graph {
    Graph::new(
        (0..tasks).map(|place| task(place).after(place.checked_sub(1).map(|p| p.to_string()))),
    )
}

/// One task, then all but one side by side, then the last.
fn fan(tasks: usize) -> Graph {
    let middle = (1..tasks - 1).map(|place| task(place).after(["0"]));
    let last = task(tasks - 1).after((1..tasks - 1).map(|place| place.to_string()));
    Graph::new([task(0)].into_iter().chain(middle).chain([last]))
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    for kind in Site::KINDS {
        let site = Site::new(kind).await?;
        let length = options.run_length(3);
        for (suffix, graph, target) in [("", chain(TASKS), Some(0.35)), (".fan", fan(TASKS), None)]
        {
            let case = format!("workflow.{kind}{suffix}");
            if options.wants(&case) {
                let sides = [Some(&graph), None];
                let measure = async |side: &Option<&Graph>| match side {
                    Some(graph) => tasks_a_second(&site, graph, RUNS_IN_FLIGHT, length).await,
                    None => writes_a_second(&site, length).await,
                };
                let rates =
                    interleave(&sides[..if options.ours { 1 } else { 2 }], options.rounds, measure)
                        .await?;
                report.add(Row::new(case, "tasks/s", target, &rates))?;
            }
        }
        let case = format!("workflow.{kind}.large_run");
        if options.wants(&case) {
            let measure = async |graph: &Graph| {
                tasks_a_second(&site, graph, 1, Duration::from_millis(500)).await
            };
            let rates = interleave(&[chain(1000), chain(TASKS)], options.rounds, measure).await?;
            report.add(Row::new(case, "tasks/s", Some(0.7), &rates))?;
        }
        let case = format!("workflow.{kind}.idle");
        if kind == "mongodb" && options.wants(&case) {
            let measure =
                async |waiting: &usize| idle_bytes_a_second(*waiting, options.run_length(5)).await;
            let bytes = interleave(&[96, 0], options.rounds, measure).await?;
            report.add(Row {
                better: Better::Lower,
                ..Row::new(case, "bytes/s", Some(0.5), &bytes)
            })?;
        }
        let case = format!("workflow.{kind}.history");
        if options.wants(&case) {
            let sites = [with_history(kind, 100_000).await?, with_history(kind, 100).await?];
            let times = interleave(&sites, options.rounds, claim_micros).await?;
            report
                .add(Row { better: Better::Lower, ..Row::new(case, "µs/claim", None, &times) })?;
        }
    }
    Ok(())
}

async fn open(site: &Site) -> Result<(Store, Service)> {
    let store = Store::open(&site.url).await?;
    let service = store.service("bench")?;
    Ok((store, service))
}

/// Submitting, waiting and archiving are all inside the time.
async fn tasks_a_second(
    site: &Site,
    graph: &Graph,
    in_flight: usize,
    length: Duration,
) -> Result<f64> {
    let (store, service) = open(site).await?;
    let empty = async |_: Attempt, _: Value| Ok(());
    let worker = tokio::spawn(service.workflows().worker().handle("empty", WORKERS, empty).run());
    let one_run = async |(workflows, graph): (Workflows, Graph)| {
        let ended = workflows.submit(&graph).await?.wait().await?;
        ensure!(
            ended.state == RunState::Succeeded && ended.tasks.iter().all(|task| task.attempts == 1)
        );
        Ok((workflows, graph))
    };
    rate(vec![(service.workflows(), chain(TASKS)); in_flight], WARM_UP, one_run).await?;
    let runs = rate(vec![(service.workflows(), graph.clone()); in_flight], length, one_run).await?;
    store.shutdown().await?;
    worker.await??;
    Ok(runs * graph.tasks.len() as f64)
}

async fn writes_a_second(site: &Site, length: Duration) -> Result<f64> {
    let (store, service) = open(site).await?;
    let writers = vec![service.collection("writes")?; WORKERS];
    let write = async |collection: lockstead::Collection| {
        collection.insert(lockstead::ObjectId::new(), json!({})).await?;
        Ok(collection)
    };
    rate(writers.clone(), WARM_UP, write).await?;
    let writes = rate(writers, length, write).await?;
    store.shutdown().await?;
    Ok(writes)
}

/// What MongoDB sends to ten idle workers, beside runs that wait for workers of another type.
async fn idle_bytes_a_second(waiting: usize, length: Duration) -> Result<f64> {
    let site = Site::new("mongodb").await?;
    let (submitter, service) = open(&site).await?;
    for _ in 0..waiting {
        service.workflows().submit(&chain(1000)).await?;
    }
    submitter.shutdown().await?;
    let mut stores = Vec::new();
    for _ in 0..10 {
        let (store, service) = open(&site).await?;
        let other = async |_: Attempt, _: Value| Ok(());
        tokio::spawn(service.workflows().worker().handle("other", 4, other).run());
        stores.push(store);
    }
    let client = crate::mongo::bare_client(&site.url).await?;
    let sent = async || {
        let status = client
            .database("admin")
            .run_command(bson::doc! { "serverStatus": 1, "none": 1, "network": 1 })
            .await?;
        // Its own reply counts towards the next figure.
        let own = status.to_vec()?.len() as i64;
        anyhow::Ok((status.get_document("network")?.get_i64("bytesOut")?, own))
    };
    tokio::time::sleep(Duration::from_secs(2)).await;
    let (before, own) = sent().await?;
    tokio::time::sleep(length).await;
    let (after, _) = sent().await?;
    for store in stores {
        store.shutdown().await?;
    }
    Ok((after - before - own) as f64 / length.as_secs_f64())
}

/// A store with this many finished runs: one that really ran, and copies of its records.
async fn with_history(kind: &str, runs: u32) -> Result<Site> {
    let site = Site::new(kind).await?;
    let (store, service) = open(&site).await?;
    service.workflows().submit_as("old", &chain(TASKS)).await?.cancel().await?;
    store.shutdown().await?;
    if kind == "embedded" {
        let copy = "WITH RECURSIVE n(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM n WHERE n + 1 < ?)
            INSERT INTO records SELECT namespace, key || n, version, value FROM records, n WHERE key LIKE 'workflow/%'";
        rusqlite::Connection::open(&site.url)?.execute(copy, [runs])?;
    } else {
        let client = crate::mongo::bare_client(&site.url).await?;
        let copy = [
            bson::doc! { "$match": { "_id": { "$regex": "^workflow/" } } },
            bson::doc! { "$set": { "n": { "$range": [1, runs] } } },
            bson::doc! { "$unwind": "$n" },
            bson::doc! { "$set": { "_id": { "$concat": ["$_id", { "$toString": "$n" }] }, "n": "$$REMOVE" } },
            bson::doc! { "$merge": { "into": "_lockstead", "whenMatched": "fail" } },
        ];
        client.database("bench").collection::<bson::Document>("_lockstead").aggregate(copy).await?;
        client.shutdown().await;
    }
    Ok(site)
}

/// A new process claims 200 tasks one by one. Its first scan is inside the time.
async fn claim_micros(site: &Site) -> Result<f64> {
    const CLAIMS: u32 = 200;
    let (submitter, service) = open(site).await?;
    let graph = chain(1);
    let workflows = service.workflows();
    let submissions = stream::iter(0..CLAIMS).map(|_| workflows.submit(&graph));
    submissions.buffer_unordered(WORKERS).try_for_each(async |_| Ok(())).await?;
    submitter.shutdown().await?;

    let (store, service) = open(site).await?;
    let claimant =
        ClaimOptions { kind: "empty".into(), name: "bench".into(), lease: DEFAULT_LEASE };
    let workflows = service.workflows();
    let mut attempts = Vec::new();
    let began = Instant::now();
    for _ in 0..CLAIMS {
        attempts
            .push(workflows.claim(&claimant, Duration::ZERO).await?.context("a task is missing")?);
    }
    let each = began.elapsed() / CLAIMS;
    for attempt in attempts {
        workflows.complete(attempt.fence(), Ok(Value::Null)).await?;
    }
    store.shutdown().await?;
    Ok(each.as_secs_f64() * 1e6)
}
