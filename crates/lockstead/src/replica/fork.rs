//! Keeping the commits of a store that has forked from its source.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::TryStreamExt;
use lockstead_core::{Error, ErrorKind, Remedy, Result};
use lockstead_sqlite::journal::file_error;
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, BufWriter};

use super::{Entry, Follower, Operation, Standing};

impl Follower {
    /// Writes the commits that the source lacks to a file. If the store `is_replaced` next, all of
    /// it goes to another; if not, the fork is the error.
    pub(super) async fn set_aside(
        &self,
        own: &Standing,
        at_most: u64,
        is_replaced: bool,
    ) -> Result<()> {
        let shared = self.last_shared(own, at_most).await?;
        let extras = self.beside(own, shared, "jsonl");
        self.write_entries(shared.max(own.reaches_back_to), &extras).await?;
        let fork = format!(
            "this store has forked from its source after position {shared}: {} of its commits are not there, and are listed in {}",
            own.position - shared,
            extras.display()
        );
        if !is_replaced {
            return Err(Error::new(ErrorKind::Conflict, fork).with_remedy(Remedy::Rejoin));
        }
        tracing::warn!("{fork}");
        self.keep_whole(own, shared).await
    }

    /// Keeps a backup of a store that a snapshot is about to replace.
    pub(super) async fn keep_whole(&self, own: &Standing, shared: u64) -> Result<()> {
        let whole = self.beside(own, shared, "db");
        self.journal.backup(&whole).await?;
        tracing::warn!(
            "the store starts again from a snapshot; its contents are kept in {}",
            whole.display()
        );
        Ok(())
    }

    fn beside(&self, own: &Standing, shared: u64, extension: &str) -> PathBuf {
        let mut name = self.journal.path().as_os_str().to_owned();
        name.push(format!(".fork-{shared}-{:.8}.{extension}", own.hash));
        name.into()
    }

    /// Narrows the fork down by the hashes that both journals still have.
    async fn last_shared(&self, own: &Standing, at_most: u64) -> Result<u64> {
        let mut low = 0;
        let mut high = at_most.min(own.position);
        while low < high {
            // The epochs are usually right, so their answer is tried first.
            let probe = if high == at_most { high } else { high - (high - low) / 2 };
            let feed = self.transport.fetch(probe - 1, Duration::ZERO).await?;
            let theirs = feed.entries.iter().find(|entry| entry.position() == probe);
            match theirs.zip(self.journal.hash_at(probe).await?) {
                Some((theirs, ours)) if theirs.hash() != ours => high = probe - 1,
                _ => low = probe,
            }
        }
        Ok(low)
    }

    async fn write_entries(&self, after: u64, path: &Path) -> Result<()> {
        let failed = |error| file_error(path, error);
        let mut options = tokio::fs::File::options();
        // They hold documents, so only their owner reads them.
        let file = options.write(true).create(true).truncate(true).mode(0o600).open(path).await;
        let mut file = BufWriter::new(file.map_err(failed)?);
        let mut entries = self.journal.since(after);
        while let Some(entry) = entries.try_next().await? {
            file.write_all(format!("{}\n", describe(&entry)).as_bytes()).await.map_err(failed)?;
        }
        file.flush().await.map_err(failed)?;
        file.get_ref().sync_all().await.map_err(failed)
    }
}

fn describe(entry: &Entry) -> Value {
    let parsed = |text: &str| text.parse().unwrap_or_else(|_| json!(text));
    let operation = |operation: &Operation| match operation {
        Operation::PutDocument { collection, key, body } => {
            json!({ "put": collection, "key": parsed(key), "document": parsed(body) })
        }
        Operation::DeleteDocument { collection, key } => {
            json!({ "delete": collection, "key": parsed(key) })
        }
        other => json!(other),
    };
    json!({
        "position": entry.position(),
        "service": entry.namespace().service,
        "environment": entry.namespace().environment,
        "operations": entry.operations().iter().map(operation).collect::<Value>(),
    })
}
