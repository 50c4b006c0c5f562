//! What a run is to do: its tasks, and which waits for which. Pure.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use lockstead_core::{Error, Result, suggestion};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::context::encode;

/// The most tasks in a run. Larger jobs go into sub-runs.
pub const MAX_TASKS: usize = 2000;

/// The most bytes of JSON in a graph, inputs included.
pub const MAX_GRAPH_BYTES: usize = 4 << 20;

/// The most bytes in a run's id, and in a task's id, type and version.
pub const MAX_ID_BYTES: usize = 200;

/// How deeply an input or a result may nest.
const MAX_DEPTH: usize = 100;

const MAX_TIME: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// The tasks of a run. As a file it is TOML or JSON; see [`Graph::read`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Graph {
    /// What every task sees beside its own input.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub input: Value,
    /// How long the run is kept once it has ended; 7 days by default.
    #[serde(default = "a_week", with = "humantime_serde")]
    #[cfg_attr(feature = "openapi", schema(value_type = String, example = "7d"))]
    pub keep: Duration,
    /// No task starts before this time.
    #[serde(default, with = "super::time", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, format = DateTime))]
    pub start_at: Option<SystemTime>,
    /// The tasks, in any order.
    pub tasks: Vec<Task>,
}

/// One step of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Task {
    /// Its name within the run.
    pub id: String,
    /// Which workers do it.
    #[serde(rename = "type")]
    pub kind: String,
    /// Only a worker of the same version takes it; `1` by default.
    #[serde(default = "first_version", deserialize_with = "text_or_number")]
    pub version: String,
    /// The ids of its parents, which must end before it starts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<String>,
    /// What its worker gets.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub input: Value,
    /// How long it waits once its parents have ended.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "Duration::is_zero")]
    #[cfg_attr(feature = "openapi", schema(value_type = String, example = "30s"))]
    pub delay: Duration,
    /// Of the ready tasks of a type, the highest goes first; 0 by default.
    #[serde(default)]
    pub priority: i32,
    /// How long one attempt may take.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, example = "5m"))]
    pub timeout: Option<Duration>,
    /// How many more attempts may follow the first; 3 by default.
    #[serde(default = "three")]
    pub retries: u32,
    /// The pause before the first retry, which doubles for each further one; 1 s by default.
    #[serde(default = "a_second", with = "humantime_serde")]
    #[cfg_attr(feature = "openapi", schema(value_type = String, example = "1s"))]
    pub backoff: Duration,
    /// If false, it is never started twice unless somebody retries the run.
    #[serde(default = "yes")]
    pub idempotent: bool,
    /// What its failure means for the run.
    #[serde(default)]
    pub on_failure: OnFailure,
}

/// What becomes of a run when a task has failed for good.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum OnFailure {
    /// No further task starts, and the run fails.
    #[default]
    Stop,
    /// The task's children run all the same, and the run can still succeed.
    Continue,
}

fn a_week() -> Duration {
    Duration::from_secs(7 * 24 * 3600)
}

fn a_second() -> Duration {
    Duration::from_secs(1)
}

fn first_version() -> String {
    "1".into()
}

fn three() -> u32 {
    3
}

fn yes() -> bool {
    true
}

/// A fraction is refused, since 1.10 and 1.1 would be one version.
fn text_or_number<'de, D: Deserializer<'de>>(version: D) -> Result<String, D::Error> {
    match Value::deserialize(version)? {
        Value::String(text) => Ok(text),
        Value::Number(number) if number.is_u64() => Ok(number.to_string()),
        _ => Err(serde::de::Error::custom("a version is a whole number, or text in quotes")),
    }
}

/// A task's type and version, as a worker asks for them. Text alone means version 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TaskType(pub String, pub String);

impl From<&str> for TaskType {
    fn from(name: &str) -> Self {
        Self(name.into(), first_version())
    }
}

impl From<(&str, &str)> for TaskType {
    fn from((name, version): (&str, &str)) -> Self {
        Self(name.into(), version.into())
    }
}

impl Task {
    /// A task with no parents and the default settings, which are public fields.
    pub fn new(id: impl Into<String>, kind: impl Into<TaskType>) -> Self {
        let TaskType(kind, version) = kind.into();
        Self {
            id: id.into(),
            kind,
            version,
            after: Vec::new(),
            input: Value::Null,
            delay: Duration::ZERO,
            priority: 0,
            timeout: None,
            retries: three(),
            backoff: a_second(),
            idempotent: true,
            on_failure: OnFailure::Stop,
        }
    }

    /// Adds parents.
    #[must_use]
    pub fn after(mut self, parents: impl IntoIterator<Item: Into<String>>) -> Self {
        self.after.extend(parents.into_iter().map(Into::into));
        self
    }

    /// Sets its input.
    #[must_use]
    pub fn input(self, input: Value) -> Self {
        Self { input, ..self }
    }

    /// Changes any other setting: `.with(|task| task.retries = 0)`.
    #[must_use]
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub(crate) fn task_type(&self) -> TaskType {
        TaskType(self.kind.clone(), self.version.clone())
    }

    fn check(&self) -> Result<()> {
        check_id("its type", &self.kind)?;
        check_id("its version", &self.version)?;
        check_depth("its input", &self.input)?;
        if self.timeout.is_some_and(|timeout| timeout < Duration::from_millis(1)) {
            return Err(Error::invalid("a timeout is at least 1ms"));
        }
        check_times([self.delay, self.backoff, self.timeout.unwrap_or_default()])
    }
}

impl Graph {
    /// A graph of these tasks.
    pub fn new(tasks: impl IntoIterator<Item = Task>) -> Self {
        Self {
            input: Value::Null,
            keep: a_week(),
            start_at: None,
            tasks: tasks.into_iter().collect(),
        }
    }

    /// Sets the input that every task sees.
    #[must_use]
    pub fn input(self, input: Value) -> Self {
        Self { input, ..self }
    }

    /// Refuses a graph that cannot run or is too large.
    pub(crate) fn check(&self) -> Result<Edges> {
        let edges = Edges::of(self)?;
        let size = encode(self).len();
        if size <= MAX_GRAPH_BYTES {
            return Ok(edges);
        }
        Err(Error::invalid(format!(
            "the graph is {size} bytes of JSON, over the limit of {} MiB; keep large inputs in documents",
            MAX_GRAPH_BYTES >> 20
        )))
    }

    /// Holds the run back until a time, which its tasks see as `scheduled_for`.
    #[must_use]
    pub fn start_at(self, time: SystemTime) -> Self {
        Self { start_at: Some(time), ..self }
    }
}

pub(crate) fn check_id(what: &str, id: &str) -> Result<()> {
    if (1..=MAX_ID_BYTES).contains(&id.len()) && !id.contains(char::is_control) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{what} must be 1 to {MAX_ID_BYTES} bytes of text without control characters"
    )))
}

pub(crate) fn check_depth(what: &str, json: &Value) -> Result<()> {
    fn fits(json: &Value, room: usize) -> bool {
        match json {
            Value::Array(items) => room > 0 && items.iter().all(|item| fits(item, room - 1)),
            Value::Object(fields) => room > 0 && fields.values().all(|item| fits(item, room - 1)),
            _ => true,
        }
    }
    let refusal = || Error::invalid(format!("{what} nests more than {MAX_DEPTH} deep"));
    fits(json, MAX_DEPTH).then_some(()).ok_or_else(refusal)
}

fn check_times(times: impl IntoIterator<Item = Duration>) -> Result<()> {
    let fits = times.into_iter().all(|time| time <= MAX_TIME);
    fits.then_some(()).ok_or_else(|| Error::invalid("a duration is at most 10 years"))
}

/// A graph's edges, by each task's place in it.
#[derive(Clone, Debug)]
pub(crate) struct Edges {
    pub parents: Vec<Vec<usize>>,
    /// Every task, after its parents.
    pub order: Vec<usize>,
}

impl Edges {
    /// Refuses a graph that cannot run.
    pub(crate) fn of(graph: &Graph) -> Result<Self> {
        let count = graph.tasks.len();
        if !(1..=MAX_TASKS).contains(&count) {
            return Err(Error::invalid(format!(
                "a run has 1 to {MAX_TASKS} tasks, and this one has {count}"
            )));
        }
        check_depth("the run's input", &graph.input)?;
        check_times([graph.keep])?;
        let mut places = HashMap::with_capacity(count);
        for (place, task) in graph.tasks.iter().enumerate() {
            check_id("its id", &task.id)
                .map_err(|e| e.context(format_args!("task {}", place + 1)))?;
            task.check().map_err(|e| e.context(format_args!("task `{}`", task.id)))?;
            if places.insert(task.id.as_str(), place).is_some() {
                return Err(Error::invalid(format!("two tasks have the id `{}`", task.id)));
            }
        }
        let parents_of = |task: &Task| {
            let place = |parent: &String| {
                places.get(parent.as_str()).copied().ok_or_else(|| {
                    let others = graph.tasks.iter().map(|other| other.id.as_str());
                    let nearest = suggestion(parent, others.filter(|id| *id != task.id));
                    let id = &task.id;
                    Error::invalid(format!(
                        "task `{id}` comes after {parent:.200?}, which is no task{nearest}"
                    ))
                })
            };
            let mut parents = task.after.iter().map(place).collect::<Result<Vec<_>>>()?;
            parents.sort_unstable();
            parents.dedup();
            Ok(parents)
        };
        let parents = graph.tasks.iter().map(parents_of).collect::<Result<Vec<_>>>()?;
        match sorted(&parents) {
            Ok(order) => Ok(Self { parents, order }),
            Err(cycle) => {
                let ids: Vec<_> = cycle.iter().map(|place| &*graph.tasks[*place].id).collect();
                Err(Error::invalid(format!("the tasks form a cycle: {}", ids.join(" after "))))
            }
        }
    }
}

/// Every task after its parents, or else a cycle, which ends where it starts.
fn sorted(parents: &[Vec<usize>]) -> Result<Vec<usize>, Vec<usize>> {
    let mut order = Vec::new();
    let mut is_sorted = vec![false; parents.len()];
    let mut is_on_path = is_sorted.clone();
    for start in 0..parents.len() {
        let mut path = vec![(start, parents[start].iter())];
        while let Some((task, unvisited)) = path.last_mut().filter(|(task, _)| !is_sorted[*task]) {
            is_on_path[*task] = true;
            match unvisited.find(|parent| !is_sorted[**parent]).copied() {
                Some(parent) if is_on_path[parent] => {
                    let cycle =
                        path.iter().map(|(task, _)| *task).skip_while(|task| *task != parent);
                    return Err(cycle.chain([parent]).collect());
                }
                Some(parent) => path.push((parent, parents[parent].iter())),
                None => {
                    is_sorted[*task] = true;
                    order.push(*task);
                    path.pop();
                }
            }
        }
    }
    Ok(order)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edges(tasks: &[(&str, &[&str])]) -> Result<Edges> {
        let task = |(id, after): &(&str, &[&str])| Task::new(*id, "t").after(after.iter().copied());
        Edges::of(&Graph::new(tasks.iter().map(task)))
    }

    #[test]
    fn parents_come_first_whatever_the_order_of_the_file() {
        let diamond = edges(&[("d", &["b", "c", "b"]), ("b", &["a"]), ("c", &["a"]), ("a", &[])]);
        assert_eq!(diamond.unwrap().order, [3, 1, 2, 0]);
    }

    #[test]
    fn a_graph_that_cannot_run_is_refused_by_name() {
        for (tasks, message) in [
            (&[("x", &["a"][..]), ("a", &["b"]), ("b", &["a"])][..], "cycle: a after b after a"),
            (&[("a", &["a"])], "cycle: a after a"),
            (
                &[("fetch", &[]), ("b", &["fetc"])],
                "\"fetc\", which is no task; did you mean `fetch`?",
            ),
            (&[("a", &[]), ("a", &[])], "two tasks have the id `a`"),
            (&[("", &[])], "without control characters"),
            (&[], "and this one has 0"),
        ] {
            let refusal = edges(tasks).unwrap_err().to_string();
            assert!(refusal.ends_with(message), "{refusal}");
        }
    }
}
