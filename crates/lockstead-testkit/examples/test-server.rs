//! Runs a server on loopback for the Java tests, until its input ends.
//!
//! `mongodb` and `couchbase` print a store's URL, and `kubernetes` the path of a kubeconfig.

use std::process::ExitCode;

use lockstead_testkit::{
    couchbase_sim::TestCluster,
    kube_apiserver::{ADMIN, KubeApiServer},
    mongod::Mongod,
};

fn serve(address: impl std::fmt::Display) {
    println!("{address}");
    let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
}

fn main() -> ExitCode {
    match std::env::args().nth(1).as_deref() {
        Some("mongodb") => serve(Mongod::replica_set().url()),
        Some("couchbase") => serve(TestCluster::start().url()),
        Some("kubernetes") => serve(KubeApiServer::start().kubeconfig(ADMIN).display()),
        _ => {
            eprintln!("usage: test-server mongodb|couchbase|kubernetes");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
