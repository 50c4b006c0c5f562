//! Declaring storage, and waiting for it.

use axum::{Json, extract::State, http::StatusCode};
use lockstead::{
    Error, ErrorKind,
    schema::{CollectionSpec, Readiness, TypeTag},
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{InService, Wait};
use crate::{
    access::Own,
    app::App,
    extract::{Body, Path, Query},
    problem::ApiResult,
};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct InCollection {
    #[param(pattern = "^[A-Za-z0-9_.-]{1,120}$")]
    collection: String,
}

/// The same as a collection's table in the manifest.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Declaration {
    #[serde(default)]
    indexes: Vec<Index>,
    /// The fields that other services may read.
    #[serde(default)]
    public: Vec<String>,
    /// Whether every writer takes a document's lock first.
    #[serde(default)]
    lockable: bool,
    /// The physical collection, if types share one.
    source: Option<String>,
    #[serde(rename = "type")]
    tag: Option<TypeTag>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Index {
    name: String,
    /// Such as `style`, `brewery.city` or `tags[]`.
    fields: Vec<String>,
    #[serde(default)]
    unique: bool,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Storage {
    /// Whether it can be used. If not, it is being worked on.
    ready: bool,
}

/// Declare a collection, for every instance. It adds to earlier declarations, and may change only their public fields.
#[utoipa::path(
    put, path = "/v1/{service}/collections/{collection}", tag = "storage",
    params(InService, InCollection, Wait), request_body = Declaration,
    responses((status = 200, description = "Declared", body = Storage))
)]
pub(super) async fn declare(
    Own(service): Own,
    State(app): State<App>,
    Path(InCollection { collection }): Path<InCollection>,
    Query(Wait { wait_ms }): Query<Wait>,
    Body(declared): Body<Declaration>,
) -> ApiResult<Json<Storage>> {
    let mut spec = CollectionSpec::new(collection.parse()?);
    spec.source = declared.source.as_ref().unwrap_or(&collection).parse()?;
    spec.public = declared.public.iter().map(|path| path.parse()).collect::<Result<_, _>>()?;
    spec.tag = declared.tag;
    spec.lockable = declared.lockable;
    for Index { name, fields, unique } in &declared.indexes {
        let fields: Vec<_> = fields.iter().map(String::as_str).collect();
        spec = if *unique { spec.unique_index(name, &fields) } else { spec.index(name, &fields) }?;
    }
    let collection = service.declare_for_all(spec).await?;
    let ready = app.up_to(app.wait(wait_ms), collection.ready()).await?.transpose()?;
    Ok(Json(Storage { ready: ready.is_some() }))
}

/// Withdraw a declaration that was made here. Its storage stays until `lockstead apply --prune` removes it.
#[utoipa::path(
    delete, path = "/v1/{service}/collections/{collection}/declaration", tag = "storage",
    params(InService, InCollection), responses((status = 204, description = "Withdrawn"))
)]
pub(super) async fn withdraw_declaration(
    Own(service): Own,
    Path(InCollection { collection }): Path<InCollection>,
) -> ApiResult<StatusCode> {
    if service.withdraw_declaration(&collection).await? {
        return Ok(StatusCode::NO_CONTENT);
    }
    Err(Error::new(ErrorKind::NotFound, format!("`{collection}` was not declared over HTTP"))
        .into())
}

/// Say whether all of the service's declared storage can be used. Storage that has failed is a problem.
#[utoipa::path(
    get, path = "/v1/{service}/ready", tag = "storage", params(InService, Wait),
    responses((status = 200, description = "How it stands", body = Storage))
)]
pub(super) async fn await_storage(
    Own(service): Own,
    State(app): State<App>,
    Query(Wait { wait_ms }): Query<Wait>,
) -> ApiResult<Json<Storage>> {
    service.adopt_all().await?;
    let ready = app.up_to(app.wait(wait_ms), service.ready()).await?.transpose()?;
    Ok(Json(Storage { ready: ready.is_some() || service.readiness() == Readiness::Ready }))
}
