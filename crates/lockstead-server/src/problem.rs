//! Errors, as RFC 9457 problem documents.

use axum::{
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use lockstead::{Error, ErrorKind, Remedy};
use serde::{Deserialize, Serialize};

pub(crate) const MEDIA_TYPE: &str = "application/problem+json";

const TYPE_PREFIX: &str = "urn:lockstead:problem:";

/// A write to a store that is no primary. To the library it is a denial.
const NOT_PRIMARY: &str = "not-primary";

/// Each kind of error, its name and its status.
const KINDS: [(ErrorKind, &str, StatusCode); 14] = [
    (ErrorKind::Invalid, "invalid", StatusCode::BAD_REQUEST),
    (ErrorKind::Denied, "denied", StatusCode::FORBIDDEN),
    (ErrorKind::NotFound, "not-found", StatusCode::NOT_FOUND),
    (ErrorKind::Conflict, "conflict", StatusCode::CONFLICT),
    (ErrorKind::Duplicate, "duplicate", StatusCode::CONFLICT),
    (ErrorKind::LockLost, "lock-lost", StatusCode::GONE),
    (ErrorKind::Busy, "busy", StatusCode::LOCKED),
    (ErrorKind::Incompatible, "incompatible", StatusCode::INTERNAL_SERVER_ERROR),
    (ErrorKind::Internal, "internal", StatusCode::INTERNAL_SERVER_ERROR),
    (ErrorKind::Unavailable, "unavailable", StatusCode::SERVICE_UNAVAILABLE),
    (ErrorKind::Closed, "closed", StatusCode::SERVICE_UNAVAILABLE),
    (ErrorKind::Overloaded, "overloaded", StatusCode::TOO_MANY_REQUESTS),
    (ErrorKind::TooLarge, "too-large", StatusCode::PAYLOAD_TOO_LARGE),
    (ErrorKind::OutcomeUnknown, "outcome-unknown", StatusCode::GATEWAY_TIMEOUT),
];

/// Every status that a problem can have, and what it tells a client to do.
pub(crate) const STATUSES: [(u16, &str); 15] = [
    (400, "The request is wrong or past a limit; fix it"),
    (401, "The bearer token is missing or unknown"),
    (403, "The token does not allow this"),
    (404, "There is no such thing"),
    (408, "The body did not arrive in time"),
    (409, "It exists already or has changed, or a unique index has the value; read again"),
    (410, "The lock or task is no longer held; stop its work"),
    (412, "If-Match or If-None-Match does not hold; read again"),
    (413, "The body is too large, or the request needs more memory than any may have"),
    (421, "This server's store is a replica, a demoted primary or a backup; ask the primary"),
    (423, "The lock is busy, or the wait for it ran out"),
    (429, "Too many requests are waiting, or are using the memory; retry later"),
    (500, "Stored data is damaged or from a newer version, or the store failed in an unknown way"),
    (503, "The store or this server is away; it is safe to retry"),
    (504, "A write may or may not have been applied; read before you retry"),
];

/// What went wrong.
#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub(crate) struct Problem {
    /// Its kind, such as `urn:lockstead:problem:lock-lost`.
    #[serde(rename = "type")]
    kind: String,
    title: String,
    status: u16,
    /// What happened, and what to do about it.
    pub detail: String,
    /// How many documents an UPDATE or a DELETE had changed when it stopped.
    #[serde(skip_serializing_if = "Option::is_none")]
    changed: Option<u64>,
}

pub(crate) type ApiResult<T> = Result<T, Problem>;

impl Problem {
    pub(crate) fn new(status: StatusCode, kind: &str, detail: impl Into<String>) -> Self {
        let title = kind.replace('-', " ");
        let kind = [TYPE_PREFIX, kind].concat();
        Self { kind, title, status: status.as_u16(), detail: detail.into(), changed: None }
    }

    pub(crate) fn after_changing(self, documents: u64) -> Self {
        Self { changed: Some(documents), ..self }
    }

    pub(crate) fn invalid(detail: impl Into<String>) -> Self {
        Error::invalid(detail).into()
    }

    /// The error that a server's problem stands for.
    pub(crate) fn into_error(self) -> Error {
        let known =
            KINDS.iter().find(|(_, name, _)| self.kind.strip_prefix(TYPE_PREFIX) == Some(name));
        // The server's store is closed, and not the caller's.
        let known = known.filter(|(kind, ..)| *kind != ErrorKind::Closed);
        let is_denial = matches!(self.status, 401 | 421);
        let other = if is_denial { ErrorKind::Denied } else { ErrorKind::Unavailable };
        Error::new(known.map_or(other, |(kind, ..)| *kind), self.detail)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        if error.remedy() == Some(Remedy::UsePrimary) {
            return Self::new(StatusCode::MISDIRECTED_REQUEST, NOT_PRIMARY, error.to_string());
        }
        let known = KINDS.iter().find(|(kind, ..)| *kind == error.kind());
        let (name, status) = known
            .map_or(("failed", StatusCode::INTERNAL_SERVER_ERROR), |(_, name, status)| {
                (*name, *status)
            });
        Self::new(status, name, error.to_string())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response =
            (status, [(header::CONTENT_TYPE, MEDIA_TYPE)], axum::Json(&self)).into_response();
        match self.status {
            401 => response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            429 | 503 => {
                response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"))
            }
            _ => None,
        };
        // For the log.
        response.extensions_mut().insert(self);
        response
    }
}
