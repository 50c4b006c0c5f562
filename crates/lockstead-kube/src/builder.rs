//! A candidate's settings.

use std::{sync::Arc, time::Duration};

use kube::Client;
use lockstead_core::{
    Result,
    time::{Clock, SystemClock},
};

use crate::{DEFAULT_LEASE, KubeLease, api::Api, config, names, timing::Timing};

/// The settings of a [`KubeLease`].
#[must_use = "finish with `connect` or `on`"]
pub struct KubeLeaseBuilder {
    name: String,
    namespace: Option<String>,
    label: String,
    lease: Duration,
    clock: Arc<dyn Clock>,
}

impl std::fmt::Debug for KubeLeaseBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KubeLeaseBuilder").finish_non_exhaustive()
    }
}

impl KubeLeaseBuilder {
    pub(crate) fn new(name: String) -> Self {
        let label = gethostname::gethostname().to_string_lossy().into_owned();
        Self { name, namespace: None, label, lease: DEFAULT_LEASE, clock: Arc::new(SystemClock) }
    }

    /// The Lease's namespace; by default, that of the kubeconfig's context or of the pod.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// How this candidate's identity begins; by default, with the host name. A random suffix makes
    /// it unique.
    pub fn identity(mut self, label: impl Into<String>) -> Self {
        self.label = label.into();
        self
    }

    /// How long a leader that has died goes unreplaced, in whole seconds; see [`DEFAULT_LEASE`]. A
    /// leader that cannot renew stops after two thirds of it.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// The source of time, for tests.
    pub fn clock(mut self, clock: Arc<dyn Clock>) -> Self {
        self.clock = clock;
        self
    }

    /// Finds the cluster through `KUBECONFIG`, `~/.kube/config` or the pod's service account. It
    /// sends the API server nothing yet.
    pub async fn connect(self) -> Result<KubeLease> {
        self.check()?;
        let client = config::infer_client(&*self.clock).await?;
        self.on(client)
    }

    /// Uses a client that the program already has.
    pub fn on(self, client: Client) -> Result<KubeLease> {
        let timing = self.check()?;
        let namespace = self.namespace.unwrap_or_else(|| client.default_namespace().to_owned());
        names::check_namespace(&namespace)?;
        let api = Api { client, namespace, name: self.name, clock: self.clock, timing };
        Ok(KubeLease::new(api, &self.label))
    }

    fn check(&self) -> Result<Timing> {
        names::check_lease_name(&self.name)?;
        self.namespace.as_deref().map_or(Ok(()), names::check_namespace)?;
        names::check_identity(&self.label)?;
        Timing::new(self.lease)
    }
}
