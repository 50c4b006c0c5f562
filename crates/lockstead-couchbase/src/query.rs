//! Sending SQL++. Names are quoted, and values travel as parameters.

use std::time::Duration;

use lockstead_core::{Error, ErrorKind, Result};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    denial::login_refused,
    rest::{self, CALL_TIMEOUT, Rest, Silence},
};

const TIMEOUT: u32 = 1080;
const SYNTAX: u32 = 3000;
const PLANNING: u32 = 4000;
const KEYSPACE_NOT_FOUND: u32 = 12003;
const SCOPE_NOT_FOUND: u32 = 12021;
const NOT_PERMITTED: u32 = 13014;

/// How many other query nodes a statement is offered to.
const NODE_RETRIES: usize = 4;

/// How long a query node may take to learn of a new collection or index.
const LAG: Duration = Duration::from_secs(5);

/// A name as SQL++ takes it, whatever it holds.
pub(crate) fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('\\', "\\\\").replace('`', "``"))
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Statement {
    pub text: String,
    /// The parameters, and the request's other options.
    pub fields: Map<String, Value>,
}

impl Statement {
    pub(crate) fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), fields: Map::new() }
    }

    /// Sets an option or, if the name starts with `$`, a parameter.
    pub(crate) fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.fields.insert(name.to_owned(), value.into());
        self
    }

    /// Adds a parameter, and returns what stands for it in the text.
    pub(crate) fn bind(&mut self, value: impl Into<Value>) -> String {
        let name = format!("$p{}", self.fields.len() + 1);
        self.fields.insert(name.clone(), value.into());
        name
    }

    /// Makes indexes catch up with every write acknowledged so far.
    pub(crate) fn consistent(self) -> Self {
        self.with("scan_consistency", "request_plus")
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct QueryResponse {
    pub results: Vec<Value>,
    pub metrics: Value,
    status: String,
    errors: Vec<Refusal>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Refusal {
    pub code: u32,
    msg: String,
    pub cause: Value,
}

#[derive(Debug)]
pub(crate) enum QueryError {
    Refused(Refusal),
    /// It never reached a server that would run it.
    Unsent(Error),
    Unanswered(Error),
}

impl QueryError {
    pub(crate) fn code(&self) -> Option<u32> {
        if let Self::Refused(refusal) = self { Some(refusal.code) } else { None }
    }

    /// Whether the server's words include a phrase. Index errors have no codes of their own.
    pub(crate) fn says(&self, phrase: &str) -> bool {
        matches!(self, Self::Refused(Refusal { msg, cause, .. }) if format!("{msg} {cause}").to_ascii_lowercase().contains(phrase))
    }

    pub(crate) fn lacks_keyspace(&self) -> bool {
        matches!(self.code(), Some(KEYSPACE_NOT_FOUND | SCOPE_NOT_FOUND))
    }

    /// From 7.6 on, the server would read the collection through instead, if the user were allowed to.
    pub(crate) fn lacks_index(&self) -> bool {
        match self.code() {
            Some(PLANNING) => self.says("no index available") || self.says("not online"),
            Some(NOT_PERMITTED) => self.says("sequential"),
            _ => false,
        }
    }

    /// What the server says of trying a failed transaction again, if it says anything.
    pub(crate) fn is_worth_retrying(&self) -> Option<bool> {
        if let Self::Refused(refusal) = self { refusal.cause["retry"].as_bool() } else { None }
    }
}

/// The error for a statement that changes nothing if it fails, or can be repeated.
impl From<QueryError> for Error {
    fn from(failure: QueryError) -> Self {
        let Refusal { code, msg, cause } = match failure {
            QueryError::Unsent(error) | QueryError::Unanswered(error) => return error,
            QueryError::Refused(refusal) => refusal,
        };
        let kind = match code {
            NOT_PERMITTED => ErrorKind::Denied,
            TIMEOUT => ErrorKind::Unavailable,
            1000..TIMEOUT | SYNTAX..=PLANNING => ErrorKind::Invalid,
            _ => ErrorKind::Unavailable,
        };
        let cause =
            if cause.is_null() { String::new() } else { format!(": {:.400}", cause.to_string()) };
        Self::new(kind, format!("Couchbase: {msg:.400} (code {code}){cause}"))
    }
}

impl Rest {
    /// Runs a statement on one node, once.
    pub(crate) async fn query_at(
        &self,
        node: &str,
        statement: &Statement,
    ) -> Result<QueryResponse, QueryError> {
        let mut body = statement.fields.clone();
        body.insert("statement".into(), statement.text.as_str().into());
        body.insert("timeout".into(), format!("{}s", CALL_TIMEOUT.as_secs() - 1).into());
        let request =
            self.request(Method::POST, node, "/query/service").map_err(QueryError::Unsent)?;
        let reply =
            rest::send(request.json(&body)).await.map_err(|Silence { was_sent, error }| {
                if was_sent { QueryError::Unanswered(error) } else { QueryError::Unsent(error) }
            })?;
        let mut answer: QueryResponse = reply.parsed().unwrap_or_default();
        match answer.errors.drain(..).next() {
            // Its message names the role and the keyspace.
            Some(refusal) if refusal.code == NOT_PERMITTED => {
                let msg = format!("the user `{}` was refused: {}", self.user, refusal.msg);
                return Err(QueryError::Refused(Refusal { msg, ..refusal }));
            }
            Some(refusal) if reply.status != 401 => {
                return Err(QueryError::Refused(refusal));
            }
            _ if reply.status == 401 => return Err(QueryError::Unsent(login_refused())),
            _ => {}
        }
        // A result that was cut short must not pass for a whole one.
        if answer.status == "success" {
            return Ok(answer);
        }
        let fault =
            format!("Couchbase: the query service gave no whole answer (status {})", reply.status);
        Err(QueryError::Unanswered(Error::unavailable(fault)))
    }

    /// Runs a statement on any node that takes the connection, and says which did.
    pub(crate) async fn query_anywhere(
        &self,
        statement: &Statement,
    ) -> Result<(String, QueryResponse), QueryError> {
        let mut retries = 0;
        loop {
            let node = self.query_node().await.map_err(QueryError::Unsent)?;
            match self.query_at(&node, statement).await {
                Err(QueryError::Unsent(error))
                    if error.is_transient() && retries < NODE_RETRIES =>
                {
                    // A node that is down stays in the cluster's own list until it is failed over.
                    self.avoid_query_node(&node);
                    retries += 1;
                }
                answer => return Ok((node, answer?)),
            }
        }
    }

    /// Runs a statement about a collection that is known to exist, and waits for a query node that
    /// has not heard of it, or of its index, yet.
    pub(crate) async fn query(&self, statement: &Statement) -> Result<Vec<Value>, QueryError> {
        let mut pause = Duration::from_millis(20);
        let mut waited = Duration::ZERO;
        loop {
            match self.query_anywhere(statement).await {
                Err(failure)
                    if waited < LAG && (failure.lacks_keyspace() || failure.lacks_index()) =>
                {
                    tokio::time::sleep(pause).await;
                    waited += pause;
                    pause *= 2;
                }
                answer => return Ok(answer?.1.results),
            }
        }
    }
}
