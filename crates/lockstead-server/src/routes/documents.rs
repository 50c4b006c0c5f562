//! One document.

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use lockstead::{Collection, CollectionName, Error, ErrorKind, Key, Revision, Service};
use serde::Deserialize;
use serde_json::value::RawValue;
use utoipa::IntoParams;

use super::{
    InService,
    conditions::{Conditions, Fences, Tags, etag, unmet},
};
use crate::{
    access::{Own, Readable},
    app::App,
    extract::{self, Document, Path, Query},
    memory::Memory,
    problem::{ApiResult, Problem},
};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct Place {
    #[param(pattern = "^[A-Za-z0-9_.-]{1,120}$")]
    pub collection: String,
    /// Any text, percent-encoded.
    key: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Spelling {
    /// Whether the key is Extended JSON, such as `7` or `{"$oid": "…"}`, instead of text.
    #[serde(default)]
    json_key: bool,
}

impl Place {
    pub(super) fn key(&self, Spelling { json_key }: Spelling) -> ApiResult<Key> {
        if !json_key {
            return Ok(Key::from(&self.key));
        }
        let json =
            self.key.parse().map_err(|e| Problem::invalid(format!("the key is not JSON: {e}")))?;
        Ok(Key::new(json)?)
    }

    fn missing(&self) -> Problem {
        Error::new(ErrorKind::NotFound, format!("`{}` has no such document", self.collection))
            .into()
    }

    /// The collection, with the fences that the request has.
    async fn fenced(
        &self,
        app: &App,
        service: &Service,
        headers: &HeaderMap,
    ) -> ApiResult<Collection> {
        let fences = Fences::of(headers)?.all;
        let collection = app.collection(service, &self.collection).await?;
        Ok(fences.iter().fold(collection, |collection, fence| collection.fenced(fence)))
    }
}

const OTHER_ETAG: &str = "the document does not have that ETag";

/// Which of some revisions a write is to replace.
async fn current_among(
    listed: &[Revision],
    collection: &Collection,
    key: &Key,
) -> ApiResult<Revision> {
    if let [only] = listed {
        return Ok(*only);
    }
    let current = collection.get(key).await?.map(|document| document.revision);
    current.filter(|current| listed.contains(current)).ok_or_else(|| unmet(OTHER_ETAG))
}

fn of_conditional(error: Error) -> Problem {
    match error.kind() {
        ErrorKind::Conflict | ErrorKind::NotFound => unmet(error.to_string()),
        _ => error.into(),
    }
}

/// Read a document. Another service gets its public fields, and no ETag.
#[utoipa::path(
    get, path = "/v1/{service}/collections/{collection}/documents/{key}", tag = "documents",
    params(InService, Place, Spelling, Conditions),
    responses(
        (status = 200, description = "The document, with its key as `_id`", body = Object, headers(("ETag" = String))),
        (status = 304, description = "It still has the ETag in If-None-Match", headers(("ETag" = String)))
    )
)]
pub(super) async fn get_document(
    reader: Readable,
    State(app): State<App>,
    Path(place): Path<Place>,
    Query(spelling): Query<Spelling>,
    headers: HeaderMap,
    memory: Memory,
) -> ApiResult<Response> {
    let key = place.key(spelling)?;
    let Conditions { if_match, if_none_match } = Conditions::of(&headers)?;
    let is_own = matches!(reader, Readable::Own(_));
    let account = memory.account();
    let name = (reader.service().clone(), place.collection.parse::<CollectionName>()?);
    let read = async {
        match reader {
            Readable::Own(service) => app
                .collection(&service, &place.collection)
                .await?
                .get(key)
                .await
                .map_err(Problem::from),
            Readable::Public(view) => Ok(view.get(&place.collection, key).await?),
        }
    };
    let found = account.read_in_turn(&name, read).await?;
    account.note_size(&name, found.as_ref().map_or(0, |found| found.body.as_str().len()));
    let document = found.ok_or_else(|| place.missing())?;
    let revision = is_own.then_some(document.revision);
    if if_match.is_some_and(|tags| !tags.include(revision)) {
        return Err(unmet(OTHER_ETAG));
    }
    if if_none_match.is_some_and(|tags| tags.include(revision)) {
        return Ok((StatusCode::NOT_MODIFIED, revision.map(etag), ()).into_response());
    }
    memory.hold(3 * document.body.as_str().len()).await?;
    let json = [(header::CONTENT_TYPE, "application/json")];
    Ok((revision.map(etag), json, document.to_line()?).into_response())
}

/// Store a document. It is durable when the reply comes.
#[utoipa::path(
    put, path = "/v1/{service}/collections/{collection}/documents/{key}", tag = "documents",
    params(InService, Place, Spelling, Conditions, Fences),
    request_body(content = Object, content_type = "application/json"),
    responses((status = 204, description = "Stored", headers(("ETag" = String))))
)]
pub(super) async fn put_document(
    Own(service): Own,
    State(app): State<App>,
    Path(place): Path<Place>,
    Query(spelling): Query<Spelling>,
    headers: HeaderMap,
    memory: Memory,
    Document(text): Document,
) -> ApiResult<Response> {
    let key = place.key(spelling)?;
    let Conditions { if_match, if_none_match } = Conditions::of(&headers)?;
    // Only checked here, so that the store's parsed form is the only one.
    let body = extract::parse::<&RawValue>(&text)?;
    let collection = place.fenced(&app, &service, &headers).await?;
    memory.account().note_size((service.name(), collection.name()), text.len());
    let revision = match (if_none_match, if_match) {
        (None, None) => collection.upsert(key, body).await?,
        (None, Some(Tags::Any)) => {
            collection.replace_existing(key, body).await.map_err(of_conditional)?
        }
        (None, Some(Tags::Revisions(listed))) => {
            let revision = current_among(&listed, &collection, &key).await?;
            collection.replace(key, body, revision).await.map_err(of_conditional)?
        }
        (Some(Tags::Any), None) => collection.insert(key, body).await.map_err(of_conditional)?,
        (Some(_), _) => {
            return Err(Problem::invalid("on a write, If-None-Match is `*`, and stands alone"));
        }
    };
    Ok((StatusCode::NO_CONTENT, etag(revision)).into_response())
}

/// Change some fields of a document with a JSON merge patch (RFC 7396), atomically. A null removes its field.
#[utoipa::path(
    patch, path = "/v1/{service}/collections/{collection}/documents/{key}", tag = "documents",
    params(InService, Place, Spelling, Conditions, Fences),
    request_body(content = Object, content_type = "application/merge-patch+json"),
    responses((status = 200, description = "The document as it now is", body = Object, headers(("ETag" = String))))
)]
pub(super) async fn patch_document(
    Own(service): Own,
    State(app): State<App>,
    Path(place): Path<Place>,
    Query(spelling): Query<Spelling>,
    headers: HeaderMap,
    memory: Memory,
    Document(text): Document,
) -> ApiResult<Response> {
    let key = place.key(spelling)?;
    let Conditions { if_match, if_none_match } = Conditions::of(&headers)?;
    if if_none_match.is_some() {
        return Err(Problem::invalid("a patch takes no If-None-Match"));
    }
    let patch = extract::parse::<&RawValue>(&text)?;
    let collection = place.fenced(&app, &service, &headers).await?;
    let revision = match &if_match {
        Some(Tags::Revisions(listed)) => Some(current_among(listed, &collection, &key).await?),
        _ => None,
    };
    let patched = collection.patch_within(key, patch, revision, &memory.account()).await;
    let document =
        patched.map_err(if if_match.is_some() { of_conditional } else { Problem::from })?;
    memory.account().note_size((service.name(), collection.name()), document.body.as_str().len());
    let json = [(header::CONTENT_TYPE, "application/json")];
    Ok((etag(document.revision), json, document.to_line()?).into_response())
}

/// Delete a document.
#[utoipa::path(
    delete, path = "/v1/{service}/collections/{collection}/documents/{key}", tag = "documents",
    params(InService, Place, Spelling, Conditions, Fences),
    responses((status = 204, description = "Deleted"))
)]
pub(super) async fn delete_document(
    Own(service): Own,
    State(app): State<App>,
    Path(place): Path<Place>,
    Query(spelling): Query<Spelling>,
    headers: HeaderMap,
) -> ApiResult<StatusCode> {
    let key = place.key(spelling)?;
    let conditions = Conditions::of(&headers)?;
    if conditions.if_none_match.is_some() {
        return Err(Problem::invalid("a deletion takes no If-None-Match"));
    }
    let collection = place.fenced(&app, &service, &headers).await?;
    match conditions.if_match {
        Some(Tags::Revisions(listed)) => {
            let revision = current_among(&listed, &collection, &key).await?;
            collection.delete_at(key, revision).await.map_err(of_conditional)?;
        }
        _ if collection.delete(key).await? => {}
        Some(Tags::Any) => return Err(unmet(place.missing().detail)),
        None => return Err(place.missing()),
    }
    Ok(StatusCode::NO_CONTENT)
}
