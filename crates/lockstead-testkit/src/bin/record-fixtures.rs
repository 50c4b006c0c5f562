//! `record-fixtures LOCKSTEAD FOLDER`: stores what a released `lockstead` command writes to each
//! kind of store, for the tests of later versions to open.

#![allow(clippy::expect_used, clippy::unwrap_used)]

use std::{fs, path::Path, process::Command};

use lockstead_testkit::{couchbase_sim::Simulator, mongod::Mongod};
use serde_json::{Value, json};

fn main() {
    let mut paths = std::env::args_os().skip(1).map(|path| fs::canonicalize(path).unwrap());
    let lockstead = paths.next().expect("name the lockstead command");
    let folder = paths.next().expect("name a folder for the fixtures");
    let save =
        |name: &str, json: Value| fs::write(folder.join(name), format!("{json:#}\n")).unwrap();

    let file = folder.join("store.db");
    let embedded_fence = fill(&lockstead, file.to_str().unwrap());
    let mut backup = Command::new(&lockstead);
    backup.arg("--store").arg(&file).arg("backup").arg(folder.join("backup.db"));
    assert!(backup.status().unwrap().success());

    let mongod = Mongod::replica_set();
    let mongodb_fence = fill(&lockstead, &mongod.url());
    save("mongodb.json", mongod.dump());

    let simulator = Simulator::start();
    let couchbase_fence = fill(&lockstead, &simulator.url());
    save("couchbase.json", simulator.dump());

    save(
        "fences.json",
        json!({ "embedded": embedded_fence, "mongodb": mongodb_fence, "couchbase": couchbase_fence }),
    );
}

/// Fills a store, and returns the fence of the lock that is left held.
fn fill(lockstead: &Path, url: &str) -> String {
    let scratch = tempfile::tempdir().unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", include_str!("../../fixtures/fill.sh")]).current_dir(&scratch);
    shell.env("LOCKSTEAD", lockstead).env("LOCKSTEAD_STORE", url).env_remove("LOCKSTEAD_ENV");
    assert!(shell.status().unwrap().success());
    fs::read_to_string(scratch.path().join("fence")).unwrap()
}
