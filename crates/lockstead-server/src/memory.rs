//! Keeping the server within its memory limit, and large requests off the threads that renew.
//!
//! Each request reserves what it is about to need from one pool, and is refused if that is not there.

use std::{sync::Arc, task::Poll};

use axum::{
    body::{Body, HttpBody},
    extract::{FromRequestParts, Request, State},
    http::{header, request::Parts},
    middleware::Next,
    response::{IntoResponse, Response},
};
use futures_util::stream;
use lockstead::{Error, MemoryAccount, MemoryPool, Reservation};
use parking_lot::Mutex;
use tokio::runtime::{Handle, RuntimeFlavor};

use crate::{
    app::App,
    problem::{ApiResult, Problem},
};

/// What the process needs before any request: its code, its threads and the store's caches.
const BASE_BYTES: usize = 96 << 20;

/// The least memory limit that leaves requests any room.
pub const MIN_MEMORY_BYTES: usize = 128 << 20;

/// A request that holds more than this for its input takes milliseconds at each step.
const HEAVY_BYTES: usize = 2 << 20;

/// A reply up to this size is not counted. A larger one is sent in pieces of this size.
const PIECE_BYTES: usize = 64 << 10;

/// The part of a limit that requests may reserve. The allocator keeps some of what has been freed.
pub(crate) fn pool_within(limit: usize) -> MemoryPool {
    MemoryPool::new(limit.saturating_sub(BASE_BYTES) / 3 * 2)
}

/// One request's memory.
#[derive(Clone)]
pub(crate) struct Memory(Arc<Mutex<Reservation>>, MemoryAccount);

impl Memory {
    /// For work that makes reservations of its own.
    pub(crate) fn account(&self) -> MemoryAccount {
        self.1.clone()
    }

    /// Reserves memory until the handler has returned.
    pub(crate) async fn hold(&self, bytes: usize) -> ApiResult<()> {
        let was_heavy = self.is_heavy();
        self.0.lock().grow(bytes)?;
        if !was_heavy && self.is_heavy() {
            // The request goes on in its next poll, which knows that it is heavy.
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    pub(crate) fn release(&self) {
        self.0.lock().shrink(usize::MAX);
    }

    fn is_heavy(&self) -> bool {
        self.0.lock().bytes() > HEAVY_BYTES
    }
}

impl FromRequestParts<App> for Memory {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, _: &App) -> ApiResult<Self> {
        let found = request.extensions.get().cloned();
        found.ok_or_else(|| Error::internal("the route has no memory account").into())
    }
}

/// Gives a request its [`Memory`].
pub(crate) async fn account_for(
    State(app): State<App>,
    mut request: Request,
    next: Next,
) -> Response {
    let account = app.memory.account();
    let memory = Memory(Arc::new(Mutex::new(account.empty())), account);
    request.extensions_mut().insert(memory.clone());
    let mut handler = std::pin::pin!(next.run(request));
    let response = std::future::poll_fn(|context| -> Poll<Response> {
        // Parsing and checking never yield, so other tasks move to another thread meanwhile.
        if memory.is_heavy() && Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread {
            tokio::task::block_in_place(|| handler.as_mut().poll(context))
        } else {
            handler.as_mut().poll(context)
        }
    });
    let response = response.await;
    memory.release();
    held_until_sent(response, memory.1.empty()).await
}

/// Counts a large reply for as long as a slow client takes to read it.
async fn held_until_sent(response: Response, mut reservation: Reservation) -> Response {
    if response.body().size_hint().exact().is_none_or(|length| length <= PIECE_BYTES as u64) {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let mut rest = match axum::body::to_bytes(body, usize::MAX).await {
        Ok(bytes) => bytes,
        Err(error) => return Problem::from(Error::internal(error.to_string())).into_response(),
    };
    reservation.grow_regardless(rest.len());
    head.headers.insert(header::CONTENT_LENGTH, rest.len().into());
    let pieces = std::iter::from_fn(move || {
        let _reserved = &reservation;
        (!rest.is_empty()).then(|| Ok::<_, Error>(rest.split_to(rest.len().min(PIECE_BYTES))))
    });
    Response::from_parts(head, Body::from_stream(stream::iter(pieces)))
}
