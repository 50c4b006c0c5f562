//! This version beside the released command, which `LOCKSTEAD_TEST_RELEASED` names.

use lockstead_testkit::named;
use nix::sys::signal::Signal;

use crate::{Cases, shell::Shell};

pub const CASES: Cases = named![
    the_released_command_is_told_to_upgrade_and_never_shares_a_lock,
    a_released_holder_is_waited_for_and_its_fence_is_then_refused,
];

pub const VARIABLE: &str = "LOCKSTEAD_TEST_RELEASED";

const HOLD: &str = r#"sh -c 'echo "$LOCKSTEAD_TOKEN $LOCKSTEAD_FENCE" >held; exec sleep 600'"#;

fn the_released_command_is_told_to_upgrade_and_never_shares_a_lock(shell: &Shell) {
    let _holder = shell.spawn(&format!("lockstead lock run s/l -- {HOLD}"));
    shell.await_line("held");
    shell.fails(&format!("${VARIABLE} lock run s/l -- touch entered"), 1, "upgrade Lockstead");
    assert!(!shell.path().join("entered").exists());
}

fn a_released_holder_is_waited_for_and_its_fence_is_then_refused(shell: &Shell) {
    // The released command cannot create storage on a server where this version has.
    shell.run("lockstead put s/c k '{}'");
    let holder = shell.spawn(&format!("${VARIABLE} lock run s/l --ttl 3s -- {HOLD}"));
    let held = shell.await_line("held");
    let (token, fence) = held.split_once(' ').unwrap();
    let put = format!("lockstead put s/c k '{{}}' --fence {fence}");
    shell.run(&put.replace("lockstead", &format!("${VARIABLE}")));
    shell.run(&put);

    holder.signal(Signal::SIGSTOP);
    let next = shell.run("lockstead lock run s/l -- sh -c 'echo $LOCKSTEAD_TOKEN' 2>/dev/null");
    assert!(next.trim().parse::<u64>().unwrap() > token.parse().unwrap());
    assert!(shell.run(&format!("{put} 2>&1 || true")).contains("refused the fence"));
}
