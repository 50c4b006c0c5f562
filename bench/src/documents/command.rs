//! The real `lockstead` binary, run under GNU time for its peak memory.

use std::{
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use super::ours::{MANIFEST, SERVICE};

pub struct Lockstead {
    url: String,
    folder: PathBuf,
}

impl Lockstead {
    /// Writes the manifest into `folder`, where the command will run.
    pub fn new(url: &str, folder: &Path) -> Result<Self> {
        std::fs::write(folder.join("lockstead.toml"), MANIFEST)?;
        Ok(Self { url: url.into(), folder: folder.into() })
    }

    pub fn import(&self, service: &str, file: &Path) -> Result<f64> {
        let file = file.to_str().context("the data's path is not UTF-8")?;
        self.peak_megabytes(&["import", &format!("{service}/orders"), file], 1)
    }

    pub fn export(&self, stored: u64) -> Result<f64> {
        self.peak_megabytes(&["export", &format!("{SERVICE}/orders")], stored)
    }

    /// A filter that no index serves and every document passes.
    pub fn query(&self, stored: u64) -> Result<f64> {
        self.peak_megabytes(&["query", SERVICE, "SELECT * FROM orders WHERE total > 0"], stored)
    }

    /// Blocks.
    fn peak_megabytes(&self, arguments: &[&str], expected_lines: u64) -> Result<f64> {
        let peak = self.folder.join("peak");
        let mut child = Command::new("/usr/bin/time")
            .args(["--format=%M", "--output"])
            .args([&peak, &std::env::current_exe()?.with_file_name("lockstead")])
            .args(["--store", &self.url])
            .args(arguments)
            .env_remove("LOCKSTEAD_ENV")
            .current_dir(&self.folder)
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start GNU time")?;
        let output = BufReader::new(child.stdout.take().context("the command has no output")?);
        let lines = output.split(b'\n').try_fold(0, |count, line| line.map(|_| count + 1));
        let status = child.wait()?;
        let lines = lines?;
        let name = arguments[0];
        ensure!(status.success(), "`lockstead {name}` failed: {status}");
        ensure!(
            lines == expected_lines,
            "`lockstead {name}` printed {lines} of {expected_lines} lines"
        );
        let kibibytes: f64 = std::fs::read_to_string(peak)?.trim().parse()?;
        Ok(kibibytes * 1024.0 / 1e6)
    }
}
