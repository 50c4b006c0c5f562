//! One document.

use axum::{
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use lockstead::{Collection, Error, ErrorKind, Key, Revision, Service, Value, lock::Fence};
use serde::Deserialize;
use utoipa::IntoParams;

use super::InService;
use crate::{
    access::{Own, Readable},
    app::App,
    extract::{self, Document, Path, Query},
    problem::{Problem, Reply},
};

const FENCE: &str = "lockstead-fence";

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct Place {
    #[param(pattern = "^[A-Za-z0-9_.-]{1,120}$")]
    collection: String,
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
    fn key(&self, Spelling { json_key }: Spelling) -> Reply<Key> {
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
}

/// What a write requires.
#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
pub(super) struct Conditions {
    /// The ETag that the document must still have, or `*` if it must exist.
    #[param(rename = "If-Match", nullable = false)]
    if_match: Option<String>,
    /// `*` if the document must not exist.
    #[param(rename = "If-None-Match", nullable = false)]
    if_none_match: Option<String>,
    /// The fence of a lock, term or task that must still be held.
    #[param(rename = "Lockstead-Fence", nullable = false)]
    fence: Option<String>,
}

fn unmet(detail: impl Into<String>) -> Problem {
    Problem::new(StatusCode::PRECONDITION_FAILED, "conflict", detail)
}

fn etag(revision: Revision) -> [(header::HeaderName, String); 1] {
    [(header::ETAG, format!("\"{revision}\""))]
}

impl Conditions {
    /// A condition that cannot be read is refused, and never ignored.
    fn of(headers: &HeaderMap) -> Reply<Self> {
        let text = |name: &str| {
            let values = headers.get_all(name).iter().map(|value| value.to_str());
            let values: Vec<_> = values
                .collect::<Result<_, _>>()
                .map_err(|_| Problem::invalid(format!("{name} is not text")))?;
            Reply::Ok((!values.is_empty()).then(|| values.join(",")))
        };
        Ok(Self {
            if_match: text("if-match")?,
            if_none_match: text("if-none-match")?,
            fence: text(FENCE)?,
        })
    }

    async fn collection(&self, app: &App, service: &Service, place: &Place) -> Reply<Collection> {
        let mut fences =
            self.fence.iter().flat_map(|list| list.split(',')).map(str::parse::<Fence>);
        let collection = app.collection(service, &place.collection).await?;
        Ok(fences.try_fold(collection, |collection, fence| {
            fence.map(|fence| collection.fenced(fence))
        })?)
    }

    /// The revision that the write is to replace, if it is conditional on one.
    async fn revision(&self, collection: &Collection, key: &Key) -> Reply<Option<Revision>> {
        let Some(list) = &self.if_match else { return Ok(None) };
        let tags: Vec<_> = list.split(',').map(|tag| tag.trim().trim_matches('"')).collect();
        if let [one] = tags[..]
            && let Ok(revision) = one.parse()
        {
            return Ok(Some(revision));
        }
        let current = collection.get(key).await?.map(|document| document.revision);
        let is_named = |revision: &Revision| {
            tags.iter().any(|tag| *tag == "*" || tag.parse() == Ok(*revision))
        };
        current
            .filter(is_named)
            .map(Some)
            .ok_or_else(|| unmet("the document does not have that ETag"))
    }
}

fn of_conditional(error: Error) -> Problem {
    if error.kind() == ErrorKind::Conflict { unmet(error.to_string()) } else { error.into() }
}

/// Read a document. Another service gets its public fields, and no ETag.
#[utoipa::path(
    get, path = "/v1/{service}/collections/{collection}/documents/{key}", tag = "documents",
    params(InService, Place, Spelling),
    responses((status = 200, description = "The document, with its key as `_id`", body = Object, headers(("ETag" = String))))
)]
pub(super) async fn get_document(
    reader: Readable,
    State(app): State<App>,
    Path(place): Path<Place>,
    Query(spelling): Query<Spelling>,
) -> Reply<Response> {
    let key = place.key(spelling)?;
    let (found, is_own) = match reader {
        Readable::Own(service) => {
            (app.collection(&service, &place.collection).await?.get(key).await?, true)
        }
        Readable::Public(view) => (view.get(&place.collection, key).await?, false),
    };
    let document = found.ok_or_else(|| place.missing())?;
    let (etag, json) =
        (is_own.then(|| etag(document.revision)), [(header::CONTENT_TYPE, "application/json")]);
    Ok((etag, json, document.to_line()?).into_response())
}

/// Store a document. It is durable when the reply comes.
#[utoipa::path(
    put, path = "/v1/{service}/collections/{collection}/documents/{key}", tag = "documents",
    params(InService, Place, Spelling, Conditions),
    request_body(content = Object, content_type = "application/json"),
    responses((status = 204, description = "Stored", headers(("ETag" = String))))
)]
pub(super) async fn put_document(
    Own(service): Own,
    State(app): State<App>,
    Path(place): Path<Place>,
    Query(spelling): Query<Spelling>,
    headers: HeaderMap,
    Document(body): Document,
) -> Reply<Response> {
    let (key, conditions, body) =
        (place.key(spelling)?, Conditions::of(&headers)?, extract::parse::<Value>(&body)?);
    let collection = conditions.collection(&app, &service, &place).await?;
    let revision = match (
        conditions.if_none_match.as_deref(),
        conditions.revision(&collection, &key).await?,
    ) {
        (None, None) => collection.upsert(key, body).await?,
        (None, Some(revision)) => {
            collection.replace(key, body, revision).await.map_err(of_conditional)?
        }
        (Some("*"), None) => collection.insert(key, body).await.map_err(of_conditional)?,
        (Some(_), _) => {
            return Err(Problem::invalid("on a write, If-None-Match is `*`, and stands alone"));
        }
    };
    Ok((StatusCode::NO_CONTENT, etag(revision)).into_response())
}

/// Delete a document.
#[utoipa::path(
    delete, path = "/v1/{service}/collections/{collection}/documents/{key}", tag = "documents",
    params(InService, Place, Spelling, Conditions),
    responses((status = 204, description = "Deleted"))
)]
pub(super) async fn delete_document(
    Own(service): Own,
    State(app): State<App>,
    Path(place): Path<Place>,
    Query(spelling): Query<Spelling>,
    headers: HeaderMap,
) -> Reply<StatusCode> {
    let (key, conditions) = (place.key(spelling)?, Conditions::of(&headers)?);
    if conditions.if_none_match.is_some() {
        return Err(Problem::invalid("a deletion takes no If-None-Match"));
    }
    let collection = conditions.collection(&app, &service, &place).await?;
    match conditions.revision(&collection, &key).await? {
        Some(revision) => collection.delete_at(key, revision).await.map_err(of_conditional)?,
        None => collection.delete(key).await?.then_some(()).ok_or_else(|| place.missing())?,
    }
    Ok(StatusCode::NO_CONTENT)
}
