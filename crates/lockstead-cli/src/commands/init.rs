//! `lockstead init`.

use std::io::ErrorKind::AlreadyExists;

use lockstead::{Store, json};
use tokio::io::AsyncWriteExt;

use crate::{
    context::Options,
    error::{CommandError, CommandResult},
    global_options::{Global, Ignored},
    output,
};

const STARTER: &str = r#"# The storage that your services need. `lockstead plan` shows what is missing, and `lockstead apply` creates it.

[services.catalog.collections.datasets]
indexes = [{ name = "by_team", fields = ["team", "created"] }]
"#;

#[derive(clap::Args)]
pub struct Args {
    /// Declare what this store has
    #[arg(long, value_name = "URL")]
    from: Option<String>,
}

impl Args {
    pub fn ignores(&self) -> Ignored {
        let unused: &[_] =
            if self.from.is_some() { &[Global::Store] } else { &[Global::Store, Global::Env] };
        Ignored::flags(unused, "it reads only the store that --from names")
    }

    pub async fn run(self, options: Options) -> CommandResult {
        let mut text = STARTER.to_owned();
        if let Some(url) = &self.from {
            let store = Store::builder().environment(options.env.clone()).open(url).await?;
            text = store.draft_manifest().await?;
            store.shutdown().await?;
            for left_out in text.lines().filter_map(|line| line.strip_prefix("# ")) {
                tracing::warn!("{left_out}");
            }
            if !text.lines().any(|line| line.starts_with('[')) {
                return Err(CommandError::new(
                    "that store has no collections; no manifest was written",
                ));
            }
        }
        let path = options.manifest_path();
        let mut file =
            tokio::fs::File::create_new(&path).await.map_err(|error| match error.kind() {
                AlreadyExists => CommandError::new(format!(
                    "{} exists and was left as it is; name another file with --manifest",
                    path.display()
                )),
                _ => CommandError::new(format!("{}: {error}", path.display())),
            })?;
        file.write_all(text.as_bytes()).await.and(file.flush().await)?;
        output::either(
            options.json,
            json!({ "wrote": path.to_string_lossy() }),
            format!("Wrote {}.", path.display()),
        )
        .await
    }
}
