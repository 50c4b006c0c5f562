//! A graph as a TOML or JSON file.

use std::io::Read;

use lockstead_core::{Error, Result};
use serde_json::Value;

use super::graph::{Graph, MAX_GRAPH_BYTES};
use crate::text::{decoded, line_at, reworded};

/// Leaves room for comments and indentation.
const MAX_FILE_BYTES: usize = 4 * MAX_GRAPH_BYTES;

impl Graph {
    /// Reads TOML, or JSON if the text starts as JSON does. It blocks for as long as `file` does.
    pub fn read(file: impl Read) -> Result<Self> {
        let mut text = String::new();
        let size = decoded(file).take(MAX_FILE_BYTES as u64 + 1).read_to_string(&mut text);
        match size.map_err(|e| Error::invalid(format!("cannot read the graph: {e}")))? {
            0..=MAX_FILE_BYTES => text.parse(),
            _ => Err(Error::invalid(format!(
                "the file is over the limit of {} MiB",
                MAX_FILE_BYTES >> 20
            ))),
        }
    }

    /// Reads a table of another file.
    pub(super) fn from_table(table: &toml::Table) -> Result<Self> {
        serde_json::from_value(json(&table.clone().into())?)
            .map_err(|e| Error::invalid(reworded(&e.to_string())))
    }
}

impl std::str::FromStr for Graph {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut marks = text.chars().filter(|c| !c.is_whitespace());
        match (marks.next(), marks.next()) {
            (Some('['), Some('{')) => {
                Err(Error::invalid("in JSON a graph is an object: put the list under \"tasks\""))
            }
            (Some('/'), _) => {
                Err(Error::invalid("line 1: JSON has no comments, and TOML's start with #"))
            }
            (Some('{'), _) => serde_json::from_str(text).map_err(|e| {
                let message = e.to_string();
                let message =
                    message.rsplit_once(" at line ").map_or(&*message, |(start, _)| start);
                Error::invalid(format!("line {}: {}", e.line(), reworded(message)))
            }),
            _ => from_toml(text),
        }
    }
}

fn from_toml(text: &str) -> Result<Graph> {
    let invalid = |e: toml::de::Error| {
        let line = line_at(text, e.span().map_or(0, |span| span.start));
        Error::invalid(format!("line {line}: {}", reworded(e.message())))
    };
    // Read straight into JSON, a date would become a table and NaN would become null.
    let mut graph: Graph = toml::from_str(text).map_err(invalid)?;
    let table: toml::Value = toml::from_str(text).map_err(invalid)?;
    let input = |table: &toml::Value| table.get("input").map_or(Ok(Value::Null), json);
    graph.input = input(&table)?;
    let tables = table.get("tasks").and_then(toml::Value::as_array).into_iter().flatten();
    for (task, table) in graph.tasks.iter_mut().zip(tables) {
        task.input = input(table).map_err(|e| e.context(format_args!("task `{}`", task.id)))?;
    }
    Ok(graph)
}

fn json(toml: &toml::Value) -> Result<Value> {
    match toml {
        toml::Value::Datetime(time) => Ok(time.to_string().into()),
        toml::Value::Array(items) => items.iter().map(json).collect(),
        toml::Value::Table(fields) => {
            fields.iter().map(|(name, field)| Ok((name.clone(), json(field)?))).collect()
        }
        toml::Value::Float(number) if !number.is_finite() => {
            Err(Error::invalid(format!("the input has {number}, which JSON cannot hold")))
        }
        scalar => Ok(serde_json::json!(scalar)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn toml_and_json_mean_the_same() {
        let toml = "\u{feff}[[tasks]]\r\nid = 'a'\r\ntype = 't'\r\nversion = 2\r\ndelay = '1m'\r\ninput = { on = 2020-01-02 }";
        let json = json!({ "tasks": [{ "id": "a", "type": "t", "version": "2", "delay": "60s", "input": { "on": "2020-01-02" } }] });
        assert_eq!(Graph::read(toml.as_bytes()).unwrap(), json.to_string().parse().unwrap());
    }

    #[test]
    fn a_mistake_is_reported_with_its_place() {
        for (text, expected) in [
            (
                "[[tasks]]\nid = 'a'\ntype = 't'\naftr = []",
                "line 4: unknown key `aftr`; did you mean `after`?",
            ),
            ("{\n\"task\": []}", "line 2: unknown key `task`; did you mean `tasks`?"),
            ("[[tasks]]\nid = 'a'\ntype = 't'\ninput = nan", "task `a`: the input"),
            ("[{}]", "in JSON a graph is an object"),
        ] {
            let message = text.parse::<Graph>().unwrap_err().to_string();
            assert!(message.starts_with(expected), "{message}");
        }
    }
}
