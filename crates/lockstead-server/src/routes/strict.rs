//! Refusing the parameters and conditions that a route would ignore. A client that sends `?fence=…`
//! believes its write to be fenced.

use std::{collections::HashMap, sync::Arc};

use axum::{
    extract::{MatchedPath, Request, State},
    http::Method,
    middleware::Next,
    response::Response,
};
use serde_json::Value;

use super::conditions::FENCE;
use crate::problem::{ApiResult, Problem};

const PRECONDITIONS: [&str; 3] = ["If-Match", "If-None-Match", "If-Unmodified-Since"];

/// What one route takes.
#[derive(Default)]
struct Takes {
    parameters: Vec<String>,
    headers: Vec<String>,
    /// Whether a fence there would be meant to guard a write. A client may send its fence with every
    /// request, and so with those that renew, release or only read.
    writes_data: bool,
}

/// What each route takes, by path and method.
pub(super) struct Routes(HashMap<String, HashMap<Method, Takes>>);

impl Routes {
    /// Reads the OpenAPI document, so that the two cannot disagree.
    pub(super) fn of(api: &Value) -> Arc<Self> {
        let mut routes = HashMap::<_, HashMap<_, _>>::new();
        for (path, operations) in api["paths"].as_object().into_iter().flatten() {
            for (method, operation) in operations.as_object().into_iter().flatten() {
                let Ok(method) = method.to_ascii_uppercase().parse() else { continue };
                let names = |place: &str| {
                    let all = operation["parameters"].as_array().into_iter().flatten();
                    let there = all.filter(|parameter| parameter["in"] == place);
                    there
                        .filter_map(|parameter| Some(parameter["name"].as_str()?.to_owned()))
                        .collect()
                };
                let writes_data = path.contains("/runs")
                    || path.contains("/collections/") && !path.contains("/lock/");
                let takes =
                    Takes { parameters: names("query"), headers: names("header"), writes_data };
                routes.entry(path.clone()).or_default().insert(method, takes);
            }
        }
        Arc::new(Self(routes))
    }
}

pub(super) async fn refuse_ignored(
    State(routes): State<Arc<Routes>>,
    request: Request,
    next: Next,
) -> ApiResult<Response> {
    let method = if request.method() == Method::HEAD { &Method::GET } else { request.method() };
    let path = request.extensions().get::<MatchedPath>();
    if let Some(takes) = path.and_then(|path| routes.0.get(path.as_str())?.get(method)) {
        takes.check_parameters(request.uri().query().unwrap_or_default())?;
        if method != Method::GET {
            takes.check_headers(&request)?;
        }
    }
    Ok(next.run(request).await)
}

impl Takes {
    fn check_parameters(&self, query: &str) -> ApiResult<()> {
        let mut names = form_urlencoded::parse(query.as_bytes()).map(|(name, _)| name);
        let Some(unknown) = names.find(|name| self.parameters.iter().all(|own| own != name)) else {
            return Ok(());
        };
        let advice = match &*unknown {
            "fence" => "a write takes its fence in the header `Lockstead-Fence`".to_owned(),
            "env" | "environment" => {
                "a server has the one environment that it was started in".to_owned()
            }
            _ if self.parameters.is_empty() => "it takes none".to_owned(),
            _ => format!("it takes `{}`", self.parameters.join("`, `")),
        };
        Err(Problem::invalid(format!(
            "this route has no query parameter `{unknown:.60}`; {advice}"
        )))
    }

    fn check_headers(&self, request: &Request) -> ApiResult<()> {
        let conditions = PRECONDITIONS.into_iter().chain(self.writes_data.then_some(FENCE));
        let mut ignored = conditions.filter(|name| self.headers.iter().all(|own| own != name));
        match ignored.find(|name| request.headers().contains_key(*name)) {
            Some(name) => {
                Err(Problem::invalid(format!("this route cannot be conditional on {name}")))
            }
            None => Ok(()),
        }
    }
}
