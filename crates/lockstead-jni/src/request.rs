//! Every request that Java can send: an object with one field, which names it.

use futures_util::{FutureExt, future::BoxFuture};
use lockstead::{Error, Result};
use serde::Deserialize;

use crate::{
    documents, elections, handles, leases, locks, logs, mutations, queries, reply::Reply, stores,
    transactions, workers, workflows,
};

/// Each is a struct of its arguments, with `async fn run(self) -> Result<Reply>`.
macro_rules! requests {
    ($($module:ident::{$($name:ident),+})+) => {
        #[derive(Deserialize)]
        enum Request {
            $($($name($module::$name),)+)+
        }

        impl Request {
            fn run(self) -> BoxFuture<'static, Result<Reply>> {
                match self {
                    $($(Self::$name(request) => request.run().boxed(),)+)+
                }
            }
        }
    };
}

requests! {
    documents::{Get, Commit, Save, Delete, LockDocument}
    elections::{OpenElection, Campaign, GetLeader, ElectionHealth}
    handles::{Forget, CountHandles}
    leases::{Remaining, Lost, FenceText, DriverFence, Release}
    locks::{Acquire, Revoke}
    logs::{SetLogLevel}
    mutations::{StartMutation, StepMutation}
    queries::{FirstRows, NextRows, Page, Count, DeleteMatches}
    stores::{Open, Close, CheckNames, Declare, AwaitReady, GetReadiness, Ping}
    transactions::{Begin, Read, Stage, End}
    workers::{StartWorker, NextAttempt, ReportProgress, StartSubRun, EndAttempt, StopWorker, AwaitWorker}
    workflows::{ReadGraph, Submit, GetRun, GetResult, ChangeRun, ListRuns, DeclareSchedule, ChangeSchedule, ListSchedules}
}

pub(crate) fn run(request: &[u8]) -> Result<BoxFuture<'static, Result<Reply>>> {
    serde_json::from_slice(request).map(Request::run).map_err(refusal)
}

/// Java's own part of a request is always right, so the fault is in a value of the user's.
pub(crate) fn refusal(cause: serde_json::Error) -> Error {
    let message = cause.to_string();
    let message = message.rsplit_once(" at line ").map_or(&*message, |(start, _)| start);
    if message.contains("surrogate") || message.contains("hex escape") {
        return Error::invalid("some text has half of a surrogate pair, which UTF-8 cannot hold");
    }
    Error::invalid(message)
}
