//! Lockstead's benchmarks. Start them with `bench/run`, which provides the peers.

mod documents;
mod guarded;
mod http;
mod java;
mod journal;
mod mongo;
mod options;
mod report;
mod rounds;
mod scale;
mod schema;
mod workflow;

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
        Area::Guarded => guarded::run(&options, &mut report).await?,
        Area::Replicated => guarded::run_replicated(&options, &mut report).await?,
        Area::Documents => documents::run(&options, &mut report).await?,
        Area::Schema => schema::run(&options, &mut report).await?,
        Area::Journal => journal::run(&options, &mut report).await?,
        Area::Workflow => workflow::run(&options, &mut report).await?,
        Area::Http => http::run(&options, &mut report).await?,
        Area::Java => java::run(&options, &mut report).await?,
        Area::Scale => scale::run(&options, &mut report).await?,
        Area::BareAxum => return http::bare_axum().await,
        Area::SchemaMember => return schema::member::run().await,
    }
    report.finish()
}
