//! Making glibc reuse and give back freed memory, so that `serve` keeps to its limit.
//!
//! By default each thread's arena keeps what it once used, blocks of up to 32 MiB included. The one
//! safe way to change that is through variables at start-up.

use std::{env, os::unix::process::CommandExt, process::Command};

const SETTINGS: [(&str, &str); 2] =
    [("MALLOC_ARENA_MAX", "1"), ("MALLOC_MMAP_THRESHOLD_", "262144")];

/// Starts this program again in the same process, with the settings that the user has not made. It
/// returns if there is no need to, or no way.
pub fn restart_with_settings() {
    let missing: Vec<_> =
        SETTINGS.into_iter().filter(|(name, _)| env::var_os(name).is_none()).collect();
    if !cfg!(target_env = "gnu") || missing.is_empty() {
        return;
    }
    let mut arguments = env::args_os();
    let (Ok(program), Some(name)) = (env::current_exe(), arguments.next()) else { return };
    let _failed = Command::new(program).arg0(name).args(arguments).envs(missing).exec();
}
