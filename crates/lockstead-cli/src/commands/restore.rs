//! `lockstead restore`.

use std::{path::Path, sync::Arc};

use lockstead::{
    Error, Result, Store, json,
    replica::{Archive, LocalTransport, Moment, Restored, Transport},
};

use crate::{
    context::Context,
    error::CommandResult,
    output,
    source::{Source, as_path},
};

#[derive(clap::Args)]
pub struct Args {
    /// A file that `backup` wrote, or an archive's folder or URL
    source: String,
    /// Stop after this commit, or after the last one up to this RFC 3339 time. A backup is rolled forward to there
    #[arg(long, value_name = "TIME|POSITION")]
    until: Option<Moment>,
    /// Roll a backup forward from this store's file, server or archive [default with --until: the store]
    #[arg(long, value_name = "SOURCE")]
    journal: Option<String>,
    /// Overwrite a store that holds data
    #[arg(long)]
    replace: bool,
    /// Do nothing, and succeed, if the store holds data or the archive is empty
    #[arg(long, conflicts_with = "replace")]
    if_empty: bool,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let store = &context.store;
        if self.if_empty && store.journal()?.standing().await?.position > 0 {
            return skipped(context, "The store holds data").await;
        }
        let restored = match self.backup().await {
            Some(file) => self.restore_backup(store, file).await?,
            None if self.journal.is_some() => {
                return Err(Error::invalid("--journal is for a backup, and this is no file").into());
            }
            None => {
                let archive = Archive::open(&self.source).await?;
                if self.if_empty && archive.is_empty().await? {
                    return skipped(context, "The archive is empty").await;
                }
                store
                    .restore_archive(&archive, self.until, super::on_existing(self.replace))
                    .await?
            }
        };

        let Restored { stopped_at, time, standing, .. } = restored;
        let position = standing.position;
        let time = time.map(|time| Moment::Time(time).to_string());
        let when =
            time.as_ref().map_or("which has no time".to_owned(), |time| format!("of {time}"));
        let text = format!(
            "Restored {} up to commit {stopped_at}, {when}. The store is a primary at position {position}, and no lock is held.",
            self.source
        );
        let json = json!({ "restored": true, "stopped_at": stopped_at, "time": time, "position": position });
        output::either(context.is_json, json, text).await
    }

    /// The source, if it is a backup. Only `--if-empty` takes a path with nothing at it for an archive.
    async fn backup(&self) -> Option<&Path> {
        let path = as_path(&self.source)?;
        let is_archive =
            tokio::fs::metadata(path).await.map_or(self.if_empty, |found| found.is_dir());
        (!is_archive).then_some(path)
    }

    async fn restore_backup(&self, store: &Store, file: &Path) -> Result<Restored> {
        let journal: Option<Arc<dyn Transport>> = match &self.journal {
            Some(source) => Some(Source::open(source).await?.into_transport()),
            None if matches!(self.until, Some(Moment::Time(_)))
                && store.journal()?.standing().await?.position == 0 =>
            {
                return Err(Error::invalid(
                    "this store is new, so name the journal to roll forward from with --journal",
                ));
            }
            None if self.until.is_some() => Some(Arc::new(LocalTransport::new(store)?)),
            None => None,
        };
        let on_existing = super::on_existing(self.replace);
        let restored =
            store.restore_backup(file, journal.as_deref(), self.until, on_existing).await;
        if let Some(journal) = journal {
            journal.close().await;
        }
        restored
    }
}

async fn skipped(context: &Context, reason: &str) -> CommandResult {
    let text = format!("{reason}, so nothing was restored.");
    output::either(context.is_json, json!({ "restored": false }), text).await
}
