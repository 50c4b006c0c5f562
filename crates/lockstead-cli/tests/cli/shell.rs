//! A folder and a store of a test's own, and `sh` with `lockstead` on its path.

use std::{
    fs,
    path::Path,
    process::{Child, Command, Stdio},
};

use lockstead::Value;
use lockstead_testkit::harness::eventually;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tempfile::TempDir;

pub struct Shell {
    folder: TempDir,
    store: Option<String>,
    environment: String,
    variables: Vec<(String, String)>,
}

impl Shell {
    /// With the default store, a file in the folder.
    pub fn embedded() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { folder, store: None, environment: "main".into(), variables: Vec::new() }
    }

    /// With some more variables, given as `NAME=value` with spaces between.
    pub fn with_variables(mut self, variables: &str) -> Self {
        let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        self.variables.extend(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));
        self
    }

    /// With an environment of its own on a server.
    pub fn on(url: &str) -> Self {
        Self {
            store: Some(url.into()),
            environment: format!("test/{:x}", rand::random::<u64>()),
            ..Self::embedded()
        }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path().join(name), content).unwrap();
    }

    /// Waits until a file has a whole line, and returns it.
    pub fn await_line(&self, name: &str) -> String {
        eventually(name, || {
            Some(fs::read_to_string(self.path().join(name)).ok()?.split_once('\n')?.0.to_owned())
        })
    }

    fn command(&self, script: &str) -> Command {
        let binaries = Path::new(env!("CARGO_BIN_EXE_lockstead")).parent().unwrap();
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(self.path()).stdin(Stdio::null());
        command.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
        command.env("LOCKSTEAD_ENV", &self.environment).env_remove("LOCKSTEAD_STORE");
        command.envs(self.store.iter().map(|url| ("LOCKSTEAD_STORE", url)));
        command.envs(self.variables.iter().cloned());
        command
    }

    /// The output of a script that must succeed, and say nothing on standard error.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let output = self.command(script).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// The output as JSON, one value a line.
    #[track_caller]
    pub fn rows(&self, script: &str) -> Vec<Value> {
        self.run(script).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The message of a script that must end with `code` and say `phrase`.
    #[track_caller]
    pub fn fails(&self, script: &str, code: i32, phrase: &str) -> String {
        let output = self.command(script).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(code) && message.contains(phrase),
            "{script}: {}: {message}",
            output.status
        );
        message
    }

    /// Starts one command in the background.
    pub fn spawn(&self, command: &str) -> Job {
        Job::start(&mut self.command(&format!("exec {command}")))
    }
}

/// A process that is killed when this is dropped.
pub struct Job(Child);

impl Job {
    pub fn start(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id().cast_signed()), signal).unwrap();
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        eventually("the job ends", || self.0.try_wait().unwrap()).code()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
