//! A follower's reports to its source, which is how the source knows when it stops.

use std::time::Duration;

use super::{DownstreamKind, Follower, Progress};
use crate::context::HOST;

/// How often a running follower reports.
const INTERVAL: Duration = Duration::from_secs(1);

/// A report is a write to the source, so one with no news is sent only this often.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(3);

impl Follower {
    /// The replica's name at its source: its host and its path.
    pub fn name(&self) -> String {
        format!("{}:{}", *HOST, self.journal.path().display())
    }

    /// `None` unless the store is a replica.
    async fn progress(&self, is_continuous: bool) -> Option<Progress> {
        let standing = self.journal.standing().await.ok()?;
        let following = standing.following()?;
        Some(Progress {
            kind: DownstreamKind::Replica,
            name: self.name(),
            position: standing.position,
            trouble: following.divergence.clone().or(following.trouble.clone()),
            is_continuous,
        })
    }

    /// Reports once. If that fails, the source notices the silence.
    pub(super) async fn report_progress(&self, is_continuous: bool) {
        if let Some(progress) = self.progress(is_continuous).await {
            let _ = self.transport.report(progress).await;
        }
    }

    /// Reports until it is dropped.
    pub(super) async fn keep_reporting(&self) -> std::convert::Infallible {
        let clock = self.store.clock();
        let mut last: Option<(Progress, Duration)> = None;
        loop {
            if let Some(progress) = self.progress(true).await
                && last
                    .as_ref()
                    .is_none_or(|(sent, at)| *sent != progress || clock.now() >= *at + HEARTBEAT)
            {
                let _ = self.transport.report(progress.clone()).await;
                last = Some((progress, clock.now()));
            }
            clock.sleep_until(clock.now() + INTERVAL).await;
        }
    }
}
