//! Running requests.
//!
//! A quick one runs on its caller's thread, which saves two hand-offs. Any other goes on in a task,
//! and its reply is queued for Java's dispatching thread. Each such task queues exactly one reply.

use std::{
    collections::HashMap,
    io,
    panic::AssertUnwindSafe,
    sync::{Arc, LazyLock},
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use async_channel::{Receiver, Sender};
use futures_util::{FutureExt, future::BoxFuture};
use lockstead::Error;
use lockstead_core::seam::allow_blocking;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tokio_util::sync::CancellationToken;

use crate::{reply::Reply, request};

/// How long a caller's thread stays here, where it cannot be interrupted.
const PATIENCE: Duration = Duration::from_millis(50);

/// A thread with less stack than this runs no request, since an overflow here would end the JVM.
const MIN_STACK_BYTES: usize = if cfg!(debug_assertions) { 896 << 10 } else { 384 << 10 };

/// How many replies may queue before their tasks wait.
const QUEUE: usize = 1024;

/// All stores share it, and it lives as long as the process.
static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    // With one thread, a release could not return before its write.
    let threads = thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 8));
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(threads).thread_name("lockstead").enable_all().build()
});

/// The calls that are going on in tasks.
static RUNNING: LazyLock<Mutex<HashMap<i64, CancellationToken>>> = LazyLock::new(Mutex::default);

/// A reply, after the id of its call.
type Addressed = Vec<u8>;

static REPLIES: LazyLock<(Sender<Addressed>, Receiver<Addressed>)> =
    LazyLock::new(|| async_channel::bounded(QUEUE));

/// Starts a call. Returns its reply, or else queues that later.
pub(crate) fn start(call: i64, request: Vec<u8>, may_run_here: bool) -> Option<Vec<u8>> {
    let runtime = match &*RUNTIME {
        Ok(runtime) => runtime,
        Err(cause) => {
            let error = Error::unavailable(format!("cannot start Lockstead's threads: {cause}"));
            return Some(Reply::failure(&error).into_bytes());
        }
    };
    let mut answer = answer(request).boxed();
    if may_run_here && stacker::remaining_stack().is_some_and(|left| left >= MIN_STACK_BYTES) {
        let _entered = runtime.enter();
        if let Some(reply) = allow_blocking(|| run_here(&mut answer)) {
            return Some(reply.into_bytes());
        }
    }
    let cancelled = CancellationToken::new();
    RUNNING.lock().insert(call, cancelled.clone());
    runtime.spawn(async move {
        let reply = cancelled.run_until_cancelled(answer).await.unwrap_or_else(Reply::cancelled);
        RUNNING.lock().remove(&call);
        let _ = REPLIES.0.send([&call.to_be_bytes(), &*reply.into_bytes()].concat()).await;
    });
    None
}

async fn answer(request: Vec<u8>) -> Reply {
    let run = async move { request::run(&request)?.await };
    match AssertUnwindSafe(run).catch_unwind().await {
        Ok(Ok(reply)) => reply,
        Ok(Err(error)) => Reply::failure(&error),
        Err(_) => Reply::failure(&Error::internal("Lockstead's native library has panicked")),
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Polls for a moment. The runtime's own `block_on` would need a timer for each call.
fn run_here(answer: &mut BoxFuture<'static, Reply>) -> Option<Reply> {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let give_up_at = Instant::now() + PATIENCE;
    loop {
        if let Poll::Ready(reply) = answer.poll_unpin(&mut Context::from_waker(&waker)) {
            return Some(reply);
        }
        thread::park_timeout(give_up_at.checked_duration_since(Instant::now())?);
    }
}

/// Drops a call's future, unless it has ended.
pub(crate) fn cancel(call: i64) {
    let running = RUNNING.lock().get(&call).cloned();
    running.inspect(|call| call.cancel());
}

/// Blocks until a task has a reply.
pub(crate) fn next_reply() -> Addressed {
    REPLIES.1.recv_blocking().unwrap_or_default()
}
