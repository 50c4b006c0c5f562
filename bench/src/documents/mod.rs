//! The `documents` area: Lockstead against the libraries that it is built on.

mod bare_driver;
mod bare_sqlite;
mod cases;
mod command;
mod data;
mod import;
mod ours;
mod statements;
mod workload;

use std::{path::Path, sync::Arc};

use anyhow::Result;

use self::{
    bare_driver::BareDriver,
    bare_sqlite::{Direct, Pooled},
    cases::{Baseline, Cases},
    data::STORED,
    workload::{Operation, Subject},
};
use crate::{mongo, options::Options, report::Report};

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    let embedded = Cases {
        options,
        store_name: "embedded",
        target: |operation, callers| match (operation, callers) {
            (Operation::Get, 1) => Some(0.5),
            (Operation::Query, 1) => Some(0.6),
            (Operation::Put, 1) => Some(0.7),
            (Operation::Get, _) => Some(1.5),
            (Operation::Query, _) => Some(0.8),
            (Operation::Put, _) => Some(2.5),
        },
    };
    let mongodb = Cases {
        options,
        store_name: "mongodb",
        target: |operation, callers| match (operation, callers) {
            (Operation::Put, 1) => None,
            (Operation::Get | Operation::Query, 1) => Some(0.7),
            (Operation::Query, _) => Some(0.9),
            (Operation::Get | Operation::Put, _) => Some(1.5),
        },
    };
    if !(embedded.wants_any() || mongodb.wants_any() || options.wants(import::CASE)) {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("orders.jsonl");
    data::write_file(&file, STORED)?;

    if embedded.wants_any() {
        on_a_file(&embedded, &file, report).await?;
    }
    if mongodb.wants_any() {
        on_mongodb(&mongodb, &file, report).await?;
    }
    if options.wants(import::CASE) {
        report.add(import::measure(&file, options).await?)?;
    }
    Ok(())
}

async fn on_a_file(cases: &Cases<'_>, file: &Path, report: &mut Report) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut baseline = None;
    if cases.needs_baseline() {
        let path = folder.path().join("bare.db");
        bare_sqlite::load(&path, STORED)?;
        let many = Subject::checked(Pooled::open(&path)?, STORED).await?;
        baseline = Some(Baseline {
            one: many.through(Direct::open(&path)?),
            many,
            statements: bare_sqlite::connect(&path)?,
        });
    }
    let url = format!("file:{}", folder.path().join("ours.db").display());
    cases.run(&url, file, baseline, report).await
}

async fn on_mongodb(cases: &Cases<'_>, file: &Path, report: &mut Report) -> Result<()> {
    let mongod = mongo::start().await?;
    let client = mongo::bare_client(&mongod.url()).await?;
    let mut baseline = None;
    if cases.needs_baseline() {
        let driver = BareDriver::new(&client);
        driver.create_index().await?;
        driver.import(file).await?;
        let many = Subject::checked(driver, STORED).await?;
        let statements =
            client.database(bare_driver::DATABASE).collection::<bson::Document>("orders");
        baseline = Some(Baseline { one: Arc::clone(&many), many, statements });
    }
    cases.run(&mongod.url(), file, baseline, report).await?;
    client.shutdown().await;
    Ok(())
}
