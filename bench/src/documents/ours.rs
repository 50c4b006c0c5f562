//! Lockstead's side: a repository, on default settings.

use anyhow::Result;
use lockstead::{Document, Repository, Store, repository};
use serde::{Deserialize, Serialize};

use super::{
    data::{Address, Keyed, Order},
    workload::Orders,
};

pub const SERVICE: &str = "shop";

/// Holds a tenth of what `SERVICE` does.
pub const SAMPLE_SERVICE: &str = "sample";

pub const MANIFEST: &str = r#"
[services.shop.collections.orders]
indexes = [{ name = "by_owner_created", fields = ["owner", "created"] }]

[services.sample.collections.orders]
indexes = [{ name = "by_owner_created", fields = ["owner", "created"] }]
"#;

/// An `Order` with its key.
#[derive(Serialize, Deserialize, Document)]
#[document(collection = "orders", index(owner, created))]
struct Entry {
    #[document(key)]
    key: String,
    owner: String,
    created: i32,
    status: String,
    total: f64,
    paid: bool,
    tags: Vec<String>,
    address: Address,
    note: String,
}

#[repository(Entry)]
trait Entries {
    async fn find_top_20_by_owner_order_by_created(
        &self,
        owner: &str,
    ) -> lockstead::Result<Vec<Entry>>;
}

fn order(entry: Entry) -> Order {
    let Entry { key: _, owner, created, status, total, paid, tags, address, note } = entry;
    Order { owner, created, status, total, paid, tags, address, note }
}

pub struct Ours(Repository<Entry>);

impl Ours {
    pub async fn new(store: &Store, service: &str) -> Result<Self> {
        Ok(Self(store.service(service)?.repository().await?))
    }
}

impl Orders for Ours {
    async fn get(&self, key: String) -> Result<Option<Order>> {
        Ok(self.0.get(&key).await?.map(|found| order(found.into_inner())))
    }

    async fn put(&self, Keyed { key, order }: Keyed) -> Result<()> {
        let Order { owner, created, status, total, paid, tags, address, note } = order;
        self.0
            .insert(&Entry { key, owner, created, status, total, paid, tags, address, note })
            .await?;
        Ok(())
    }

    async fn query(&self, owner: String) -> Result<Vec<Order>> {
        Ok(self
            .0
            .find_top_20_by_owner_order_by_created(&owner)
            .await?
            .into_iter()
            .map(order)
            .collect())
    }
}
