//! One page of one view of the dashboard, with what every view shows above it.

use std::collections::{BTreeMap, BTreeSet};

use axum::{Json, extract::State};
use lockstead::{
    Error, Value, json,
    monitor::{Alarm, Reading, ServiceSurvey, Survey},
    workflow::RunState,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{rows, runs};
use crate::{access::Operator, app::App, extract::Query, problem::ApiResult};

pub(super) const PAGE_ROWS: usize = 50;

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum View {
    #[default]
    Alarms,
    Locks,
    Leaders,
    Runs,
    Schedules,
    Storage,
    Replication,
    Environments,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct Selection {
    #[serde(default)]
    #[param(inline)]
    view: View,
    /// Only this environment.
    pub(super) env: Option<String>,
    /// Only this service.
    pub(super) service: Option<String>,
    /// Only the lock, election or run of this name, in full.
    pub(super) name: Option<String>,
    /// Only what has this text, in any case.
    #[serde(default)]
    pub(super) q: String,
    /// Which page, from 1.
    page: Option<usize>,
    /// Only runs in this state.
    pub(super) state: Option<RunState>,
    /// Where a page of runs starts.
    pub(super) cursor: Option<String>,
}

/// Something that a view may lack, or shows as it was.
#[derive(Serialize)]
pub(super) struct Gap {
    cause: String,
    /// The time of the oldest data that is shown in its place.
    as_of_ms: Option<u64>,
}

/// A view's gaps, one for each cause.
#[derive(Default)]
pub(super) struct Gaps(BTreeMap<String, Option<u64>>);

impl Gaps {
    pub(super) fn add(&mut self, error: &Error, as_of_ms: Option<u64>) {
        let oldest = self.0.entry(error.to_string()).or_default();
        *oldest = oldest.iter().copied().chain(as_of_ms).min();
    }

    pub(super) fn note<T>(&mut self, reading: &Reading<T>) {
        reading.error.iter().for_each(|error| self.add(error, reading.time_ms));
    }
}

impl Selection {
    /// Whether something of this service and environment is wanted. What has neither is the whole store's.
    fn covers(&self, service: Option<&str>, environment: Option<&str>) -> bool {
        let fits =
            |wanted: &Option<String>, own| wanted.as_deref().zip(own).is_none_or(|(a, b)| a == b);
        fits(&self.service, service) && fits(&self.env, environment)
    }

    fn services<'a>(&self, survey: &'a Survey) -> Vec<&'a ServiceSurvey> {
        let is_covered = |one: &&ServiceSurvey| {
            self.covers(Some(one.service.name().as_str()), Some(one.service.environment().as_str()))
        };
        survey.services.iter().filter(is_covered).collect()
    }

    /// The wanted page of the items that the search finds. Without a search, only it is described.
    pub(super) fn page<T>(
        &self,
        items: impl IntoIterator<Item = T>,
        describe: impl Fn(&T) -> Value,
    ) -> Value {
        let text = self.q.trim().to_lowercase();
        let is_found = |item: &T| text.is_empty() || has_text(&describe(item), &text);
        let found: Vec<_> = items.into_iter().filter(is_found).collect();
        let pages = found.len().div_ceil(PAGE_ROWS).max(1);
        let page = self.page.unwrap_or(1).clamp(1, pages);
        let rows: Value =
            found.iter().skip((page - 1) * PAGE_ROWS).take(PAGE_ROWS).map(describe).collect();
        json!({ "rows": rows, "total": found.len(), "page": page, "pages": pages })
    }
}

/// Whether any string in a value has some text, which is in lower case.
fn has_text(value: &Value, text: &str) -> bool {
    match value {
        Value::String(own) => own.to_lowercase().contains(text),
        Value::Array(values) => values.iter().any(|value| has_text(value, text)),
        Value::Object(fields) => fields.values().any(|value| has_text(value, text)),
        _ => false,
    }
}

/// List all that needs attention or could not be read, worst first.
#[utoipa::path(
    get, path = "/operator/alarms", tag = "health",
    responses((status = 200, description = "Empty if all is well", body = Vec<Object>))
)]
pub(crate) async fn alarms(_: Operator, State(app): State<App>) -> Json<Vec<Alarm>> {
    Json(app.monitor.latest().await.alarms.clone())
}

/// Give one page of one of the dashboard's views.
#[utoipa::path(
    get, path = "/operator/overview", tag = "health", params(Selection),
    responses((status = 200, description = "Its shape may change between versions", body = Object))
)]
pub(crate) async fn overview(
    _: Operator,
    State(app): State<App>,
    Query(selection): Query<Selection>,
) -> ApiResult<Json<Value>> {
    let survey = app.monitor.latest().await;
    let mut gaps = Gaps::default();
    survey.error.iter().for_each(|error| gaps.add(error, survey.time_ms));
    let services = selection.services(&survey);
    let mut reply = match selection.view {
        View::Alarms => {
            let is_covered = |alarm: &&Alarm| {
                let environment = alarm.environment.as_ref().map(|name| name.as_str());
                selection.covers(alarm.service.as_ref().map(|name| name.as_str()), environment)
            };
            selection.page(survey.alarms.iter().filter(is_covered), |alarm| json!(alarm))
        }
        View::Locks => {
            rows::locks(&selection, &services, &["named", "document", "turn"], &mut gaps)
        }
        View::Leaders => rows::locks(&selection, &services, &["election", "seat"], &mut gaps),
        View::Runs => runs::view(&selection, &services, &mut gaps).await?,
        View::Schedules => rows::schedules(&selection, &services, &mut gaps),
        View::Storage => rows::storage(&selection, &services, &mut gaps),
        View::Replication => rows::replication(&selection, &survey, &mut gaps),
        View::Environments => rows::environments(&selection, &services, &survey, &mut gaps),
    };
    reply["gaps"] =
        gaps.0.into_iter().map(|(cause, as_of_ms)| json!(Gap { cause, as_of_ms })).collect();
    reply["is_nowhere"] =
        json!(services.is_empty() && (selection.env.is_some() || selection.service.is_some()));
    reply["summary"] = summary(&app, &survey);
    Ok(Json(reply))
}

/// It covers the whole store, whatever is selected.
fn summary(app: &App, survey: &Survey) -> Value {
    let mut severities = BTreeMap::<_, usize>::new();
    let mut subjects = BTreeMap::<_, usize>::new();
    for alarm in &survey.alarms {
        *severities.entry(alarm.severity).or_default() += 1;
        *subjects.entry(alarm.subject).or_default() += 1;
    }
    let handles = || survey.services.iter().map(|one| &one.service);
    let environments =
        handles().map(|service| service.environment()).chain([app.store.environment()]);
    json!({
        "store": app.store.location(),
        "environment": app.store.environment(),
        "has_management_api": app.store.capabilities().has_management_api,
        "services": handles().map(|service| service.name()).collect::<BTreeSet<_>>(),
        "environments": environments.collect::<BTreeSet<_>>(),
        "severities": severities,
        "subjects": subjects,
        "now_ms": app.store.clock().wall().as_millis() as u64,
        "surveyed_ms": survey.time_ms,
    })
}
