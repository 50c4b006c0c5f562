//! `lockstead get`.

use lockstead::ServiceName;

use crate::{arguments::DocumentPath, context::Context, error::CommandResult, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    document: DocumentPath,
    /// Read as another service, which sees only public fields
    #[arg(long = "as", value_name = "OTHER_SERVICE")]
    reader: Option<ServiceName>,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let path = &self.document.collection;
        let service = path.service(&context.store)?;
        let is_outsider = self.reader.is_some_and(|reader| reader != path.service);
        for key in self.document.keys() {
            let found = match is_outsider {
                true => service.public_view().get(path.name.as_str(), key).await?,
                false => path.open(&context.store)?.get(key).await?,
            };
            if let Some(document) = found {
                return output::line(document.to_line()?).await;
            }
        }
        if !is_outsider {
            path.open(&context.store)?.require().await?;
        }
        Err(self.document.not_found().into())
    }
}
