//! `workflow`, with shell commands as workers.

use lockstead::{Value, json};
use lockstead_testkit::{harness::eventually, named};
use nix::sys::signal::Signal;

use crate::{Cases, shell::Shell};

pub const CASES: Cases = named![a_graph_is_worked_through_and_drawn];

pub const EMBEDDED_CASES: Cases = named![
    exit_codes_say_how_a_task_failed,
    a_worker_drains_on_a_signal_and_stops_a_cancelled_command,
    a_command_that_kills_its_worker_is_parked,
    a_command_reports_progress_and_starts_a_sub_run,
    bad_workflow_input_is_named,
    a_schedule_of_the_manifest_runs_and_is_listed,
];

fn graph(shell: &Shell, name: &str, tasks: Value) {
    shell.write(name, json!({ "tasks": tasks }).to_string());
}

fn show(shell: &Shell, run: &str) -> Value {
    shell.rows(&format!("lockstead --json workflow show s/{run}")).remove(0)
}

fn a_graph_is_worked_through_and_drawn(shell: &Shell) {
    let task = |id, after| {
        format!("[[tasks]]\nid = '{id}'\ntype = 't'\nafter = {after}\ninput = {{ width = 128 }}\n")
    };
    shell.write(
        "g.toml",
        [task("a", "[]"), task("b", "['a']"), task("c", "['a']"), task("d", "['b', 'c']")].concat(),
    );
    assert_eq!(shell.run("lockstead workflow submit s g.toml --id r"), "r\n");
    let _worker = shell.spawn("lockstead workflow work s --type t --concurrency 2 -- cat");
    let shown = shell.run("lockstead workflow submit s g.toml --id r --wait");
    let drawing: Vec<_> =
        shown.lines().skip(2).map(|line| line.split("     t").next().unwrap()).collect();
    assert_eq!(drawing, ["●    a", "│", "├─●  b", "│ │", "● │  c", "│ │", "●─╯  d"], "{shown}");

    let seen = &show(shell, "r")["results"]["d"];
    assert_eq!(
        [&seen["run"], &seen["id"], &seen["attempt"]],
        [&json!("r"), &json!("d"), &json!(1)]
    );
    assert_eq!(seen["results"]["c"]["input"], json!({ "width": 128 }));
    assert!(shell.run("lockstead workflow list s").contains("r    succeeded  4/4"));
    assert_eq!(shell.rows("lockstead workflow events s r").len(), 10);
}

fn exit_codes_say_how_a_task_failed(shell: &Shell) {
    let task =
        |id, after: &[&str]| json!({ "id": id, "type": "t", "after": after, "backoff": "0s" });
    graph(shell, "g", json!([task("66", &[]), task("7", &["66"]), task("65", &["7"])]));
    let script = r#"id=$(sed 's/.*"id":"\([0-9]*\)".*/\1/'); [ -e ok$id ] && echo plain text && exit; echo no $id >&2; exit $id"#;
    shell.write("work.sh", script);
    let _worker = shell.spawn("lockstead workflow work s --type t -- sh work.sh");
    shell.fails("lockstead workflow submit s g --id r --wait", 1, "ended as failed");
    let attempts = || {
        show(shell, "r")["tasks"]
            .as_array()
            .unwrap()
            .iter()
            .map(|task| task["attempts"].clone())
            .collect::<Value>()
    };
    assert_eq!(attempts(), json!([1, 4, 0]));
    assert!(shell.run("lockstead workflow show s/r").contains("exit status: 7; no 7"));
    shell.fails(
        "touch ok7; lockstead workflow retry s/r; lockstead workflow submit s g --id r --wait",
        1,
        "failed",
    );
    assert_eq!(
        (attempts(), &show(shell, "r")["results"]),
        (json!([1, 5, 1]), &json!({ "7": "plain text" }))
    );
}

fn a_worker_drains_on_a_signal_and_stops_a_cancelled_command(shell: &Shell) {
    graph(shell, "g", json!([{ "id": "a", "type": "t" }, { "id": "b", "type": "t" }]));
    shell.write(
        "work.sh",
        "trap 'echo >stopped; exit' TERM; echo >started; while [ ! -e go ]; do sleep 0.02; done",
    );
    let mut worker = shell.spawn("lockstead workflow work s --type t -- sh work.sh 2>said");
    shell.run("lockstead workflow submit s g --id first");
    shell.await_line("started");
    assert_eq!(shell.run("rm started; lockstead workflow cancel s/first"), "s/first: cancelled.\n");
    shell.await_line("stopped");

    shell.run("lockstead workflow submit s g --id second");
    shell.await_line("started");
    worker.signal(Signal::SIGTERM);
    eventually("it drains", || shell.run("cat said").contains("finishing the tasks").then_some(()));
    shell.run("touch go");
    assert_eq!(worker.exit_code(), Some(0));
    let tasks = &show(shell, "second")["tasks"];
    assert_eq!([&tasks[0]["state"], &tasks[1]["state"]], ["succeeded", "ready"]);
}

fn a_command_that_kills_its_worker_is_parked(shell: &Shell) {
    graph(shell, "g", json!([{ "id": "a", "type": "t", "retries": 1, "backoff": "0s" }]));
    shell.run("lockstead workflow submit s g --id r");
    for _ in 0..2 {
        let mut worker = shell
            .spawn("lockstead workflow work s --type t --ttl 4s -- sh -c 'kill -9 $PPID; sleep 9'");
        assert_eq!(worker.exit_code(), None);
    }
    shell.fails("lockstead workflow submit s g --id r --wait", 1, "ended as parked");
}

fn a_command_reports_progress_and_starts_a_sub_run(shell: &Shell) {
    graph(shell, "outer", json!([{ "id": "a", "type": "t" }]));
    graph(shell, "inner", json!([{ "id": "b", "type": "u" }]));
    let script = "lockstead workflow submit s inner --parent $LOCKSTEAD_FENCE; lockstead workflow progress s 40 copying
        while [ ! -e go ]; do sleep 0.02; done";
    shell.write("work.sh", script);
    let _outer = shell.spawn("lockstead workflow work s --type t -- sh -e work.sh");
    shell.run("lockstead workflow submit s outer --id r");
    eventually("progress shows", || {
        shell.run("lockstead workflow show s/r").contains("40% copying").then_some(())
    });
    shell.run("touch go");
    eventually("it joins", || (show(shell, "r")["tasks"][0]["state"] == "joining").then_some(()));
    let _inner = shell.spawn("lockstead workflow work s --type u -- true");
    shell.run("lockstead workflow submit s outer --id r --wait");
}

fn bad_workflow_input_is_named(shell: &Shell) {
    graph(shell, "g", json!([{ "id": "a", "type": "t", "after": ["a"] }]));
    shell.fails("lockstead workflow submit s g", 1, "cycle: a after a");
    shell.fails("lockstead workflow submit s missing", 1, "missing: No such file");
    shell.fails("lockstead workflow submit s - </dev/zero", 1, "over the limit of 16 MiB");
    shell.fails("lockstead workflow show s/r", 1, "has no run \"r\"");
    shell.fails(
        "lockstead workflow work s --type t -- no-such-program",
        127,
        "cannot run no-such-program",
    );
    shell.fails("lockstead workflow work s --type t --ttl 1ms -- true", 1, "too short to renew");
    shell.run("lockstead workflow list s; test ! -e lockstead.db");
}

fn a_schedule_of_the_manifest_runs_and_is_listed(shell: &Shell) {
    graph(shell, "g.json", json!([{ "id": "a", "type": "t" }]));
    let manifest = |zone| {
        format!(
            "[services.s.schedules.often]\ncron = '* * * * * *'\nzone = '{zone}'\nworkflow = 'g.json'"
        )
    };
    shell.write("lockstead.toml", manifest("Mars"));
    shell.fails("lockstead plan", 1, "line 3: \"Mars\" is no IANA time zone");
    shell.write("lockstead.toml", manifest("Europe/Bucharest"));
    assert!(shell.run("lockstead apply").starts_with("created s  schedule often"));
    let _worker = shell.spawn("lockstead workflow work s --type t -- cat");
    let newest = || shell.rows("lockstead --json workflow list s --state succeeded --since 1h");
    eventually("two runs", || (newest().len() >= 2).then_some(()));
    let table = shell.run("lockstead workflow schedules s --pause often");
    assert!(table.contains("often-20") && table.trim_end().ends_with("paused"), "{table}");
    let runs = newest();
    assert!(runs[0]["scheduled_for_ms"].as_u64() > runs[1]["scheduled_for_ms"].as_u64());
    assert!(
        show(shell, runs[0]["id"].as_str().unwrap())["results"]["a"]["scheduled_for"].is_string()
    );

    shell.run("lockstead workflow submit s g.json --id later --at 2999-01-01T00:00:00+02:00");
    assert_eq!(show(shell, "later")["tasks"][0]["state"], "delayed");
}
