//! `lock run` and `elect run`, with real processes and real signals.

use lockstead::{Value, json};
use lockstead_testkit::{harness::eventually, named};
use nix::sys::signal::Signal::{SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM, SIGUSR1};

use crate::{
    Cases,
    shell::{Job, Shell},
};

pub const CASES: Cases = named![
    exit_codes_pass_through_and_nothing_outlives_the_command,
    signals_reach_the_command_and_a_waiter_leaves_on_one,
    modes_and_waits_are_honoured,
    a_minimum_hold_outlasts_the_command,
    an_ignored_hangup_stays_ignored,
    a_command_can_read_the_terminal_even_in_a_pipeline,
    an_interrupt_ends_the_process_as_an_interrupt,
    a_short_wait_recovers_a_lock_after_a_crash,
    a_broken_lock_stops_the_whole_group,
    a_maximum_hold_stops_a_command_that_ignores_sigterm,
    the_group_dies_with_its_supervisor,
    a_frozen_supervisors_group_is_gone_before_the_successor_runs,
    a_leader_hands_over_on_sigterm_and_stands_again_after_a_loss,
];

/// Starts a grandchild, writes its id and the fence to files, and waits.
const HOLD: &str = r#"sh -c 'sleep 600 & echo $LOCKSTEAD_FENCE > fence; echo $! > pid; wait'"#;

/// A condition in `sh`: the grandchild has ended, although nobody may have reaped it.
const IS_GONE: &str = r#"! ps -o stat= -p "$(cat pid)" | grep -qv Z"#;

fn hold(shell: &Shell, options: &str) -> Job {
    let job = shell.spawn(&format!("lockstead lock run s/l {options} -- {HOLD}"));
    shell.await_line("pid");
    job
}

fn await_gone(shell: &Shell) {
    eventually("the grandchild ends", || {
        (shell.run(&format!("if {IS_GONE}; then echo gone; fi")) == "gone\n").then_some(())
    });
}

fn await_lock(shell: &Shell, holders: usize, waiters: usize) -> Value {
    eventually("holders and waiters", || {
        let lock = shell.rows("lockstead lock list s --json")[0].get(0)?.clone();
        let count = |role: &str| lock[role].as_array().unwrap().len();
        ((count("holders"), count("waiters")) == (holders, waiters)).then_some(lock)
    })
}

fn exit_codes_pass_through_and_nothing_outlives_the_command(shell: &Shell) {
    shell.fails(
        "lockstead lock run s/l --drain 0s -- sh -c 'sleep 600 & echo $! > pid; exit 7'",
        7,
        "",
    );
    await_gone(shell);
    shell.fails("lockstead lock run s/l -- sh -c 'kill -KILL $$'", 137, "");
    let tokens = shell.rows("for n in 1 2; do echo $n | lockstead lock run s/l --wait 0s -- sh -c 'read n; echo [$n, $LOCKSTEAD_TOKEN]'; done");
    assert!(tokens[1][0] == 2 && tokens[0][1].as_u64() < tokens[1][1].as_u64(), "{tokens:?}");
}

fn signals_reach_the_command_and_a_waiter_leaves_on_one(shell: &Shell) {
    shell.write("script", "trap 'echo > usr1' USR1; trap 'exit 3' TERM; echo > ready; while :; do sleep 600 & wait; done");
    let mut holder = shell.spawn("lockstead lock run s/l -- sh script");
    shell.await_line("ready");
    let mut waiter = shell.spawn("lockstead lock run s/l -- touch ran");
    let lock = await_lock(shell, 1, 1);
    assert_eq!(
        (&lock["holders"][0]["pid"], &lock["waiters"][0]["pid"]),
        (&json!(holder.id()), &json!(waiter.id()))
    );
    let table = shell.run("lockstead lock list");
    assert!(
        table.starts_with("LOCK")
            && table.contains(lock["holders"][0]["token"].as_str().unwrap())
            && table.contains("waiting"),
        "{table}"
    );

    waiter.signal(SIGTERM);
    assert_eq!(waiter.exit_code(), Some(143));
    holder.signal(SIGUSR1);
    shell.await_line("usr1");
    holder.signal(SIGTERM);
    assert_eq!(holder.exit_code(), Some(3));
    assert_eq!(shell.run("test ! -e ran; lockstead lock list"), "No lock is held.\n");
}

fn modes_and_waits_are_honoured(shell: &Shell) {
    let run = |options: &str| format!("lockstead lock run {options} --");
    shell.run(&[run("s/rw --shared"), run("s/rw --shared --wait 0s"), "true".into()].join(" "));
    shell.fails(
        &[run("s/rw --shared"), run("s/rw --wait 0s"), "true".into()].join(" "),
        75,
        "is busy",
    );
    shell.fails(
        &[run("s/rw"), run("s/rw --shared --wait 100ms"), "true".into()].join(" "),
        75,
        "gave up after 100ms",
    );
    let two = run("s/pool --permits 2 --wait 0s");
    shell.run(&format!("{two} {two} true"));
    shell.fails(&format!("{two} {two} {two} true"), 75, "is busy");
    shell.fails(
        &format!("{two} {} true", run("s/pool --permits 3")),
        1,
        "in use with 2 permits, not 3",
    );
}

fn a_broken_lock_stops_the_whole_group(shell: &Shell) {
    let mut holder = hold(shell, "");
    let mut waiter = shell.spawn(&format!("lockstead lock run s/l -- sh -c '{IS_GONE}'"));
    await_lock(shell, 1, 1);
    assert!(shell.run("lockstead lock break s/l").contains(&format!("of process {}", holder.id())));
    shell.fails("lockstead put s/c k {} --fence $(cat fence)", 76, "refused the fence");
    assert_eq!((holder.exit_code(), waiter.exit_code()), (Some(76), Some(0)));
}

fn a_maximum_hold_stops_a_command_that_ignores_sigterm(shell: &Shell) {
    let script = r#"lockstead lock run s/l --ttl 6s --max-hold 4s -- sh -c 'trap "" TERM; sleep 600 & echo $! > pid; wait'"#;
    shell.fails(script, 76, "lost the lock \"s/l\" and stopped the command");
    await_gone(shell);
}

fn the_group_dies_with_its_supervisor(shell: &Shell) {
    // A lease longer than any test, so that only the supervisor's death can be the cause.
    hold(shell, "--ttl 1h").signal(SIGKILL);
    await_gone(shell);
}

fn a_frozen_supervisors_group_is_gone_before_the_successor_runs(shell: &Shell) {
    let mut frozen = hold(shell, "--ttl 4s");
    shell.run("lockstead put s/c k {} --fence $(cat fence)");
    // Frozen in the middle of a renewal, it would keep the embedded file's write lock. Then no
    // write gets through, and it is given another go.
    eventually("a freeze between renewals", || {
        frozen.signal(SIGSTOP);
        let is_clear = shell.run("timeout 1 lockstead put s/c probe {} || true").contains("Stored");
        if !is_clear {
            frozen.signal(SIGCONT);
        }
        is_clear.then_some(())
    });

    shell.run(&format!("lockstead lock run s/l -- sh -c '{IS_GONE}'"));
    shell.fails("lockstead put s/c k {} --fence $(cat fence)", 76, "refused the fence");
    frozen.signal(SIGCONT);
    assert_eq!(frozen.exit_code(), Some(76));
}

fn a_leader_hands_over_on_sigterm_and_stands_again_after_a_loss(shell: &Shell) {
    shell.write("lead", r#"trap 'echo -$1 >> log; exit' TERM; lockstead put s/c $1 {} --fence $LOCKSTEAD_FENCE; echo +$1 >> log; sleep 600 & wait"#);
    let await_log = |expected: &str| {
        eventually(expected, || {
            (shell.run("touch log; xargs < log").trim() == expected).then_some(())
        })
    };
    shell.fails("lockstead elect who s/e", 1, "has no leader");
    // A lease longer than any test, so that no handover can be an expiry.
    let mut a = shell.spawn("lockstead elect run s/e --ttl 1h -- sh lead a");
    await_log("+a");
    let mut b = shell.spawn("lockstead elect run s/e --ttl 1h -- sh lead b");
    await_lock(shell, 1, 1);
    assert!(shell.run("lockstead elect who s/e").ends_with(&format!("-{}\n", a.id())));

    shell.run("lockstead lock break s/e --kind election");
    await_log("+a -a +b");
    b.signal(SIGTERM);
    await_log("+a -a +b -b +a");
    a.signal(SIGTERM);
    assert!(a.exit_code().is_some() && b.exit_code().is_some());
    shell.fails("lockstead elect who s/e", 1, "has no leader");
}

fn an_ignored_hangup_stays_ignored(shell: &Shell) {
    let script = "nohup lockstead lock run s/l -- sh -c 'kill -HUP $$ $PPID; echo survived'";
    assert_eq!(shell.run(script), "survived\n");
}

fn a_command_can_read_the_terminal_even_in_a_pipeline(shell: &Shell) {
    shell.write("typed", "one\ntwo\n");
    shell.write(
        "session",
        "lockstead lock run s/l -- sh -c 'read a; echo $a > first' | cat; read b; echo $b > second",
    );
    assert_eq!(
        shell.run("script -qec 'sh session' /dev/null < typed > /dev/null; cat first second"),
        "one\ntwo\n"
    );
}

fn an_interrupt_ends_the_process_as_an_interrupt(shell: &Shell) {
    // A test runner in the background starts with SIGINT ignored.
    let mut holder =
        shell.spawn(&format!("env --default-signal=INT lockstead lock run s/l -- {HOLD}"));
    shell.await_line("pid");
    holder.signal(SIGINT);
    assert_eq!(holder.exit_code(), None);
    assert_eq!(shell.run("lockstead lock list"), "No lock is held.\n");
}

fn a_short_wait_recovers_a_lock_after_a_crash(shell: &Shell) {
    hold(shell, "--ttl 6s").signal(SIGKILL);
    eventually("the holder looks dead", || {
        shell.run("lockstead lock list s").contains("silent").then_some(())
    });
    shell.run("lockstead lock run s/l --wait 4s -- true");
}

fn a_minimum_hold_outlasts_the_command(shell: &Shell) {
    assert_eq!(shell.run("lockstead lock run s/l --min-hold 1h -- echo ran"), "ran\n");
    shell.fails("lockstead lock run s/l --wait 0s -- echo twice", 75, "minimum hold");
    assert!(shell.run("lockstead lock list s").contains("min-hold"));
    shell.run("lockstead lock break s/l");
    assert_eq!(shell.run("lockstead lock run s/l --wait 0s -- echo again"), "again\n");
}
