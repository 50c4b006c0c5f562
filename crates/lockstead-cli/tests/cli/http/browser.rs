//! Headless Chromium, driven through WebDriver.

use lockstead::{Value, json};
use lockstead_testkit::{
    harness::eventually,
    server::{Server, find_program, free_port},
};
use reqwest::blocking::Client;

use crate::shell::Shell;

pub struct Browser {
    client: Client,
    session: String,
    _driver: Server,
}

impl Browser {
    pub fn start(shell: &Shell, client: Client) -> Self {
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

    pub fn command(&self, path: &str, body: Value) -> Value {
        let reply =
            self.client.post(format!("{}/{path}", self.session)).json(&body).send().unwrap();
        let status = reply.status();
        let mut reply = reply.json::<Value>().unwrap();
        assert!(status.is_success(), "{reply}");
        reply["value"].take()
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.command(
            "execute/sync",
            json!({ "script": format!("return {expression}"), "args": [] }),
        )
    }

    fn element(&self, selector: &str) -> String {
        let is_visible = format!("document.querySelector({})?.checkVisibility()", json!(selector));
        self.await_true(&is_visible);
        let found = self.command("element", json!({ "using": "css selector", "value": selector }));
        format!("element/{}", found.as_object().unwrap().values().next().unwrap().as_str().unwrap())
    }

    pub fn click(&self, selector: &str) {
        self.command(&format!("{}/click", self.element(selector)), json!({}));
    }

    /// Types some text and presses Enter.
    pub fn enter(&self, selector: &str, text: &str) {
        self.command(
            &format!("{}/value", self.element(selector)),
            json!({ "text": format!("{text}\u{e007}") }),
        );
    }

    pub fn open(&self, url: &str) {
        self.command("url", json!({ "url": url }));
    }

    pub fn await_true(&self, expression: &str) {
        eventually(expression, || {
            (self.evaluate(&format!("Boolean({expression})")) == true).then_some(())
        });
    }

    pub fn await_text(&self, selector: &str, text: &str) {
        self.await_true(&format!(
            "document.querySelector({})?.textContent.includes({})",
            json!(selector),
            json!(text)
        ));
    }

    pub fn count(&self, selector: &str) -> Value {
        self.evaluate(&format!("document.querySelectorAll({}).length", json!(selector)))
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.client.delete(&self.session).send();
    }
}
