//! The driver's errors, by what the caller should do.

use lockstead_core::{CollectionName, Error, ErrorKind, KEY_FIELD};
use mongodb::error::{self as driver, ErrorKind as Cause, NO_WRITES_PERFORMED, WriteFailure};

pub(crate) const BAD_VALUE: i32 = 2;
pub(crate) const UNAUTHORIZED: i32 = 13;
pub(crate) const NAMESPACE_NOT_FOUND: i32 = 26;
pub(crate) const INDEX_NOT_FOUND: i32 = 27;
pub(crate) const NAMESPACE_EXISTS: i32 = 48;
pub(crate) const INDEX_OPTIONS_CONFLICT: i32 = 85;
pub(crate) const INDEX_KEY_SPECS_CONFLICT: i32 = 86;
pub(crate) const NOT_SUPPORTED_ON_VIEW: i32 = 166;
const PARALLEL_ARRAYS: i32 = 171;
const SNAPSHOT_TOO_OLD: i32 = 239;
const DUPLICATE_KEY: i32 = 11000;
pub(crate) const USER_EXISTS: i32 = 51003;

/// Codes of a server that is stopping, stepping down, cut off, overloaded or out of time, or whose
/// index build was aborted or is in the way.
const PASSING: [i32; 28] = [
    6, 7, 24, 43, 50, 64, 89, 91, 112, 133, 134, 175, 189, 237, 246, 251, 262, 462, 9001, 10107,
    11600, 11601, 11602, 13435, 13436, 276, 12586, 12587,
];

/// The server's code and message for a request that it turned down.
fn refusal(error: &driver::Error) -> Option<(i32, &str)> {
    match &*error.kind {
        Cause::Command(e) => Some((e.code, &e.message)),
        Cause::Write(WriteFailure::WriteError(e)) => Some((e.code, &e.message)),
        Cause::InsertMany(e) if e.write_concern_error.is_none() => {
            e.write_errors.as_ref()?.first().map(|e| (e.code, e.message.as_str()))
        }
        _ => None,
    }
}

pub(crate) fn code(error: &driver::Error) -> Option<i32> {
    refusal(error).map(|(code, _)| code)
}

/// The error for a request that the server turned down.
pub(crate) fn of_code(code: i32, message: &str) -> Error {
    let (kind, message) = match code {
        UNAUTHORIZED => {
            // The rest of the message is the whole command, with the caller's data in it.
            let denial = message.split(" to execute").next().unwrap_or(message);
            (
                ErrorKind::Denied,
                format!(
                    "{denial}; put a user with `readWrite` on the service's database in the URL"
                ),
            )
        }
        PARALLEL_ARRAYS => (
            ErrorKind::Invalid,
            format!("{message}; at most one field of an index may hold an array"),
        ),
        DUPLICATE_KEY => (ErrorKind::Conflict, format!("{message:.300}")),
        SNAPSHOT_TOO_OLD => (
            ErrorKind::Unavailable,
            "the query outlived its snapshot; read its rows sooner, or a page at a time".to_owned(),
        ),
        code => {
            let kind =
                if PASSING.contains(&code) { ErrorKind::Unavailable } else { ErrorKind::Invalid };
            (kind, format!("{message:.300} (code {code})"))
        }
    };
    Error::new(kind, format!("MongoDB: {message}"))
}

/// The error for a call that changes nothing if it fails.
pub(crate) fn of_read(error: driver::Error) -> Error {
    if let Some((code, message)) = refusal(&error) {
        return of_code(code, message);
    }
    let (kind, message) = match &*error.kind {
        Cause::Authentication { .. } => (
            ErrorKind::Denied,
            "the login was refused; check the user name, the password and `authSource`".to_owned(),
        ),
        Cause::ServerSelection { .. } => {
            (ErrorKind::Unavailable, "no primary is reachable".to_owned())
        }
        Cause::Write(_) | Cause::InsertMany(_) => {
            (ErrorKind::Unavailable, "a majority did not confirm the write".to_owned())
        }
        cause @ (Cause::InvalidArgument { .. }
        | Cause::InvalidTlsConfig { .. }
        | Cause::Shutdown) => (ErrorKind::Invalid, cause.to_string()),
        cause @ (Cause::Bson(_)
        | Cause::BsonDeserialization(_)
        | Cause::IncompatibleServer { .. }) => (ErrorKind::Incompatible, cause.to_string()),
        cause => (ErrorKind::Unavailable, cause.to_string()),
    };
    Error::new(kind, format!("MongoDB: {message}"))
}

/// The error for a write, which may have been applied unless it was refused or never sent.
pub(crate) fn of_write(error: driver::Error) -> Error {
    let unsent = matches!(*error.kind, Cause::ServerSelection { .. })
        || error.contains_label(NO_WRITES_PERFORMED);
    match of_read(error) {
        error if error.is_transient() && !unsent => Error::outcome_unknown(error),
        error => error,
    }
}

/// What a duplicate-key error is about.
pub(crate) enum Duplicate {
    Key,
    Indexed(Error),
}

pub(crate) fn duplicate(error: &driver::Error, collection: &CollectionName) -> Option<Duplicate> {
    let (_, message) = refusal(error).filter(|(code, _)| *code == DUPLICATE_KEY)?;
    let index =
        message.split(" index: ").nth(1).and_then(|rest| rest.split(' ').next()).unwrap_or("");
    if index.strip_suffix('_') == Some(KEY_FIELD) {
        return Some(Duplicate::Key);
    }
    let values = message.split_once("dup key: ").map_or("these values", |(_, values)| values);
    Some(Duplicate::Indexed(Error::duplicate(collection, index, values)))
}

/// Whether a transaction that did not commit may succeed if it is started again. One that found no
/// primary has waited long enough.
pub(crate) fn is_worth_another_transaction(error: &driver::Error) -> bool {
    error.contains_label(driver::TRANSIENT_TRANSACTION_ERROR)
        && !matches!(*error.kind, Cause::ServerSelection { .. })
}
