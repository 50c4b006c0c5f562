//! The routes, and the OpenAPI document that is made from them.

mod commit;
mod conditions;
mod document_locks;
mod documents;
mod driver_fence;
mod elections;
mod health;
mod journal;
pub(crate) mod locks;
mod mutate;
mod primary;
mod query;
mod runs;
mod schedules;
mod storage;
mod strict;
mod tasks;

use axum::{Json, Router, http::StatusCode, middleware, routing::get};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::{IntoParams, OpenApi};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    app::App,
    dashboard, memory, metrics,
    problem::{self, Problem},
};

#[derive(OpenApi)]
#[openapi(info(title = "Lockstead"), components(schemas(Problem)))]
struct Api;

/// A path that names a service.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
#[expect(dead_code, reason = "it describes what `access` reads")]
struct InService {
    #[param(pattern = "^[A-Za-z0-9_-]{1,40}$")]
    service: String,
}

/// A path that names a lock, an election or a run.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct Named {
    /// Any text, percent-encoded.
    name: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Wait {
    /// How long to wait for it.
    #[serde(default)]
    wait_ms: u64,
}

pub(crate) fn router(app: &App) -> Router {
    let (router, api) = OpenApiRouter::with_openapi(Api::openapi())
        .routes(routes!(
            documents::get_document,
            documents::put_document,
            documents::patch_document,
            documents::delete_document
        ))
        .routes(routes!(query::query))
        .routes(routes!(mutate::mutate))
        .routes(routes!(commit::commit))
        .routes(routes!(storage::declare))
        .routes(routes!(storage::withdraw_declaration))
        .routes(routes!(storage::await_storage))
        .routes(routes!(locks::inspect_lock))
        .routes(routes!(locks::acquire))
        .routes(routes!(locks::renew_lock))
        .routes(routes!(locks::release))
        .routes(routes!(document_locks::lock_document))
        .routes(routes!(document_locks::renew_document_lock))
        .routes(routes!(document_locks::release_document_lock))
        .routes(routes!(driver_fence::driver_fence))
        .routes(routes!(elections::observe))
        .routes(routes!(elections::campaign))
        .routes(routes!(elections::renew_term))
        .routes(routes!(elections::resign))
        .routes(routes!(runs::list_runs, runs::submit))
        .routes(routes!(runs::get_run, runs::submit_as, runs::remove_run))
        .routes(routes!(runs::cancel))
        .routes(routes!(runs::retry))
        .routes(routes!(schedules::list_schedules))
        .routes(routes!(
            schedules::get_schedule,
            schedules::put_schedule,
            schedules::remove_schedule
        ))
        .routes(routes!(schedules::pause))
        .routes(routes!(schedules::resume))
        .routes(routes!(tasks::claim))
        .routes(routes!(tasks::heartbeat))
        .routes(routes!(tasks::complete))
        .routes(routes!(tasks::start_sub_run))
        .routes(routes!(journal::feed))
        .routes(routes!(journal::report))
        .routes(routes!(journal::snapshot))
        .routes(routes!(journal::demote))
        .routes(routes!(dashboard::overview::overview))
        .routes(routes!(dashboard::overview::alarms))
        .routes(routes!(health::healthz))
        .routes(routes!(health::readyz))
        .routes(routes!(health::metrics))
        .split_for_parts();
    let api = completed(json!(api));
    let no_route = Problem::new(
        StatusCode::NOT_FOUND,
        "no-route",
        "there is no such route; /openapi.json lists them",
    );
    let no_method = Problem::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "no-route",
        "the route does not take this method",
    );
    router
        .route_layer(middleware::from_fn_with_state(
            strict::Routes::of(&api),
            strict::refuse_ignored,
        ))
        .route_layer(middleware::from_fn_with_state(
            App::clone(app),
            primary::refuse_stale_refusals,
        ))
        .route_layer(middleware::from_fn_with_state(App::clone(app), memory::account_for))
        .route("/openapi.json", get(Json(api)))
        .merge(dashboard::pages())
        .fallback(no_route)
        .method_not_allowed_fallback(no_method)
        .layer(middleware::from_fn_with_state(App::clone(app), metrics::record))
        .with_state(App::clone(app))
}

/// Adds what all data routes have in common: the token, and the problems.
fn completed(mut api: Value) -> Value {
    api["components"]["securitySchemes"] =
        json!({ "token": { "type": "http", "scheme": "bearer" } });
    let content =
        json!({ problem::MEDIA_TYPE: { "schema": { "$ref": "#/components/schemas/Problem" } } });
    for (status, description) in problem::STATUSES {
        api["components"]["responses"][status.to_string()] =
            json!({ "description": description, "content": content });
    }
    let paths = api["paths"].as_object_mut().into_iter().flatten();
    for (path, item) in paths {
        let is_guarded = path.starts_with("/v1/") || path.starts_with("/operator/");
        for operation in item.as_object_mut().into_iter().flat_map(|item| item.values_mut()) {
            if is_guarded {
                operation["security"] = json!([{ "token": [] }]);
            }
            // Any route refuses a parameter that it does not know.
            for (status, _) in
                problem::STATUSES.iter().filter(|(status, _)| is_guarded || *status == 400)
            {
                operation["responses"][status.to_string()] =
                    json!({ "$ref": format!("#/components/responses/{status}") });
            }
        }
    }
    api
}
