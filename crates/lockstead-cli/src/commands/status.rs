//! `lockstead status`.

use lockstead::schema::{Progress, State};

use super::plan::Line;
use crate::{context::Context, failure::Outcome, output};

pub async fn run(context: &Context) -> Outcome {
    let services = match context.store.declared_services() {
        Ok(declared) => declared,
        Err(_no_manifest) => context.store.services().await?,
    };
    let lines = Line::all(&services).await?;
    let row = |line: &Line| {
        let state = match line.item.state {
            State::Ready => "ready".to_owned(),
            State::Missing => "missing".to_owned(),
            State::Building { progress: Some(Progress { done, total }) } => {
                format!("building, {done} of {total}")
            }
            State::Building { progress: None } => "building".to_owned(),
            State::Failed => output::printable(&format!(
                "failed: {}",
                line.item.cause.as_deref().unwrap_or_default()
            )),
            _ => "undeclared".to_owned(),
        };
        [line.place(), line.what(), state]
    };
    let rows: Vec<_> = lines.iter().map(row).collect();
    let text = if rows.is_empty() {
        "Nothing is declared or stored.".to_owned()
    } else {
        output::table(&rows)
    };
    output::either(context.is_json, &lines, text).await
}
