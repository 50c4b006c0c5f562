//! Management calls, read from the server's log of every command.

use std::{
    fs::File,
    io::{BufRead, BufReader, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use bson::doc;
use mongodb::Client;
use serde_json::Value;

use super::layout::{Index, SERVICE};

const MANAGEMENT: [&str; 7] = [
    "listCollections",
    "listIndexes",
    "listDatabases",
    "create",
    "createIndexes",
    "dropIndexes",
    "drop",
];

/// The id of "Slow query", which the server logs when a command ends, even in failure.
const COMMAND_ENDED: i64 = 51803;

const END_MARK: &str = "end of the recording";

pub struct Call {
    /// In milliseconds since the epoch.
    pub began: i64,
    /// The service's indexes that it asked for, if it is a `createIndexes`.
    pub indexes: Vec<Index>,
}

/// A stretch of the log, during which the harness must make no management call of its own.
pub struct Recording {
    path: PathBuf,
    offset: u64,
}

impl Recording {
    pub async fn start(client: &Client) -> Result<Self> {
        let admin = client.database("admin");
        // Every command is then slow enough to log. The profiler stays off, since it writes.
        admin.run_command(doc! { "profile": 0, "slowms": -1 }).await?;
        let options = admin.run_command(doc! { "getCmdLineOpts": 1 }).await?;
        let data = options.get_document("parsed")?.get_document("storage")?.get_str("dbPath")?;
        let path = Path::new(data).join("mongod.log");
        let offset = path.metadata().context("the server's log is not beside its data")?.len();
        Ok(Self { path, offset })
    }

    /// The calls since the start, in the order in which they began.
    pub async fn finish(self, client: &Client) -> Result<Vec<Call>> {
        // Finding this shows that commands were logged to the end, so that none means none.
        client.database("admin").run_command(doc! { "ping": 1, "comment": END_MARK }).await?;
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(self.offset))?;
        let mut calls = Vec::new();
        for (number, line) in BufReader::new(file).split(b'\n').enumerate() {
            let entry: Value = match serde_json::from_slice(&line?) {
                Ok(entry) => entry,
                // The offset may fall inside a line.
                Err(_) if number == 0 => continue,
                Err(error) => return Err(error).context("the server logged something unreadable"),
            };
            if entry["attr"]["command"]["comment"] == END_MARK {
                calls.sort_by_key(|call: &Call| call.began);
                return Ok(calls);
            }
            calls.extend(management_call(&entry)?);
        }
        bail!("the server does not log every command")
    }
}

fn management_call(entry: &Value) -> Result<Option<Call>> {
    let command = &entry["attr"]["command"];
    // The server's own threads log commands too, such as a second copy of an index build.
    let is_from_client = entry["ctx"].as_str().is_some_and(|thread| thread.starts_with("conn"));
    let name = command.as_object().and_then(|fields| fields.keys().next());
    let is_management = name.is_some_and(|name| MANAGEMENT.contains(&name.as_str()))
        || command["pipeline"][0].get("$currentOp").is_some()
        || command.get("currentOp").is_some();
    if !(entry["id"] == COMMAND_ENDED && is_from_client && is_management) {
        return Ok(None);
    }
    let ended = entry["t"]["$date"].as_str().context("a logged command has no time")?;
    let took = entry["attr"]["durationMillis"].as_i64().context("a command has no duration")?;
    let began = bson::DateTime::parse_rfc3339_str(ended)?.timestamp_millis() - took;
    let indexes = match command["createIndexes"].as_str() {
        Some(collection) if command["$db"] == SERVICE => {
            requested(collection, command).context("the server logged part of a createIndexes")?
        }
        _ => Vec::new(),
    };
    Ok(Some(Call { began, indexes }))
}

fn requested(collection: &str, command: &Value) -> Option<Vec<Index>> {
    let index = |definition: &Value| {
        Some(Index {
            collection: collection.into(),
            name: definition["name"].as_str()?.into(),
            fields: definition["key"].as_object()?.keys().cloned().collect(),
        })
    };
    command["indexes"].as_array()?.iter().map(index).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn logged(thread: &str, command: Value) -> Option<Call> {
        let entry = json!({
            "t": { "$date": "1970-01-01T00:00:02.500+00:00" },
            "id": COMMAND_ENDED,
            "ctx": thread,
            "attr": { "command": command, "durationMillis": 200 },
        });
        management_call(&entry).unwrap()
    }

    #[test]
    fn only_a_client_s_management_commands_count_and_from_when_they_began() {
        let indexes = json!([{ "name": "by_a_b", "key": { "a": 1, "b": 1, "_id": 1 } }]);
        let create = json!({ "createIndexes": "orders", "indexes": indexes, "$db": SERVICE });
        let call = logged("conn7", create.clone()).unwrap();
        assert_eq!(call.began, 2300);
        assert!(call.indexes[0].is("orders", ["a", "b"]));
        assert!(logged("IndexBuildsCoordinatorMongod-0", create).is_none());

        let aggregate = |stage: Value| json!({ "aggregate": 1, "pipeline": [stage] });
        assert!(logged("conn7", aggregate(json!({ "$currentOp": {} }))).is_some());
        assert!(logged("conn7", aggregate(json!({ "$match": {} }))).is_none());
    }
}
