//! One watch for each election, however many requests observe it. On MongoDB a watch takes a connection.

use std::collections::HashMap;

use axum::http::StatusCode;
use futures_util::StreamExt;
use lockstead::{Service, ServiceName};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::problem::{ApiResult, Problem};

const MAX_ELECTIONS: usize = 128;

#[derive(Default)]
pub(crate) struct Observers(Mutex<HashMap<(ServiceName, String), watch::Sender<()>>>);

impl Observers {
    /// Changes when the leader may have. The watch ends with its last receiver.
    pub(crate) fn subscribe(
        &self,
        service: &Service,
        name: &str,
    ) -> ApiResult<watch::Receiver<()>> {
        let mut watches = self.0.lock();
        let key = (service.name().clone(), name.to_owned());
        watches.retain(|_, watch| !watch.is_closed());
        if let Some(watch) = watches.get(&key) {
            let receiver = watch.subscribe();
            // Unless the last one went just before, and the task with it.
            if watch.receiver_count() > 1 {
                return Ok(receiver);
            }
        } else if watches.len() >= MAX_ELECTIONS {
            let detail =
                format!("{MAX_ELECTIONS} elections are being observed already; retry later");
            return Err(Problem::new(StatusCode::TOO_MANY_REQUESTS, "too-many-waiters", detail));
        }
        let (watch, receiver) = watch::channel(());
        let leaders = service.election(name).observe();
        watches.insert(key, watch.clone());
        tokio::spawn(async move {
            let changes = leaders.take_until(watch.closed());
            changes.for_each(async |_| watch.send_replace(())).await;
        });
        Ok(receiver)
    }
}
