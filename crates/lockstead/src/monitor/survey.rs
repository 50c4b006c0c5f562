//! What a monitor has found.

use std::sync::Arc;

use lockstead_core::{Error, Result};

use super::{Alarm, alarm, no_answer};
use crate::{
    lock::LockStatus,
    service::Service,
    storage::{EnvironmentStatus, Item, StorageReport},
    workflow::{RunTrouble, ScheduleStatus},
};

/// Something as it was last read, and why it has not been read since.
#[derive(Debug)]
#[non_exhaustive]
pub struct Reading<T> {
    /// The last value, if it has ever been read.
    pub value: Option<Arc<T>>,
    /// When that was, in milliseconds since 1970.
    pub time_ms: Option<u64>,
    /// Why the latest attempt failed, if it did.
    pub error: Option<Error>,
}

impl<T> Default for Reading<T> {
    fn default() -> Self {
        Self { value: None, time_ms: None, error: None }
    }
}

impl<T> Clone for Reading<T> {
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), time_ms: self.time_ms, error: self.error.clone() }
    }
}

impl<T> Reading<T> {
    /// A failure keeps the last value.
    pub(super) fn update(&mut self, outcome: Result<T>, time_ms: u64) {
        match outcome {
            Ok(value) => {
                *self = Self { value: Some(value.into()), time_ms: Some(time_ms), error: None }
            }
            Err(error) => self.error = Some(error),
        }
    }
}

impl<T> Reading<Vec<T>> {
    /// The last values, or none.
    pub fn items(&self) -> &[T] {
        self.value.as_deref().map_or(&[], Vec::as_slice)
    }
}

/// One service in one environment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServiceSurvey {
    /// A handle for [looking](crate::Store::inspect) at it.
    pub service: Service,
    /// How it is used, unless it is `main`.
    pub usage: Option<EnvironmentStatus>,
    /// A look at its real storage.
    pub storage: Reading<Vec<Item>>,
    /// What the storage manager has recorded.
    pub report: Reading<StorageReport>,
    /// Its locks and elections that are in use.
    pub locks: Reading<Vec<LockStatus>>,
    /// Its schedules.
    pub schedules: Reading<Vec<ScheduleStatus>>,
    pub(super) runs: Reading<Vec<RunTrouble>>,
    /// Why the service's other environments could not be listed.
    pub(super) listing_error: Option<Error>,
}

impl ServiceSurvey {
    pub(super) fn new(service: Service) -> Self {
        let (usage, storage, report, locks, schedules, runs, listing_error) = Default::default();
        Self { service, usage, storage, report, locks, schedules, runs, listing_error }
    }

    /// Whether the manifest says what storage it should have.
    pub fn is_declared(&self) -> bool {
        self.service.storage().is_in_manifest()
    }

    /// Why its runs cannot be read just now, if they cannot.
    pub fn runs_error(&self) -> Option<&Error> {
        self.runs.error.as_ref()
    }

    /// Each part that could not be read, with the reason.
    pub(super) fn errors(&self) -> impl Iterator<Item = (&'static str, &Error)> {
        let errors = [
            ("storage", self.report.error.as_ref().or(self.storage.error.as_ref())),
            ("locks", self.locks.error.as_ref()),
            ("runs", self.runs.error.as_ref()),
            ("schedules", self.schedules.error.as_ref()),
            ("environments", self.listing_error.as_ref()),
        ];
        errors.into_iter().filter_map(|(part, error)| Some((part, error?)))
    }
}

/// A store at about one time.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Survey {
    /// When it was begun, in milliseconds since 1970, unless none has ended yet.
    pub time_ms: Option<u64>,
    /// Why it may lack services, or is older than it should be.
    pub error: Option<Error>,
    /// Those in `main` first, and then by service and environment.
    pub services: Vec<ServiceSurvey>,
    /// An embedded store's role, replicas and archives.
    #[cfg(feature = "embedded")]
    pub replication: Option<Reading<super::Replication>>,
    /// All that needs attention or could not be read, worst first. Without any, all is well.
    pub alarms: Vec<Alarm>,
    /// How long it waited for looks at storage.
    pub(super) waited: std::time::Duration,
}

impl Survey {
    /// Whether everything could be read.
    pub fn is_complete(&self) -> bool {
        self.alarms.iter().all(|alarm| alarm.severity != super::Severity::Unknown)
    }

    /// The same survey, when the next should have replaced it.
    pub(super) fn overdue(&self) -> Self {
        let mut survey = Self { error: Some(no_answer()), ..self.clone() };
        survey.alarms = alarm::all(&survey);
        survey
    }
}
