//! How a query would be answered.

use lockstead_core::{Error, ErrorKind, Result, seam::Sorted};

use super::Selection;

/// How the work of a query is split between the store and Lockstead's evaluator.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The index that the store reads, as its name and fields, or `None` if it goes by key.
    pub index: Option<String>,
    /// What the store is asked, in its own language.
    pub native: String,
    /// The condition that the evaluator checks of each document that the store returns.
    pub evaluator_filter: Option<String>,
    /// The order that the evaluator sorts by, if the store does not provide all of it.
    pub evaluator_sort: Option<String>,
}

impl Selection {
    /// How the query would be answered now.
    pub async fn explain(&self) -> Result<Explanation> {
        if self.is_public {
            return Err(Error::new(
                ErrorKind::Denied,
                "a public view does not explain: indexes name internal fields",
            ));
        }
        let storage = &self.collection.storage;
        let source = &self.collection.spec().source;
        let (scan, residual) = self.scan(self.query.window()?, None);
        let plan = storage
            .backend()
            .read(|b| b.explain(storage.namespace(), source, scan.clone()))
            .await?;
        let filter = if plan.exact { residual.as_ref() } else { self.query.filter.as_ref() };
        let order: Vec<_> = self.query.order.iter().map(ToString::to_string).collect();
        Ok(Explanation {
            index: plan.index,
            native: plan.native,
            evaluator_filter: filter.map(ToString::to_string),
            evaluator_sort: (plan.sorted != Sorted::Fully && !self.query.is_count())
                .then(|| order.join(", ")),
        })
    }
}
