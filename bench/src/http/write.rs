//! The guarded write as a client of the HTTP API makes it.

use std::time::Duration;

use anyhow::{Context, Result};
use lockstead::{Store, json};

use super::client::{Connection, Process};
use crate::guarded::{
    cases::WRITE_OBJECTS,
    contest::{self, Contender, Cycle, Tally},
    objects,
    ours::{SERVICE, raised},
};

/// One run, on documents of its own, which `store` loads and checks.
pub async fn contest(server: &Process, store: &Store, length: Duration) -> Result<Vec<Tally>> {
    let name = format!("objects-{}", objects::unique());
    let collection = store.service(SERVICE)?.collection(&name)?;
    objects::load(&collection).await?;
    let documents = format!("/v1/{SERVICE}/collections/{name}/documents");
    let connections = server.connections(WRITE_OBJECTS.shape.tasks).await?;
    let task = |connection| Task { connection, documents: documents.clone() };
    let tasks = connections.into_iter().map(task).collect();
    let tallies = contest::run(tasks, WRITE_OBJECTS.shape, length).await?;
    objects::check_counters(objects::total(&collection).await?, contest::cycles(&tallies))?;
    Ok(tallies)
}

struct Task {
    connection: Connection,
    documents: String,
}

impl Contender for Task {
    async fn run(&mut self, cycle: &mut Cycle<'_>) -> Result<()> {
        let grant = self.connection.acquire(&cycle.lock).await?;
        let token = grant["token"].as_str().context("no token")?.parse()?;
        let fence = grant["fence"].as_str().context("no fence")?;
        let path = format!("{}/{}", self.documents, cycle.key);
        let write = async {
            let found = self.connection.send("GET", &path, String::new()).await?;
            let body = json!(raised(str::from_utf8(&found)?)?).to_string();
            self.connection.send_fenced("PUT", &path, Some(fence), body).await.map(drop)
        };
        cycle.enter(Some(token), write).await?;
        self.connection.release(&cycle.lock, &grant).await
    }
}
