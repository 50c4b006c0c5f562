//! An embedded store's role, replicas and archives, and the alarms about them.

use std::time::Duration;

use lockstead_core::{ErrorKind, Result};

use super::{Alarm, Severity, Subject};
use crate::{
    context::millis,
    replica::{Downstream, Journal, Role, Standing},
};

/// How an embedded store stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Replication {
    /// Its role and position.
    pub standing: Standing,
    /// Why it is an unhealthy replica, if it is one.
    pub complaint: Option<String>,
    /// Its replicas and archives.
    pub downstreams: Vec<Downstream>,
    /// Why its disk takes no writes, if it takes none.
    pub disk_trouble: Option<String>,
    time_ms: u64,
}

impl Replication {
    pub(super) async fn read(journal: &Journal, wall: Duration) -> Result<Self> {
        journal.check_open().await?;
        let standing = journal.standing().await?;
        let takes_writes = standing.position > 0 && !matches!(standing.role, Role::Backup { .. });
        let room = if takes_writes { journal.check_room().await } else { Ok(()) };
        // A folder that takes no new files may hold a store that works.
        let disk_trouble = room.err().filter(|error| error.kind() != ErrorKind::Denied);
        Ok(Self {
            complaint: standing.following().and_then(|following| following.complaint(wall)),
            downstreams: journal.downstreams().await?,
            disk_trouble: disk_trouble.map(|error| error.to_string()),
            standing,
            time_ms: millis(wall),
        })
    }

    pub(super) fn alarms(&self) -> Vec<Alarm> {
        let critical = |subject, message: &str, cause: &str| Alarm {
            cause: Some(cause.to_owned()),
            ..Alarm::new(Severity::Critical, subject, message)
        };
        let mut alarms = Vec::new();
        if let Some(trouble) = &self.disk_trouble {
            alarms.push(critical(Subject::Store, "The store's disk takes no writes", trouble));
        }
        if let Role::Demoted { .. } = self.standing.role {
            let cause = "it takes no writes, and falls behind; use its successor, or follow that";
            alarms.push(critical(Subject::Replication, "This store was demoted", cause));
        }
        if let Some(complaint) = &self.complaint {
            alarms.push(critical(Subject::Replication, "This replica is unhealthy", complaint));
        }
        for downstream in &self.downstreams {
            let Some(complaint) = downstream.complaint() else { continue };
            let message = format!("The {} is not kept up to date", downstream.progress.kind.name());
            let cause = format!("{complaint}; `lockstead replica forget` retires it");
            alarms.push(Alarm {
                name: Some(downstream.progress.name.clone()),
                since_ms: Some(
                    self.time_ms.saturating_sub(millis(downstream.silence.max(downstream.delay))),
                ),
                ..critical(Subject::Replication, &message, &cause)
            });
        }
        alarms
    }
}
