//! The options that hold an election on a Kubernetes Lease.

use std::time::Duration;

use lockstead::{
    Environment, Error, Result,
    election::{KubeLease, kubernetes::check_lease_name},
};

use crate::arguments::Qualified;

#[derive(clap::Args)]
pub struct Kubernetes {
    /// Use the Kubernetes Lease named SERVICE.NAME, with a suffix outside `main`. `run` fences a store only if one is named
    #[arg(long)]
    kubernetes: bool,
    /// Use the Lease of this name instead, such as one that other programs compete for
    #[arg(long, requires = "kubernetes", value_name = "NAME")]
    lease_name: Option<String>,
    /// The Lease's namespace [default: that of the kubeconfig's context, or of the pod]
    #[arg(long, requires = "kubernetes", value_name = "NAME")]
    namespace: Option<String>,
}

impl Kubernetes {
    pub fn is_used(&self) -> bool {
        self.kubernetes
    }

    pub fn has_own_name(&self) -> bool {
        self.lease_name.is_some()
    }

    /// The Lease, if the election is held on one.
    pub async fn seat(
        &self,
        election: &Qualified<String>,
        environment: &Environment,
        ttl: Duration,
    ) -> Result<Option<KubeLease>> {
        if !self.kubernetes {
            return Ok(None);
        }
        let name = self.lease_name.clone().map_or_else(|| lease_name(election, environment), Ok)?;
        let mut builder = KubeLease::builder(name).lease(ttl);
        if let Some(namespace) = &self.namespace {
            builder = builder.namespace(namespace);
        }
        builder.connect().await.map(Some)
    }
}

/// A service's name has no dot and nothing is rewritten, so two elections never share a Lease.
fn lease_name(election: &Qualified<String>, environment: &Environment) -> Result<String> {
    let suffix = environment.tag().map(|tag| format!(".env-{tag}")).unwrap_or_default();
    let name = format!("{}.{}{suffix}", election.service, election.name);
    check_lease_name(&name)
        .map_err(|error| Error::invalid(format!("{error}; or choose one with --lease-name")))?;
    Ok(name)
}
