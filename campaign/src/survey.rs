//! Setting the store up, and reading what it holds once the faults are over.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use futures_util::TryStreamExt;
use lockstead::{
    Collection, Error, Service, Value, json,
    query::{Selection, field},
    schema::{CollectionSpec, Resource, State},
    workflow::{Graph, Missed, Overlap, RunState, Schedule, Task},
};

use crate::{
    client::{ACCOUNTS, OPENING_BALANCE},
    fleet::CLIENTS,
    reads::TALLIES,
};

/// How long all runs together get to end, on a healthy store.
const TIMEOUT: Duration = Duration::from_secs(150);

/// The campaign's schedule, and its one task, which must never start twice.
pub const SCHEDULE: &str = "tick";
pub const TICK_MILLIS: u64 = 20_000;

#[derive(Default)]
pub struct Survey {
    pub total_balance: i64,
    pub writes: BTreeSet<String>,
    /// The grants whose mark is set.
    pub marks: BTreeSet<String>,
    /// The results of each run that ended as it should: in success, or with a parked task.
    pub runs: BTreeMap<String, BTreeMap<String, Value>>,
    /// The tick of each run that the schedule started, in milliseconds.
    pub ticks: Vec<u64>,
    /// The collections that have an index.
    pub indexed: BTreeSet<String>,
}

pub async fn prepare(service: &Service) -> Result<()> {
    for name in ["writes", "marks", "latest"] {
        service.declare(CollectionSpec::new(name.parse()?)).await?;
    }
    for account in 0..ACCOUNTS {
        service
            .collection("accounts")?
            .insert(account.to_string(), json!({ "balance": OPENING_BALANCE }))
            .await?;
    }
    let mut tallies = CollectionSpec::new(TALLIES.parse()?).index("by_n", &["n"])?;
    tallies.public = vec!["host".parse()?, "n".parse()?];
    let tallies = service.declare(tallies).await?;
    for host in (0..CLIENTS).map(|host| host.to_string()) {
        tallies.insert(&host, json!({ "host": host, "n": 0 })).await?;
    }
    // Every tick must then have its run, whatever the outages.
    let graph = Graph::new([Task::new(SCHEDULE, "t").with(|task| task.idempotent = false)]);
    let schedule = Schedule::new("*/20 * * * * *", graph)
        .with(|schedule| (schedule.missed, schedule.overlap) = (Missed::All, Overlap::Allow));
    Ok(service.workflows().schedule(SCHEDULE).declare(&schedule).await?)
}

async fn balance(accounts: &Collection, account: i64) -> lockstead::Result<i64> {
    let found = accounts
        .get(account.to_string())
        .await?
        .and_then(|found| found.body.json().ok()?["balance"].as_i64());
    found.ok_or_else(|| Error::incompatible(format!("account {account} is gone")))
}

async fn keys(selection: Selection) -> lockstead::Result<BTreeSet<String>> {
    let documents = selection.documents().await?;
    documents.map_ok(|found| found.key.as_str().unwrap_or_default().to_owned()).try_collect().await
}

pub async fn take(service: &Service) -> Result<Survey> {
    let mut survey = Survey::default();
    let writes = service.collection("writes")?;
    let workflows = service.workflows();
    for account in 0..ACCOUNTS {
        survey.total_balance += balance(&service.collection("accounts")?, account).await?;
    }
    survey.writes = keys(writes.select(writes.query())?).await?;
    survey.marks = keys(service.collection("marks")?.find(field("is_set").eq(true))?).await?;

    workflows.schedule(SCHEDULE).pause().await?;
    let mut runs = workflows.list(None);
    let give_up_at = tokio::time::Instant::now() + TIMEOUT;
    while let Some(mut status) = runs.try_next().await? {
        let run = workflows.run(&status.id);
        if status.state == RunState::Running
            && let Ok(ended) = tokio::time::timeout_at(give_up_at, run.wait()).await
        {
            status = ended?;
        }
        if status.state != RunState::Damaged {
            survey.ticks.extend(status.scheduled_for_ms);
        }
        if matches!(status.state, RunState::Succeeded | RunState::Parked) {
            survey.runs.insert(status.id, run.results().await?);
        }
    }
    for item in service
        .status()
        .await?
        .into_iter()
        .filter(|item| matches!(item.state, State::Ready | State::Undeclared))
    {
        if let Resource::Index { collection, .. } = item.resource {
            survey.indexed.insert(collection.to_string());
        }
    }
    Ok(survey)
}
