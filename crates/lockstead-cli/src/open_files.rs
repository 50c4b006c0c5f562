//! The limit on this process's open files.

use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};

/// Raises the soft limit towards `wanted`, as far as the hard one allows, and returns it.
pub fn raise_limit_to(wanted: u64) -> u64 {
    let Ok((soft, hard)) = getrlimit(RLIMIT_NOFILE) else { return wanted };
    let raised = wanted.min(hard).max(soft);
    setrlimit(RLIMIT_NOFILE, raised, hard).map_or(soft, |()| raised)
}
