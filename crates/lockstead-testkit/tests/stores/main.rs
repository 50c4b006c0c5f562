//! The conformance suite on every back end, and the tests that are about one of them.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod embedded;
mod kubernetes;
mod mongo;
mod simulation;

use std::{process::ExitCode, sync::Arc};

use futures_util::FutureExt;
use lockstead::Backend;
use lockstead_mongodb::MongoBackend;
use lockstead_sqlite::SqliteBackend;
use lockstead_testkit::{conformance, harness::Suite, model::Model, mongod::SharedMongod};

fn main() -> ExitCode {
    let (mut suite, mongod) = (Suite::default(), SharedMongod::default());
    conformance::add(&mut suite, "model", &[], || {
        let model: Arc<dyn Backend> = Arc::new(Model::default());
        Box::new(move || std::future::ready(Arc::clone(&model)).boxed_local())
    });
    conformance::add(&mut suite, "embedded", &[], || {
        let folder = tempfile::tempdir().unwrap();
        Box::new(move || {
            SqliteBackend::open(folder.path().join("store.db")).map(shared).boxed_local()
        })
    });
    let server = mongod.clone();
    conformance::add(&mut suite, "mongodb", &["mongod"], move || {
        let url = server.get().url();
        Box::new(move || {
            let url = url.clone();
            async move { shared(MongoBackend::connect(&url).await) }.boxed_local()
        })
    });
    embedded::add(&mut suite);
    mongo::add(&mut suite, &mongod);
    simulation::add(&mut suite);
    kubernetes::add(&mut suite);
    suite.run()
}

fn shared(opened: lockstead::Result<impl Backend>) -> Arc<dyn Backend> {
    Arc::new(opened.unwrap())
}
