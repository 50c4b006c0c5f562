//! The `update` command, sent as it is. The driver's helpers take one statement at a time and make
//! the server record each for a retry, which is wasted on callers that cope with a lost reply.

use bson::{RawArrayBuf, rawdoc};
use lockstead_core::{Error, Result};
use mongodb::Database;
use serde::{Deserialize, de::IgnoredAny};

use crate::{convert, error};

pub(crate) struct Updated {
    pub matched: usize,
    /// The first statement that failed, and why. Those before it were applied, and none after.
    pub refused: Option<(usize, Error)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reply {
    n: usize,
    #[serde(default)]
    write_errors: Vec<WriteError>,
    write_concern_error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct WriteError {
    index: usize,
    code: i32,
    errmsg: String,
}

pub(crate) async fn run(
    database: &Database,
    collection: &str,
    updates: RawArrayBuf,
    is_durable: bool,
) -> Result<Updated> {
    let concern = if is_durable {
        rawdoc! { "w": "majority", "j": true }
    } else {
        rawdoc! { "w": 1, "j": false }
    };
    let command = rawdoc! { "update": collection, "updates": updates, "writeConcern": concern };
    let reply = database.run_raw_command(command).as_raw().await.map_err(error::of_write)?;
    let reply: Reply =
        bson::deserialize_from_slice(reply.as_bytes()).map_err(convert::unreadable)?;
    if reply.write_concern_error.is_some() {
        return Err(Error::outcome_unknown("MongoDB: a majority did not confirm the write"));
    }
    let refused = reply
        .write_errors
        .first()
        .map(|first| (first.index, error::of_code(first.code, &first.errmsg)));
    match refused {
        Some((_, error)) if error.is_transient() => Err(Error::outcome_unknown(error)),
        refused => Ok(Updated { matched: reply.n, refused }),
    }
}
