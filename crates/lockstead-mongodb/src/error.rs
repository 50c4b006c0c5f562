//! The server's and the driver's errors, by what the caller should do.
//!
//! The codes are those of `error_codes.yml` in the server's source.

use lockstead_core::{CollectionName, Error, ErrorKind, KEY_FIELD};
use mongodb::error::{self as driver, ErrorKind as Cause, WriteFailure};

pub(crate) const BAD_VALUE: i32 = 2;
const UNAUTHORIZED: i32 = 13;
pub(crate) const NAMESPACE_NOT_FOUND: i32 = 26;
pub(crate) const INDEX_NOT_FOUND: i32 = 27;
pub(crate) const NAMESPACE_EXISTS: i32 = 48;
pub(crate) const TIME_LIMIT_EXPIRED: i32 = 50;
pub(crate) const IMMUTABLE_FIELD: i32 = 66;
pub(crate) const INDEX_OPTIONS_CONFLICT: i32 = 85;
pub(crate) const INDEX_KEY_SPECS_CONFLICT: i32 = 86;
pub(crate) const NOT_SUPPORTED_ON_VIEW: i32 = 166;
const PARALLEL_ARRAYS: i32 = 171;
const SNAPSHOT_TOO_OLD: i32 = 239;
pub(crate) const ATLAS: i32 = 8000;
const NOT_WRITABLE_PRIMARY: i32 = 10107;
pub(crate) const DUPLICATE_KEY: i32 = 11000;
pub(crate) const USER_EXISTS: i32 = 51003;

/// The server does not accept the caller's document, name or index.
const BAD_INPUT: &[i32] = &[
    15, // Overflow: nested too deeply
    52, // DollarPrefixedFieldName
    53, // InvalidIdField
    55, // InvalidDBRef
    61, // ShardKeyNotFound
    IMMUTABLE_FIELD,
    67,  // CannotCreateIndex
    73,  // InvalidNamespace
    121, // DocumentValidationFailure
    NOT_SUPPORTED_ON_VIEW,
    201,   // CannotBuildIndexKeys
    257,   // TransactionTooLarge
    263,   // OperationNotSupportedInTransaction: a capped collection
    388,   // TransactionTooLargeForCache
    10334, // BSONObjectTooLarge
    13297, // DatabaseDifferCase
    16746, // A numbered field inside an indexed array
    16755, // No geometry where an index wants one
    16766, // An array where an index wants a hash
    17261, // A text index's language that is not text
    17262, // A text index's language that is unknown
    17419, // Too large after the update
    17420, // Too large to upsert
];

/// The server is stopping, stepping down, cut off or catching up. Its successor can be asked at once.
const FAILOVER: &[i32] = &[
    6,    // HostUnreachable
    7,    // HostNotFound
    89,   // NetworkTimeout
    91,   // ShutdownInProgress
    133,  // FailedToSatisfyReadPreference
    134,  // ReadConcernMajorityNotAvailableYet
    187,  // LinearizableReadConcernError
    189,  // PrimarySteppedDown
    262,  // ExceededTimeLimit
    9001, // SocketException
    NOT_WRITABLE_PRIMARY,
    11600, // InterruptedAtShutdown
    11602, // InterruptedDueToReplStateChange
    13435, // NotPrimaryNoSecondaryOk
    13436, // NotPrimaryOrSecondary
];

/// The request was cut short, perhaps after it had written.
const INTERRUPTED: &[i32] = &[
    43, // CursorNotFound
    TIME_LIMIT_EXPIRED,
    64,    // WriteConcernTimeout
    100,   // UnsatisfiableWriteConcern
    175,   // QueryPlanKilled
    202,   // NetworkInterfaceExceededTimeLimit
    237,   // CursorKilled
    251,   // NoSuchTransaction
    276,   // IndexBuildAborted
    11601, // Interrupted
];

/// The server has no room for the request just now, and has not carried it out.
const TURNED_AWAY: &[i32] = &[
    24,    // LockTimeout
    112,   // WriteConflict
    215,   // DatabaseDropPending
    246,   // SnapshotUnavailable
    261,   // TooManyLogicalSessions
    365,   // TemporarilyUnavailable
    462,   // IngressRequestRateLimitExceeded
    12586, // BackgroundOperationInProgressForDatabase
    12587, // BackgroundOperationInProgressForNamespace
    14031, // OutOfDiskSpace
];

const DENIAL_ADVICE: &str = "put a user with `readWrite` on the service's database in the URL";

/// The server's code and message for a request that it turned down.
pub(crate) fn refusal(error: &driver::Error) -> Option<(i32, &str)> {
    match &*error.kind {
        Cause::Command(e) => Some((e.code, &e.message)),
        Cause::Write(WriteFailure::WriteConcernError(e)) => Some((e.code, &e.message)),
        _ => None,
    }
}

pub(crate) fn code(error: &driver::Error) -> Option<i32> {
    refusal(error).map(|(code, _)| code)
}

/// The error for a request that the server turned down, and that changes nothing if it fails.
pub(crate) fn of_code(code: i32, message: &str) -> Error {
    let plain = || format!("{message:.300} (code {code})");
    let (kind, message) = match code {
        UNAUTHORIZED => {
            // The rest of the message is the whole command, with the caller's data in it.
            let denial = message.split(" to execute").next().unwrap_or(message);
            (ErrorKind::Denied, format!("{denial}; {DENIAL_ADVICE}"))
        }
        // Atlas has one code for whatever its proxy refuses.
        ATLAS if message.contains("Max database name length") => {
            let advice =
                "an environment adds up to 23 bytes, so give the service a `bucket` of at most 15";
            (ErrorKind::Invalid, format!("{}; {advice}", plain()))
        }
        ATLAS if message.contains("space quota") => (ErrorKind::Unavailable, plain()),
        ATLAS => (ErrorKind::Denied, format!("{}; {DENIAL_ADVICE}", plain())),
        PARALLEL_ARRAYS => (
            ErrorKind::Invalid,
            format!("{message}; at most one field of an index may hold an array"),
        ),
        DUPLICATE_KEY | INDEX_OPTIONS_CONFLICT | INDEX_KEY_SPECS_CONFLICT => {
            (ErrorKind::Conflict, plain())
        }
        SNAPSHOT_TOO_OLD => (
            ErrorKind::Unavailable,
            "the query outlived its snapshot; read its rows sooner, or a page at a time".to_owned(),
        ),
        _ if BAD_INPUT.contains(&code) => (ErrorKind::Invalid, plain()),
        _ if [FAILOVER, INTERRUPTED, TURNED_AWAY].iter().any(|codes| codes.contains(&code)) => {
            (ErrorKind::Unavailable, plain())
        }
        _ => (ErrorKind::Internal, plain()),
    };
    Error::new(kind, format!("MongoDB: {message}"))
}

/// The error for a write that the server turned down.
pub(crate) fn of_write_code(code: i32, message: &str) -> Error {
    let error = of_code(code, message);
    // Alone among a failover's codes, the server documents this one as "nothing was written".
    let is_cut_short =
        INTERRUPTED.contains(&code) || FAILOVER.contains(&code) && code != NOT_WRITABLE_PRIMARY;
    if is_cut_short || error.is_in_doubt() { in_doubt(&error) } else { error }
}

/// The same error, saying that a write may have been applied.
pub(crate) fn in_doubt(error: &Error) -> Error {
    let unknown = Error::outcome_unknown(error);
    match error.kind() {
        ErrorKind::Internal => Error::internal(unknown.to_string()),
        _ => unknown,
    }
}

/// The error for a call that changes nothing if it fails.
pub(crate) fn of_read(error: driver::Error) -> Error {
    caused_by(translate(&error), error)
}

/// A denial has no source, since the server repeats the whole command in it.
fn caused_by(error: Error, cause: driver::Error) -> Error {
    if error.kind() == ErrorKind::Denied { error } else { error.with_source(cause) }
}

fn translate(error: &driver::Error) -> Error {
    if let Some((code, message)) = refusal(error) {
        return of_code(code, message);
    }
    let (kind, message) = match &*error.kind {
        Cause::Authentication { .. } => (
            ErrorKind::Denied,
            "the login was refused; check the user name, the password and `authSource`, and write a space as %20, not as +".to_owned(),
        ),
        Cause::ServerSelection { .. } => {
            (ErrorKind::Unavailable, "no primary is reachable".to_owned())
        }
        Cause::Shutdown => return Error::shut_down(),
        cause @ (Cause::InvalidArgument { .. } | Cause::InvalidTlsConfig { .. }) => {
            (ErrorKind::Invalid, cause.to_string())
        }
        cause @ (Cause::Bson(_)
        | Cause::BsonDeserialization(_)
        | Cause::IncompatibleServer { .. }) => (ErrorKind::Incompatible, cause.to_string()),
        cause if is_failover(error) => (ErrorKind::Unavailable, cause.to_string()),
        cause => (ErrorKind::Internal, cause.to_string()),
    };
    Error::new(kind, format!("MongoDB: {message}"))
}

/// The error for a write that was sent.
pub(crate) fn of_write(error: driver::Error) -> Error {
    let translated = match &*error.kind {
        Cause::Command(e) => of_write_code(e.code, &e.message),
        // Whatever the code, the write itself was carried out.
        Cause::Write(_) => Error::outcome_unknown(translate(&error)),
        _ => match translate(&error) {
            error if error.is_transient() => in_doubt(&error),
            error => error,
        },
    };
    caused_by(translated, error)
}

/// Whether the server is too old for a command, is held to an older version's features, or is
/// behind a proxy that refuses it.
pub(crate) fn is_unknown_command(error: &driver::Error) -> bool {
    const COMMAND_NOT_FOUND: i32 = 59;
    const COMMAND_NOT_SUPPORTED: i32 = 115;
    matches!(code(error), Some(COMMAND_NOT_FOUND | COMMAND_NOT_SUPPORTED | ATLAS))
}

pub(crate) fn is_failover_code(code: i32) -> bool {
    FAILOVER.contains(&code)
}

/// Whether the server has gone or changed its role, so that the next primary can be asked.
pub(crate) fn is_failover(error: &driver::Error) -> bool {
    code(error).is_some_and(is_failover_code)
        || matches!(
            *error.kind,
            Cause::Io(_)
                | Cause::ConnectionPoolCleared { .. }
                | Cause::DnsResolve { .. }
                | Cause::ServerSelection { .. }
        )
}

/// What a duplicate-key error is about.
#[derive(Debug, PartialEq)]
pub(crate) enum Duplicate {
    Key,
    Indexed(Error),
}

pub(crate) fn duplicate(
    code: i32,
    message: &str,
    collection: &CollectionName,
) -> Option<Duplicate> {
    if code != DUPLICATE_KEY {
        return None;
    }
    let (place, values) = message.split_once("dup key: ").unwrap_or((message, "these values"));
    // A clustered collection has no index of its keys to name.
    let index = place.split(" index: ").nth(1).and_then(|rest| rest.split(' ').next());
    Some(match index.filter(|index| index.strip_suffix('_') != Some(KEY_FIELD)) {
        Some(index) => Duplicate::Indexed(Error::duplicate(collection, index, values)),
        None => Duplicate::Key,
    })
}

#[cfg(test)]
mod tests {
    use ErrorKind::{Denied, Internal, Invalid, OutcomeUnknown, Unavailable};

    use super::*;

    #[test]
    fn a_call_that_races_a_shutdown_finds_the_store_closed() {
        for of_call in [of_read, of_write] {
            assert_eq!(of_call(Cause::Shutdown.into()).kind(), ErrorKind::Closed);
        }
    }

    #[test]
    fn only_the_callers_input_is_invalid() {
        for (code, message, of_a_read, of_a_write) in [
            (121, "Document failed validation", Invalid, Invalid),
            (14031, "out of disk space", Unavailable, Unavailable),
            (10107, "not primary", Unavailable, Unavailable),
            (11602, "interrupted", Unavailable, OutcomeUnknown),
            (50, "time limit", Unavailable, OutcomeUnknown),
            (1, "internal error", Internal, Internal),
            (9_999_901, "from a later server", Internal, Internal),
            (8000, "user is not allowed to do action [find] on [a.b]", Denied, Denied),
            (8000, "you are over your space quota", Unavailable, Unavailable),
            (8000, "Database name x is too long. Max database name length is 38", Invalid, Invalid),
        ] {
            assert_eq!(of_code(code, message).kind(), of_a_read, "{message}");
            let error = of_write_code(code, message);
            assert_eq!(error.kind(), of_a_write, "{message}");
            assert_eq!(error.is_in_doubt(), error.to_string().contains("may or may not"));
        }
    }

    #[test]
    fn a_taken_key_is_told_from_a_taken_value() {
        let about = |rest: &str| {
            let message = format!("E11000 duplicate key error collection: a.c {rest}");
            duplicate(DUPLICATE_KEY, &message, &"c".parse().unwrap()).unwrap()
        };
        assert_eq!(about("index: _id_ dup key: { _id: 1 }"), Duplicate::Key);
        assert_eq!(about(r#"dup key: { _id: " index: n " }"#), Duplicate::Key);
        assert!(matches!(about("index: n dup key: { n: 1 }"), Duplicate::Indexed(_)));
    }
}
