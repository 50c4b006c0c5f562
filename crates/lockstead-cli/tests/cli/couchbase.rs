//! What the command does differently on Couchbase, against the simulator.

use lockstead_testkit::{
    couchbase_sim::{ADMINISTRATOR, Build, Simulator},
    named,
};

use crate::{shell::Shell, users};

pub const CASES: &[(&str, fn())] = named![
    a_fresh_cluster_gets_its_namespace_first,
    a_manifest_that_does_not_fit_is_refused_whole,
    a_failed_index_is_shown_with_its_cause,
    a_services_user_is_created_last_and_confined,
    status_as_one_services_user_shows_that_service,
];

fn a_fresh_cluster_gets_its_namespace_first() {
    let cluster = Simulator::start();
    let shell = Shell::on(&cluster.secure_url());
    shell.write(
        "lockstead.toml",
        "[services.pub]\nram_mb = 256\nreplicas = 0\ncollections.beers = {}",
    );
    let expected = "+ pub        namespace
+ pub/beers  collection
2 changes for `lockstead apply`.
created pub        namespace
created pub/beers  collection
Ready.
pub/beers  collection  ready
Budget of pub: 10 calls a second and 5 builds, shared only by its own environments.
";
    assert_eq!(shell.run("lockstead plan; lockstead apply; lockstead status"), expected);
}

fn a_manifest_that_does_not_fit_is_refused_whole() {
    let cluster = Simulator::start();
    cluster.inject(|faults| faults.max_buckets = 2);
    let shell = Shell::on(&cluster.url());
    shell.write(
        "lockstead.toml",
        "[services]\na.collections.c = {}\nb.collections.c = {}\nc.collections.c = {}",
    );
    for command in ["plan", "apply"] {
        shell.fails(&format!("lockstead {command}"), 1, "at most 2 buckets; it has 0, and 3 more");
    }
    assert_eq!(cluster.calls().count("POST"), 0);
}

fn a_failed_index_is_shown_with_its_cause() {
    let cluster = Simulator::start();
    cluster.inject(|faults| {
        faults.builds = [("i".into(), vec![Build::Fails("disk full".into()); 9].into())].into()
    });
    let shell = Shell::on(&cluster.url());
    shell.write(
        "lockstead.toml",
        "services.s.collections.c.indexes = [{ name = 'i', fields = ['a'] }]",
    );
    shell.fails("lockstead apply", 1, "disk full");
    let status = shell.run("lockstead status");
    assert!(status.contains("failed: "), "{status}");
    assert!(status.contains("disk full, and it has been started again 3 times"), "{status}");
}

fn a_services_user_is_created_last_and_confined() {
    let cluster = Simulator::start();
    users::confines(|login| cluster.url_as(login), ADMINISTRATOR);
}

fn status_as_one_services_user_shows_that_service() {
    let cluster = Simulator::start();
    let shell = Shell::on(&cluster.url());
    shell.write(
        "lockstead.toml",
        "[services]\na.collections.c = {}\nb = { password_env = 'SECRET', collections.c = {} }",
    );
    shell.run("SECRET=secret lockstead apply");
    let status =
        shell.run(&format!("LOCKSTEAD_STORE='{}' lockstead status", cluster.url_as("b:secret")));
    for phrase in
        ["b/c  collection  ready", "The service a is not shown: ", "the user `b` lacks the role"]
    {
        assert!(status.contains(phrase), "{status}");
    }
}
