//! Lockstead's lock, on default settings.

use anyhow::Result;
use futures_util::future::try_join_all;
use lockstead::{
    Store,
    lock::{Guard, Lock},
};

use super::contest::{Contender, Shape};

pub struct Ours {
    stores: Vec<Store>,
    pub contenders: Vec<Lock>,
}

impl Ours {
    pub async fn open(url: &str, shape: Shape) -> Result<Self> {
        let stores = try_join_all((0..shape.connections).map(|_| Store::open(url))).await?;
        let lock = |client: usize| {
            Ok(stores[client % shape.connections].service("bench")?.lock(shape.lock_name(client)))
        };
        let contenders = (0..shape.clients).map(lock).collect::<Result<_>>()?;
        Ok(Self { stores, contenders })
    }

    pub async fn close(self) -> Result<()> {
        try_join_all(self.stores.iter().map(Store::shutdown)).await?;
        Ok(())
    }
}

impl Contender for Lock {
    type Held = Guard;

    async fn acquire(&self) -> Result<Guard> {
        Ok(Lock::acquire(self).await?)
    }

    async fn release(&self, guard: Guard) -> Result<()> {
        Ok(guard.release().await?)
    }

    fn token(guard: &Guard) -> Option<u64> {
        Some(guard.token())
    }
}
