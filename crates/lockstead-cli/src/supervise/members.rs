//! Finding out whether a process group still has members. The kernel tells only of children, and a
//! signal to the group would reach its leader and its zombies too.

use std::{fs, time::Duration};

use nix::unistd::{Pid, getpgid};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Resolves when a group has no running process but its leader.
pub(super) async fn none_but_leader(group: Pid) {
    let mut pause = FIRST_PAUSE;
    loop {
        // If the processes cannot be listed just now, there may be some.
        if let Ok(Ok(false)) = tokio::task::spawn_blocking(move || has_followers(group)).await {
            return;
        }
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

fn has_followers(group: Pid) -> std::io::Result<bool> {
    let ids = fs::read_dir("/proc")?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut followers =
        ids.map(Pid::from_raw).filter(|id| *id != group && getpgid(Some(*id)) == Ok(group));
    Ok(followers.any(|id| !is_zombie(id)))
}

/// In a container without an init process, nobody reaps an orphan.
fn is_zombie(id: Pid) -> bool {
    // The state follows the program's name, which is in brackets and may hold anything.
    let status = fs::read(format!("/proc/{id}/stat")).unwrap_or_default();
    status.rsplit(|byte| *byte == b')').next().is_some_and(|rest| rest.starts_with(b" Z"))
}
