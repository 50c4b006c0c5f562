//! `lockstead import`.

use std::{io::Read, path::PathBuf};

use lockstead::{
    Error,
    schema::FieldPath,
    transfer::{ImportOptions, Imported, OnConflict},
};

use crate::{
    arguments::CollectionPath,
    context::Context,
    error::{CommandError, CommandResult},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "SERVICE/COLLECTION")]
    collection: CollectionPath,
    /// The file, or - for standard input
    file: PathBuf,
    /// The field that holds each key [default: _id, or else a key made from the content]
    #[arg(long, value_name = "FIELD")]
    key: Option<FieldPath>,
    /// What to do if a different document has the key
    #[arg(long, value_enum, default_value = "fail")]
    on_conflict: Conflict,
}

#[derive(Clone, clap::ValueEnum)]
enum Conflict {
    Fail,
    Skip,
    Replace,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let collection = self.collection.open(&context.store)?;
        let (source, input, size): (_, Box<dyn Read + Send>, _) = if self.file.as_os_str() == "-" {
            ("standard input".to_owned(), Box::new(std::io::stdin()), None)
        } else {
            let source = self.file.display().to_string();
            let file = tokio::fs::File::open(&self.file)
                .await
                .map_err(|e| CommandError::new(format!("{source}: {e}")))?;
            let size = Some(file.metadata().await?)
                .filter(|found| found.is_file())
                .map(|found| found.len());
            (source, Box::new(file.into_std().await), size)
        };
        let bar = output::progress(
            size,
            if size.is_some() { "{bar:30} {percent}% {msg}" } else { "{spinner} {bytes} {msg}" },
        );
        let on_conflict = match self.on_conflict {
            Conflict::Fail => OnConflict::Fail,
            Conflict::Skip => OnConflict::Skip,
            Conflict::Replace => OnConflict::Replace,
        };
        let report =
            |so_far: Imported| bar.set_message(output::counted(so_far.total(), "document"));
        let result = collection
            .import(bar.wrap_read(input), ImportOptions { key: self.key, on_conflict }, report)
            .await;
        bar.finish_and_clear();

        let imported = result.map_err(|failure| Error::from(failure).context(source))?;
        let mut text = format!(
            "Imported {} into {}",
            output::counted(imported.stored, "document"),
            self.collection
        );
        for (count, fate) in [(imported.unchanged, "already there"), (imported.skipped, "skipped")]
        {
            if count > 0 {
                text += &format!("; {count} {fate}");
            }
        }
        output::either(context.is_json, imported, text + ".").await
    }
}
