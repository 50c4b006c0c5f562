//! Several writes at once.

use axum::{Json, extract::State, http::HeaderMap};
use lockstead::{Batch, Key, Value, lock::Fence};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    InService,
    conditions::{Fences, revision_of},
};
use crate::{
    access::Own,
    app::App,
    extract::Body,
    problem::{ApiResult, Problem},
};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Commit {
    /// Up to 1,000, at most one to a document.
    writes: Vec<Write>,
    /// The fences of locks, terms or tasks that must still be held.
    #[serde(default)]
    fences: Vec<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Write {
    op: Operation,
    collection: String,
    /// Text, or any other key as Extended JSON.
    key: Value,
    /// For all but `delete`.
    #[schema(value_type = Option<Object>)]
    document: Option<Value>,
    /// The ETag that the document must still have: required for `replace`, and optional for `delete`.
    revision: Option<String>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Operation {
    Insert,
    Upsert,
    Replace,
    Delete,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Committed {
    /// Each write's new revision, or null for a deletion.
    revisions: Vec<Option<String>>,
}

/// Apply writes together or not at all.
#[utoipa::path(
    post, path = "/v1/{service}/commit", tag = "documents", params(InService, Fences), request_body = Commit,
    responses((status = 200, description = "Committed", body = Committed))
)]
pub(super) async fn commit(
    Own(service): Own,
    State(app): State<App>,
    headers: HeaderMap,
    Body(commit): Body<Commit>,
) -> ApiResult<Json<Committed>> {
    if !(1..=Batch::MAX_WRITES).contains(&commit.writes.len())
        || commit.fences.len() > Batch::MAX_WRITES
    {
        return Err(Problem::invalid(format!(
            "a commit has 1 to {} writes, and no more fences",
            Batch::MAX_WRITES
        )));
    }
    let mut batch = Fences::of(&headers)?.all.iter().fold(service.batch(), Batch::fenced);
    for fence in &commit.fences {
        batch = batch.fenced(fence.parse::<Fence>()?);
    }
    for (place, Write { op, collection, key, document, revision }) in (1..).zip(commit.writes) {
        let collection = app.collection(&service, &collection).await?;
        let key = Key::new(key)?;
        let revision = revision.as_deref().map(revision_of).transpose()?;
        batch = match (op, document, revision) {
            (Operation::Insert, Some(document), None) => batch.insert(&collection, key, document),
            (Operation::Upsert, Some(document), None) => batch.upsert(&collection, key, document),
            (Operation::Replace, Some(document), Some(revision)) => {
                batch.replace(&collection, key, document, revision)
            }
            (Operation::Delete, None, None) => batch.delete(&collection, key),
            (Operation::Delete, None, Some(revision)) => {
                batch.delete_at(&collection, key, revision)
            }
            _ => {
                let rule = "insert and upsert take a document, replace a document and a revision, and delete at most a revision";
                return Err(Problem::invalid(format!("write {place}: {rule}")));
            }
        };
    }
    let revisions =
        batch.commit().await?.into_iter().map(|revision| revision.map(|new| new.to_string()));
    Ok(Json(Committed { revisions: revisions.collect() }))
}
