//! What in a survey needs attention. Pure.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use lockstead_core::{Environment, ServiceName};
use serde::Serialize;

use super::{ServiceSurvey, Survey};
use crate::{
    context::millis,
    lock::LockStatus,
    storage::{Item, Resource, State},
    workflow::{Fault, RunState, RunTrouble, ScheduleStatus},
};

/// How late a schedule's tick may be.
const MAX_TICK_DELAY: Duration = Duration::from_secs(5 * 60);

/// How bad an alarm is. The worst sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// A service cannot work, or data is at risk.
    Critical,
    /// Something could not be read, so anything may be wrong there.
    Unknown,
    /// Some work has failed or is held up.
    Warning,
}

impl Severity {
    /// Each of them.
    pub const ALL: [Self; 3] = [Self::Critical, Self::Unknown, Self::Warning];
}

/// What an alarm is about. At one severity, they sort in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Subject {
    Store,
    Replication,
    Storage,
    Lock,
    Election,
    Schedule,
    Run,
}

impl Subject {
    /// Each of them.
    pub const ALL: &[Self] = &[
        Self::Store,
        Self::Replication,
        Self::Storage,
        Self::Lock,
        Self::Election,
        Self::Schedule,
        Self::Run,
    ];
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Something that needs attention, or that could not be read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Alarm {
    /// How bad it is.
    pub severity: Severity,
    /// What kind of thing it is about.
    pub subject: Subject,
    /// Whose that is, unless it is the whole store's.
    pub service: Option<ServiceName>,
    /// In which environment.
    pub environment: Option<Environment>,
    /// The collection, lock, run, schedule, replica or archive.
    pub name: Option<String>,
    /// What is wrong.
    pub message: String,
    /// Why, or what to do.
    pub cause: Option<String>,
    /// Since when, in milliseconds since 1970, if that is known.
    pub since_ms: Option<u64>,
}

impl Alarm {
    pub(super) fn new(severity: Severity, subject: Subject, message: impl Into<String>) -> Self {
        let (service, environment, name, cause, since_ms) = Default::default();
        Self {
            severity,
            subject,
            service,
            environment,
            name,
            message: message.into(),
            cause,
            since_ms,
        }
    }

    fn at(self, place: &ServiceSurvey) -> Self {
        let service = Some(place.service.name().clone());
        Self { service, environment: Some(place.service.environment().clone()), ..self }
    }

    fn is_in_branch(&self) -> bool {
        self.environment.as_ref().is_some_and(|own| *own != Environment::default())
    }
}

impl fmt::Display for Alarm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.service.iter().map(ServiceName::as_str).chain(self.name.as_deref());
        let place = names.collect::<Vec<_>>().join("/");
        write!(f, "{}: ", self.severity)?;
        match &self.environment {
            Some(branch) if self.is_in_branch() => write!(f, "{place} in {branch}: ")?,
            _ if place.is_empty() => {}
            _ => write!(f, "{place}: ")?,
        }
        f.write_str(&self.message)?;
        self.cause.iter().try_for_each(|cause| write!(f, " ({cause})"))
    }
}

/// Every alarm, the worst first. Among equals `main` comes before branches, and new before old.
pub(super) fn all(survey: &Survey) -> Vec<Alarm> {
    let now = survey.time_ms.unwrap_or_default();
    let mut alarms = unknowns(survey);
    #[cfg(feature = "embedded")]
    alarms
        .extend(survey.replication.iter().flat_map(|own| &own.value).flat_map(|own| own.alarms()));
    if survey.services.is_empty() && survey.error.is_none() {
        let cause = Some("is this the right store?".into());
        alarms.push(Alarm {
            cause,
            ..Alarm::new(Severity::Warning, Subject::Store, "Nothing is declared or stored")
        });
    }
    for place in &survey.services {
        let own = storage(place)
            .into_iter()
            .chain(place.locks.items().iter().filter_map(|one| lock(one, place.locks.time_ms)))
            .chain(place.schedules.items().iter().filter_map(|one| schedule(one, now)))
            .chain(place.runs.items().iter().map(run));
        alarms.extend(own.map(|alarm| alarm.at(place)));
    }
    alarms
        .sort_by_key(|one| (one.severity, one.is_in_branch(), one.subject, Reverse(one.since_ms)));
    alarms
}

/// One alarm for each reason that anything could not be read.
fn unknowns(survey: &Survey) -> Vec<Alarm> {
    let unknown = |message: String, cause: String| Alarm {
        cause: Some(cause),
        ..Alarm::new(Severity::Unknown, Subject::Store, message)
    };
    let mut alarms = Vec::new();
    if let Some(error) = &survey.error {
        alarms.push(unknown("The store cannot be surveyed".into(), error.to_string()));
    }
    #[cfg(feature = "embedded")]
    for error in survey.replication.iter().flat_map(|own| &own.error) {
        alarms.push(unknown("The store's file cannot be read".into(), error.to_string()));
    }

    let mut by_cause = BTreeMap::<_, (BTreeSet<_>, BTreeSet<_>)>::new();
    for (index, place) in survey.services.iter().enumerate() {
        for (part, error) in place.errors() {
            let (places, parts) = by_cause.entry(error.to_string()).or_default();
            places.insert(index);
            parts.insert(part);
        }
    }
    for (cause, (places, parts)) in by_cause {
        let message = format!("Not known: {}", Vec::from_iter(parts).join(", "));
        alarms.push(match Vec::from_iter(places)[..] {
            [only] => unknown(message, cause).at(&survey.services[only]),
            ref many => {
                unknown(format!("{message}, in {} services and environments", many.len()), cause)
            }
        });
    }
    alarms
}

fn storage(place: &ServiceSurvey) -> Vec<Alarm> {
    if place.storage.value.is_none() {
        let recorded = place.report.value.iter().flat_map(|report| &report.resources);
        let alarms = recorded.filter(|one| one.state == "failed").map(|one| Alarm {
            name: Some(one.name.clone()),
            cause: one.cause.clone(),
            ..Alarm::new(Severity::Critical, Subject::Storage, "It has failed")
        });
        return alarms.collect();
    }
    let pending = || place.storage.items().iter().filter(|item| item.is_pending());
    let missing: BTreeSet<_> = pending()
        .filter(|item| {
            matches!(item.resource, Resource::Collection { .. }) && item.state == State::Missing
        })
        .map(|item| item.resource.collection())
        .collect();
    // A missing collection stands for its indexes and its view.
    let is_implied = |item: &Item| {
        !matches!(item.resource, Resource::Collection { .. })
            && item.state == State::Missing
            && missing.contains(&item.resource.collection())
    };
    pending().filter(|item| !is_implied(item)).map(resource).collect()
}

fn resource(item: &Item) -> Alarm {
    let (severity, state) = match item.state {
        State::Failed => (Severity::Critical, "has failed"),
        State::Missing => (Severity::Critical, "is missing"),
        _ => (Severity::Warning, "is not ready yet"),
    };
    Alarm {
        name: item.resource.collection().map(ToString::to_string),
        cause: item.cause.clone(),
        ..Alarm::new(severity, Subject::Storage, format!("The {} {state}", item.resource))
    }
}

fn lock(lock: &LockStatus, read_ms: Option<u64>) -> Option<Alarm> {
    let (subject, message) = match lock.kind {
        // Whoever needs it next takes it over within seconds.
        "turn" => return None,
        "election" | "seat" => (Subject::Election, "The leader has stopped renewing"),
        _ => (Subject::Lock, "The lock's holder has stopped renewing"),
    };
    let dead = lock.dead_holders().next()?;
    let is_awaited = lock.waiters.iter().any(|waiter| !waiter.looks_dead);
    let severity = if is_awaited || subject == Subject::Election {
        Severity::Critical
    } else {
        Severity::Warning
    };
    Some(Alarm {
        name: Some(lock.name.clone()),
        since_ms: read_ms.map(|read| read.saturating_sub(millis(dead.silence))),
        cause: Some(format!(
            "process {} on {}; `lockstead lock break` deposes it",
            dead.pid, dead.host
        )),
        ..Alarm::new(severity, subject, message)
    })
}

fn schedule(schedule: &ScheduleStatus, now: u64) -> Option<Alarm> {
    let tick = schedule.next_ms.filter(|tick| tick + millis(MAX_TICK_DELAY) < now)?;
    // A tick may wait for the run before it, which has alarms of its own.
    (schedule.last_state != Some(RunState::Running)).then(|| Alarm {
        name: Some(schedule.name.clone()),
        cause: Some("the service's workers start its runs; is one alive?".into()),
        since_ms: Some(tick),
        ..Alarm::new(Severity::Warning, Subject::Schedule, "The schedule is overdue")
    })
}

fn run(trouble: &RunTrouble) -> Alarm {
    let message = match &trouble.fault {
        Fault::Failed => "The run has failed".into(),
        Fault::Parked => "The run has a parked task, and waits for a retry".into(),
        Fault::Damaged => "A run is damaged".into(),
        Fault::WorkerLost => "The run's worker has stopped, and no other has taken over".into(),
        Fault::Unclaimed(kind) => format!("No worker takes the run's task of type {kind:?}"),
        Fault::More(state) => format!("More runs are {state} than alarms name"),
    };
    let severity =
        if trouble.fault == Fault::Damaged { Severity::Critical } else { Severity::Warning };
    Alarm {
        name: trouble.id.clone(),
        cause: trouble.cause.clone(),
        since_ms: trouble.since_ms,
        ..Alarm::new(severity, Subject::Run, message)
    }
}
