//! The query service. Statements are recognised by their outline; lockstead-core parses and
//! evaluates the expressions in them.

mod define;
mod select;
mod transaction;
mod values;

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Map, Value, json};

pub(super) use self::transaction::Transaction;
use super::{
    Shared,
    faults::spend,
    net::Call,
    state::{Cluster, Path},
};

const OPTIONS: [&str; 10] = [
    "statement",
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

/// An error's code and message.
type Refusal = (u32, String);

fn syntax(fault: impl std::fmt::Display) -> Refusal {
    (3000, format!("syntax error: {fault}"))
}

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
        self.fields.get(name).ok_or_else(|| (5010, format!("no value for {name}")))
    }

    /// The ids that `USE KEYS` names.
    fn keys(&self, parts: &Captures<'_>) -> Result<Vec<String>, Refusal> {
        serde_json::from_value(self.parameter(&parts["keys"])?.clone())
            .map_err(|e| (5030, e.to_string()))
    }
}

type Handler = fn(&mut Cluster, &Request<'_>, &Captures<'_>) -> Result<Answer, Refusal>;

/// Each statement's kind, its outline, and what runs it.
static STATEMENTS: LazyLock<Vec<(&str, Regex, Handler)>> = LazyLock::new(|| {
    let all: [(&str, &str, Handler); 10] = [
        (
            "SELECT system:indexes",
            r"SELECT (?<what>.+?) FROM system:indexes AS (?<alias>\w+)(?<tail> .*)?",
            select::catalog,
        ),
        (
            "SELECT",
            r"(?<explain>EXPLAIN )?SELECT (?<what>.+?) FROM <keyspace> AS (?<alias>\w+)(?: <keys>)?(?<tail> .*)?",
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
            r#"CREATE (?:PRIMARY INDEX|INDEX `(?<name>[A-Za-z][\w#-]*)`) ON <keyspace>(?: \((?<fields>.+?)\))?(?: WHERE (?<condition>.+?))?(?<defer> WITH \{"defer_build": true\})?"#,
            define::create,
        ),
        ("BUILD INDEX", r"BUILD INDEX ON <keyspace> \(`(?<names>.+)`\)", define::build),
        ("DROP INDEX", "DROP INDEX `(?<name>[^`]+)` ON <keyspace>", define::drop),
    ];
    let compiled = all.map(|(kind, outline, handler)| {
        let outline = outline
            .replace("<keyspace>", r"(?<keyspace>`[^`]+`\.`[^`]+`\.`[^`]+`)")
            .replace(" <keys>", r" USE KEYS (?<keys>\$\w+)")
            // Far quicker to compile than Unicode's.
            .replace(r"\w", "[A-Za-z0-9_]");
        (kind, Regex::new(&format!("(?s)^{outline}$")).unwrap(), handler)
    });
    compiled.into()
});

fn path(keyspace: &str) -> Result<Path, Refusal> {
    let names: Vec<_> = keyspace.trim_matches('`').split("`.`").map(str::to_owned).collect();
    names.try_into().map_err(|_| syntax("a keyspace has three parts"))
}

impl Cluster {
    /// The collection that a statement names, if the user has `roles` on it and this service knows it.
    fn keyspace(
        &mut self,
        request: &Request<'_>,
        keyspace: &str,
        roles: &[&str],
    ) -> Result<Path, Refusal> {
        let path = path(keyspace)?;
        if let Some(role) = roles.iter().find(|role| !self.allows(request.user, role, &path)) {
            return Err((13014, format!("the user lacks the role {role} on {keyspace}")));
        }
        if self.buckets.get(&path[0]).is_some_and(|bucket| !bucket.scopes.contains(&path[1])) {
            return Err((12021, format!("scope not found: {keyspace}")));
        }
        if self.collections.get_mut(&path).is_none_or(|collection| spend(&mut collection.lag[1])) {
            return Err((12003, format!("keyspace not found: {keyspace}")));
        }
        Ok(path)
    }
}

pub(super) async fn answer(shared: &Shared, node: usize, call: &Call) -> (u16, Value) {
    if (&*call.method, &*call.path) != ("POST", "/query/service") {
        return (404, Value::Null);
    }
    let request = Request {
        user: &call.user,
        node,
        fields: serde_json::from_slice(&call.body).unwrap_or_default(),
    };
    let (status, Answer { results, mutations }, errors) = match run(shared, &request).await {
        Ok(answer) => (200, answer, None),
        Err((code, msg)) => (
            match code {
                13014 => 401,
                4000 => 404,
                4300 => 409,
                ..=3000 => 400,
                _ => 500,
            },
            Answer::default(),
            Some(json!([{"code": code, "msg": msg}])),
        ),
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
        return Err((1065, format!("unrecognised parameter {name}")));
    }
    let statement = request.text("statement").ok_or((1050, "no statement".to_owned()))?;
    if statement == "COMMIT" {
        return transaction::commit(shared, request).await;
    }
    let recognised = STATEMENTS
        .iter()
        .find_map(|(kind, outline, handler)| Some((kind, outline.captures(statement)?, handler)));
    let (kind, parts, handler) =
        recognised.ok_or_else(|| syntax("the simulator has no such statement"))?;
    let mut cluster = shared.cluster();
    cluster.calls.note((*kind).to_owned());
    cluster.advance_builds();
    if kind.to_ascii_lowercase().contains("index") && cluster.is_too_busy() {
        return Err((5000, "the indexer is busy; try again".into()));
    }
    handler(&mut cluster, request, &parts)
}
