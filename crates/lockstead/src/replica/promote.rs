//! Making a replica the primary.

use lockstead_core::{Error, ErrorKind, Result};

use super::{Follower, Role, Standing};
use crate::{context::random_id, grants, store::Store};

/// How a promotion went.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Promotion {
    /// The last position that it took over from the old primary.
    pub after: u64,
    /// What may have been lost, if it was forced.
    pub risk: Option<String>,
}

impl Follower {
    /// Demotes the source, takes over all that it has, and makes the replica the primary. Nothing
    /// is lost. If this fails half way, both refuse writes, and calling it again finishes the job.
    ///
    /// Every grant is dropped, and tokens go on rising.
    pub async fn promote(&self) -> Result<Promotion> {
        let own = self.journal.standing().await?;
        let following = own.following().ok_or_else(|| not_a_replica(&own.role))?;
        if let Some(divergence) = &following.divergence {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("the replica is unhealthy: {divergence}"),
            ));
        }
        // First, to keep short the time in which neither takes writes, and to notice a fork.
        self.drain(false).await?;
        let successor = following.bid.unwrap_or_else(random_id);
        self.note(move |following| following.bid = Some(successor)).await?;
        let last = self.transport.demote(successor).await?;
        self.drain(false).await?;
        let is_drained = move |own: &Standing| match &own.role {
            Role::Replica(_) if own.position == last.position => Ok(()),
            Role::Replica(_) => Err(Error::unavailable("the source changed meanwhile; try again")),
            other => Err(not_a_replica(other)),
        };
        let after = self.journal.take_over(grants::dropped, is_drained).await?;
        Ok(Promotion { after, risk: None })
    }
}

impl Store {
    /// What [forcing a promotion](Self::force_promotion) may lose.
    pub async fn promotion_risk(&self) -> Result<String> {
        let own = self.journal()?.standing().await?;
        let position = own.position;
        let last_word = match &own.role {
            Role::Replica(following) => format!(
                "; when last heard from, {} ago, it was {} ahead",
                humantime::format_duration(following.silence(self.clock().wall())),
                own.lag().unwrap_or(0)
            ),
            Role::Demoted { .. } => String::new(),
            other => return Err(not_a_replica(other)),
        };
        Ok(format!(
            "whatever the old primary committed after position {position} is lost{last_word}. If it still runs, stop it: both would take writes and grant locks"
        ))
    }

    /// Makes a replica the primary without a word to the old one. Commits that had not reached the
    /// replica are lost; the old primary keeps them, and is recognised as a fork if it returns.
    pub async fn force_promotion(&self) -> Result<Promotion> {
        let risk = Some(self.promotion_risk().await?);
        let is_standby = |own: &Standing| match &own.role {
            Role::Replica(_) | Role::Demoted { .. } => Ok(()),
            other => Err(not_a_replica(other)),
        };
        Ok(Promotion { after: self.journal()?.take_over(grants::dropped, is_standby).await?, risk })
    }
}

fn not_a_replica(role: &Role) -> Error {
    let fault = match role {
        Role::Primary => "is the primary already",
        Role::Backup { .. } => "is a backup; restore it instead",
        _ => "has made way for a replica; follow that one first",
    };
    Error::new(ErrorKind::Invalid, format!("this store {fault}"))
}
