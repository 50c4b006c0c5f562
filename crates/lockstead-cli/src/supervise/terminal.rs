//! Letting a supervised command use the terminal, which only the foreground group may.
//!
//! It is lent only once the command asks, so that Ctrl-C otherwise reaches a calling script too.

use std::fs::File;

use nix::{
    sys::signal::{SigSet, SigmaskHow, Signal, killpg},
    unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp},
};

/// The controlling terminal, if there is one. It is taken back when this is dropped.
#[derive(Default)]
pub(super) struct Terminal {
    /// Whether the command has been stopped for using it.
    pub is_wanted: bool,
    lent: Option<File>,
}

impl Terminal {
    /// Says whether it was lent just now. A background job has none to lend until it is brought back.
    pub(super) fn lend_if_wanted(&mut self, group: Pid) -> bool {
        let terminal = self.is_wanted.then(|| File::open("/dev/tty").ok()).flatten();
        let Some(terminal) =
            terminal.filter(|tty| tcgetpgrp(tty) == Ok(getpgrp()) && tcsetpgrp(tty, group).is_ok())
        else {
            return false;
        };
        self.is_wanted = false;
        self.lent = Some(terminal);
        true
    }

    /// Gives this process's own group the Ctrl-C that it missed while the terminal was lent.
    pub(super) fn pass_back_interrupt(&self) {
        if self.lent.is_some() {
            let _ = killpg(getpgrp(), Signal::SIGINT);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // Asking from the background would otherwise stop this process.
        if let Some(terminal) = &self.lent
            && let Ok(mask) = SigSet::from(Signal::SIGTTOU).thread_swap_mask(SigmaskHow::SIG_BLOCK)
        {
            let _ = tcsetpgrp(terminal, getpgrp());
            let _ = mask.thread_set_mask();
        }
    }
}
