//! The query service. Statements are recognised by their outline; lockstead-core parses and
//! evaluates the expressions in them.

mod commit;
mod define;
mod evaluate;
mod keyspace;
mod log;
mod refusal;
mod select;
mod transaction;
mod values;

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Map, Value, json};

use self::refusal::Refusal;
pub(super) use self::{log::StatementLog, transaction::Transaction};
use super::{Shared, net::Call, state::Cluster};

const OPTIONS: [&str; 12] = [
    "statement",
    "args",
    "query_context",
    "timeout",
    "scan_consistency",
    "client_context_id",
    "metrics",
    "readonly",
    "txid",
    "txtimeout",
    "atrcollection",
    "durability_level",
];

#[derive(Default)]
struct Answer {
    results: Vec<Value>,
    mutations: usize,
}

impl From<Vec<Value>> for Answer {
    fn from(results: Vec<Value>) -> Self {
        Self { results, mutations: 0 }
    }
}

struct Request<'a> {
    user: &'a str,
    node: usize,
    fields: Map<String, Value>,
}

impl Request<'_> {
    fn text(&self, name: &str) -> Option<&str> {
        self.fields.get(name)?.as_str()
    }

    fn parameter(&self, name: &str) -> Result<&Value, Refusal> {
        let positional =
            || self.fields.get("args")?.get(name.get(1..)?.parse::<usize>().ok()?.checked_sub(1)?);
        let found = self.fields.get(name).or_else(positional);
        found.ok_or_else(|| Refusal::new(5010, format!("no value for {name}")))
    }

    /// The ids that `USE KEYS` names.
    fn keys(&self, parts: &Captures<'_>) -> Result<Vec<String>, Refusal> {
        let keys = match &parts["keys"] {
            name if name.starts_with('$') => self.parameter(name)?.clone(),
            literal => serde_json::from_str(literal).map_err(Refusal::syntax)?,
        };
        match keys {
            Value::String(id) => Ok(vec![id]),
            list => serde_json::from_value(list).map_err(|e| Refusal::new(5030, e.to_string())),
        }
    }
}

type Handler = fn(&mut Cluster, &Request<'_>, &Captures<'_>) -> Result<Answer, Refusal>;

/// Each statement's kind, its outline, and what runs it.
static STATEMENTS: LazyLock<Vec<(&str, Regex, Handler)>> = LazyLock::new(|| {
    let all: [(&str, &str, Handler); 10] = [
        (
            "SELECT system:indexes",
            r"SELECT (?<what>.+?) FROM system:indexes(?: AS (?<alias><identifier>))?<clauses>",
            select::catalog,
        ),
        (
            "SELECT",
            r"(?<explain>EXPLAIN )?SELECT (?<what>.+?) FROM <keyspace>(?: AS (?<alias><identifier>))?(?: <keys>)?<clauses>",
            select::select,
        ),
        ("BEGIN", "BEGIN WORK", transaction::begin),
        ("ROLLBACK", "ROLLBACK", transaction::roll_back),
        (
            "UPSERT",
            r"UPSERT INTO <keyspace> \(KEY, VALUE\) VALUES \((?<rows>.*)\)",
            transaction::upsert,
        ),
        ("DELETE", "DELETE FROM <keyspace> <keys>", transaction::delete),
        (
            "UPDATE",
            r"UPDATE <keyspace> AS d <keys> SET d\.`(?<field>\w+)` = (?<value>\$\w+)",
            transaction::update,
        ),
        (
            "CREATE INDEX",
            r"CREATE (?:PRIMARY INDEX|INDEX `(?<name>[A-Za-z][\w#-]*)`) ON <keyspace>(?: \((?<fields>.+?)\))?(?: WHERE (?<condition>.+?))?(?: WITH (?<with>\{.*\}))?",
            define::create,
        ),
        ("BUILD INDEX", r"BUILD INDEX ON <keyspace> \(`(?<names>.+)`\)", define::build),
        ("DROP INDEX", "DROP INDEX `(?<name>[^`]+)` ON <keyspace>", define::drop),
    ];
    let compiled = all.map(|(kind, outline, handler)| {
        let outline = outline
            .replace(
                "<keyspace>",
                r"(?<keyspace>(?:default:)?<identifier>(?:\.<identifier>\.<identifier>)?)",
            )
            .replace("<identifier>", r"(?:`[^`]+`|\w+)")
            .replace(" <keys>", r#" USE KEYS (?<keys>\$\w+|\[[^\]]*\]|"[^"]*")"#)
            .replace("<clauses>", r"(?<tail> .*)?")
            // Far quicker to compile than Unicode's.
            .replace(r"\w", "[A-Za-z0-9_]");
        (kind, Regex::new(&format!("(?s)^{outline}$")).unwrap(), handler)
    });
    compiled.into()
});

pub(super) async fn answer(shared: &Shared, call: &Call) -> (u16, Value) {
    match (&*call.method, &*call.path) {
        ("GET", "/admin/ping") => return (200, json!({"status": "OK"})),
        ("POST", "/query/service") if call.user.is_empty() => return (401, Value::Null),
        ("POST", "/query/service") => {}
        _ => return (404, Value::Null),
    }
    let request = Request {
        user: &call.user,
        node: call.node,
        fields: serde_json::from_slice(&call.body).unwrap_or_default(),
    };
    let (status, Answer { results, mutations }, errors) = match run(shared, &request).await {
        Ok(answer) => (200, answer, None),
        Err(refusal) => {
            (refusal.http_status(), Answer::default(), Some(json!([refusal.into_json()])))
        }
    };
    let mut reply = json!({
        "requestID": "simulated",
        "clientContextID": request.text("client_context_id").unwrap_or_default(),
        "status": if errors.is_some() { "fatal" } else { "success" },
        "metrics": {"elapsedTime": "0s", "executionTime": "0s", "resultCount": results.len(), "resultSize": 0},
    });
    reply["results"] = results.into();
    if mutations > 0 {
        reply["metrics"]["mutationCount"] = mutations.into();
    }
    if let Some(errors) = errors {
        reply["errors"] = errors;
    }
    (status, reply)
}

/// Runs a statement that must succeed.
pub(super) async fn run_as_administrator(shared: &Shared, statement: &str) {
    let (user, _) = super::ADMINISTRATOR.split_once(':').unwrap();
    let fields = Map::from_iter([("statement".into(), statement.into())]);
    run(shared, &Request { user, node: 0, fields }).await.unwrap();
}

async fn run(shared: &Shared, request: &Request<'_>) -> Result<Answer, Refusal> {
    if let Some(name) = request
        .fields
        .keys()
        .find(|name| !name.starts_with('$') && !OPTIONS.contains(&name.as_str()))
    {
        return Err(Refusal::new(1065, format!("unrecognised parameter {name}")));
    }
    let statement = request.text("statement").ok_or_else(|| Refusal::new(1050, "no statement"))?;
    let recognised = STATEMENTS
        .iter()
        .find_map(|(kind, outline, handler)| Some((kind, outline.captures(statement)?, handler)));
    let keyspace = recognised.as_ref().and_then(|(_, parts, _)| parts.name("keyspace"));
    shared.cluster().log(request, statement, keyspace.map(|found| found.as_str()));
    if statement == "COMMIT" {
        return commit::commit(shared, request).await;
    }
    let (kind, parts, handler) =
        recognised.ok_or_else(|| Refusal::syntax("the simulator has no such statement"))?;
    let mut cluster = shared.cluster();
    cluster.calls.note((*kind).to_owned());
    cluster.advance_builds();
    if kind.to_ascii_lowercase().contains("index") && cluster.is_too_busy() {
        return Err(Refusal::new(5000, "the indexer is busy; try again"));
    }
    handler(&mut cluster, request, &parts)
}
