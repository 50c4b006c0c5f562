//! A short campaign on each store, and some that the checker must fail.

#![allow(clippy::unwrap_used)]

use std::process::{Command, ExitCode};

use lockstead_testkit::harness::Suite;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    for (name, arguments, is_sound, phrase) in [
        ("mongodb_keeps_its_promises", "mongodb --faults 12", true, "mongodb: 0 violations"),
        (
            "default_leases_ride_out_an_election",
            "mongodb --faults 2 --seed 2 --default-leases",
            true,
            "mongodb: 0 violations",
        ),
        (
            "without_fresh_reads_it_fails",
            "mongodb --faults 12 --sabotage reads",
            false,
            "a read missed an acknowledged write",
        ),
        ("the_file_keeps_its_promises", "embedded --faults 12", true, "embedded: 0 violations"),
        (
            "simulated_couchbase_keeps_its_promises",
            "couchbase --faults 12",
            true,
            "couchbase: 0 violations",
        ),
        (
            "without_fences_it_fails",
            "embedded --faults 14 --sabotage fences",
            false,
            "a fenced write committed after",
        ),
        (
            "with_a_dropped_write_it_fails",
            "embedded --faults 2 --sabotage writes",
            false,
            "an acknowledged write is lost",
        ),
    ] {
        suite.add(
            format!("campaign::{name}"),
            &["unshare", "ip", "nft", "faketime", "mongod"],
            move || {
                let output = Command::new(env!("CARGO_BIN_EXE_lockstead-campaign"))
                    .args(arguments.split(' '))
                    .output()
                    .unwrap();
                let [report, errors] =
                    [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
                assert!(
                    output.status.success() == is_sound && report.contains(phrase),
                    "{report}{errors}"
                );
            },
        );
    }
    suite.run()
}
