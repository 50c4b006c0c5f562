//! `lockstead backup`.

use std::path::PathBuf;

use lockstead::{
    Clock, Error, SystemClock, json,
    replica::{self, Journal, Transport},
};

use crate::{
    arguments::SourceHealth,
    context::Options,
    error::CommandResult,
    output,
    source::{Source, as_path, is_server_url},
};

#[derive(clap::Args)]
#[command(allow_missing_positional = true)]
pub struct Args {
    /// A server's URL, an archive, or another store's file [default: the store]
    pub source: Option<String>,
    /// A new file, or an earlier backup to replace
    file: PathBuf,
    #[command(flatten)]
    health: SourceHealth,
}

impl Args {
    pub async fn run(self, options: Options) -> CommandResult {
        if self.file.to_str().is_some_and(|file| as_path(file).is_none()) {
            return Err(
                Error::invalid("a backup is a local file; write `backup SOURCE FILE`").into()
            );
        }
        let is_json = options.json;
        let server = Some(options.store_url()).filter(|url| is_server_url(url));
        let Some(source) = self.source.as_deref().or(server) else {
            let backup = options.with_store(async |context| {
                self.health.check(&context.store).await?;
                let standing = context.store.journal()?.backup(&self.file).await?;
                self.report(standing.position, is_json).await
            });
            return backup.await;
        };
        let source = Source::open(source).await?.into_transport();
        let fetched = self.fetch(&*source).await;
        source.close().await;
        self.report(fetched?, is_json).await
    }

    async fn fetch(&self, source: &dyn Transport) -> lockstead::Result<u64> {
        let standing = source.standing().await?;
        self.health.allow(replica::check_current(&standing, SystemClock.wall()))?;
        let fetch = |path: PathBuf| async move { source.snapshot(&path).await };
        Ok(Journal::fetch_backup(self.file.clone(), fetch).await?.position)
    }

    async fn report(&self, position: u64, is_json: bool) -> CommandResult {
        let text = format!("Backed up to {}, at position {position}.", self.file.display());
        output::either(is_json, json!({ "position": position }), text).await
    }
}
