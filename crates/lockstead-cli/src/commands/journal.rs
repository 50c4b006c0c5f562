//! `lockstead journal`.

use futures_util::{StreamExt, TryStreamExt};
use lockstead::{
    Value, json,
    replica::{self, Entry, Moment, Operation, SchemaChange},
};

use crate::{
    arguments::CollectionPath, context::Options, error::CommandResult, output, source::Source,
};

/// How many keys of one collection a line of text names.
const SHOWN_KEYS: usize = 5;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print each commit's position and time, and what it touched, oldest first
    List(Args),
}

#[derive(clap::Args)]
pub struct Args {
    /// A store's file, its server's URL, or an archive [default: the store]
    pub source: Option<String>,
    /// Start at this RFC 3339 time, or at this position
    #[arg(long, value_name = "TIME|POSITION")]
    since: Option<Moment>,
    /// Only what touched this collection, in any environment
    #[arg(long, value_name = "SERVICE/COLLECTION")]
    collection: Option<CollectionPath>,
    /// Only what touched documents with this key
    #[arg(long, allow_negative_numbers = true)]
    key: Option<String>,
}

/// What a commit did to one collection, in one way.
#[derive(Debug, PartialEq, serde::Serialize)]
struct Change {
    action: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    collection: Option<String>,
    /// The keys of documents, or the names of indexes or records.
    keys: Vec<Value>,
}

impl Args {
    pub async fn run(self, options: Options) -> CommandResult {
        let source = self.source.as_deref().unwrap_or(options.store_url());
        let line =
            |timeline, entry| std::future::ready(Ok(self.line(timeline, &entry, options.json)));
        match Source::open(source).await? {
            Source::Archive(archive) => {
                let commits = archive.commits(self.since).await?;
                output::lines(commits.try_filter_map(|own| line(own.timeline, own.entry))).await
            }
            Source::Store(store) => {
                let list = async {
                    let commits = replica::commits(&*store, self.since).await?;
                    output::lines(commits.try_filter_map(|entry| line(None, entry)).boxed()).await
                };
                let listed = list.await;
                store.close().await;
                listed
            }
        }
    }

    fn line(&self, timeline: Option<u32>, entry: &Entry, is_json: bool) -> Option<String> {
        let changes = self.wanted(entry)?;
        let position = entry.position();
        let time = entry.time().map(|time| Moment::Time(time).to_string());
        let namespace = entry.namespace();
        if is_json {
            let mut line = json!({
                "position": position, "time": time, "service": namespace.service,
                "environment": namespace.environment, "changes": changes,
            });
            if let Some(timeline) = timeline {
                line["timeline"] = json!(timeline);
            }
            return Some(line.to_string());
        }
        let place = timeline.map_or(Moment::Position(position), |timeline| Moment::InTimeline {
            timeline,
            position,
        });
        let environment = match namespace.environment.as_str() {
            "main" => String::new(),
            branch => format!(" in {branch}"),
        };
        let changes: Vec<_> = changes.iter().map(Change::to_string).collect();
        let time = time.as_deref().unwrap_or("no time");
        let line =
            format!("{place}  {time}  {}{environment}  {}", namespace.service, changes.join("; "));
        Some(output::printable(&line))
    }

    /// The changes that pass the filters, unless none does.
    fn wanted(&self, entry: &Entry) -> Option<Vec<Change>> {
        let mut changes = changes(entry.operations());
        if let Some(wanted) = &self.collection {
            let is_of_service = entry.namespace().service == wanted.service;
            changes.retain(|change| {
                is_of_service
                    && (change.collection.as_deref() == Some(wanted.name.as_str())
                        || change.action == DROP_ALL)
            });
        }
        if let Some(wanted) = &self.key {
            let spellings =
                [json!(wanted), json!({ "$oid": wanted }), wanted.parse().unwrap_or(json!(wanted))];
            changes.retain_mut(|change| {
                change.keys.retain(|key| spellings.contains(key));
                // A drop takes the document too, if it was there.
                matches!(change.action, DROP_COLLECTION | DROP_ALL)
                    || matches!(change.action, PUT | DELETE) && !change.keys.is_empty()
            });
        }
        (!changes.is_empty()).then_some(changes)
    }
}

const PUT: &str = "put";
const DELETE: &str = "delete";
const DROP_COLLECTION: &str = "drop collection";
const DROP_ALL: &str = "drop everything";

fn changes(operations: &[Operation]) -> Vec<Change> {
    let mut changes: Vec<Change> = Vec::new();
    for change in operations.iter().map(Change::of) {
        let is_alike = |other: &&mut Change| {
            (other.action, &other.collection) == (change.action, &change.collection)
        };
        match changes.iter_mut().rfind(is_alike) {
            Some(alike) => alike.keys.extend(change.keys),
            None => changes.push(change),
        }
    }
    changes
}

impl Change {
    fn of(operation: &Operation) -> Self {
        use {Operation::*, SchemaChange::*};
        let parsed = |key: &String| vec![key.parse().unwrap_or_else(|_| json!(key))];
        let (action, collection, keys) = match operation {
            PutDocument { collection, key, .. } => (PUT, Some(collection), parsed(key)),
            DeleteDocument { collection, key } => (DELETE, Some(collection), parsed(key)),
            PutRecord { key, .. } => ("put record", None, vec![json!(key)]),
            DeleteRecord { key } => ("delete record", None, vec![json!(key)]),
            Schema(CreateNamespace { .. }) => ("create namespace", None, vec![]),
            Schema(CreateCollection(collection)) => ("create collection", Some(collection), vec![]),
            Schema(CreateIndex(collection, index)) => {
                ("create index", Some(collection), vec![json!(index.name)])
            }
            Schema(BuildIndexes(collection, names)) => {
                ("build index", Some(collection), names.iter().map(|name| json!(name)).collect())
            }
            BuildIndex { collection, name, .. } => {
                ("build index", Some(collection), vec![json!(name)])
            }
            Schema(DropIndex(collection, name)) => {
                ("drop index", Some(collection), vec![json!(name)])
            }
            AbandonIndex { collection, name } => {
                ("drop index", Some(collection), vec![json!(name)])
            }
            Schema(DropCollection(collection)) => (DROP_COLLECTION, Some(collection), vec![]),
            Schema(DropNamespace) => (DROP_ALL, None, vec![]),
            BeginEpoch { is_restore: true, .. } => ("restore", None, vec![]),
            BeginEpoch { is_restore: false, .. } => ("promotion", None, vec![]),
            _ => ("other", None, vec![]),
        };
        Self { action, collection: collection.map(ToString::to_string), keys }
    }
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.action)?;
        self.collection.iter().try_for_each(|collection| write!(f, " {collection}"))?;
        for (place, key) in self.keys.iter().take(SHOWN_KEYS).enumerate() {
            write!(f, "{} {key}", if place == 0 { "" } else { "," })?;
        }
        match self.keys.len().saturating_sub(SHOWN_KEYS) {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}
