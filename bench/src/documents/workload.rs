//! The operations, and the loop that times them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;

use super::data::{self, Keyed, Order};

/// A store of orders.
pub trait Orders: Send + Sync + 'static {
    fn get(&self, key: String) -> impl Future<Output = Result<Option<Order>>> + Send;

    /// Inserts durably.
    fn put(&self, new: Keyed) -> impl Future<Output = Result<()>> + Send;

    /// An owner's first orders by `created`.
    fn query(&self, owner: String) -> impl Future<Output = Result<Vec<Order>>> + Send;
}

#[derive(Clone, Copy)]
pub enum Operation {
    Get,
    Put,
    Query,
}

/// A store, and which documents it holds.
pub struct Subject<S> {
    orders: S,
    loaded: u64,
    next_number: Arc<AtomicU64>,
}

impl<S: Orders> Subject<S> {
    /// Checks whole answers once, which would cost too much in a timed run.
    pub async fn checked(orders: S, loaded: u64) -> Result<Arc<Self>> {
        let Keyed { key, order } = data::keyed(loaded - 1);
        ensure!(orders.get(key).await? == Some(order), "a get returned the wrong document");
        let page = orders.query(data::owner(0)).await?;
        ensure!(page == data::first_page(loaded), "the query returned the wrong documents");
        Ok(Arc::new(Self { orders, loaded, next_number: Arc::new(loaded.into()) }))
    }

    /// Another way to reach the same documents.
    pub fn through<Other>(&self, orders: Other) -> Arc<Subject<Other>> {
        Arc::new(Subject {
            orders,
            loaded: self.loaded,
            next_number: Arc::clone(&self.next_number),
        })
    }

    /// Operations a second, over all callers.
    pub async fn rate(
        self: &Arc<Self>,
        operation: Operation,
        callers: usize,
        length: Duration,
    ) -> Result<f64> {
        let began = Instant::now();
        let tasks = (0..callers).map(|_| {
            let subject = Arc::clone(self);
            let task = tokio::spawn(async move {
                let mut done = 0_u64;
                while began.elapsed() < length {
                    subject.perform(operation).await?;
                    done += 1;
                }
                anyhow::Ok(done)
            });
            async { task.await? }
        });
        let done: u64 = try_join_all(tasks).await?.into_iter().sum();
        Ok(done as f64 / began.elapsed().as_secs_f64())
    }

    async fn perform(&self, operation: Operation) -> Result<()> {
        let number = rand::random_range(0..self.loaded);
        match operation {
            Operation::Get => {
                let order = self.orders.get(data::key(number)).await?;
                let order = order.context("a stored document is missing")?;
                ensure!(order.created == data::created(number), "a get returned another document");
            }
            Operation::Put => {
                self.orders.put(data::keyed(self.next_number.fetch_add(1, Relaxed))).await?;
            }
            Operation::Query => {
                let page = self.orders.query(data::owner(number)).await?;
                let is_full = page.len() == data::QUERY_LIMIT as usize;
                ensure!(is_full && page.is_sorted_by_key(|o| o.created), "a page is wrong");
            }
        }
        Ok(())
    }
}
