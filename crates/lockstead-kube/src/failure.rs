//! What a failed call means. The client's own messages may quote credentials, so none is passed on.

use std::{error::Error as _, io, time::Duration};

use kube::{client::AuthError, core::Status};
use lockstead_core::{Error, ErrorKind};

/// How long refusals go on before they are believed. An API server that is starting refuses
/// requests until it has loaded its roles.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) const NO_CREDENTIALS: &str = "cannot get credentials: check the token, token file or credential plugin of the kubeconfig's user";

/// A call that got no reply in time, or none that says what became of it.
pub(crate) fn unanswered(cause: &str, is_write: bool) -> Error {
    if is_write { Error::outcome_unknown(cause) } else { Error::unavailable(cause) }
}

pub(crate) fn explain(error: &kube::Error, is_write: bool) -> Error {
    if let kube::Error::Api(status) = error {
        return explain_status(status, is_write);
    }
    let causes = || std::iter::successors(error.source(), |&cause| cause.source());
    if causes().any(|cause| cause.is::<AuthError>()) {
        return Error::new(ErrorKind::Denied, NO_CREDENTIALS);
    }
    match causes().find_map(|cause| cause.downcast_ref::<io::Error>()) {
        Some(cause) => unanswered(&format!("cannot reach the API server: {cause}"), is_write),
        None => unanswered("the connection to the API server failed", is_write),
    }
}

fn explain_status(status: &Status, is_write: bool) -> Error {
    // The client gives this reason to a page that is not the API server's, and may echo the request.
    let is_foreign = status.reason == "Failed to parse error data";
    let detail: String = status.message.chars().filter(|c| !c.is_control()).take(400).collect();
    let detail = if is_foreign { String::new() } else { format!(" ({detail})") };
    let answer = format!("the API server answered {}{detail}", status.code);
    let (kind, advice) = match status.code {
        401 => (ErrorKind::Denied, "check the credentials in the kubeconfig or service account"),
        403 => (
            ErrorKind::Denied,
            "a candidate needs the RBAC verbs get, create, update and watch on `leases` in the API \
             group coordination.k8s.io, and an observer needs get and watch",
        ),
        404 => (ErrorKind::NotFound, "check that the namespace exists"),
        429 => (ErrorKind::Unavailable, "it is overloaded"),
        408 | 500.. => return unanswered(&answer, is_write),
        _ => (ErrorKind::Invalid, "check the cluster's address and its admission policies"),
    };
    Error::new(kind, format!("{answer}; {advice}"))
}

/// An unbroken run of refusals: when the first and the last came.
#[derive(Default)]
pub(crate) struct Refusals(Option<(Duration, Duration)>);

impl Refusals {
    /// Makes a refusal transient until refusals have gone on for [`REFUSAL_TIMEOUT`].
    pub fn weigh(&mut self, error: Error, now: Duration) -> Error {
        let run = self.0.take().filter(|(_, last)| now.saturating_sub(*last) <= REFUSAL_TIMEOUT);
        if error.is_transient() {
            return error;
        }
        let first = run.map_or(now, |(first, _)| first);
        self.0 = Some((first, now));
        if now.saturating_sub(first) < REFUSAL_TIMEOUT {
            Error::unavailable(error.to_string())
        } else {
            error
        }
    }

    pub fn end(&mut self) {
        self.0 = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unbroken_run_of_refusals_is_believed() {
        let denied = Error::new(ErrorKind::Denied, "no");
        let down = Error::unavailable("down");
        let mut refusals = Refusals::default();
        let mut is_final = |error: &Error, at| {
            !refusals.weigh(error.clone(), Duration::from_secs(at)).is_transient()
        };
        assert!(!is_final(&denied, 0) && !is_final(&denied, 19) && is_final(&denied, 20));
        assert!(!is_final(&down, 21) && !is_final(&denied, 22));
        assert!(!is_final(&denied, 100), "nothing is known of the time between");
    }

    #[test]
    fn what_may_hold_a_token_is_not_quoted() {
        let page = Status::failure("Bearer s3cret", "Failed to parse error data").with_code(400);
        let plugin = || AuthError::AuthExec("s3cret".into());
        let errors = [
            kube::Error::Api(page.boxed()),
            kube::Error::Auth(plugin()),
            kube::Error::Service(plugin().into()),
            kube::Error::Service("s3cret".into()),
        ];
        for error in errors {
            assert!(!explain(&error, false).to_string().contains("s3cret"));
        }
    }
}
