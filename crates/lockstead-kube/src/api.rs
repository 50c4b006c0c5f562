//! The calls on one Lease, each with a deadline.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, future, stream, stream::BoxStream};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Client, Resource,
    api::{GetParams, PostParams, WatchEvent, WatchParams},
    core::Request,
};
use lockstead_core::{Error, Result, time::Clock};

use crate::{
    failure::{explain, unanswered},
    record::Record,
    timing::{Timing, within},
};

/// How long one watch is used. A connection that has died silently would otherwise be kept for good.
const WATCH_SECONDS: u32 = 240;

pub(crate) struct Api {
    pub client: Client,
    pub namespace: String,
    pub name: String,
    pub clock: Arc<dyn Clock>,
    pub timing: Timing,
}

impl Api {
    /// The Lease, which is [blank](Record::blank) if there is none.
    pub async fn read(&self) -> Result<Record> {
        let request = self.requests().get(&self.name, &GetParams::default());
        let reply = self.call(request.map(|r| self.client.request_text(r)), false, &[404]).await;
        Ok(reply.map_err(|e| self.about("read", e))?.unwrap_or_else(|| Record::blank(&self.name)))
    }

    /// Stores a record and returns it, or `None` if the Lease has changed since it was read.
    pub async fn write(&self, record: &Record) -> Result<Option<Record>> {
        let options = PostParams::default();
        let body = record.to_bytes();
        let (verb, request, conflicts): (_, _, &[u16]) = if record.is_stored() {
            ("update", self.requests().replace(&self.name, &options, body), &[404, 409])
        } else {
            ("create", self.requests().create(&options, body), &[409])
        };
        let reply = self.call(request.map(|r| self.client.request_text(r)), true, conflicts).await;
        reply.map_err(|error| self.about(verb, error))
    }

    /// Yields when the Lease changes, and when a watch begins. It is silent while none can be had.
    pub fn hints(self: &Arc<Self>) -> BoxStream<'static, ()> {
        let watches = stream::unfold((Arc::clone(self), true), async |(api, is_first)| {
            if !is_first {
                api.pause().await;
            }
            let watch = within(&*api.clock, api.timing.call, api.watch()).await.flatten();
            Some((stream::iter(watch).flatten(), (api, false)))
        });
        // One read answers a burst of changes.
        watches.flatten().ready_chunks(64).map(drop).boxed()
    }

    /// Waits for one retry period.
    pub async fn pause(&self) {
        self.clock.sleep_until(self.clock.now() + self.timing.retry).await;
    }

    async fn watch(&self) -> Option<BoxStream<'static, ()>> {
        let name = format!("metadata.name={}", self.name);
        let options =
            WatchParams::default().fields(&name).timeout(WATCH_SECONDS).disable_bookmarks();
        // From version 0 a watch begins with the present state, so no change falls in a gap.
        let request = self.requests().watch(&options, "0").ok()?;
        let events = self.client.request_events::<serde_json::Value>(request).await;
        let events = events
            .inspect_err(|error| {
                tracing::debug!("polling: {}", self.about("watch", explain(error, false)));
            })
            .ok()?;
        let clock = Arc::clone(&self.clock);
        let end = clock.now() + Duration::from_secs(WATCH_SECONDS.into());
        let changes = events
            .take_while(|event| future::ready(!matches!(event, Err(_) | Ok(WatchEvent::Error(_)))))
            .take_until(async move { clock.sleep_until(end).await });
        Some(changes.map(drop).boxed())
    }

    fn requests(&self) -> Request {
        Request::new(Lease::url_path(&(), Some(&self.namespace)))
    }

    /// The Lease in the reply, or `None` if its status is one of `expected`.
    async fn call(
        &self,
        request: Result<impl Future<Output = kube::Result<String>>, kube::core::request::Error>,
        is_write: bool,
        expected: &[u16],
    ) -> Result<Option<Record>> {
        let request = request.map_err(|e| Error::invalid(e.to_string()))?;
        let limit = self.timing.call;
        match within(&*self.clock, limit, request).await {
            Some(Ok(reply)) => Record::parse(&reply).map(Some).ok_or_else(|| {
                Error::incompatible("the reply is not a Lease; check the cluster's address")
            }),
            Some(Err(kube::Error::Api(status))) if expected.contains(&status.code) => Ok(None),
            // Other errors may repeat what a credentials plugin printed.
            Some(Err(error @ (kube::Error::Api(_) | kube::Error::HyperError(_)))) => {
                Err(explain(&error, is_write).with_source(error))
            }
            Some(Err(error)) => Err(explain(&error, is_write)),
            None => {
                Err(unanswered(&format!("the API server did not answer in {limit:.0?}"), is_write))
            }
        }
    }

    pub fn about(&self, verb: &str, error: Error) -> Error {
        error.context(format_args!("cannot {verb} the Lease {}/{}", self.namespace, self.name))
    }
}
