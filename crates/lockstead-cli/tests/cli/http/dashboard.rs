//! The dashboard in headless Chromium, driven through WebDriver.

use lockstead::{Value, json};
use lockstead_testkit::{
    harness::{Suite, eventually},
    mongod::Mongod,
    server::{Server, find_program, free_port},
};
use reqwest::blocking::Client;

use super::Api;
use crate::shell::Shell;

const MARKUP: &str = "<img src=x onerror=\"document.title='hacked'\">";

pub fn add(suite: &mut Suite) {
    let name = "http::the_dashboard_is_live_and_text_stays_text";
    suite.add(name.into(), &["chromium", "chromedriver"], watch);
    let name = "http::the_dashboard_charts_management_calls_against_the_budget";
    suite.add(name.into(), &["chromium", "chromedriver", "mongod"], chart);
}

struct Browser {
    client: Client,
    session: String,
    _driver: Server,
}

impl Browser {
    fn start(shell: &Shell, client: Client) -> Self {
        let port = free_port();
        let driver = Server::start(
            "chromedriver",
            [format!("--port={port}")],
            &shell.path().join("driver.log"),
        );
        let quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
            --disable-component-update --disable-sync --remote-debugging-pipe";
        let mut arguments: Vec<_> = quiet.split_whitespace().collect();
        // It refuses to start as root otherwise.
        arguments.extend((shell.run("id -u") == "0\n").then_some("--no-sandbox"));
        let options = json!({ "binary": find_program("chromium"), "args": arguments });
        let request =
            json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": options } } });
        let url = format!("http://127.0.0.1:{port}/session");
        let reply: Value =
            eventually("chromedriver answers", || client.post(&url).json(&request).send().ok())
                .json()
                .unwrap();
        let id = reply["value"]["sessionId"].as_str().unwrap_or_else(|| panic!("{reply}"));
        Self { session: format!("{url}/{id}"), client, _driver: driver }
    }

    fn command(&self, path: &str, body: Value) -> Value {
        let reply =
            self.client.post(format!("{}/{path}", self.session)).json(&body).send().unwrap();
        let status = reply.status();
        let mut reply = reply.json::<Value>().unwrap();
        assert!(status.is_success(), "{reply}");
        reply["value"].take()
    }

    fn evaluate(&self, expression: &str) -> Value {
        self.command(
            "execute/sync",
            json!({ "script": format!("return {expression}"), "args": [] }),
        )
    }

    /// Types a token and presses Enter.
    fn log_in(&self, token: &str) {
        eventually("the form shows", || {
            (self.evaluate("document.querySelector('#login').hidden") == false).then_some(())
        });
        let field = self.command("element", json!({ "using": "css selector", "value": "#token" }));
        let id = field.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.command(&format!("element/{id}/value"), json!({ "text": format!("{token}\u{e007}") }));
    }

    fn await_text(&self, panel: &str, text: &str) {
        let shown = || self.evaluate(&format!("document.querySelector('#{panel}').textContent"));
        eventually(text, || shown().as_str()?.contains(text).then_some(()));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.client.delete(&self.session).send();
    }
}

fn chart() {
    let mongod = Mongod::replica_set();
    let shell = Shell::on(&mongod.url());
    let api = Api::start(&shell, "");
    let browser = Browser::start(&shell, api.client.clone());
    browser.command("url", json!({ "url": api.url }));
    browser.log_in("operator");
    let is_drawn = "['.chart rect', '.chart .limit'].every((part) => document.querySelector(part))";
    eventually("calls and the budget are drawn", || {
        (browser.evaluate(is_drawn) == true).then_some(())
    });
}

fn watch() {
    let shell = Shell::embedded();
    let api = Api::start(&shell, "");
    let browser = Browser::start(&shell, api.client.clone());
    browser.command("url", json!({ "url": api.url }));
    browser.log_in("catalog");
    browser.await_text("pulse", "not the operator's token");
    browser.log_in("operator");
    browser.await_text("storage", "4 of 4 ready");
    browser.await_text("locks", "No lock is held");

    let acquire = format!(
        "POST locks/{}/acquire",
        MARKUP.bytes().map(|byte| format!("%{byte:02X}")).collect::<String>()
    );
    api.own(&acquire, json!({ "holder": "first" })).is(200);
    let _waiter = api.begin(&acquire, json!({ "holder": "second", "wait_ms": 60_000 }));
    api.own("POST elections/e/campaign", json!({ "identity": "<b>leader</b>" })).is(200);
    let tasks =
        json!([{ "id": MARKUP, "type": "t" }, { "id": "b", "type": "t", "after": [MARKUP] }]);
    api.own("PUT runs/r", json!({ "tasks": tasks })).is(200);
    let fence = &api.own("POST tasks/claim", json!({ "type": "t" })).is(200)["fence"];
    api.own(
        "POST tasks/complete",
        json!({ "fence": fence, "error": MARKUP, "consequence": "stop" }),
    )
    .is(204);
    shell.run(&format!(
        "LOCKSTEAD_ADMIN_TOKEN=operator lockstead --store b.db replica follow {} --once",
        api.url
    ));

    for (panel, text) in [
        ("locks", MARKUP),
        ("locks", "second"),
        ("leaders", "<b>leader</b>"),
        ("runs", MARKUP),
        ("alarms", "catalog/r is failed"),
        ("replication", "replica at 127.0.0.1"),
    ] {
        browser.await_text(panel, text);
    }
    let count =
        |selector| browser.evaluate(&format!("document.querySelectorAll('{selector}').length"));
    assert_eq!(["img, b", ".graph rect", ".graph path"].map(count), [0, 2, 1]);
    let loaded =
        browser.evaluate("performance.getEntriesByType('resource').map((one) => one.name)");
    assert!(
        loaded.as_array().unwrap().iter().all(|url| url.as_str().unwrap().starts_with(&api.url))
    );

    drop(api);
    browser.await_text("pulse", "Out of date");
}
