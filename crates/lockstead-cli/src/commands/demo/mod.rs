//! `lockstead demo`: the main job on a scratch store, narrated. Every figure is read back from the
//! store or from a worker, and the demo fails if a promise does not hold.

mod worker;

use std::{
    io::Cursor,
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use futures_util::future::try_join_all;
use lockstead::{
    Service, Store, json, query::Parameters, schema::ApplyEvent, transfer::ImportOptions,
};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use self::worker::{QUOTA, Role, SERVICE, SHORT_LEASE, count_datasets, quota_lock};
pub use self::worker::{WORKER_COMMAND, WorkerArgs};
use crate::{
    error::{CommandError, CommandResult},
    output,
};

const MANIFEST: &str = r#"[services.catalog.collections.datasets]
indexes = [{ name = "by_team", fields = ["team", "gigabytes"] }]"#;

const QUERY: &str = r#"SELECT name, gigabytes FROM datasets WHERE team = "maps" AND gigabytes > 900 ORDER BY gigabytes DESC LIMIT 3"#;

const WORKERS: usize = 6;

struct Demo<'a> {
    file: &'a Path,
    catalog: Service,
    is_json: bool,
}

pub async fn run(is_json: bool) -> CommandResult {
    let began = Instant::now();
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("demo.db");
    let store = Store::builder()
        .manifest(MANIFEST.parse()?)
        .open(&format!("file:{}", file.display()))
        .await?;
    let demo = Demo { file: &file, catalog: store.service(SERVICE)?, is_json };
    demo.declare_and_query().await?;
    demo.compete().await?;
    demo.stall().await?;
    store.shutdown().await?;
    let seconds = began.elapsed().as_secs_f32();
    demo.heading(&format!(
        "That took {seconds:.1} s on a scratch file. The same code runs on MongoDB: change the URL."
    ))
    .await
}

impl Demo<'_> {
    async fn heading(&self, text: &str) -> CommandResult {
        output::either(self.is_json, json!({ "heading": text }), format!("\n{text}")).await
    }

    async fn say(&self, text: &str) -> CommandResult {
        output::either(
            self.is_json,
            json!({ "text": text }),
            format!("   {}", text.replace('\n', "\n   ")),
        )
        .await
    }

    async fn declare_and_query(&self) -> CommandResult {
        self.heading("1. A service declares its storage").await?;
        self.say(MANIFEST).await?;
        let mut created = Vec::new();
        self.catalog
            .apply(Duration::from_secs(60), |event| {
                if let ApplyEvent::Created(item) = event {
                    created.push(item.resource.to_string());
                }
            })
            .await?;
        self.say(&format!("created: {}", created.join(", "))).await?;

        self.heading("2. It loads documents and queries them").await?;
        let teams = ["maps", "search", "billing", "ads"].into_iter().cycle();
        let dataset = |(n, team): (u32, _)| {
            json!({ "name": format!("{team}-{n}"), "team": team, "gigabytes": n * 7919 % 997 })
                .to_string()
        };
        let file: String = (0..2000).zip(teams).map(dataset).collect();
        let datasets = self.catalog.collection("datasets")?;
        let imported = datasets
            .import(Cursor::new(file), ImportOptions::default(), |_| {})
            .await
            .map_err(lockstead::Error::from)?;
        self.say(&format!("imported {} datasets\n{QUERY}", imported.stored)).await?;
        let selection = self.catalog.query(QUERY, &Parameters::new())?;
        for row in selection.all().await? {
            self.say(&format!("  {row}")).await?;
        }
        self.say(&format!(
            "index used: {}",
            selection.explain().await?.index.as_deref().unwrap_or("none")
        ))
        .await
    }

    async fn compete(&self) -> CommandResult {
        self.heading(&format!(
            "3. {WORKERS} processes each add a dataset if their team has fewer than {QUOTA}"
        ))
        .await?;
        for (role, team, title) in [
            (Role::Careless, "careless", "Without a lock"),
            (Role::Careful, "careful", "Under a lock"),
        ] {
            let mut workers =
                try_join_all((0..WORKERS).map(|_| Worker::start(self.file, role, team))).await?;
            workers.iter_mut().for_each(Worker::go);
            let mut reports = try_join_all(workers.iter_mut().map(Worker::report)).await?;
            reports.sort();
            let count = count_datasets(&self.catalog, team).await?;
            let verdict = if count > QUOTA { "over the quota" } else { "within the quota" };
            self.say(&format!("{title}, the team ends up with {count}: {verdict}.")).await?;
            if role == Role::Careful {
                self.say(&format!("  {}", reports.join("\n  "))).await?;
                ensure(count == QUOTA, "the lock did not keep the quota")?;
            }
        }
        Ok(())
    }

    async fn stall(&self) -> CommandResult {
        let team = "stalled";
        let datasets = self.catalog.collection("datasets")?;
        self.heading("4. A holder stalls between its check and its write").await?;
        for n in 1..QUOTA {
            datasets.insert(format!("{team}-{n}"), json!({ "team": team })).await?;
        }
        let mut worker = Worker::start(self.file, Role::Stalling, team).await?;
        self.say(&worker.first_line).await?;
        worker.freeze(&self.catalog).await?;
        self.say(&format!("it is frozen with SIGSTOP, and its lease is {SHORT_LEASE:?}")).await?;

        let frozen = Instant::now();
        let guard = quota_lock(&self.catalog, team).acquire().await?;
        datasets
            .fenced(&guard)
            .insert(format!("{team}-successor"), json!({ "team": team }))
            .await?;
        let waited = frozen.elapsed().as_secs_f32();
        self.say(&format!(
            "after {waited:.1} s a successor gets token {} and takes the last place",
            guard.token()
        ))
        .await?;
        guard.release().await?;

        worker.signal(Signal::SIGCONT)?;
        worker.go();
        self.say(&format!("the old holder wakes and writes: {}", worker.report().await?)).await?;
        let count = count_datasets(&self.catalog, team).await?;
        self.say(&format!("the team has {count} of {QUOTA}")).await?;
        ensure(count == QUOTA, "the fence did not stop the late write")
    }
}

fn ensure(holds: bool, otherwise: &str) -> CommandResult {
    if holds { Ok(()) } else { Err(CommandError::new(otherwise)) }
}

/// A worker process that has said its first line and waits for its input to close.
struct Worker {
    process: Child,
    output: Lines<BufReader<ChildStdout>>,
    first_line: String,
}

impl Worker {
    async fn start(file: &Path, role: Role, team: &str) -> CommandResult<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(WORKER_COMMAND).arg(file).args([&format!("{role:?}").to_lowercase(), team]);
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let stdout =
            process.stdout.take().ok_or_else(|| CommandError::new("a worker has no output"))?;
        let mut worker =
            Self { process, output: BufReader::new(stdout).lines(), first_line: String::new() };
        worker.first_line = worker.line().await?;
        Ok(worker)
    }

    fn go(&mut self) {
        self.process.stdin = None;
    }

    async fn line(&mut self) -> CommandResult<String> {
        self.output.next_line().await?.ok_or_else(|| CommandError::new("a worker failed"))
    }

    async fn report(&mut self) -> CommandResult<String> {
        let line = self.line().await?;
        self.process.wait().await?;
        Ok(line)
    }

    /// Stops the process at a moment when it is not writing. Frozen in the middle of a renewal, it
    /// would keep SQLite's write lock, which no other process can take from it.
    async fn freeze(&self, catalog: &Service) -> CommandResult {
        let datasets = catalog.collection("datasets")?;
        loop {
            self.signal(Signal::SIGSTOP)?;
            if tokio::time::timeout(SHORT_LEASE / 5, datasets.delete("no such key")).await.is_ok() {
                return Ok(());
            }
            self.signal(Signal::SIGCONT)?;
            datasets.delete("no such key").await?;
        }
    }

    fn signal(&self, signal: Signal) -> CommandResult {
        let id = self.process.id().ok_or_else(|| CommandError::new("a worker has gone"))?;
        Ok(kill(Pid::from_raw(id.cast_signed()), signal).map_err(std::io::Error::from)?)
    }
}
