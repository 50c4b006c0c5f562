//! Lockstead's side, on default settings. Every typed read and write is here.

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt};
use lockstead::{Collection, Store, query::field};

use super::{
    data::{Keyed, Order, QUERY_LIMIT},
    workload::Orders,
};

pub const SERVICE: &str = "shop";

/// `sample` holds a tenth of `orders`.
pub const MANIFEST: &str = r#"
[services.shop.collections.orders]
indexes = [{ name = "by_owner", fields = ["owner", "created"] }]

[services.shop.collections.sample]
indexes = [{ name = "by_owner", fields = ["owner", "created"] }]
"#;

pub struct Ours(Collection);

impl Ours {
    pub fn new(store: &Store, collection: &str) -> Result<Self> {
        Ok(Self(store.service(SERVICE)?.collection(collection)?))
    }
}

impl Orders for Ours {
    async fn get(&self, key: String) -> Result<Option<Order>> {
        Ok(self.0.get(key).await?.map(|found| found.body.deserialize()).transpose()?)
    }

    async fn put(&self, new: Keyed) -> Result<()> {
        self.0.insert(new.key, new.order).await?;
        Ok(())
    }

    async fn query(&self, owner: String) -> Result<Vec<Order>> {
        let query = self.0.query().filter(field("owner").eq(owner));
        let selection = self.0.select(query.order_by(field("created").asc()).limit(QUERY_LIMIT))?;
        let documents = selection.documents().await?;
        Ok(documents.map(|found| found?.body.deserialize::<Order>()).try_collect().await?)
    }
}
