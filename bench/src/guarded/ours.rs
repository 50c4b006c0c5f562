//! Lockstead, on default settings.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use lockstead::{Collection, Service, Store};

use super::{
    cases::{Shape, Work},
    contest::{self, Contender, Cycle, Tally},
    objects::{self, Object},
};

pub const SERVICE: &str = "bench";

pub struct Ours {
    stores: Vec<Store>,
    shape: Shape,
}

impl Ours {
    pub async fn open(url: &str, shape: Shape) -> Result<Self> {
        let stores = try_join_all((0..shape.processes).map(|_| Store::open(url))).await?;
        Ok(Self { stores, shape })
    }

    /// One run, on documents of its own.
    pub async fn contest(&self, length: Duration) -> Result<Vec<Tally>> {
        let Shape { work, tasks, .. } = self.shape;
        let name = format!("objects-{}", objects::unique());
        let process = |store: &Store| {
            let service = store.service(SERVICE)?;
            anyhow::Ok(Task { objects: service.collection(&name)?, service, work })
        };
        let processes = self.stores.iter().map(process).collect::<Result<Vec<_>>>()?;
        let contenders = processes.iter().cycle().take(tasks).cloned().collect();
        if work == Work::Lock {
            return contest::run(contenders, self.shape, length).await;
        }
        objects::load(&processes[0].objects).await?;
        try_join_all(processes.iter().map(|process| process.objects.ready())).await?;
        let tallies = contest::run(contenders, self.shape, length).await?;
        if work != Work::Get {
            let total = objects::total(&processes[0].objects).await?;
            objects::check_counters(total, contest::cycles(&tallies))?;
        }
        Ok(tallies)
    }

    pub async fn close(self) -> Result<()> {
        try_join_all(self.stores.iter().map(Store::shutdown)).await?;
        Ok(())
    }
}

#[derive(Clone)]
struct Task {
    service: Service,
    objects: Collection,
    work: Work,
}

impl Contender for Task {
    async fn run(&mut self, cycle: &mut Cycle<'_>) -> Result<()> {
        let Self { service, objects, work } = self.clone();
        let key = std::mem::take(&mut cycle.key);
        if work == Work::Get {
            let found = objects.get(key).await?.context("a document is missing")?;
            std::hint::black_box(found.body.deserialize::<Object>()?);
            return Ok(());
        }
        if work == Work::Transaction {
            let named = [(&objects, key.clone())];
            let objects = objects.clone();
            let transaction = service.transaction(named, async move |transaction| {
                let body = transaction.get(&objects, &key)?.context("a document is missing")?;
                Ok(transaction.put(&objects, key, raised(body.as_str())?)?)
            });
            return transaction.await;
        }
        let guard = service.lock(std::mem::take(&mut cycle.lock)).acquire().await?;
        let write = async {
            if work == Work::Write {
                let found = objects.get(&key).await?.context("a document is missing")?;
                objects.fenced(&guard).upsert(key, raised(found.body.as_str())?).await?;
            }
            Ok(())
        };
        cycle.enter(Some(guard.token()), write).await?;
        Ok(guard.release().await?)
    }
}

pub fn raised(json: &str) -> Result<Object> {
    let mut object: Object = serde_json::from_str(json)?;
    object.counter += 1;
    Ok(object)
}
