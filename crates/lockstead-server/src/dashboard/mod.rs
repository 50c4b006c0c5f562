//! The operator's page. It is static, and draws what [`overview`] says.

pub(crate) mod overview;
mod rows;
mod runs;

use axum::{Router, http::header, routing::get};

use crate::app::App;

/// Nothing but its own files may load or run, whatever text ends up in the page.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/dashboard/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/dashboard/main.js", SCRIPT, include_str!("page/main.js")),
    ("/dashboard/dom.js", SCRIPT, include_str!("page/dom.js")),
    ("/dashboard/parts.js", SCRIPT, include_str!("page/parts.js")),
    ("/dashboard/views.js", SCRIPT, include_str!("page/views.js")),
    ("/dashboard/runs.js", SCRIPT, include_str!("page/runs.js")),
    ("/dashboard/chart.js", SCRIPT, include_str!("page/chart.js")),
];

pub(crate) fn pages() -> Router<App> {
    FILES.into_iter().fold(Router::new(), |router, (path, kind, content)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((headers, content)))
    })
}
