//! A record of the statements that were received, for checking them against a real planner.

use std::{collections::HashSet, fs::OpenOptions, io::Write};

use serde_json::{Value, json};

use super::{Request, keyspace};
use crate::couchbase_sim::state::Cluster;

/// Each distinct statement, in order of arrival, with the parameters of its first use.
#[derive(Default)]
pub(in crate::couchbase_sim) struct StatementLog {
    pub entries: Vec<(String, Value)>,
    seen: HashSet<String>,
}

impl Cluster {
    pub(super) fn log(&mut self, request: &Request<'_>, statement: &str, keyspace: Option<&str>) {
        if !self.statements.seen.insert(statement.to_owned()) {
            return;
        }
        let given =
            request.fields.iter().filter(|(name, _)| name.starts_with('$') || *name == "args");
        let parameters: Value = given.map(|(name, value)| (name.clone(), value.clone())).collect();
        if let Some(file) =
            std::env::var_os("LOCKSTEAD_STATEMENT_LOG").filter(|file| !file.is_empty())
        {
            let path = keyspace.and_then(|keyspace| keyspace::path(request, keyspace).ok());
            let collection = path.and_then(|path| self.collections.get(&path));
            let indexes = collection.into_iter().flat_map(|collection| &collection.indexes);
            let line = json!({
                "statement": statement,
                "parameters": parameters,
                "query_context": request.text("query_context"),
                "indexes": indexes.map(|index| index.statement.as_str()).collect::<Value>(),
            });
            // In one write, since many simulators may share the file.
            let mut file = OpenOptions::new().create(true).append(true).open(file).unwrap();
            file.write_all(format!("{line}\n").as_bytes()).unwrap();
        }
        self.statements.entries.push((statement.to_owned(), parameters));
    }
}
