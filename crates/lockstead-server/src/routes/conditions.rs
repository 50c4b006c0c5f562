//! The headers that make a request conditional. One that cannot be read is refused, and never ignored.

use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use lockstead::{Revision, lock::Fence};
use utoipa::IntoParams;

use crate::problem::{ApiResult, Problem};

pub(super) const FENCE: &str = "Lockstead-Fence";

/// The headers about a document's revision.
#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
pub(super) struct Conditions {
    /// The ETag that the document must still have, or `*` if it must exist.
    #[param(rename = "If-Match", value_type = Option<String>, nullable = false)]
    pub if_match: Option<Tags>,
    /// On a write, `*` if the document must not exist. On a read, the ETag that the client has.
    #[param(rename = "If-None-Match", value_type = Option<String>, nullable = false)]
    pub if_none_match: Option<Tags>,
}

/// The header that fences a write.
#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
pub(super) struct Fences {
    /// The fence of a lock, term or task that must still be held.
    #[param(rename = "Lockstead-Fence", value_type = Option<String>, nullable = false)]
    pub all: Vec<Fence>,
}

/// The value of `If-Match` or `If-None-Match`.
#[derive(Debug, PartialEq)]
pub(super) enum Tags {
    Any,
    /// Those of the listed ETags that are revisions. No document has any other.
    Revisions(Vec<Revision>),
}

impl Tags {
    fn parse(list: &str) -> Self {
        if list.split(',').any(|tag| tag.trim() == "*") {
            return Self::Any;
        }
        Self::Revisions(list.split(',').filter_map(|tag| revision_of(tag).ok()).collect())
    }

    /// Whether they name a document that exists. Another service is not told its revision.
    pub(super) fn include(&self, revision: Option<Revision>) -> bool {
        match self {
            Self::Any => true,
            Self::Revisions(listed) => revision.is_some_and(|revision| listed.contains(&revision)),
        }
    }
}

/// The revision in an ETag. A proxy that compresses a reply makes its ETag weak, as nginx does, or
/// adds a suffix such as `-gzip`, as Apache does. It still names the same revision.
pub(super) fn revision_of(tag: &str) -> lockstead::Result<Revision> {
    let tag = tag.trim();
    let opaque = tag.strip_prefix("W/").unwrap_or(tag).trim_matches('"');
    let mut suffixes = ["-gzip", "-br", "-zstd", "-deflate"].into_iter();
    suffixes.find_map(|suffix| opaque.strip_suffix(suffix)).unwrap_or(opaque).parse()
}

pub(super) fn etag(revision: Revision) -> [(HeaderName, String); 1] {
    [(header::ETAG, format!("\"{revision}\""))]
}

pub(super) fn unmet(detail: impl Into<String>) -> Problem {
    Problem::new(StatusCode::PRECONDITION_FAILED, "conflict", detail)
}

/// A header's values as one list.
fn list(headers: &HeaderMap, name: &str) -> ApiResult<Option<String>> {
    let values: Result<Vec<_>, _> =
        headers.get_all(name).iter().map(|value| value.to_str()).collect();
    let values = values.map_err(|_| Problem::invalid(format!("{name} is not text")))?;
    Ok((!values.is_empty()).then(|| values.join(",")))
}

impl Conditions {
    pub(super) fn of(headers: &HeaderMap) -> ApiResult<Self> {
        let tags = |name| ApiResult::Ok(list(headers, name)?.as_deref().map(Tags::parse));
        Ok(Self { if_match: tags("if-match")?, if_none_match: tags("if-none-match")? })
    }
}

impl Fences {
    pub(super) fn of(headers: &HeaderMap) -> ApiResult<Self> {
        let list = list(headers, FENCE)?;
        let fences = list.iter().flat_map(|list| list.split(',')).map(str::parse);
        Ok(Self { all: fences.collect::<Result<_, _>>()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_etag_names_its_revision_whatever_a_proxy_has_made_of_it() {
        for tag in ["\"1f\"", "1f", "W/\"1f\"", "\"1f-gzip\"", " \"other\", W/\"1f-br\" "] {
            assert_eq!(Tags::parse(tag), Tags::Revisions(vec![Revision(0x1f)]), "{tag}");
        }
        assert_eq!(Tags::parse("*"), Tags::Any);
        assert!(!Tags::parse("\"1f-2\", \"*\"").include(Some(Revision(0x1f))));
    }
}
