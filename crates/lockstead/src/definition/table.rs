//! A schedule as a manifest has it.

use std::path::Path;

use lockstead_core::{Error, Result};
use serde::Deserialize;
use toml::Spanned;

use super::{
    calendar,
    graph::Graph,
    schedule::{Missed, Overlap, Schedule, check_graph, check_name, utc},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ScheduleTable {
    cron: Spanned<String>,
    zone: Option<Spanned<String>>,
    /// The name of a file, or the graph itself.
    workflow: Spanned<toml::Value>,
    #[serde(default)]
    missed: Missed,
    #[serde(default)]
    overlap: Overlap,
    #[serde(default)]
    in_branches: bool,
    paused: Option<bool>,
}

fn graph(workflow: &toml::Value, folder: Option<&Path>) -> Result<Graph> {
    let graph = match (workflow, folder) {
        (toml::Value::Table(table), _) => Graph::from_table(table)?,
        (toml::Value::String(file), Some(folder)) => std::fs::File::open(folder.join(file))
            .map_err(|cause| Error::invalid(cause.to_string()))
            .and_then(Graph::read)
            .and_then(|graph| check_graph(&graph).map(|()| graph))
            .map_err(|error| error.context(format_args!("{file:.200}")))?,
        (toml::Value::String(_), None) => {
            return Err(Error::invalid(
                "a manifest that is no file has no files beside it; write the graph as the table `workflow`",
            ));
        }
        _ => {
            return Err(Error::invalid(
                "`workflow` is the name of a file, or a table with `tasks`",
            ));
        }
    };
    check_graph(&graph).map(|()| graph)
}

impl ScheduleTable {
    /// Reads the graph's file from the manifest's folder. `at` puts an offset's line into an error.
    pub(crate) fn read(
        self,
        name: &Spanned<String>,
        folder: Option<&Path>,
        at: impl Fn(usize, Error) -> Error,
    ) -> Result<Schedule> {
        let Self { cron, zone, workflow, missed, overlap, in_branches, paused } = self;
        check_name(name.get_ref()).map_err(|e| at(name.span().start, e))?;
        calendar::parse_cron(cron.get_ref()).map_err(|e| at(cron.span().start, e))?;
        if let Some(zone) = &zone {
            calendar::parse_zone(zone.get_ref()).map_err(|e| at(zone.span().start, e))?;
        }
        Ok(Schedule {
            workflow: graph(workflow.get_ref(), folder)
                .map_err(|e| at(workflow.span().start, e))?,
            cron: cron.into_inner(),
            zone: zone.map_or_else(utc, Spanned::into_inner),
            missed,
            overlap,
            in_branches,
            paused,
        })
    }
}
