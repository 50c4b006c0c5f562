//! Work that goes on while its caller looks elsewhere.

use tokio::task::{JoinError, JoinSet};

/// Runs `work` on a task of its own, until it ends or this future is dropped.
///
/// A stream that loses a `select!` stays in the middle of its call. If that call held something
/// that others wait for, the caller's next call would wait for the caller itself.
pub async fn driven<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let mut task = JoinSet::new();
    task.spawn(work);
    match task.join_next().await.map(|ended| ended.map_err(JoinError::try_into_panic)) {
        Some(Ok(output)) => output,
        Some(Err(Ok(panic))) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and the caller with it.
        _ => std::future::pending().await,
    }
}
