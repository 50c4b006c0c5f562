//! Provisioning a tenant with a workflow: a network, then a database and two machines, then DNS.
//! The database fails once and is retried, and billing must never be started twice.
//!
//! `cargo run --example provision`, with `LOCKSTEAD_STORE` set to use a store other than a scratch one.

use std::time::Duration;

use futures_util::TryStreamExt;
use lockstead::{
    Result, Store, Value, json,
    workflow::{Attempt, Failure, Graph, Task},
};
use serde::Deserialize;

#[derive(Deserialize)]
struct Resource {
    kind: String,
}

fn graph(tenant: &str) -> Graph {
    let create = |id: &str, kind: &str| Task::new(id, "create").input(json!({ "kind": kind }));
    Graph::new([
        create("network", "network"),
        create("database", "database").after(["network"]),
        create("web-1", "machine").after(["network"]),
        create("web-2", "machine").after(["network"]),
        Task::new("dns", "register").after(["database", "web-1", "web-2"]),
        create("billing", "subscription").after(["dns"]).with(|task| task.idempotent = false),
    ])
    .input(json!({ "tenant": tenant }))
}

async fn create(attempt: Attempt, Resource { kind }: Resource) -> Result<String, Failure> {
    attempt.progress(50, format!("waiting for the {kind}")).await?;
    tokio::time::sleep(Duration::from_millis(200)).await;
    if kind == "database" && attempt.attempt == 1 {
        return Err("the provider is busy".into());
    }
    // A real provider would take this key, and create one resource however often it is asked.
    Ok(format!("{kind}-{}", attempt.idempotency_key))
}

#[tokio::main]
async fn main() -> Result<()> {
    let store = Store::open(&std::env::var("LOCKSTEAD_STORE").unwrap_or("memory:".into())).await?;
    let platform = store.service("platform")?;
    let workflows = platform.workflows();
    let tenants = platform.collection("tenants")?;

    let register = move |attempt: Attempt, _: Value| {
        // The store refuses this write if the task has passed to another worker meanwhile.
        let tenants = tenants.fenced(&attempt);
        async move {
            let tenant = attempt.run_input["tenant"].as_str().ok_or("the run names no tenant")?;
            tenants.upsert(tenant, &attempt.results).await?;
            Ok(format!("{tenant}.example.com"))
        }
    };
    let worker = workflows.worker().handle("create", 4, create).handle("register", 1, register);
    let worker = tokio::spawn(worker.run());

    let run = workflows.submit_as("tenant-acme", &graph("acme")).await?;
    let mut events = run.events();
    while let Some(event) = events.try_next().await? {
        println!("{}", json!(event));
    }
    println!("{}", json!(run.results().await?));
    store.shutdown().await?;
    worker.await.unwrap_or(Ok(()))
}
