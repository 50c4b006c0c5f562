//! A store's background tasks, and the work that its shutdown waits for.
//!
//! Every task runs on the runtime that the store was opened on, whichever thread asks for it. One
//! that dies may have been renewing a lease or an environment, so its death closes the store.

use std::sync::{Arc, OnceLock, Weak};

use lockstead_core::{Error, ErrorKind, Result};
use tokio::runtime::Handle;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::{AbortOnDropHandle, TaskTracker, task_tracker::TaskTrackerToken},
};

/// Keeps [`Store::shutdown`](crate::Store::shutdown) waiting, up to its deadline, until dropped.
///
/// Commits, transactions, imports, [`Lock::run`](crate::lock::Lock::run), elections and pending
/// storage each hold one by themselves. Give one to any other task that should get to finish.
#[derive(Clone)]
pub struct Dependent {
    stopping: Arc<CancellationToken>,
    _counted: TaskTrackerToken,
}

impl std::fmt::Debug for Dependent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Dependent").finish_non_exhaustive()
    }
}

impl Dependent {
    /// Resolves once a shutdown has begun. The store works as usual until every dependent is gone.
    pub async fn stopping(&self) {
        self.stopping.cancelled().await;
    }
}

/// One store's runtime and tasks. Clones share them.
#[derive(Clone)]
pub(crate) struct Tasks(Arc<Shared>);

struct Shared {
    runtime: Result<Handle>,
    dependents: TaskTracker,
    /// In an `Arc`, since every commit clones it and a token's own clone takes a mutex.
    stopping: Arc<CancellationToken>,
    /// Why tasks can no longer be relied on.
    failure: OnceLock<Error>,
    has_failed: CancellationToken,
    _ends_the_runtime_watch: DropGuard,
}

impl Tasks {
    /// Takes the current runtime. Without one, the store is closed from the start.
    pub(crate) fn on_current_runtime() -> Self {
        let runtime = Handle::try_current().map_err(|cause| {
            Error::new(ErrorKind::Closed, "the store was opened outside a Tokio runtime")
                .with_source(cause)
        });
        let dropped = CancellationToken::new();
        let tasks = Self(Arc::new(Shared {
            runtime,
            dependents: TaskTracker::new(),
            stopping: Arc::default(),
            failure: OnceLock::new(),
            has_failed: CancellationToken::new(),
            _ends_the_runtime_watch: dropped.clone().drop_guard(),
        }));
        // It does nothing but die with the runtime, which an idle store would not notice otherwise.
        tasks.spawn("runtime watch", dropped.cancelled_owned());
        tasks
    }

    /// Runs a task to its end.
    pub(crate) fn spawn(
        &self,
        name: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        let runtime = match &self.0.runtime {
            Ok(runtime) => runtime,
            Err(error) => return self.0.fail(error.clone()),
        };
        let alarm = DeathAlarm { tasks: Arc::downgrade(&self.0), name };
        runtime.spawn(async move {
            task.await;
            alarm.disarm();
        });
    }

    /// Runs a task, and drops it when `stop` is cancelled.
    pub(crate) fn spawn_until(
        &self,
        stop: CancellationToken,
        name: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        self.spawn(name, async move {
            tokio::select! {
                biased;
                () = stop.cancelled() => {}
                () = task => {}
            }
        });
    }

    /// Runs a task for a caller who takes its result, or its death, from the handle.
    pub(crate) fn spawn_owned<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> Result<AbortOnDropHandle<T>> {
        let runtime = self.0.runtime.as_ref().map_err(Error::clone)?;
        Ok(AbortOnDropHandle::new(runtime.spawn(task)))
    }

    /// Whether tasks can go on while one of them keeps its thread busy.
    pub(crate) fn has_several_threads(&self) -> bool {
        self.0.runtime.as_ref().is_ok_and(|runtime| runtime.metrics().num_workers() > 1)
    }

    /// Fails once a task has died.
    pub(crate) fn check(&self) -> Result<()> {
        self.0.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Resolves once a task has died.
    pub(crate) async fn failure(&self) -> Error {
        self.0.has_failed.cancelled().await;
        self.check().err().unwrap_or_else(Error::shut_down)
    }

    /// Waits for something that a background task does, unless a task has died.
    pub(crate) async fn wait_for<T>(&self, answer: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            output = answer => Ok(output),
            error = self.failure() => Err(error),
        }
    }

    pub(crate) fn dependent(&self) -> Dependent {
        Dependent { stopping: Arc::clone(&self.0.stopping), _counted: self.0.dependents.token() }
    }

    /// Tells every dependent, and waits until none is left.
    pub(crate) async fn stop(&self) {
        self.0.stopping.cancel();
        self.0.dependents.close();
        self.0.dependents.wait().await;
    }
}

impl Shared {
    fn fail(&self, error: Error) {
        let _ = self.failure.set(error);
        self.has_failed.cancel();
    }
}

/// Closes the store if it is dropped with a task that has not ended.
struct DeathAlarm {
    tasks: Weak<Shared>,
    name: &'static str,
}

impl DeathAlarm {
    fn disarm(mut self) {
        self.tasks = Weak::new();
    }
}

impl Drop for DeathAlarm {
    fn drop(&mut self) {
        let Some(tasks) = self.tasks.upgrade() else { return };
        let message = if std::thread::panicking() {
            format!("the store's {} task has panicked; open the store again", self.name)
        } else {
            "the Tokio runtime that the store was opened on has shut down; open it on one that outlives it".to_owned()
        };
        tasks.fail(Error::new(ErrorKind::Closed, message));
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_task_that_ends_or_is_stopped_is_no_failure_and_one_that_panics_is() {
        let tasks = Tasks::on_current_runtime();
        let stop = CancellationToken::new();
        tasks.spawn("short", async {});
        tasks.spawn_until(stop.clone(), "long", pending());
        stop.cancel();
        tasks.spawn("faulty", async { panic!("on purpose") });
        let error = tasks.wait_for(pending::<()>()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Closed);
        assert!(error.to_string().contains("faulty task has panicked"), "{error}");
    }

    #[test]
    fn a_runtime_that_is_missing_or_has_ended_is_noticed() {
        assert!(Tasks::on_current_runtime().check().is_err());

        let runtime = tokio::runtime::Runtime::new().unwrap();
        let tasks = runtime.block_on(async { Tasks::on_current_runtime() });
        assert_eq!(tasks.check(), Ok(()));
        drop(runtime);
        assert!(tasks.check().unwrap_err().to_string().contains("has shut down"));
    }

    #[tokio::test]
    async fn a_stop_tells_dependents_and_waits_for_them() {
        let tasks = Tasks::on_current_runtime();
        let dependent = tasks.dependent();
        assert_eq!(dependent.stopping().now_or_never(), None);
        assert_eq!(tasks.stop().now_or_never(), None);
        assert_eq!(dependent.stopping().now_or_never(), Some(()));
        drop(dependent);
        assert_eq!(tasks.stop().now_or_never(), Some(()));
    }
}
