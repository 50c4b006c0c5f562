//! The `lockstead` binary, run as a user runs it.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod archive;
mod bad_input;
mod branches;
mod couchbase;
mod destruction;
mod http;
mod kubernetes;
mod main_job;
mod managing;
mod mongodb;
mod output;
mod real_data;
mod released;
mod replication;
mod shell;
mod supervision;
mod users;
mod workflow_chaos;
mod workflows;

use std::process::ExitCode;

use lockstead_testkit::{couchbase_sim::TestCluster, harness::Suite, mongod::SharedMongod};

use crate::shell::Shell;

type Cases = &'static [(&'static str, fn(&Shell))];

fn main() -> ExitCode {
    if let Ok(round) = std::env::var(replication::WRITER) {
        replication::write_until_killed(&round);
    }
    if let Ok(url) = std::env::var(workflow_chaos::WORKER) {
        workflow_chaos::work_until_killed(&url);
    }
    let mut suite = Suite::default();
    let mongod = SharedMongod::default();
    let mut on_each_store = [
        main_job::CASES,
        managing::CASES,
        supervision::CASES,
        replication::COPY_CASES,
        workflows::CASES,
    ]
    .concat();
    on_each_store.extend(http::ON_EACH_STORE.concat());
    for (group, cases, is_there, needs) in [
        ("real_data", real_data::CASES, real_data::folder().is_dir(), "the data sets"),
        (
            "released",
            released::CASES,
            std::env::var_os(released::VARIABLE).is_some(),
            "the command",
        ),
    ] {
        if is_there {
            on_each_store.extend(cases);
            continue;
        }
        for (name, _) in cases {
            let reason = format!("{group} needs {needs} that docs/testing.md describes");
            suite.skip(format!("{group}::{name}"), &reason);
        }
    }
    for (name, case) in on_each_store {
        suite.add(format!("embedded::{name}"), &[], move || case(&Shell::embedded()));
        suite.add(format!("couchbase::{name}"), &[], move || {
            let cluster = TestCluster::start();
            case(&Shell::on(&cluster.url()));
        });
        let mongod = mongod.clone();
        suite.add(format!("mongodb::{name}"), &["mongod"], move || {
            case(&Shell::on(&mongod.get().url()))
        });
    }
    for (name, case) in [
        bad_input::CASES,
        destruction::CASES,
        managing::EMBEDDED_CASES,
        output::CASES,
        replication::CASES,
        workflows::EMBEDDED_CASES,
    ]
    .concat()
    {
        suite.add(format!("embedded::{name}"), &[], move || case(&Shell::embedded()));
    }
    suite.add("embedded::a_full_disk_loses_nothing".into(), &["unshare"], || {
        replication::a_full_disk_loses_nothing(&Shell::embedded());
    });
    for (name, case) in [bad_input::MONGODB_CASES, mongodb::CASES].concat() {
        suite.add(format!("mongodb::{name}"), &["mongod"], case);
    }
    for (name, case) in couchbase::CASES {
        suite.add(format!("couchbase::{name}"), &[], case);
    }
    suite.add(
        "kubernetes::a_branch_has_a_lease_of_its_own".into(),
        lockstead_testkit::kube_apiserver::NEEDS,
        kubernetes::a_branch_has_a_lease_of_its_own,
    );
    archive::add(&mut suite);
    branches::add(&mut suite);
    workflow_chaos::add(&mut suite);
    http::add(&mut suite);
    drop(mongod);
    suite.run()
}
