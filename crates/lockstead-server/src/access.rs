//! Who a request is from, and what it may touch. A handler gets a service only through these.

use axum::{
    extract::{FromRequestParts, RawPathParams},
    http::{StatusCode, header, request::Parts},
};
use lockstead::{Error, ErrorKind, Result, Service, ServiceName};

use crate::{
    app::App,
    problem::{ApiResult, Problem},
};

/// The bearer tokens that a server accepts. It keeps only their hashes.
#[derive(Default)]
pub struct Tokens(Vec<(blake3::Hash, Option<ServiceName>)>);

impl std::fmt::Debug for Tokens {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokens").finish_non_exhaustive()
    }
}

impl Tokens {
    /// Adds the operator's token, which gives everything.
    pub fn operator(self, token: &str) -> Result<Self> {
        self.with(token, None)
    }

    /// Adds a service's token, which gives its own data and other services' public views.
    pub fn service(self, service: ServiceName, token: &str) -> Result<Self> {
        self.with(token, Some(service))
    }

    /// A token that cannot be guessed.
    pub fn generate() -> String {
        format!("{:032x}", rand::random::<u128>())
    }

    /// Whether nobody could get in.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn with(mut self, token: &str, service: Option<ServiceName>) -> Result<Self> {
        // A secret from a file often ends in a line break.
        let token = token.trim();
        if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::invalid("a token is printable ASCII without spaces, and not empty"));
        } else if self.find(token.as_bytes()).is_some() {
            return Err(Error::invalid(
                "two callers have the same token, and so could not be told apart",
            ));
        }
        self.0.push((blake3::hash(token.as_bytes()), service));
        Ok(self)
    }

    /// Hashes compare in constant time, and every one is compared.
    fn find(&self, token: &[u8]) -> Option<&Option<ServiceName>> {
        let hash = blake3::hash(token);
        self.0
            .iter()
            .fold(None, |found, (known, caller)| if *known == hash { Some(caller) } else { found })
    }

    pub(crate) fn has_operator(&self) -> bool {
        self.0.iter().any(|(_, service)| service.is_none())
    }

    pub(crate) fn services(&self) -> impl Iterator<Item = &ServiceName> {
        self.0.iter().filter_map(|(_, service)| service.as_ref())
    }

    /// The caller's service, or `None` for the operator.
    fn caller(&self, request: &Parts) -> ApiResult<Option<&ServiceName>> {
        let credentials = request.headers.get(header::AUTHORIZATION).map(|value| value.as_bytes());
        let bearer = credentials
            .and_then(|text| text.split_at_checked("Bearer ".len()))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer "));
        let detail = "send a known token in the header `Authorization: Bearer TOKEN`";
        let found = bearer.and_then(|(_, token)| self.find(token.trim_ascii()));
        found
            .map(Option::as_ref)
            .ok_or_else(|| Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", detail))
    }
}

fn denied(detail: impl Into<String>) -> Problem {
    Error::new(ErrorKind::Denied, detail).into()
}

/// A request with the operator's token.
pub(crate) struct Operator;

impl FromRequestParts<App> for Operator {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, app: &App) -> ApiResult<Self> {
        app.tokens
            .caller(request)?
            .map_or(Ok(Self), |_| Err(denied("this needs the operator's token")))
    }
}

/// The service in the path, for a caller that may read all of it or only its public views.
pub(crate) enum Readable {
    Own(Service),
    Public(lockstead::query::PublicView),
}

impl Readable {
    pub(crate) fn service(&self) -> &lockstead::ServiceName {
        match self {
            Self::Own(service) => service.name(),
            Self::Public(view) => view.service(),
        }
    }
}

impl FromRequestParts<App> for Readable {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, app: &App) -> ApiResult<Self> {
        let caller = app.tokens.caller(request)?;
        let path = RawPathParams::from_request_parts(request, app)
            .await
            .map_err(|e| Problem::invalid(e.body_text()))?;
        let name = path.iter().find(|(key, _)| *key == "service").map_or("", |(_, name)| name);
        if caller.is_none_or(|own| own.as_str() == name) {
            return Ok(Self::Own(app.store.service(name)?));
        }
        // An undeclared name could be the bucket of a declared service.
        let mut declared =
            app.store.manifest().into_iter().flat_map(|manifest| manifest.token_variables());
        if app.store.manifest().is_some() && !declared.any(|(service, _)| service.as_str() == name)
        {
            return Err(denied("this token is another service's"));
        }
        Ok(Self::Public(app.store.service(name)?.public_view()))
    }
}

/// The service in the path, for its own token or the operator's.
pub(crate) struct Own(pub Service);

impl FromRequestParts<App> for Own {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, app: &App) -> ApiResult<Self> {
        match Readable::from_request_parts(request, app).await? {
            Readable::Own(service) => Ok(Self(service)),
            Readable::Public(_) => Err(denied(
                "this token is another service's, and only reads this one's public fields",
            )),
        }
    }
}
