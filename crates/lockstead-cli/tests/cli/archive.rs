//! `replica archive`, `journal list` and `restore`, in a folder and on a real S3 server.

use std::{collections::BTreeMap, fs, path::PathBuf};

use lockstead::{Store, Value, json};
use lockstead_testkit::{
    conformance::export,
    harness::{Suite, block_on, eventually, seeds},
    named,
    s3::{self, S3Server},
};
use nix::sys::signal::Signal;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use crate::shell::Shell;

type Cases = &'static [(&'static str, fn(&mut Site))];

const CASES: Cases = named![
    a_delete_is_found_and_undone,
    a_container_starts_from_its_archive_and_a_standby_follows_it,
    every_restore_is_the_primary_through_kills_and_damage,
];

pub fn add(suite: &mut Suite) {
    for (name, case) in CASES {
        suite.add(format!("embedded::folder::{name}"), &[], || case(&mut Site::new(None)));
        suite.add(format!("s3::{name}"), s3::NEEDS, || {
            case(&mut Site::new(Some(S3Server::start())))
        });
    }
    suite.add("s3::a_refusal_is_an_error_that_shows_no_credential".into(), s3::NEEDS, || {
        a_refusal_is_an_error_that_shows_no_credential(&Site::new(Some(S3Server::start())));
    });
}

/// A shell in which `$ARCHIVE` is a folder or a prefix on a server.
struct Site {
    shell: Shell,
    server: Option<S3Server>,
}

impl Site {
    fn new(server: Option<S3Server>) -> Self {
        let variables = match &server {
            Some(server) => format!("ARCHIVE=s3://{}/archive {}", s3::BUCKET, server.variables()),
            None => "ARCHIVE=archive".to_owned(),
        };
        Self { shell: Shell::embedded().with_variables(&variables), server }
    }

    /// The archive's row in `status`.
    fn status(&self) -> Value {
        let status = self.shell.rows("lockstead --json status").remove(0);
        let mut rows = status.as_array().unwrap().iter();
        rows.find(|row| row["kind"] == "archive").cloned().unwrap_or_default()
    }

    fn await_archived(&self) {
        eventually("the archive catches up", || {
            let status = self.status();
            (status["lag"] == 0 && status["healthy"] == true).then_some(())
        });
    }

    fn path(&self, object: &str) -> PathBuf {
        self.shell.path().join("archive").join(object)
    }

    fn objects(&self) -> Vec<String> {
        let listed = match &self.server {
            Some(server) => server.names().join("\n"),
            None => self.shell.run("find archive -name '*.lksa' | sort"),
        };
        listed.lines().filter_map(|name| Some(name.strip_prefix("archive/")?.to_owned())).collect()
    }

    fn read(&self, object: &str) -> Vec<u8> {
        match &self.server {
            Some(server) => server.request("GET", &format!("archive/{object}"), b"").unwrap(),
            None => fs::read(self.path(object)).unwrap(),
        }
    }

    /// Overwrites an object, or deletes it.
    fn set(&self, object: &str, bytes: Option<&[u8]>) {
        let key = format!("archive/{object}");
        match (&self.server, bytes) {
            (Some(server), Some(bytes)) => drop(server.request("PUT", &key, bytes).unwrap()),
            (Some(server), None) => drop(server.request("DELETE", &key, b"").unwrap()),
            (None, Some(bytes)) => fs::write(self.path(object), bytes).unwrap(),
            (None, None) => fs::remove_file(self.path(object)).unwrap(),
        }
    }
}

fn a_delete_is_found_and_undone(site: &mut Site) {
    let shell = &site.shell;
    shell.fails("lockstead replica archive $ARCHIVE --once", 1, "there is no store at");
    shell.run("lockstead put pub/beers night '{}'; lockstead backup monday.db");
    let mut archiver = shell.spawn("lockstead replica archive $ARCHIVE");
    shell.run("lockstead put pub/beers noon '{}'; lockstead delete pub/beers night; lockstead put pub/tabs ada '{}'");
    site.await_archived();

    let found =
        shell.rows("lockstead --json journal list $ARCHIVE --collection pub/beers --key night");
    assert_eq!(
        found,
        shell.rows("lockstead --json journal list --collection pub/beers --key night")
    );
    let [_, mistake] = &found[..] else { panic!("{found:?}") };
    assert_eq!(
        mistake["changes"],
        json!([{ "action": "delete", "collection": "beers", "keys": ["night"] }])
    );
    let position = mistake["position"].as_u64().unwrap();
    let time = mistake["time"].as_str().unwrap();
    let since = shell.run(&format!("lockstead journal list $ARCHIVE --since {time}"));
    assert!(
        since.starts_with(&format!("{position}  {time}  pub  delete beers \"night\"\n")),
        "{since}"
    );

    let before = position - 1;
    for source in ["$ARCHIVE", "monday.db --journal lockstead.db"] {
        let said = shell.run(&format!(
            "lockstead --store before.db restore {source} --until {before} --replace"
        ));
        assert!(said.contains(&format!("up to commit {before}, of 2")), "{said}");
        assert_eq!(shell.rows("lockstead --store before.db export pub/beers").len(), 2);
    }
    shell.fails(&format!("lockstead restore $ARCHIVE --until {before}"), 1, "--replace");
    shell.run(&format!("lockstead restore monday.db --until {before} --replace; lockstead put pub/beers dusk '{{}}'"));
    archiver.signal(Signal::SIGTERM);
    assert_eq!(archiver.exit_code(), Some(0));
    assert!(shell.run("lockstead status").contains("Unhealthy: its archiver was stopped"));

    for (until, beers) in
        [(String::new(), 3), (format!("--until {time}"), 1), (format!("--until 1:{position}"), 1)]
    {
        shell.run(&format!("lockstead --store again.db restore $ARCHIVE {until} --replace"));
        assert_eq!(shell.rows("lockstead --store again.db export pub/beers").len(), beers);
    }
    assert!(shell.run("lockstead journal list $ARCHIVE").contains(&format!("\n2:{position}  ")));
}

fn a_container_starts_from_its_archive_and_a_standby_follows_it(site: &mut Site) {
    let shell = &site.shell;
    let start = "lockstead restore $ARCHIVE --if-empty";
    assert!(shell.run(start).starts_with("The archive is empty"));
    shell.run("test ! -e lockstead.db");
    let serve = "env LOCKSTEAD_ADMIN_TOKEN=operator lockstead serve --listen 127.0.0.1:0 --archive $ARCHIVE >said";
    let mut server = shell.spawn(serve);
    let url = shell.await_line("said").replace("Listening on ", "");
    shell.run("lockstead put pub/beers night '{}'");
    site.await_archived();
    assert!(shell.run(start).starts_with("The store holds data"));
    let client =
        reqwest::blocking::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let metrics = client.get(format!("{url}/metrics")).send().unwrap().text().unwrap();
    assert!(
        metrics.contains("archive_lag_commits 0\n") && metrics.contains("archive_healthy 1\n"),
        "{metrics}"
    );
    shell.run(&format!("LOCKSTEAD_ADMIN_TOKEN=operator lockstead backup {url} remote.db"));
    shell.run("lockstead --store drill.db restore remote.db; lockstead --store drill.db get pub/beers night");

    let _follower = shell.spawn("lockstead --store standby.db replica follow $ARCHIVE");
    shell.run("lockstead put pub/beers noon '{}'");
    server.signal(Signal::SIGTERM);
    assert_eq!(server.exit_code(), Some(0));
    eventually("the standby has both", || {
        (shell.rows("lockstead --store standby.db export pub/beers 2>/dev/null || true").len() == 2)
            .then_some(())
    });
    shell.run(&format!("rm lockstead.db*; {start}; lockstead replica archive $ARCHIVE --once"));
    assert_eq!(shell.rows("lockstead export pub/beers").len(), 2);
}

fn a_refusal_is_an_error_that_shows_no_credential(site: &Site) {
    let shell = &site.shell;
    shell.run("lockstead put pub/beers night '{}'");
    for command in [
        "replica archive $ARCHIVE",
        "--store new.db restore $ARCHIVE --if-empty",
        "journal list $ARCHIVE",
    ] {
        for (variables, cause) in [
            (
                "AWS_SECRET_ACCESS_KEY=wrong-secret AWS_SESSION_TOKEN=a-secret-token",
                "check the credentials",
            ),
            ("AWS_ACCESS_KEY_ID=wrong-key-id", "check the credentials"),
            ("ARCHIVE=s3://no-such-bucket/archive", "NoSuchBucket"),
            ("AWS_ALLOW_HTTP=false", "set AWS_ALLOW_HTTP=true"),
        ] {
            let message =
                shell.fails(&format!("export {variables}; lockstead {command}"), 1, cause);
            assert!(!message.contains("secret") && !message.contains("key-id"), "{message}");
        }
    }
    assert_eq!(site.status(), Value::Null);
    shell.run("AWS_SECRET_ACCESS_KEY=\"$AWS_SECRET_ACCESS_KEY\n\" lockstead replica archive $ARCHIVE --once");
}

/// Makes a few commits, and notes what the store holds after each.
fn commit_some(shell: &Shell, rng: &mut StdRng, states: &mut BTreeMap<u64, Vec<String>>) {
    block_on(async {
        let store = Store::open(shell.path().join("lockstead.db").to_str().unwrap()).await.unwrap();
        let items = store.service("load").unwrap().collection("items").unwrap();
        for _ in 0..rng.random_range(1..20) {
            let key = rng.random_range(0..12).to_string();
            if rng.random_ratio(1, 4) && items.get(&key).await.unwrap().is_some() {
                items.delete(&key).await.unwrap();
            } else {
                items.upsert(&key, json!({ "n": rng.random::<u32>() })).await.unwrap();
            }
            let position = store.journal().unwrap().standing().await.unwrap().position;
            states.insert(position, export(&items).await);
        }
        store.shutdown().await.unwrap();
    });
}

fn every_restore_is_the_primary_through_kills_and_damage(site: &mut Site) {
    let seed = seeds(1).start;
    let mut rng = StdRng::seed_from_u64(seed);
    let mut states = BTreeMap::new();
    // Returns the message of a restore that fails.
    let restore = |site: &Site, states: &BTreeMap<u64, Vec<String>>, until: Option<u64>| {
        let until_flag = until.map(|position| format!("--until {position}")).unwrap_or_default();
        let restore =
            format!("rm -f new.db*; lockstead --json --store new.db restore $ARCHIVE {until_flag}");
        let outcome = site
            .shell
            .rows(&format!("{restore} 2>said || {{ test ! -e new.db; tail -1 said; }}"))
            .remove(0);
        let Some(stopped_at) = outcome["stopped_at"].as_u64() else {
            return Err(outcome["error"].to_string());
        };
        assert!(until.is_none_or(|until| until == stopped_at), "seed {seed}: {outcome}");
        if let Some(expected) = states.get(&stopped_at) {
            let found = site.shell.run("lockstead --store new.db export load/items");
            assert_eq!(&Vec::from_iter(found.lines()), expected, "seed {seed}, at {stopped_at}");
        }
        Ok(stopped_at)
    };

    commit_some(&site.shell, &mut rng, &mut states);
    site.shell.run("lockstead replica archive $ARCHIVE --once");
    for round in 0..24 {
        let mode = if round % 3 == 0 { "--once --snapshot" } else { "" };
        let archiver = site.shell.spawn(&format!("lockstead replica archive $ARCHIVE {mode}"));
        for _ in 0..rng.random_range(1..4) {
            commit_some(&site.shell, &mut rng, &mut states);
        }
        if let Some(server) = site.server.as_mut().filter(|_| round % 12 == 4) {
            server.kill();
            commit_some(&site.shell, &mut rng, &mut states);
            eventually("the outage shows", || site.status()["trouble"].as_str().map(drop));
            site.server.as_mut().unwrap().restart();
            site.await_archived();
        }
        drop(archiver);
        restore(site, &states, None).unwrap();
    }
    site.shell.run("lockstead replica archive $ARCHIVE --once");
    let positions: Vec<_> = states.keys().copied().collect();
    assert_eq!(restore(site, &states, None).ok().as_ref(), positions.last());
    for position in positions.sample(&mut rng, 8) {
        restore(site, &states, Some(*position)).unwrap();
    }

    // The newest of each kind is needed by the last commit, whatever the kills have left.
    site.shell.run("lockstead replica archive $ARCHIVE --once --snapshot");
    let objects = site.objects();
    let newest = ["log/", "snapshots/"]
        .map(|kind| objects.iter().rfind(|name| name.starts_with(kind)).unwrap());
    for object in objects.sample(&mut rng, 10).chain(newest) {
        let bytes = site.read(object);
        let mut damaged = bytes.clone();
        let place = rng.random_range(0..bytes.len());
        match rng.random_range(0..3) {
            0 => damaged.truncate(place),
            _ => damaged[place] ^= 1,
        }
        site.set(object, rng.random_ratio(2, 3).then_some(&damaged));
        for until in [None, positions.choose(&mut rng).copied()] {
            match restore(site, &states, until) {
                Ok(stopped_at) => {
                    assert_eq!(Some(&stopped_at), until.as_ref().or(positions.last()), "{object}");
                    assert!(until.is_some() || !newest.contains(&object), "{object} was skipped");
                }
                Err(message) => {
                    assert!(message.contains(object), "seed {seed}, {object}: {message}")
                }
            }
        }
        site.set(object, Some(&bytes));
    }
}
