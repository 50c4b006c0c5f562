//! Making a file's contents follow from journal entries: another store's, or those of a takeover.

use std::collections::BTreeMap;

use lockstead_core::{
    Body, Error, Namespace, ServiceName,
    seam::{Change, Expect, Step},
};
use rusqlite::Connection;

use super::{
    Entry, Operation, Rewrite,
    entry::{Hash, MAX_POSITION, Payload},
    log::{self, Head},
    standing::{Local, Role},
};
use crate::{
    catalog::{Catalog, parse_namespace},
    documents::parse_key,
    error::{SqlError, SqlResult},
    writer::Transaction,
};

/// How many records one entry of a takeover rewrites.
const REWRITES: usize = 1000;

/// A journal that is being appended to, within a durable transaction.
pub(super) struct Replay<'a> {
    connection: &'a Connection,
    pub head: Head,
    pub local: Local,
    catalog: Catalog,
}

impl<'a> Replay<'a> {
    pub(super) fn begin(connection: &'a Connection) -> SqlResult<Self> {
        let head = Head::read(connection)?;
        let local = Local::read(connection)?;
        Ok(Self { connection, head, local, catalog: Catalog::default() })
    }

    pub(super) fn finish(self) -> SqlResult<()> {
        self.local.write(self.connection)
    }

    /// Applies an entry if it continues this journal, and says whether it does.
    pub(super) fn follow(&mut self, entry: &Entry) -> SqlResult<bool> {
        if (self.head.position, entry.position) == (0, 1) {
            self.connection.execute("UPDATE store SET history = ?", [entry.history.0])?;
            self.head.hash = Hash::origin(entry.history);
        }
        if (entry.position, entry.previous) != (self.head.position + 1, self.head.hash) {
            return Ok(false);
        }
        match self.append(&entry.payload, &entry.bytes) {
            Err(SqlError::Refused(cause)) => Err(Error::incompatible(format!(
                "entry {} does not fit the replica's contents: {cause}",
                entry.position
            ))
            .into()),
            appended => appended.map(|()| true),
        }
    }

    /// Makes this a primary in an epoch of its own, with its records rewritten.
    pub(super) fn take_over(
        &mut self,
        rewrite: Rewrite,
        is_restore: bool,
        now: u64,
    ) -> SqlResult<()> {
        let time = log::time_at(self.connection, self.head.position)?.max(Some(now));
        let mut changes: BTreeMap<Namespace, Vec<Operation>> = BTreeMap::new();
        let mut select = self
            .connection
            .prepare("SELECT namespace, key, value FROM records WHERE namespace != ''")?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            let key: String = row.get(1)?;
            let value: String = row.get(2)?;
            let operation = match rewrite(&key, &value) {
                Some(same) if same == value => continue,
                Some(value) => Operation::PutRecord { key, value, notify: Vec::new() },
                None => Operation::DeleteRecord { key },
            };
            changes.entry(parse_namespace(&row.get::<_, String>(0)?)?).or_default().push(operation);
        }
        drop(rows);

        // Far above any position, so that no earlier epoch's revision is within reach.
        let offset = rand::random_range(1 << 48..MAX_POSITION);
        let begin = [Operation::BeginEpoch { offset, is_restore }];
        let control = Namespace::main_of(&ServiceName::control());
        let rewrites = changes.iter().flat_map(|(namespace, operations)| {
            operations.chunks(REWRITES).map(move |some| (namespace, some))
        });
        for (namespace, operations) in [(&control, &begin[..])].into_iter().chain(rewrites) {
            let operations = operations.to_vec();
            let payload = Payload { namespace: namespace.clone(), operations, time };
            self.append(&payload, &payload.encode()?)?;
        }
        self.local.role = Role::Primary;
        Ok(())
    }

    fn append(&mut self, payload: &Payload, bytes: &[u8]) -> SqlResult<()> {
        for operation in &payload.operations {
            if let Operation::BeginEpoch { offset, is_restore } = *operation {
                self.local.begin_epoch(self.head.position, offset, is_restore);
            }
            let mut transaction = Transaction {
                connection: self.connection,
                namespace: &payload.namespace,
                revision: self.local.revision_at(self.head.position + 1),
                catalog: &mut self.catalog,
                operations: None,
            };
            transaction.redo(operation)?;
        }
        self.head.append(self.connection, &self.local, (payload, bytes), true)
    }
}

impl Transaction<'_> {
    /// Takes the same path as the write that recorded the operation.
    fn redo(&mut self, operation: &Operation) -> SqlResult<()> {
        let change = |collection: &_, key: &str, body| {
            let collection = Clone::clone(collection);
            SqlResult::Ok(Change {
                collection,
                key: parse_key(key)?,
                expect: Expect::Anything,
                body,
            })
        };
        match operation {
            Operation::PutDocument { collection, key, body } => {
                self.change(&change(collection, key, Some(Body::stored(body.clone())))?).map(drop)
            }
            Operation::DeleteDocument { collection, key } => {
                self.change(&change(collection, key, None)?).map(drop)
            }
            Operation::PutRecord { key, value, .. } => self.overwrite_record(key, value),
            Operation::DeleteRecord { key } => self.remove_record(key),
            Operation::Schema(change) => self.define(change.clone().into()),
            Operation::AbandonIndex { collection, name } => {
                self.define(Step::DropIndex(collection.clone(), name.to_string()))
            }
            Operation::BuildIndex { collection, name, through } => {
                self.build_through(collection, name.as_str(), through.as_deref())
            }
            Operation::BeginEpoch { .. } => Ok(()),
        }
    }
}
