//! `lockstead status`.

use lockstead::{Service, json, schema::BudgetScope};

use super::plan::Line;
use crate::{context::Context, failure::Outcome, output};

pub async fn run(context: &Context) -> Outcome {
    let services = context.services().await?;
    let lines = Line::all(&services, Service::status).await?;
    let mut json: Vec<_> = lines.iter().map(|line| json!(line)).collect();
    let rows: Vec<_> = lines.iter().map(|line| [line.place(), line.what(), line.state()]).collect();
    let mut text = if rows.is_empty() {
        "Nothing is declared or stored.".to_owned()
    } else {
        output::table(&rows)
    };

    for service in services.iter().filter(|service| lines.iter().any(|line| line.is_of(service))) {
        let ((budget, scope), name) = (service.budget().await?, service.name());
        let (calls, builds) = (budget.calls_per_second, budget.builds);
        let sharers = match scope {
            BudgetScope::Shared => "with other services",
            BudgetScope::Service => "only by its own environments",
            BudgetScope::Environment => "only within this environment",
        };
        text += &format!(
            "\nBudget of {name}: {calls} calls a second and {builds} builds, shared {sharers}."
        );
        json.push(json!({ "service": name, "kind": "budget", "scope": scope, "calls_per_second": calls, "builds": builds }));
    }
    output::either(context.is_json, json, text).await
}
