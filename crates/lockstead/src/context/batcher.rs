//! Letting the calls that a process's tasks make at one moment share a request.
//!
//! One request is in flight, and the next takes whatever has queued meanwhile. Nobody waits for a
//! batch to fill, and a caller who finds nothing going on makes its own request.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use lockstead_core::{Error, Result};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, timeout},
};

use super::Context;

/// What the calls of one batch weigh at most.
const BATCH_WEIGHT: usize = 1 << 20;

/// A call weighs its bytes, and this for each item that it names.
pub(super) const ITEM_WEIGHT: usize = 8 << 10;

/// A heavier call would hold up the others, and so goes by itself.
pub(super) const HEAVY: usize = BATCH_WEIGHT / 2;

/// The next request is sent beside one that has taken this much longer than twice the last.
const OVERDUE: Duration = Duration::from_millis(10);
const MAX_PATIENCE: Duration = Duration::from_secs(1);

/// A call's answer from a shared request. With `None`, it must make a request of its own.
pub(super) type Answer<T> = Option<Result<T>>;

/// One kind of call.
pub(crate) trait Call: Clone + Send + Sync + 'static {
    type Output: Send;

    fn weight(&self) -> usize {
        ITEM_WEIGHT
    }

    fn send(self, context: &Context) -> impl Future<Output = Result<Self::Output>> + Send;

    /// Gives an answer for each call, in order.
    fn send_together(
        calls: Vec<Self>,
        context: &Context,
    ) -> impl Future<Output = Vec<Answer<Self::Output>>> + Send;
}

type Queued<C> = (C, oneshot::Sender<Answer<<C as Call>::Output>>);

/// The calls of one kind to one namespace.
pub(crate) struct Batcher<C: Call> {
    context: Context,
    state: Mutex<State<C>>,
    lone_request_ended: Notify,
}

struct State<C: Call> {
    /// Each has a caller who waits, or who left after the last request was sent.
    queue: VecDeque<Queued<C>>,
    is_draining: bool,
    /// Whether the last batch had several calls, so that the next probably will.
    is_busy: bool,
    /// When the request began that a caller is making by itself.
    lone_request: Option<Instant>,
    last_duration: Duration,
}

/// Marks a caller's own request as in flight until it is dropped.
struct LoneRequest<'a, C: Call>(&'a Batcher<C>, Instant);

impl<C: Call> Drop for LoneRequest<'_, C> {
    fn drop(&mut self) {
        let Self(batcher, began) = *self;
        let mut state = batcher.state.lock();
        if state.lone_request.take_if(|current| *current == began).is_some() {
            state.last_duration = began.elapsed();
            batcher.lone_request_ended.notify_waiters();
        }
    }
}

impl<C: Call> Batcher<C> {
    pub(crate) fn new(context: &Context) -> Arc<Self> {
        let state = State {
            queue: VecDeque::new(),
            is_draining: false,
            is_busy: false,
            lone_request: None,
            last_duration: Duration::ZERO,
        };
        let context = context.clone();
        Arc::new(Self { context, state: state.into(), lone_request_ended: Notify::new() })
    }

    pub(crate) async fn call(self: &Arc<Self>, call: C) -> Result<C::Output> {
        let is_shared =
            self.context.backend.known_capabilities().has_round_trips && call.weight() <= HEAVY;
        let lone_request = is_shared.then(|| self.begin_lone_request()).flatten();
        if is_shared && lone_request.is_none() {
            let answer = self.context.tasks().wait_for(self.enqueue(call.clone())).await?;
            if let Some(result) = answer.map_err(|_| Error::shut_down())? {
                return result;
            }
        }
        call.send(&self.context).await
    }

    fn begin_lone_request(&self) -> Option<LoneRequest<'_, C>> {
        let mut state = self.state.lock();
        let is_quiet = !state.is_draining && !state.is_busy && state.lone_request.is_none();
        is_quiet.then(|| LoneRequest(self, *state.lone_request.insert(Instant::now())))
    }

    fn enqueue(self: &Arc<Self>, call: C) -> oneshot::Receiver<Answer<C::Output>> {
        let (reply, answer) = oneshot::channel();
        let mut state = self.state.lock();
        state.queue.push_back((call, reply));
        let was_draining = std::mem::replace(&mut state.is_draining, true);
        drop(state);
        if !was_draining {
            self.context.tasks().spawn("batch", Arc::clone(self).drain());
        }
        answer
    }

    fn patience(&self) -> Duration {
        let longest = MAX_PATIENCE.min(self.context.backend.limit() / 4);
        longest.min(2 * self.state.lock().last_duration + OVERDUE)
    }

    async fn drain(self: Arc<Self>) {
        let lone_request_ended = self.lone_request_ended.notified();
        if self.state.lock().lone_request.is_some() {
            let _ = timeout(self.patience(), lone_request_ended).await;
            self.state.lock().lone_request = None;
        }
        loop {
            // The tasks that are ready to run may be about to call.
            tokio::task::yield_now().await;
            let Some((batch, is_full)) = self.take_batch() else { return };
            let mut request = Box::pin(Arc::clone(&self).send(batch));
            if is_full || timeout(self.patience(), &mut request).await.is_err() {
                self.context.tasks().spawn("batch", request);
            }
        }
    }

    /// The next calls, and whether more are left. `None` ends the draining.
    fn take_batch(&self) -> Option<(Vec<Queued<C>>, bool)> {
        let mut state = self.state.lock();
        let mut batch = Vec::new();
        let mut weight = 0;
        while weight < BATCH_WEIGHT
            && let Some((call, reply)) = state.queue.pop_front()
        {
            if !reply.is_closed() {
                weight += call.weight();
                batch.push((call, reply));
            }
        }
        if batch.is_empty() {
            state.is_draining = false;
            return None;
        }
        state.is_busy = batch.len() > 1;
        Some((batch, !state.queue.is_empty()))
    }

    async fn send(self: Arc<Self>, mut batch: Vec<Queued<C>>) {
        let began = Instant::now();
        if batch.len() == 1
            && let Some((call, mut reply)) = batch.pop()
        {
            tokio::select! {
                biased;
                result = call.send(&self.context) => drop(reply.send(Some(result))),
                () = reply.closed() => {}
            }
        } else {
            let (calls, replies): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
            for (reply, answer) in
                replies.into_iter().zip(C::send_together(calls, &self.context).await)
            {
                let _ = reply.send(answer);
            }
        }
        self.state.lock().last_duration = began.elapsed();
    }
}
