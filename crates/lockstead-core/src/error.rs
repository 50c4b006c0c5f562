//! One error type, sorted by what the caller should do next.

use std::{fmt, sync::Arc};

use crate::CollectionName;

/// The result of any Lockstead call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, and so what to do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The input is wrong or past a limit. Fix it; a retry fails the same way.
    Invalid,
    /// The document, collection or store does not exist.
    NotFound,
    /// The document exists already or has changed. Nothing was written: read it again.
    Conflict,
    /// A unique index already holds the value. Nothing was written.
    Duplicate,
    /// The lock is held by somebody else, or the wait for it ran out.
    Busy,
    /// The lock is no longer held. Stop the work that it guarded; a fenced write was not applied.
    LockLost,
    /// The store did not answer. Nothing was written, so it is safe to retry.
    Unavailable,
    /// A write was sent and no answer came. It may have been applied: read before you retry.
    OutcomeUnknown,
    /// The credentials are wrong or lack a permission.
    Denied,
    /// The stored data is damaged, not Lockstead's, or from a newer version.
    Incompatible,
    /// The store failed in a way that Lockstead does not know, through no fault of the input. A
    /// retry may succeed. A write may have been applied, so read before you repeat one.
    Internal,
    /// The store has been shut down, or its file is no longer the one at its path. Nothing was
    /// written, and nothing will be until the store is opened again.
    Closed,
    /// Other requests are using the memory that this one needs. Nothing was written: retry later.
    Overloaded,
    /// The request needs more memory than any one may have. Nothing was written.
    TooLarge,
}

/// A choice of the caller's that would get past an error. A program can name its own setting for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// Open the store with a manifest.
    NameManifest,
    /// Let a restore or a copy replace what is there.
    Replace,
    /// Let an import skip or replace the documents whose keys are taken.
    ResolveConflicts,
    /// Let a follower start again from its source.
    Rejoin,
    /// Drop an environment although it is in use.
    DropInUse,
    /// Serve over TLS, or say that a proxy does.
    UseTls,
    /// Write to the primary, and not to a replica, a demoted primary or a backup.
    UsePrimary,
}

/// A failure, with a message that is fit to show and holds no secret.
///
/// The message is complete. Its [source](std::error::Error::source) is the driver's or the system's
/// own error, for a caller that wants its details. Two errors are equal if kind and message are.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    remedy: Option<Remedy>,
    message: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, remedy: None, message: message.into(), source: None }
    }

    /// An [`ErrorKind::Invalid`] error.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// An [`ErrorKind::Unavailable`] error.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    /// An [`ErrorKind::Incompatible`] error.
    pub fn incompatible(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Incompatible, message)
    }

    /// An [`ErrorKind::Internal`] error.
    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    /// The [`ErrorKind::Closed`] error of a store that has been shut down.
    pub fn shut_down() -> Self {
        Self::new(ErrorKind::Closed, "the store has been shut down")
    }

    /// An [`ErrorKind::OutcomeUnknown`] error for a write that `cause` cut short.
    pub fn outcome_unknown(cause: impl fmt::Display) -> Self {
        let advice = "the write may or may not have been applied, so read before you retry";
        Self::new(ErrorKind::OutcomeUnknown, format!("{cause}; {advice}"))
    }

    /// An [`ErrorKind::Duplicate`] error for the `values` that a unique index already holds.
    pub fn duplicate(collection: &CollectionName, index: &str, values: &str) -> Self {
        let fault = format!("allows only one document with {values:.200}");
        Self::new(
            ErrorKind::Duplicate,
            format!("the unique index `{index}` of `{collection}` {fault}"),
        )
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the store, rather than the request, was at fault, so that a later call may succeed.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind, ErrorKind::Unavailable | ErrorKind::Overloaded) || self.is_in_doubt()
    }

    /// Whether a write that failed like this may have been applied all the same.
    pub fn is_in_doubt(&self) -> bool {
        matches!(self.kind, ErrorKind::OutcomeUnknown | ErrorKind::Internal)
    }

    /// Whether the store will take no renewal ever again, so that every hold on it has ended.
    pub fn ends_holds(&self) -> bool {
        matches!(self.kind, ErrorKind::Denied | ErrorKind::Closed)
    }

    /// The same error, with the place or the operation put in front of its message.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    /// The same error with its cause, which must hold no secret.
    #[must_use]
    pub fn with_source(self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(source)), ..self }
    }

    /// The same error, with what would get past it.
    #[must_use]
    pub fn with_remedy(self, remedy: Remedy) -> Self {
        Self { remedy: Some(remedy), ..self }
    }

    /// The choice that would get past it, if there is one.
    pub fn remedy(&self) -> Option<Remedy> {
        self.remedy
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.message == other.message
    }
}

impl Eq for Error {}

impl fmt::Debug for Error {
    /// Leaves out the source, whose own `Debug` may show a whole request.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error").field("kind", &self.kind).field("message", &self.message).finish()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

impl From<std::convert::Infallible> for Error {
    fn from(never: std::convert::Infallible) -> Self {
        match never {}
    }
}

#[cfg(test)]
mod tests {
    use std::{error::Error as _, io};

    use super::*;

    #[test]
    fn context_keeps_the_source_and_the_remedy() {
        let error = Error::invalid("no")
            .with_source(io::Error::from(io::ErrorKind::StorageFull))
            .with_remedy(Remedy::Replace)
            .context("here");
        let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
        assert_eq!(source.map(io::Error::kind), Some(io::ErrorKind::StorageFull));
        assert_eq!(error.remedy(), Some(Remedy::Replace));
        assert_eq!(error, Error::invalid("here: no"));
    }
}
