//! How a query would be answered.

use lockstead_core::{
    Error, ErrorKind, Result,
    query::Reduction,
    seam::{Scan, Sorted},
};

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
    /// The only fields that a query with aggregates or `DISTINCT` asks for. A store that can counts
    /// the documents that agree in them, and returns each combination once.
    pub counted_by: Option<Vec<String>>,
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
        let this = self.started()?;
        let order: Vec<_> = self.query.order.iter().map(ToString::to_string).collect();
        let Some(plan) = &this.reduction else { return this.explain_scan(order, None).await };
        this.inputs_of(plan).explain_scan(order, Some(plan)).await
    }

    async fn explain_scan(
        &self,
        order: Vec<String>,
        reduction: Option<&Reduction>,
    ) -> Result<Explanation> {
        let storage = &self.storage;
        let source = &self.collection()?.spec().source;
        let (scan, residual) = self.scan(self.query.window()?, None);
        let scan = if reduction.is_none_or(Reduction::streams) {
            scan
        } else {
            Scan { order: None, ..scan }
        };
        let plan = storage
            .backend()
            .read(|b| b.explain(storage.namespace(), source, scan.clone()))
            .await?;
        let filter = if plan.exact { residual.as_ref() } else { self.query.filter.as_ref() };
        let is_sorted =
            if reduction.is_some() { order.is_empty() } else { plan.sorted == Sorted::Fully };
        let fields = reduction.and_then(|reduction| reduction.fields(residual.as_ref()));
        Ok(Explanation {
            index: plan.index,
            native: plan.native,
            evaluator_filter: filter.map(ToString::to_string),
            evaluator_sort: (!is_sorted).then(|| order.join(", ")),
            counted_by: fields.map(|fields| fields.iter().map(ToString::to_string).collect()),
        })
    }
}
