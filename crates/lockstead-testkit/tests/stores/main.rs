//! The conformance suite on every back end, and the tests that are about one of them.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod couchbase;
mod embedded;
mod embedded_disk;
mod fixtures;
mod kubernetes;
mod mongo;
mod replication;
mod simulation;

use std::{cell::RefCell, process::ExitCode, sync::Arc};

use futures_util::FutureExt;
use lockstead::Backend;
use lockstead_couchbase::CouchbaseBackend;
use lockstead_mongodb::MongoBackend;
use lockstead_sqlite::SqliteBackend;
use lockstead_testkit::{
    conformance,
    couchbase_sim::TestCluster,
    harness::Suite,
    model::Model,
    mongod::SharedMongod,
    world::UniqueIndexes::{Enforced, Refused},
};

fn main() -> ExitCode {
    let mut suite = Suite::default();
    let mongod = SharedMongod::default();
    conformance::add(&mut suite, "model", &[], Enforced, || {
        let model: Arc<dyn Backend> = Arc::new(Model::default());
        Box::new(move || std::future::ready(Arc::clone(&model)).boxed_local())
    });
    conformance::add(&mut suite, "embedded", &[], Enforced, || {
        let folder = tempfile::tempdir().unwrap();
        Box::new(move || {
            SqliteBackend::open(folder.path().join("store.db")).map(shared).boxed_local()
        })
    });
    let server = mongod.clone();
    conformance::add(&mut suite, "mongodb", &["mongod"], Enforced, move || {
        // Through routers, each client of a test has another than the one before it.
        let urls = RefCell::new(server.urls().into_iter().cycle());
        Box::new(move || {
            let url = urls.borrow_mut().next().unwrap();
            async move { shared(MongoBackend::connect(&url).await) }.boxed_local()
        })
    });
    conformance::add(&mut suite, "couchbase", &[], Refused, || {
        let cluster = TestCluster::start();
        Box::new(move || {
            let url = cluster.url();
            async move { shared(CouchbaseBackend::connect(&url).await) }.boxed_local()
        })
    });
    couchbase::add(&mut suite);
    embedded::add(&mut suite);
    embedded_disk::add(&mut suite);
    fixtures::add(&mut suite);
    mongo::add(&mut suite, &mongod);
    replication::add(&mut suite);
    simulation::add(&mut suite);
    kubernetes::add(&mut suite);
    suite.run()
}

fn shared(opened: lockstead::Result<impl Backend>) -> Arc<dyn Backend> {
    Arc::new(opened.unwrap())
}
