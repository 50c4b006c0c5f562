//! What a client does in bursts, so that its calls share requests and it keeps grants. Also shared
//! locks, semaphores and transactions.

use std::{pin::pin, task::Poll};

use futures_util::{future::join_all, poll};
use lockstead::{Error, Result, json};

use crate::{
    client::{Client, pause},
    history::{Event, Grant, now},
};

/// How many locks the clients draw from.
const OBJECTS: usize = 48;

impl Client {
    /// Takes one lock many times in a row, and sometimes writes under the last grant but one.
    pub async fn take_over_and_over(&self) -> Result<()> {
        let lock = self.service.lock("kept").lease(self.lease);
        let mut earlier = None;
        for round in 0..12 {
            let mut acquire = pin!(lock.acquire());
            let guard = match poll!(&mut acquire) {
                Poll::Ready(guard) => guard.inspect(|_| self.log.record(&Event::Kept))?,
                Poll::Pending => acquire.await?,
            };
            let grant = self.grant("kept", guard.token());
            let holding = self.holding(&grant, || guard.remaining());
            let released = earlier.replace((grant.clone(), guard.fence().clone()));
            if let Some((stale, fence)) = released.filter(|_| round % 5 == 4) {
                self.send(self.service.batch(), &stale, &fence).await?;
                self.commit(self.service.batch(), &grant, guard.fence()).await?;
            }
            drop(holding);
            guard.release().await?;
        }
        Ok(())
    }

    /// Takes many locks at once, and writes under some.
    pub async fn write_many_objects(&self) -> Result<()> {
        let cycle = async |task: usize| {
            let name = format!("object-{}", rand::random_range(0..OBJECTS));
            let guard = self.service.lock(&name).lease(self.lease).acquire().await?;
            let grant = self.grant(&name, guard.token());
            let _holding = self.holding(&grant, || guard.remaining());
            if task < 4 {
                self.commit(self.service.batch(), &grant, guard.fence()).await?;
            }
            Ok(())
        };
        join_all((0..20).map(cycle)).await.into_iter().collect()
    }

    /// Writes as a reader or the writer of one lock, or under a semaphore.
    pub async fn share(&self) -> Result<()> {
        let lock = |name| self.service.lock(name).lease(self.lease);
        let (name, room, lock) = match rand::random_range(0..5) {
            0 => ("rw", 1, lock("rw")),
            1 | 2 => ("rw", usize::MAX, lock("rw").shared()),
            _ => ("pool", 2, lock("pool").permits(2)),
        };
        let guard = lock.acquire().await?;
        let grant = Grant { room, ..self.grant(name, guard.token()) };
        let _holding = self.holding(&grant, || guard.remaining());
        pause(400).await;
        self.send(self.service.batch(), &grant, guard.fence()).await.map(drop)
    }

    /// Raises one of a few counters in a transaction.
    pub async fn transact(&self) -> Result<()> {
        let counters = self.service.collection("latest")?;
        // A document's lock has the default lease, so each process that dies blocks one for long.
        let key = format!("counter {}", rand::random_range(0..OBJECTS));
        let register = format!("latest/{key}");
        let began = now();
        let raise = self.service.transaction([(&counters, &key)], async |transaction| {
            let body = transaction.get(&counters, &key)?;
            let n = body.map(|body| body.json().map(|json| json["n"].as_u64())).transpose()?;
            let n = n.flatten().unwrap_or(0);
            self.note_read("transaction", register.clone(), n, began);
            transaction.put(&counters, &key, json!({ "n": n + 1 }))?;
            Ok::<_, Error>(n + 1)
        });
        let n = raise.await?;
        self.note_written(register, n);
        Ok(())
    }
}
