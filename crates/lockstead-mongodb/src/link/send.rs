//! Running one request to its end, whatever its caller does.
//!
//! A driver's future must not be dropped. Its session would go back to the pool while the server
//! still works in it, and whoever took that session next would wait. So each request has a task of
//! its own, and the server is told how long it may take.

use std::{pin::pin, sync::Arc, time::Duration};

use bson::{Document, doc};
use lockstead_core::{Error, Result};
use mongodb::{Client, Database, error as driver, event::cmap::CmapEvent, options::ServerAddress};
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::Instant};

use super::Link;
use crate::error;

/// How often a slow request's caller looks whether it is still worth waiting.
const LOOK_EVERY: Duration = Duration::from_millis(250);

const MIN_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_millis(250);

/// What a request cannot succeed without.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Needs {
    Primary,
    Majority,
}

/// How a request ended.
pub(crate) enum Sent<T> {
    /// The driver has finished with it. `server` is where it went, or `None` if it never left.
    Done { output: T, server: Option<ServerAddress> },
    /// No answer is to be expected, for this reason. The server may yet carry it out.
    Abandoned(Error),
}

/// Where the driver is sending a request.
#[derive(Default)]
struct Route {
    chosen: Option<ServerAddress>,
    connected: Option<ServerAddress>,
}

tokio::task_local! {
    static ROUTE: Arc<Mutex<Route>>;
}

/// The driver does not return a request's server. It reports each use of a connection, though, on
/// the task that makes the request.
pub(super) fn note_route(event: CmapEvent) {
    let _ = ROUTE.try_with(|route| match event {
        CmapEvent::ConnectionCheckoutStarted(event) => route.lock().chosen = Some(event.address),
        CmapEvent::ConnectionCheckedOut(event) => route.lock().connected = Some(event.address),
        _ => {}
    });
}

impl Link {
    /// Waits for a primary, and runs a request. After an error, nothing was sent.
    pub(crate) async fn send<T: Send + 'static>(
        &self,
        needs: Needs,
        request: impl Future<Output = T> + Send + 'static,
    ) -> Result<Sent<T>> {
        self.send_in_session(needs, None, request).await
    }

    /// The same. If the caller leaves, the server is told to stop the work of `session`, which the
    /// request's output must own, so that nobody else has it by then.
    pub(super) async fn send_in_session<T: Send + 'static>(
        &self,
        needs: Needs,
        session: Option<Document>,
        request: impl Future<Output = T> + Send + 'static,
    ) -> Result<Sent<T>> {
        self.await_primary().await?;
        self.check(needs)?;
        let route = Arc::new(Mutex::new(Route::default()));
        let (reply, output) = oneshot::channel();
        let request = Box::pin(ROUTE.scope(Arc::clone(&route), request));
        tokio::spawn(self.clone().finish(request, session, reply));
        tokio::select! {
            biased;
            output = output => Ok(match output {
                Ok(output) => Sent::Done { output, server: route.lock().connected.take() },
                Err(_) => Sent::Abandoned(Error::internal("MongoDB: the driver's task has ended")),
            }),
            cause = self.reason_to_give_up(needs, &route) => Ok(Sent::Abandoned(cause)),
        }
    }

    async fn finish<T>(
        self,
        mut request: impl Future<Output = T> + Unpin,
        session: Option<Document>,
        mut reply: oneshot::Sender<T>,
    ) {
        tokio::select! {
            biased;
            output = &mut request => return drop(reply.send(output)),
            () = reply.closed() => {}
        }
        let mut request = pin!(futures_util::future::maybe_done(request));
        let wind_down = async {
            while tokio::time::timeout(LOOK_EVERY, &mut request).await.is_err() {
                if let Some(session) = &session {
                    tokio::select! {
                        // This fails where it is not allowed, and the work then runs to its end.
                        _ = tokio::spawn(kill(self.client().clone(), session.clone())) => {}
                        () = self.closed() => {}
                    }
                }
            }
        };
        // A client that is shutting down has no next user of the session.
        tokio::select! {
            () = wind_down => {}
            () = self.closed() => {}
        }
    }

    fn check(&self, needs: Needs) -> Result<()> {
        match needs {
            Needs::Primary => Ok(()),
            Needs::Majority => self.0.topology.borrow().check_majority(),
        }
    }

    async fn await_primary(&self) -> Result<()> {
        if *self.0.is_closed.borrow() || self.0.topology.borrow().has_primary()? {
            return Ok(());
        }
        let mut topology = self.0.topology.clone();
        let settled = topology.wait_for(|topology| topology.has_primary() != Ok(false));
        match tokio::time::timeout(self.0.election_timeout, settled).await {
            Ok(Ok(topology)) => topology.has_primary().map(drop),
            _ => Err(Error::unavailable("MongoDB: no primary is reachable")),
        }
    }

    /// Resolves once there is no point in waiting for an answer.
    async fn reason_to_give_up(&self, needs: Needs, route: &Mutex<Route>) -> Error {
        // A primary that has stepped down answers at once, so it gets until the second look.
        let mut was_replaced = false;
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            if let Err(error) = self.check(needs) {
                return error;
            }
            let chosen = route.lock().chosen.clone();
            let is_replaced = chosen.is_some_and(|one| self.0.topology.borrow().has_replaced(&one));
            if is_replaced && was_replaced {
                return Error::unavailable("MongoDB: the primary fell silent, and was replaced");
            }
            was_replaced = is_replaced;
        }
    }

    /// Runs a request that is harmless to repeat, through any failover. The inner result is the
    /// server's answer.
    pub(crate) async fn repeat<T, F>(&self, request: impl Fn() -> F) -> Result<driver::Result<T>>
    where
        T: Send + 'static,
        F: Future<Output = driver::Result<T>> + Send + 'static,
    {
        let answered = self.repeat_sending(|| self.send(Needs::Primary, request())).await?;
        Ok(answered.0)
    }

    /// Runs a command that is harmless to repeat, and whose answer need not be fresh.
    pub(crate) async fn command(&self, database: &Database, command: Document) -> Result<Document> {
        let request = || {
            let database = database.clone();
            let command = command.clone();
            async move { database.run_command(command).await }
        };
        self.repeat(request).await?.map_err(error::of_read)
    }

    /// Like [`repeat`](Self::repeat), for a request that the caller sends. Also returns the server
    /// that answered.
    pub(super) async fn repeat_sending<T, F>(
        &self,
        send: impl Fn() -> F,
    ) -> Result<(driver::Result<T>, Option<ServerAddress>)>
    where
        F: Future<Output = Result<Sent<driver::Result<T>>>>,
    {
        let mut retry = self.retry();
        loop {
            let cause = match send().await? {
                Sent::Done { output: Err(error), .. } if is_worth_repeating(&error) => {
                    error::of_read(error)
                }
                Sent::Done { output, server } => return Ok((output, server)),
                Sent::Abandoned(cause) => cause,
            };
            retry.after(cause).await?;
        }
    }

    /// A schedule for one call's attempts.
    pub(crate) fn retry(&self) -> Retry {
        Retry { give_up_at: Instant::now() + self.0.election_timeout, backoff: MIN_BACKOFF }
    }
}

async fn kill(client: Client, session: Document) -> driver::Result<Document> {
    client.database("admin").run_command(doc! { "killSessions": [session] }).await
}

fn is_worth_repeating(error: &driver::Error) -> bool {
    error::is_failover(error) || error::code(error) == Some(error::TIME_LIMIT_EXPIRED)
}

/// Spaces out a call's attempts, for as long as an election may take.
pub(crate) struct Retry {
    give_up_at: Instant,
    backoff: Duration,
}

impl Retry {
    /// Waits for the next attempt, or returns `cause` if there is no time for one.
    pub(crate) async fn after(&mut self, cause: Error) -> Result<()> {
        if Instant::now() >= self.give_up_at {
            return Err(cause);
        }
        tokio::time::sleep(self.backoff.mul_f64(rand::random_range(0.5..1.0))).await;
        self.backoff = MAX_BACKOFF.min(self.backoff * 2);
        Ok(())
    }
}
