//! Letting a supervised command use the terminal, which only the foreground group may.

use std::io::{stdin, stdout};

use nix::{
    sys::{
        signal::{SigSet, SigmaskHow, Signal},
        stat::{SFlag, fstat},
    },
    unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp},
};

/// Takes the terminal back when dropped.
pub(super) struct Foreground;

impl Foreground {
    /// Does nothing unless this process has the terminal to lend. In a pipeline it keeps it, since
    /// a later command, such as a pager, may need it.
    pub(super) fn lend_to(group: Pid) -> Option<Self> {
        let is_piped = fstat(stdout()).is_ok_and(|file| {
            SFlag::from_bits_truncate(file.st_mode) & SFlag::S_IFMT == SFlag::S_IFIFO
        });
        (!is_piped && tcgetpgrp(stdin()) == Ok(getpgrp()) && tcsetpgrp(stdin(), group).is_ok())
            .then_some(Self)
    }
}

impl Drop for Foreground {
    fn drop(&mut self) {
        // Asking from the background would otherwise stop this process.
        if let Ok(mask) = SigSet::from(Signal::SIGTTOU).thread_swap_mask(SigmaskHow::SIG_BLOCK) {
            let _ = tcsetpgrp(stdin(), getpgrp());
            let _ = mask.thread_set_mask();
        }
    }
}
