//! Server processes that end with the test that started them.

use std::{
    ffi::OsStr,
    fs::File,
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
};

/// Where a program is on `PATH`.
pub fn find_program(name: &str) -> Option<PathBuf> {
    which::which(name).ok()
}

/// A loopback port that was free a moment ago, and that no other test of this process is given.
pub fn free_port() -> u16 {
    // Below the ports that the system hands to any socket that asks meanwhile.
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| rand::random_range(10_000..30_000).into());
    let mut ports = std::iter::repeat_with(|| NEXT.fetch_add(1, Relaxed)).take(1000);
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).expect("no port is free")
}

/// A running server. It is killed when this is dropped, and also if the test process dies.
pub struct Server(Child);

impl Server {
    /// Starts `program`, with its output in `log`.
    pub fn start(
        program: &str,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
        log: &Path,
    ) -> Self {
        // The shell's input closes when this process ends, however it ends.
        let script = r#""$@" & read -r _; kill -KILL $!; wait"#;
        let log = File::create(log).unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-c", script, "sh", program]).args(arguments);
        Self(
            shell
                .stdin(Stdio::piped())
                .stdout(log.try_clone().unwrap())
                .stderr(log)
                .spawn()
                .unwrap(),
        )
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Waiting closes the shell's input first.
        let _ = self.0.wait();
    }
}
