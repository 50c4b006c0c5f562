//! Lockstead's benchmarks. Start them with `bench/run`, which provides the peers.

mod documents;
mod locks;
mod mongo;
mod options;
mod report;
mod rounds;
mod schema;

use clap::Parser;

use crate::{
    options::{Area, Options},
    report::Report,
};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    anyhow::ensure!(
        options.svg.is_none() || matches!(options.area, Area::Schema),
        "only the schema area draws a chart"
    );
    let mut report = Report::new(options.json);
    match options.area {
        Area::Locks => locks::run(&options, &mut report).await?,
        Area::Documents => documents::run(&options, &mut report).await?,
        Area::Schema => schema::run(&options, &mut report).await?,
        Area::SchemaMember => return schema::member::run().await,
    }
    report.finish()
}
