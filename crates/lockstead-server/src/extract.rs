//! The parts of a request, with every refusal as a problem document.

use axum::{
    body::HttpBody,
    extract::{self, FromRequest, FromRequestParts, Request},
    http::{StatusCode, request::Parts},
};
use futures_util::TryStreamExt;
use lockstead_core::value;
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    app::App,
    memory::Memory,
    problem::{ApiResult, Problem},
};

pub(crate) struct Path<T>(pub T);

impl<T: DeserializeOwned + Send> FromRequestParts<App> for Path<T> {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, app: &App) -> ApiResult<Self> {
        let path = extract::Path::from_request_parts(request, app).await;
        path.map(|path| Self(path.0)).map_err(|e| Problem::invalid(e.body_text()))
    }
}

pub(crate) struct Query<T>(pub T);

impl<T: DeserializeOwned> FromRequestParts<App> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, _: &App) -> ApiResult<Self> {
        let query = extract::Query::try_from_uri(&request.uri);
        query.map(|query| Self(query.0)).map_err(|e| Problem::invalid(e.body_text()))
    }
}

/// A JSON body, whatever its stated type. An empty one is an empty object.
pub(crate) struct Body<T>(pub T);

impl<T: DeserializeOwned> FromRequest<App> for Body<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, app: &App) -> ApiResult<Self> {
        let (mut head, body) = request.into_parts();
        let memory = Memory::from_request_parts(&mut head, app).await?;
        let Document(bytes) = Document::from_request(Request::from_parts(head, body), app).await?;
        // Its values are copied once more on their way to the store.
        memory.hold(value::parsed_size(&bytes)).await?;
        parse(if bytes.is_empty() { b"{}" } else { &bytes }).map(Self)
    }
}

pub(crate) fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> ApiResult<T> {
    // Editors on Windows put a byte-order mark in front of a file.
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    serde_json::from_slice(json)
        .map_err(|e| Problem::invalid(format!("the body is not valid: {:.300}", e.to_string())))
}

/// A body as it came, within the limits of size and time, with memory reserved for parsing it.
pub(crate) struct Document(pub Vec<u8>);

impl FromRequest<App> for Document {
    type Rejection = Problem;

    async fn from_request(request: Request, app: &App) -> ApiResult<Self> {
        let (mut head, body) = request.into_parts();
        let memory = Memory::from_request_parts(&mut head, app).await?;
        let limit = app.limits.body_bytes;
        let check = |size: u64| {
            let detail = || format!("a body is at most {limit} bytes");
            let refusal = || Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "too-large", detail());
            (size <= limit as u64).then_some(()).ok_or_else(refusal)
        };
        check(body.size_hint().lower())?;
        let read = async {
            let mut chunks = body.into_data_stream();
            let mut length = 0;
            let mut kept = Ok(Vec::new());
            // A client that is cut off while it sends would never see why, so all is read.
            while let Some(chunk) =
                chunks.try_next().await.map_err(|e| Problem::invalid(e.to_string()))?
            {
                length += chunk.len() as u64;
                check(length)?;
                let Ok(bytes) = &mut kept else { continue };
                match memory.hold(2 * chunk.len()).await {
                    Ok(()) => bytes.extend_from_slice(&chunk),
                    Err(refusal) => {
                        kept = Err(refusal);
                        memory.release();
                    }
                }
            }
            kept
        };
        let late = |_| {
            Problem::new(StatusCode::REQUEST_TIMEOUT, "too-slow", "the body did not arrive in time")
        };
        let bytes = tokio::time::timeout(app.limits.client_timeout, read).await.map_err(late)??;
        // It is parsed once, and the store makes a few copies of its text.
        memory.hold(value::parsed_size(&bytes) + 4 * bytes.len()).await?;
        Ok(Self(bytes))
    }
}
