//! A test runner for suites that need a server. Without the server they show as ignored, never as
//! passed, and under `CI=true` they fail.

use std::{
    collections::{BTreeMap, BTreeSet},
    process::{Command, ExitCode},
    time::Duration,
};

use libtest_mimic::{Arguments, Trial};

use crate::server::find_program;

/// No test should come near this. It turns a hang into a failure.
const HANG_LIMIT: Duration = Duration::from_secs(180);

/// Some tests, and what is missing to run the others.
#[derive(Default)]
pub struct Suite {
    trials: Vec<Trial>,
    skipped: BTreeSet<String>,
    /// What to say about each missing program.
    remedies: BTreeMap<String, String>,
}

impl Suite {
    /// Adds a test that needs the given programs on `PATH`. Its group is its name up to `::`.
    pub fn add(&mut self, name: String, needs: &[&str], test: impl FnOnce() + Send + 'static) {
        let Some(missing) = needs.iter().find(|program| find_program(program).is_none()) else {
            return self.trials.push(Trial::test(name, || {
                test();
                Ok(())
            }));
        };
        let group = name.split("::").next().unwrap_or(&name);
        let remedy = self.remedies.entry((*missing).to_owned()).or_insert_with(|| {
            let command = install_command(missing);
            command
                .map(|command| format!(". Install it with `{command}`, and run scripts/test"))
                .unwrap_or_default()
        });
        let reason = format!("{group} needs `{missing}` on PATH{remedy}");
        let in_ci = std::env::var("CI").is_ok_and(|value| value == "true");
        self.skipped.insert(reason.clone());
        self.trials.push(Trial::test(name, || Err(reason.into())).with_ignored_flag(!in_ci));
    }

    /// Adds a test that cannot run for a reason that no installation can mend. It shows as ignored.
    pub fn skip(&mut self, name: String, reason: &str) {
        self.skipped.insert(reason.to_owned());
        let reason = reason.to_owned();
        self.trials.push(Trial::test(name, || Err(reason.into())).with_ignored_flag(true));
    }

    /// Runs the tests that the command line selects, and lists the groups that could not run.
    pub fn run(self) -> ExitCode {
        let arguments = Arguments::from_args();
        let conclusion = libtest_mimic::run(&arguments, self.trials);
        for reason in self.skipped.iter().filter(|_| !arguments.list) {
            println!("SKIPPED: {reason}");
        }
        conclusion.exit_code()
    }
}

/// The scripts know where each program comes from.
fn install_command(program: &str) -> Option<String> {
    let output = Command::new("bash")
        .args(["-c", r#"source scripts/tools.sh && install_command "$0""#, program])
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
        .output()
        .ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Runs an async test on a single-threaded runtime of its own.
pub fn block_on<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(HANG_LIMIT, test).await.expect("the test hung") })
}

/// Waits for something outside the test, such as another process, to make `check` return a value.
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let began = std::time::Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(began.elapsed() < HANG_LIMIT / 3, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The seeds of a property test: the one in `LOCKSTEAD_SEED`, or else `LOCKSTEAD_SEEDS` or `count` of them.
pub fn seeds(count: u64) -> std::ops::Range<u64> {
    let setting = |name| std::env::var(name).ok().map(|number| number.parse::<u64>().unwrap());
    setting("LOCKSTEAD_SEED")
        .map_or(0..setting("LOCKSTEAD_SEEDS").unwrap_or(count), |seed| seed..seed + 1)
}

/// Pairs each test function with its name.
#[macro_export]
macro_rules! named {
    ($($test:ident),* $(,)?) => {
        &[$((stringify!($test), $test)),*]
    };
}

/// Pairs each async test function with its name.
#[macro_export]
macro_rules! named_async {
    ($($test:ident),* $(,)?) => {
        &[$((stringify!($test), |subject| Box::pin($test(subject)))),*]
    };
}
