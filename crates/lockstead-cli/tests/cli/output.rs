//! Commands whose output passes through another process, and commands that cannot be started.

use lockstead::{Value, json};
use lockstead_testkit::{harness::eventually, named};

use crate::{Cases, shell::Shell};

pub const CASES: Cases = named![
    what_a_command_leaves_behind_finishes_under_the_lock,
    a_result_is_recorded_whole_or_not_at_all,
    a_task_that_could_not_be_started_has_used_no_attempt,
    a_worker_keeps_within_its_open_files,
];

fn what_a_command_leaves_behind_finishes_under_the_lock(shell: &Shell) {
    // The relay reads only once the command has gone, and then looks at the lock.
    let relay = "while kill -0 $$ 2>/dev/null; do :; done; cat >log; lockstead lock list >held";
    shell.write("job.sh", format!("exec > >({relay}); seq 200"));
    for command in ["lock run s/l", "elect run s/l"] {
        shell.run(&format!("rm -f log held; lockstead {command} --drain 1m -- bash job.sh"));
        assert_eq!(shell.run("wc -l <log; grep -c ' held ' held"), "200\n1\n");
    }
    shell.fails(
        "lockstead lock run s/l --drain 0s -- sh -c 'sleep 600 &'",
        0,
        "killed what the command had left",
    );
}

/// Submits the run `id`, of tasks that are not idempotent.
fn submit(shell: &Shell, id: &str, tasks: usize) {
    let task = |n| json!({ "id": format!("{n}"), "type": id, "idempotent": false });
    shell.write("g", json!({ "tasks": (0..tasks).map(task).collect::<Value>() }).to_string());
    shell.run(&format!("lockstead workflow submit s g --id {id}"));
}

fn show(shell: &Shell, run: &str) -> Value {
    shell.rows(&format!("lockstead --json workflow show s/{run}")).remove(0)
}

fn ended(shell: &Shell, run: &str) -> Value {
    eventually("the run ends", || Some(show(shell, run)).filter(|run| run["state"] != "running"))
}

fn a_result_is_recorded_whole_or_not_at_all(shell: &Shell) {
    let outcome = |id: &str, drain: &str, script: &str| {
        shell.write(id, script);
        submit(shell, id, 1);
        let _worker = shell
            .spawn(&format!("lockstead workflow work s --type {id} --drain {drain} -- bash {id}"));
        let run = ended(shell, id);
        (run["results"]["0"].clone(), run["tasks"][0]["error"].to_string())
    };
    let late = r#"exec > >(while kill -0 $$ 2>/dev/null; do :; done; cat); echo '{"rows":3}'"#;
    assert_eq!(outcome("late", "1m", late).0, json!({ "rows": 3 }));
    assert_eq!(outcome("closed", "0s", r#"sleep 600 & echo '{"rows":3}'"#).0, json!({ "rows": 3 }));
    for (id, relay) in [("silent", "sleep 600"), ("cut", "head -c 2; sleep 600")] {
        let (result, error) = outcome(id, "0s", &format!("exec > >({relay}); echo 12345"));
        assert!(result.is_null() && error.contains("may be cut short"), "{result} {error}");
    }
}

fn a_task_that_could_not_be_started_has_used_no_attempt(shell: &Shell) {
    submit(shell, "t", 1);
    shell.write("work", "#!./interpreter\necho 1");
    shell.run("chmod +x work");
    let _worker = shell.spawn("lockstead workflow work s --type t -- ./work");
    eventually("it is given back", || {
        show(shell, "t")["tasks"][0]["error"].as_str()?.contains("cannot run ./work").then_some(())
    });
    shell.run("ln -s /bin/sh interpreter");
    let run = ended(shell, "t");
    assert_eq!([&run["results"]["0"], &run["tasks"][0]["attempts"]], [1, 1]);
}

fn a_worker_keeps_within_its_open_files(shell: &Shell) {
    submit(shell, "t", 40);
    let _worker = shell.spawn(
        "sh -c 'ulimit -n 160; exec lockstead workflow work s --type t --concurrency 250 -- true' 2>said",
    );
    let run = ended(shell, "t");
    assert!(
        run["tasks"]
            .as_array()
            .unwrap()
            .iter()
            .all(|task| task["state"] == "succeeded" && task["attempts"] == 1)
    );
    assert!(shell.run("cat said").contains("allows a concurrency of 4"));
}
