//! SQL++ transactions. One lives in the memory of the query node that began it, and touches no
//! document until `COMMIT`, so a client that pauses in the middle holds nothing up.

use std::time::Duration;

use lockstead_core::{Error, Result};
use serde_json::Value;

use crate::{
    CouchbaseBackend, denial,
    kv::{self, Kv, Stored},
    place::{Place, RECORDS},
    query::{QueryError, QueryResponse, Statement, quoted},
    rest::Rest,
};

const CONTEXT_LOST: u32 = 17004;
const COMMIT_FAILED: u32 = 17007;
const EXPIRED: u32 = 17010;

/// Causes that a new transaction may get past, although the server has given up on the old one.
const PASSING: [&str; 2] = ["expired", "timeout"];

/// Why a transaction did not commit, or may not have.
pub(crate) enum Setback {
    /// Nothing was written, and starting again may succeed.
    Retry(Error),
    Final(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// For a statement before `COMMIT`, whose failure leaves nothing behind.
impl From<QueryError> for Setback {
    fn from(failure: QueryError) -> Self {
        match failure.code() {
            Some(CONTEXT_LOST | EXPIRED) => Self::Retry(failure.into()),
            // Its node has gone, and another can begin afresh.
            None => match Error::from(failure) {
                error if error.is_transient() => Self::Retry(error),
                error => Self::Final(error),
            },
            _ if failure.lacks_keyspace() || failure.is_worth_retrying() == Some(true) => {
                Self::Retry(failure.into())
            }
            _ => Self::Final(failure.into()),
        }
    }
}

impl From<Setback> for Error {
    fn from(setback: Setback) -> Self {
        let (Setback::Retry(error) | Setback::Final(error)) = setback;
        error
    }
}

pub(crate) struct Transaction<'a> {
    rest: &'a Rest,
    bucket: String,
    node: String,
    id: Value,
}

impl<'a> Transaction<'a> {
    /// Begins a transaction on the collections of one scope.
    pub(crate) async fn begin(rest: &'a Rest, scope: &Place) -> Result<Self, Setback> {
        // By default the server's own records go to the default scope, out of a confined user's reach.
        let begin = Statement::new("BEGIN WORK")
            .with("atrcollection", scope.beside(RECORDS).keyspace())
            .with("durability_level", "majorityAndPersistActive")
            .with("txtimeout", "15s");
        let (node, answer) = rest.query_anywhere(&begin).await?;
        let id = answer.results.first().and_then(|row| row.get("txid")).cloned();
        Ok(Self {
            rest,
            bucket: quoted(&scope.bucket),
            node,
            id: id.ok_or_else(|| Error::incompatible("Couchbase: BEGIN WORK returned no txid"))?,
        })
    }

    pub(crate) async fn run(&self, statement: Statement) -> Result<QueryResponse, QueryError> {
        self.rest.query_at(&self.node, &statement.with("txid", self.id.clone())).await
    }

    pub(crate) async fn commit(self) -> Result<(), Setback> {
        let Err(failure) = self.run(Statement::new("COMMIT")).await else { return Ok(()) };
        Err(match failure.code() {
            Some(COMMIT_FAILED) if failure.says("durability") && failure.says("impossible") => {
                Setback::Final(kv::not_durable())
            }
            Some(COMMIT_FAILED) if failure.says("authentication failure") => {
                Setback::Final(denial::lacks_role(&self.rest.user, "data_writer", &self.bucket))
            }
            // The server has other codes for a commit that is ambiguous or failed part of the way.
            Some(COMMIT_FAILED | CONTEXT_LOST)
                if failure.is_worth_retrying() == Some(true) || !failure.says("ambiguous") =>
            {
                let may_pass = PASSING.iter().any(|cause| failure.says(cause));
                match failure.is_worth_retrying() == Some(false) && !may_pass {
                    true => Setback::Final(Error::invalid(format!(
                        "{}; nothing was written",
                        Error::from(failure)
                    ))),
                    false => Setback::Retry(failure.into()),
                }
            }
            _ if matches!(failure, QueryError::Unsent(_)) => Setback::Retry(failure.into()),
            _ => Setback::Final(match Error::from(failure) {
                error if error.is_transient() => Error::outcome_unknown(error),
                error => error,
            }),
        })
    }

    /// If this fails too, the transaction runs out of time.
    pub(crate) async fn roll_back(self) {
        let _ = self.run(Statement::new("ROLLBACK")).await;
    }
}

impl CouchbaseBackend {
    /// A document's committed state.
    ///
    /// While it is staged, the data service shows the old state even if the transaction has
    /// committed. That usually passes in a moment. If not, only a transaction can tell.
    pub(crate) async fn read_committed(&self, kv: &Kv, id: &str) -> Result<Option<Stored>> {
        for pause in [2, 8, 30, 100].map(Duration::from_millis) {
            match kv.read(id).await? {
                Some(Stored { is_staged: true, .. }) => tokio::time::sleep(pause).await,
                settled => return Ok(settled),
            }
        }
        let transaction = Transaction::begin(&self.rest, kv.place()).await?;
        let select =
            format!("SELECT META(d).cas, d AS body FROM {} AS d USE KEYS $keys", kv.place());
        let answer = transaction.run(Statement::new(select).with("$keys", vec![id])).await;
        transaction.roll_back().await;
        Ok(answer?.results.first().map(|row| Stored {
            cas: row["cas"].as_u64().unwrap_or_default(),
            bytes: row["body"].to_string().into_bytes(),
            is_staged: true,
        }))
    }
}
