//! `replica`, `backup`, `restore` and `copy`, with real processes that are killed.

use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use futures_util::future::join_all;
use lockstead::{Store, Value, json};
use lockstead_testkit::{
    harness::{block_on, eventually},
    named,
};
use nix::sys::signal::Signal;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::{Cases, shell::Shell};

/// The variable that makes this test binary a writer.
pub const WRITER: &str = "LOCKSTEAD_TEST_WRITER";

pub const CASES: Cases = named![
    a_standby_is_followed_verified_and_promoted,
    a_promotion_without_the_primary_needs_force,
    a_store_in_use_is_backed_up_and_restored,
    primary_and_follower_are_each_killed_a_hundred_times,
];

pub const COPY_CASES: Cases = named![services_are_copied_from_a_file_and_verified];

pub fn replication(shell: &Shell, store: &str) -> Value {
    let status = shell.rows(&format!("lockstead --store {store} --json status")).remove(0);
    let lines = status.as_array().unwrap().iter();
    lines.into_iter().find(|line| line["kind"] == "replication").cloned().unwrap_or_default()
}

fn a_standby_is_followed_verified_and_promoted(shell: &Shell) {
    shell.fails("lockstead --store b.db replica follow typo.db", 1, "cannot reach the source");
    shell.run("test ! -e b.db; lockstead put pub/beers one '{}'");
    shell.fails("lockstead replica follow ./lockstead.db --rejoin", 1, "the store itself");
    let mut follower = shell.spawn("lockstead --store b.db replica follow lockstead.db");
    shell.run("lockstead put pub/beers two '{}'");
    let position = replication(shell, "lockstead.db")["position"].clone();
    eventually("the replica catches up", || {
        (replication(shell, "b.db")["position"] == position).then_some(())
    });
    let status = shell.run("lockstead --store b.db status");
    assert!(status.contains(&format!("Role: replica, at position {position}. Lag: 0 commits")));
    assert!(status.ends_with("Healthy.\n"), "{status}");
    assert!(
        shell.run("lockstead --store b.db replica verify lockstead.db").ends_with("2 documents.\n")
    );
    shell.fails("lockstead --store b.db put pub/beers three '{}'", 1, "this store is a replica");
    shell.fails("lockstead --store b.db lock run pub/menu -- true", 1, "this store is a replica");

    assert!(shell.run("lockstead --store b.db replica promote").contains("nothing was lost"));
    assert_eq!(follower.exit_code(), Some(0));
    shell.fails("lockstead put pub/beers three '{}'", 1, "a demoted primary");
    shell.run(
        "lockstead --store b.db put pub/beers three '{}'; lockstead replica follow b.db --once",
    );
    assert_eq!(shell.rows("lockstead export pub/beers").len(), 3);
}

fn a_promotion_without_the_primary_needs_force(shell: &Shell) {
    shell.run("lockstead put pub/beers one '{}'; lockstead --store b.db replica follow lockstead.db --once");
    shell.run("lockstead put pub/beers extra '{}'; mv lockstead.db away.db");
    shell.fails(
        "lockstead --store b.db replica promote",
        1,
        "With --force, whatever the old primary",
    );
    assert!(shell.run("lockstead --store b.db replica promote --force 2>&1").contains("is lost"));
    shell.fails("lockstead --store away.db replica verify b.db", 1, "has forked");
    shell.fails("lockstead --store away.db replica follow b.db", 1, "has forked from its source");
    assert_eq!(replication(shell, "away.db")["healthy"], false);
    shell.run("grep -q extra away.db.fork-*.jsonl; lockstead --store away.db replica follow b.db --rejoin --once 2>&1");
    assert_eq!(shell.rows("lockstead --store away.db export pub/beers"), [json!({ "_id": "one" })]);
}

fn a_store_in_use_is_backed_up_and_restored(shell: &Shell) {
    shell.fails("lockstead backup saved", 1, "there is no store at");
    shell.run("lockstead put pub/beers one '{}'");
    let mut holder = shell.spawn("lockstead lock run pub/menu --ttl 6s -- sh -c 'echo $LOCKSTEAD_FENCE >fence; exec sleep 600'");
    let fence = shell.await_line("fence");
    shell.run("lockstead backup saved; lockstead backup saved; lockstead put pub/beers two '{}'");
    shell.fails("lockstead backup lockstead.db", 1, "is not a backup");
    shell.fails("lockstead restore saved", 1, "--replace");
    shell.run("lockstead restore saved --replace");
    assert_eq!(shell.rows("lockstead export pub/beers"), [json!({ "_id": "one" })]);
    shell.fails(&format!("lockstead put pub/beers late '{{}}' --fence {fence}"), 76, "refused");
    assert_eq!(holder.exit_code(), Some(76));
}

/// Writes from several tasks, and prints each key once it is acknowledged.
pub fn write_until_killed(round: &str) -> ! {
    block_on(async {
        let load = Store::open("lockstead.db").await.unwrap().service("load").unwrap();
        join_all((0..4).map(async |task| {
            for n in 0.. {
                let key = format!("{round}-{task}-{n}");
                let guard = load.lock(format!("{round}-{task}")).acquire().await.unwrap();
                let body = json!({ "pad": "x".repeat(2000) });
                load.collection("items").unwrap().insert(&key, body).await.unwrap();
                println!("{key}");
                guard.release().await.unwrap();
            }
        }))
        .await;
    });
    unreachable!()
}

fn primary_and_follower_are_each_killed_a_hundred_times(shell: &Shell) {
    shell.run("lockstead put load/items first '{}'; lockstead replica retain 1");
    let mut rng = StdRng::seed_from_u64(0);
    let mut acknowledged = BTreeSet::new();
    let start_follower = || shell.spawn("lockstead --store replica.db replica follow lockstead.db");
    let position = |store| replication(shell, store)["position"].as_u64();
    for round in 0..100 {
        let mut writer = Command::new(std::env::current_exe().unwrap());
        writer.env(WRITER, round.to_string()).current_dir(shell.path()).stdout(Stdio::piped());
        let mut writer = writer.spawn().unwrap();
        let mut keys = BufReader::new(writer.stdout.take().unwrap()).lines().map(Result::unwrap);
        // Now and then the journal moves past the replica, which is then killed in a snapshot.
        acknowledged.extend(keys.by_ref().take(if round % 25 == 10 { 600 } else { 1 }));
        let mut follower = start_follower();
        // However slow the machine, some followers must take up what the killed ones left.
        if round % 25 == 24 {
            let goal = position("lockstead.db");
            eventually("the follower resumes", || (position("replica.db") >= goal).then_some(()));
        }
        let mut before_first = rng.random_range(1..80);
        let mut before_second = rng.random_range(1..20);
        let follower_first: bool = rng.random();
        for kills_follower in [follower_first, !follower_first] {
            acknowledged.extend(keys.by_ref().take(before_first));
            before_first = std::mem::take(&mut before_second);
            if kills_follower {
                follower.signal(Signal::SIGKILL);
                assert_eq!(follower.exit_code(), None, "the follower had ended by itself");
            } else {
                assert!(writer.try_wait().unwrap().is_none(), "the writer had ended by itself");
                writer.kill().unwrap();
            }
        }
        writer.wait().unwrap();
        acknowledged.extend(keys);
    }
    assert!(position("replica.db") > Some(1000), "the follower never got going");
    shell.run("lockstead --store replica.db replica follow lockstead.db --once");
    let leftovers = || shell.run("ls -A | grep staging || true");
    assert_eq!(leftovers(), "");
    shell.run("lockstead --store replica.db replica verify lockstead.db");
    let rows = shell.rows("lockstead --store replica.db query load 'SELECT META().id FROM items'");
    let stored: BTreeSet<_> =
        rows.iter().map(|row| row["id"].as_str().unwrap().to_owned()).collect();
    assert_eq!(acknowledged.difference(&stored).count(), 0);
    assert_eq!(leftovers(), "");
}

/// Each side's disk is a small file system in a mount namespace of the test's own.
pub fn a_full_disk_loses_nothing(shell: &Shell) {
    let script = r#"
        for side in a b; do mkdir $side; mount -t tmpfs -o size=2m none $side; done
        body="{\"pad\": \"$(head -c 100000 /dev/zero | tr '\0' x)\"}"
        n=0; while lockstead --store a/db put s/c k$n "$body" >/dev/null 2>a.err; do n=$((n + 1)); done
        grep -q 'disk is full' a.err
        mount -o remount,size=20m a
        mount -o remount,size=400k b
        if lockstead --store b/db replica follow a/db --once 2>b.err; then exit 1; fi
        grep -q 'disk is full' b.err
        mount -o remount,size=20m b
        lockstead --store a/db put s/c after '{}' >/dev/null
        lockstead --store b/db replica follow a/db --once >/dev/null
        lockstead --store b/db replica verify a/db >/dev/null
        echo $((n + 1)); lockstead --store b/db export s/c | wc -l
    "#;
    shell.write("fill.sh", script);
    let counts = shell.rows("unshare --map-root-user --mount sh -e fill.sh");
    assert!(counts[0] == counts[1] && counts[0].as_u64() > Some(3), "{counts:?}");
}

fn services_are_copied_from_a_file_and_verified(shell: &Shell) {
    shell.write(
        "lockstead.toml",
        "services.pub.collections.beers.indexes = [{ name = 'by_abv', fields = ['abv'] }]",
    );
    shell.run(r#"lockstead --store old.db put pub/beers night '{"abv": 7.5}'"#);
    let copy = r#"lockstead --store old.db copy --to "${LOCKSTEAD_STORE:-lockstead.db}""#;
    shell.fails(&format!("{copy} pup"), 1, "did you mean `pub`");
    assert!(shell.run(copy).contains("1 document  1 written  1 index"));
    assert!(shell.run(copy).contains("1 document  0 written"));
    assert!(shell.run("lockstead plan").starts_with("Nothing to do"));
    assert_eq!(shell.run("lockstead export pub/beers"), "{\"_id\":\"night\",\"abv\":7.5}\n");
}
