//! Finding the cluster: a kubeconfig, or else the pod's service account.

use std::{error::Error as _, time::Duration};

use kube::{Client, Config, config::KubeconfigError};
use lockstead_core::{Error, ErrorKind, Result, time::Clock};

use crate::{failure::NO_CREDENTIALS, timing::within};

/// A credential plugin may have to ask another service.
const LIMIT: Duration = Duration::from_secs(60);

pub(crate) async fn infer_client(clock: &dyn Clock) -> Result<Client> {
    // Both steps read files with blocking calls, and the second may run a credential plugin.
    let runtime = tokio::runtime::Handle::current();
    let loading = tokio::task::spawn_blocking(move || {
        let mut config = runtime.block_on(Config::infer()).map_err(|error| {
            let fault = describe(error.source().and_then(|cause| cause.downcast_ref()));
            Error::invalid(format!(
                "found no Kubernetes cluster: {fault}, and this is not a pod with a service \
                 account; set KUBECONFIG to a working kubeconfig"
            ))
        })?;
        // The election retries by itself, and has to know when each write was sent.
        config.default_retry = false;
        Client::try_from(config).map_err(|error| match error {
            kube::Error::Auth(_) => Error::new(ErrorKind::Denied, NO_CREDENTIALS),
            kube::Error::ProxyProtocolDisabled { .. }
            | kube::Error::ProxyProtocolUnsupported { .. } => Error::invalid(
                "this build cannot reach Kubernetes through a proxy: unset HTTPS_PROXY and the \
                     kubeconfig's proxy-url",
            ),
            _ => Error::invalid("the kubeconfig's certificates or keys cannot be used"),
        })
    });
    within(clock, LIMIT, loading).await.and_then(Result::ok).unwrap_or_else(|| {
        Err(Error::unavailable(
            "loading the kubeconfig did not finish; check its credential plugin",
        ))
    })
}

/// A parser's message quotes the file, and the file holds secrets.
fn describe(error: Option<&KubeconfigError>) -> String {
    use KubeconfigError as E;
    match error {
        Some(E::ReadConfig(cause, path)) => format!("cannot read {} ({cause})", path.display()),
        Some(E::Parse(_)) => "the kubeconfig is not YAML of the expected shape".into(),
        Some(
            error @ (E::CurrentContextNotSet
            | E::FindPath
            | E::LoadContext(_)
            | E::LoadClusterOfContext(_)
            | E::MissingClusterUrl),
        ) => error.to_string(),
        _ => "the kubeconfig has an address, certificate or key that cannot be loaded".into(),
    }
}
