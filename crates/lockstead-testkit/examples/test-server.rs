//! Runs a server on loopback for the Java tests, until its input ends.
//!
//! `mongodb` and `couchbase` print a store's URL, and `kubernetes` the path of a kubeconfig.
//! `couchbase-sim` is never a real cluster. After its URL, it answers each line of input with its
//! count of that kind of call.

use std::process::ExitCode;

use lockstead_testkit::{
    couchbase_sim::{Simulator, TestCluster},
    kube_apiserver::{ADMIN, KubeApiServer},
    mongod::Mongod,
};

fn serve(address: impl std::fmt::Display) {
    println!("{address}");
    let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
}

fn serve_simulator() {
    let simulator = Simulator::start();
    println!("{}", simulator.url());
    for kind in std::io::stdin().lines().map_while(Result::ok) {
        println!("{}", simulator.calls().count(&kind));
    }
}

fn main() -> ExitCode {
    match std::env::args().nth(1).as_deref() {
        Some("mongodb") => serve(Mongod::replica_set().url()),
        Some("couchbase") => serve(TestCluster::start().url()),
        Some("couchbase-sim") => serve_simulator(),
        Some("kubernetes") => serve(KubeApiServer::start().kubeconfig(ADMIN).display()),
        _ => {
            eprintln!("usage: test-server mongodb|couchbase|couchbase-sim|kubernetes");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
