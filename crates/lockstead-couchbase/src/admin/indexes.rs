//! Listing, defining, building and dropping indexes.

use lockstead_core::{
    Error, IndexSpec, Result,
    seam::{BuildProgress, IndexState, KEY_INDEX, ObservedIndex},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::definition;
use crate::{
    CouchbaseBackend,
    place::{DEFAULT, Place},
    query::{QueryError, Statement, quoted},
};

pub(super) const RECORDS_INDEX: &str = "by_key";

const INDEX_EXISTS: u32 = 4300;
const CATCH_ALL: u32 = 5000;
const INDEX_NOT_FOUND: [u32; 2] = [12004, 12016];

/// A row of `system:indexes`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Row {
    name: String,
    bucket_id: Option<String>,
    keyspace_id: String,
    is_primary: bool,
    index_key: Vec<String>,
    condition: Option<String>,
    state: String,
    message: Option<String>,
}

/// One replica of an index in `/indexStatus`, which alone knows progress and a busy indexer.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    index_name: String,
    bucket: String,
    scope: String,
    collection: String,
    status: String,
    progress: f64,
    stale: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Statuses {
    indexes: Vec<Status>,
}

pub(super) struct Listed {
    pub collection: String,
    pub is_primary: bool,
    pub index: ObservedIndex,
}

/// The status `Error` is no guide: the server also shows it for a build that it will retry.
fn state(row: &Row, replicas: &[&Status]) -> IndexState {
    let is_busy = |replica: &&Status| {
        replica.stale || ["Warmup", "Paused", "Moving"].contains(&&*replica.status)
    };
    let message = row.message.as_ref().filter(|message| !message.is_empty());
    let percent = replicas.iter().map(|replica| replica.progress as u64).min();
    let progress = percent.map(|done| BuildProgress { done, total: 100 });
    match (&*row.state, message) {
        ("online", _) => IndexState::Ready,
        _ if replicas.iter().any(is_busy) => IndexState::Waiting,
        ("offline", cause) => {
            IndexState::Failed(cause.map_or("the index is offline", String::as_str).to_owned())
        }
        ("deferred", None) => IndexState::Unbuilt(None),
        // It is behind another build, which may rightly take hours.
        (_, Some(cause)) if cause.to_ascii_lowercase().contains("already in progress") => {
            IndexState::Waiting
        }
        ("deferred" | "pending", Some(cause)) => IndexState::Erring(cause.clone(), None),
        ("building", Some(cause)) => IndexState::Erring(cause.clone(), progress),
        ("building", None) => IndexState::Building(progress),
        _ => IndexState::Waiting,
    }
}

/// The primary index that is nearest to being usable, whoever made it.
pub(super) fn best_primary<'a>(indexes: impl Iterator<Item = &'a Listed>) -> Option<&'a Listed> {
    indexes.filter(|listed| listed.is_primary).min_by_key(|listed| match listed.index.state {
        IndexState::Ready => 0,
        IndexState::Building(_) | IndexState::Waiting | IndexState::Erring(..) => 1,
        IndexState::Unbuilt(_) => 2,
        IndexState::Failed(_) => 3,
    })
}

/// The error for a statement about indexes that the server has not taken up.
fn refusal(failure: QueryError) -> Error {
    const FOR_GOOD: [&str; 3] =
        ["limit for number of indexes", "storage mode", "invalid expression"];
    let is_final =
        failure.code() == Some(CATCH_ALL) && FOR_GOOD.iter().any(|phrase| failure.says(phrase));
    let error = Error::from(failure);
    if is_final { Error::invalid(error.to_string()) } else { error }
}

impl CouchbaseBackend {
    /// The indexes of the scope that `place` is in.
    pub(super) async fn indexes(&self, place: &Place) -> Result<Vec<Listed>> {
        // An index of the default collection may be listed under its bucket alone.
        let select = Statement::new(
            "SELECT i.* FROM system:indexes AS i WHERE i.`using` = \"gsi\" AND (i.bucket_id = $bucket AND i.scope_id = $scope \
             OR i.bucket_id IS MISSING AND i.keyspace_id = $bucket AND $scope = \"_default\")",
        );
        self.rest.throttle.admit().await;
        let rows = self
            .rest
            .query(&select.with("$bucket", &*place.bucket).with("$scope", &*place.scope))
            .await?;
        let rows: Vec<Row> = serde_json::from_value(rows.into()).map_err(|e| {
            Error::incompatible(format!("Couchbase: its list of indexes cannot be read: {e}"))
        })?;
        let mut statuses = Statuses::default();
        if rows.iter().any(|row| row.state != "online") {
            statuses = self.rest.get("/indexStatus").await?.unwrap_or_default();
        }
        let listed = |row: Row| {
            let collection =
                if row.bucket_id.is_some() { row.keyspace_id.clone() } else { DEFAULT.to_owned() };
            let is_replica = |status: &&Status| {
                [&status.bucket, &status.scope, &status.collection, &status.index_name]
                    == [&place.bucket, &place.scope, &collection, &row.name]
            };
            let state =
                state(&row, &statuses.indexes.iter().filter(is_replica).collect::<Vec<_>>());
            let shape = definition::shape(&row.index_key, row.condition.as_deref());
            Listed {
                collection,
                is_primary: row.is_primary,
                index: ObservedIndex::new(row.name, shape, state),
            }
        };
        Ok(rows.into_iter().map(listed).collect())
    }

    pub(super) async fn indexes_of(&self, place: &Place) -> Result<Vec<Listed>> {
        let mut indexes = self.indexes(place).await?;
        indexes.retain(|listed| listed.collection == place.collection);
        Ok(indexes)
    }

    /// An index's name, with its fields if this user may see them.
    pub(crate) async fn describe_index(&self, place: &Place, name: &str) -> String {
        let indexes = self.indexes_of(place).await.unwrap_or_default();
        let shape = indexes
            .into_iter()
            .find(|listed| listed.index.name == name)
            .and_then(|listed| listed.index.shape);
        shape.map_or_else(|| name.to_owned(), |shape| format!("{name} {shape}"))
    }

    /// Runs a statement about indexes. The server reports acceptance and failure under one code, so
    /// after an error the collection's indexes must show that it `has_worked`.
    async fn alter(
        &self,
        place: &Place,
        statement: String,
        has_worked: impl Fn(&[Listed]) -> bool,
    ) -> Result<()> {
        self.rest.throttle.admit().await;
        let Err(failure) = self.rest.query(&Statement::new(statement)).await else { return Ok(()) };
        match failure.code() {
            Some(INDEX_EXISTS) => Ok(()),
            Some(CATCH_ALL) if has_worked(&self.indexes_of(place).await?) => Ok(()),
            _ => Err(refusal(failure)),
        }
    }

    /// Creates an index with a replica, if there is a node for one, so that it outlives a lost node.
    async fn define(
        &self,
        place: &Place,
        name: &str,
        statement: String,
        mut options: Value,
    ) -> Result<()> {
        if self.rest.is_enterprise() && self.cluster().await?.healthy_nodes("index") > 1 {
            options["num_replica"] = 1.into();
        }
        let statement =
            if options == json!({}) { statement } else { format!("{statement} WITH {options}") };
        self.alter(place, statement, |indexes| {
            indexes.iter().any(|listed| listed.index.name == name)
        })
        .await
    }

    /// Makes room for an index of ours by dropping a failed one of its name.
    async fn drop_if_failed(&self, place: &Place, indexes: &[Listed], name: &str) -> Result<()> {
        let has_failed = |listed: &Listed| {
            listed.index.name == name && matches!(listed.index.state, IndexState::Failed(_))
        };
        if indexes.iter().any(has_failed) { self.drop_index(place, name).await } else { Ok(()) }
    }

    /// Not deferred, since nobody plans a build for Lockstead's own collection.
    pub(crate) async fn index_records(&self, records: &Place) -> Result<()> {
        self.drop_if_failed(records, &self.indexes_of(records).await?, RECORDS_INDEX).await?;
        let statement = format!("CREATE INDEX {} ON {records} (`key`)", quoted(RECORDS_INDEX));
        self.define(records, RECORDS_INDEX, statement, json!({})).await
    }

    pub(super) async fn define_primary(&self, place: &Place) -> Result<()> {
        let indexes = self.indexes_of(place).await?;
        if best_primary(indexes.iter())
            .is_some_and(|best| !matches!(best.index.state, IndexState::Failed(_)))
        {
            return Ok(());
        }
        self.drop_if_failed(place, &indexes, KEY_INDEX).await?;
        self.define(
            place,
            KEY_INDEX,
            format!("CREATE PRIMARY INDEX ON {place}"),
            json!({ "defer_build": true }),
        )
        .await
    }

    pub(super) async fn define_index(&self, place: &Place, spec: &IndexSpec) -> Result<()> {
        self.define(
            place,
            spec.name.as_str(),
            definition::create(place, spec),
            json!({ "defer_build": true }),
        )
        .await
    }

    /// Starts one build for all, because the server runs one at a time on a collection.
    pub(super) async fn build(&self, place: &Place, names: &[String]) -> Result<()> {
        let indexes = self.indexes_of(place).await?;
        let named = indexes.iter().filter(|listed| names.contains(&listed.index.name));
        let unbuilt = best_primary(indexes.iter())
            .into_iter()
            .chain(named)
            .filter(|listed| matches!(listed.index.state, IndexState::Unbuilt(_)));
        let names: Vec<_> = unbuilt.map(|listed| &listed.index.name).collect();
        if names.is_empty() {
            return Ok(());
        }
        let list: Vec<_> = names.iter().map(|name| quoted(name)).collect();
        let is_left = |listed: &Listed| {
            names.contains(&&listed.index.name)
                && matches!(listed.index.state, IndexState::Unbuilt(_))
        };
        self.alter(place, format!("BUILD INDEX ON {place} ({})", list.join(", ")), |now| {
            !now.iter().any(is_left)
        })
        .await
    }

    pub(super) async fn drop_index(&self, place: &Place, name: &str) -> Result<()> {
        self.rest.throttle.admit().await;
        match self
            .select(place, &Statement::new(format!("DROP INDEX {} ON {place}", quoted(name))))
            .await
        {
            Err(failure)
                if failure.code().is_some_and(|code| INDEX_NOT_FOUND.contains(&code))
                    || failure.says("not exist") =>
            {
                Ok(())
            }
            result => Ok(result.map(drop)?),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_offline_index_of_a_calm_indexer_has_failed() {
        let retry = Some("Build Already In Progress; it will retry in the background");
        let progress = Some(BuildProgress { done: 40, total: 100 });
        for (own, message, status, stale, expected) in [
            ("scheduled for creation", None, "Scheduled for Creation", false, IndexState::Waiting),
            ("deferred", None, "Created", false, IndexState::Unbuilt(None)),
            ("pending", None, "Created", false, IndexState::Waiting),
            ("building", None, "Building", false, IndexState::Building(progress)),
            ("building", None, "Building", true, IndexState::Waiting),
            ("building", None, "Paused", false, IndexState::Waiting),
            ("online", None, "Moving", false, IndexState::Ready),
            ("deferred", retry, "Error", false, IndexState::Waiting),
            ("offline", Some("disk full"), "Error", false, IndexState::Failed("disk full".into())),
            (
                "deferred",
                Some("no disk"),
                "Error",
                false,
                IndexState::Erring("no disk".into(), None),
            ),
            (
                "building",
                Some("no disk"),
                "Error",
                false,
                IndexState::Erring("no disk".into(), progress),
            ),
            ("offline", None, "Warmup", false, IndexState::Waiting),
            ("abridged", None, "Ready", false, IndexState::Waiting),
        ] {
            let row =
                Row { state: own.into(), message: message.map(str::to_owned), ..Row::default() };
            let replica =
                Status { status: status.into(), progress: 40.0, stale, ..Status::default() };
            assert_eq!(state(&row, &[&replica]), expected, "{own}, {status}");
        }
    }
}
