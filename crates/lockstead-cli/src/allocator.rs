//! Making the C library give large blocks back to the system, so that `serve` keeps to its limit.
//!
//! glibc raises its threshold for that to 32 MiB as large blocks are freed, and then each thread's
//! arena keeps what it once used. The one safe way to fix the threshold is a variable at start-up.

use std::{os::unix::process::CommandExt, process::Command};

const THRESHOLD_VARIABLE: &str = "MALLOC_MMAP_THRESHOLD_";
const THRESHOLD_BYTES: usize = 256 << 10;

/// Starts this program again in the same process, with the threshold set. It returns if there is
/// no need to, or no way.
pub fn restart_with_fixed_threshold() {
    if !cfg!(target_env = "gnu") || std::env::var_os(THRESHOLD_VARIABLE).is_some() {
        return;
    }
    let mut arguments = std::env::args_os();
    let (Ok(program), Some(name)) = (std::env::current_exe(), arguments.next()) else { return };
    let _failed = Command::new(program)
        .arg0(name)
        .args(arguments)
        .env(THRESHOLD_VARIABLE, THRESHOLD_BYTES.to_string())
        .exec();
}
