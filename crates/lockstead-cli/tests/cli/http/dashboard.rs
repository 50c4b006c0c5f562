//! The dashboard in headless Chromium, and the alarms behind it.

use lockstead::{Value, json};
use lockstead_testkit::{
    harness::{Suite, eventually},
    mongod::Mongod,
};
use nix::sys::signal::Signal;

use super::{Api, browser::Browser};
use crate::shell::Shell;

const MARKUP: &str = "<img src=x onerror=\"document.title='hacked'\">";

pub fn add(suite: &mut Suite) {
    let browser = ["chromium", "chromedriver"];
    suite.add("http::the_dashboard_shows_all_and_keeps_the_readers_place".into(), &browser, watch);
    suite.add(
        "http::the_dashboard_keeps_the_last_data_while_mongodb_hangs".into(),
        &[&browser[..], &["mongod"]].concat(),
        hang,
    );
    suite.add("http::replicas_are_missed_until_they_are_forgotten".into(), &[], replicas);
}

fn signed_in(shell: &Shell, api: &Api, address: &str) -> Browser {
    let browser = Browser::start(shell, api.client.clone());
    browser.open(&format!("{}/{address}", api.url));
    browser.enter("#token", "catalog");
    browser.await_text("#pulse", "not the operator's token");
    browser.enter("#token", "operator");
    browser
}

fn acquire(name: &str) -> String {
    let encoded: String = name.bytes().map(|byte| format!("%{byte:02X}")).collect();
    format!("POST locks/{encoded}/acquire")
}

fn hang() {
    let mongod = Mongod::replica_set();
    let shell = Shell::on(&mongod.url());
    let api = Api::start(&shell, "");
    let browser = signed_in(&shell, &api, "#view=storage");
    browser.await_true(
        "document.querySelector('.chart rect') && document.querySelector('.chart .limit')",
    );
    api.own(&acquire("held"), json!({ "lease_ms": 600_000 })).is(200);
    browser.click("#tabs a[href*=locks]");
    browser.await_text("tbody", "held");
    browser.await_text("#banner .good", "Nothing needs attention");

    mongod.freeze();
    browser.await_text("#pulse", "Out of date, from");
    browser.await_text("#banner .unknown", "nknown");
    browser.await_text(".gap", "This is from");
    browser.await_text("tbody", "held");
    browser.click("#tabs a[href*=leaders]");
    browser.await_text(".empty", "Not known");
}

fn fail_a_run(api: &Api, id: &str, tasks: Value, errors: &[(&str, &str)]) {
    api.own(&format!("PUT runs/{id}"), json!({ "tasks": tasks })).is(200);
    for (error, consequence) in errors {
        let fence = &api.own("POST tasks/claim", json!({ "type": "t" })).is(200)["fence"];
        let ending = json!({ "fence": fence, "error": error, "consequence": consequence });
        api.own("POST tasks/complete", ending).is(204);
    }
}

fn watch() {
    let shell = Shell::embedded();
    let api = Api::start(&shell, "");
    let browser = signed_in(&shell, &api, "#view=locks");
    browser.await_text("#view", "No lock is held");
    browser.await_text("#banner .good", "Nothing needs attention");
    browser.await_text("#place", "lockstead.db serving main");

    let long = format!("{MARKUP} 在庫🔒 \u{202e}שלום {}", "x".repeat(300));
    let held = json!({ "shared": true, "lease_ms": 600_000 });
    let tokens = [(); 2].map(|()| api.own(&acquire(&long), held.clone()).is(200)["token"].take());
    let _waiter =
        api.begin(&acquire(&long), json!({ "holder": "<b>last</b>", "wait_ms": 600_000 }));
    for lock in 0..120 {
        api.own(&acquire(&format!("lock {lock}")), held.clone()).is(200);
    }
    let branch = shell.spawn("lockstead --env feature/x lock run shop/stuck --ttl 1s -- sh -c 'until lockstead env list | grep -q feature; do :; done; echo >held; exec sleep 600'");
    shell.await_line("held");
    branch.signal(Signal::SIGKILL);

    browser.await_text("#banner .warning", "1 alarm");
    browser.await_text("tbody tr", "feature/x");
    browser.await_text("tbody tr", &format!("pid {} silent", branch.id()));
    for text in [&long, "<b>last</b>", tokens[0].as_str().unwrap(), tokens[1].as_str().unwrap()] {
        browser.await_text("tbody tr:nth-child(2)", text);
    }
    assert_eq!(browser.count("img, b"), 0);
    browser.command("window/rect", json!({ "width": 390, "height": 800 }));
    browser.await_true("document.documentElement.scrollWidth <= innerWidth");

    // A row comes above the one that the reader is at, and takes nothing away.
    browser.evaluate(
        "(window.link = document.querySelector('tbody tr:nth-child(20) a')).focus(), getSelection().selectAllChildren(link)",
    );
    let reader = "[document.activeElement === link, String(getSelection()), Math.round(link.getBoundingClientRect().top / 5)]";
    let before = browser.evaluate(reader);
    api.own(&acquire("a new one"), held).is(200);
    browser.await_text(".pager", "Page 1 of 3, 123 rows");
    assert_eq!(browser.evaluate(reader), before);

    browser.click(".pager a");
    browser.await_text(".pager", "Page 2 of 3");
    browser.enter("#q", "LOCK 119");
    browser.await_text(".pager", "1 row");
    browser.command("refresh", json!({}));
    browser.await_text("tbody tr", "lock 119");

    let name = |task| format!("resize-the-catalogue-images-for-region-{task}");
    let mut tasks: Vec<_> = (0..59).map(|task| json!({ "id": name(task), "type": "t" })).collect();
    tasks.push(json!({ "id": MARKUP, "type": "t", "after": [name(58)] }));
    let fatal = format!("{} the end", "trace ".repeat(300));
    let harmless = ("harmless", "continue");
    fail_a_run(&api, "big", tasks.into(), &[harmless, harmless, harmless, (&fatal, "stop")]);
    for run in 0..21 {
        fail_a_run(&api, &run.to_string(), json!([{ "id": "a", "type": "t" }]), &[("no", "stop")]);
    }
    browser.click("#banner a");
    browser.await_text(".pager", "23 rows");
    browser.click("tbody a[href*=big]");
    browser.await_text(".fatal", &fatal);
    browser.await_text("tbody tr", &name(3));
    browser.await_text(".graph", &name(57));
    assert_eq!(
        ["img, b", ".graph .task", ".graph path"].map(|selector| browser.count(selector)),
        [0, 60, 1]
    );
    let metrics = api.call("", "GET /metrics", Value::Null).text;
    assert!(
        metrics.contains("lockstead_alarms{severity=\"warning\",subject=\"run\"} 22"),
        "{metrics}"
    );
    assert_eq!(shell.run("lockstead status --check --all-envs | wc -l"), "23\n");

    let loaded =
        "performance.getEntriesByType('resource').every((one) => one.name.startsWith(origin))";
    assert_eq!(browser.evaluate(loaded), true);
    drop(api);
    browser.await_text("#pulse", "Out of date");
    browser.await_text("#banner .unknown", "the server does not answer");
    browser.click("#sign-out");
    assert_eq!(
        browser.evaluate("sessionStorage.length + document.querySelector('#view').textContent"),
        "0"
    );
}

fn await_alarms(api: &Api, expected: &[&str]) {
    eventually(&format!("the alarms are {expected:?}"), || {
        let alarms = api.call("operator", "GET /operator/alarms", Value::Null).is(200);
        let texts: Vec<_> = alarms.as_array()?.iter().map(Value::to_string).collect();
        let is_each_there =
            expected.iter().all(|part| texts.iter().any(|text| text.contains(part)));
        (texts.len() == expected.len() && is_each_there).then_some(())
    });
}

fn replicas() {
    let shell = Shell::embedded().with_variables("LOCKSTEAD_ADMIN_TOKEN=operator");
    let api = Api::start(&shell, "");
    api.get("ready?wait_ms=60000");
    shell.run(&format!("lockstead --store once.db replica follow {} --once", api.url));
    let followers = [("remote", &*api.url), ("local", "lockstead.db")].map(|(name, source)| {
        shell.spawn(&format!("lockstead --store {name}.db replica follow {source}"))
    });
    let rows = |api: &Api| {
        api.call("operator", "GET /operator/overview?view=replication", Value::Null).is(200)["rows"]
            .take()
    };
    eventually("all three are known", || (rows(&api).as_array()?.len() == 3).then_some(()));
    await_alarms(&api, &[]);

    drop((followers, api));
    // That is no sign that it has been retired.
    shell.run("lockstead --store local.db replica follow lockstead.db --once");
    let api = Api::start(&shell, "");
    await_alarms(&api, &["remote.db", "local.db"]);
    for dead in rows(&api).as_array().unwrap().iter().filter(|row| row["is_continuous"] == true) {
        shell.run(&format!("lockstead replica forget {}", dead["name"]));
    }
    await_alarms(&api, &[]);
    shell.run("lockstead --store local.db replica promote");
    await_alarms(&api, &["This store was demoted"]);
}
