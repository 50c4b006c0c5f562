//! `lockstead serve`, as its clients see it.

mod browser;
mod coordination;
mod dashboard;
mod data;
mod limits;
mod operation;
mod peers;

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use lockstead::{Value, json};
use lockstead_testkit::harness::Suite;
use reqwest::blocking::Client;

use crate::{
    Cases,
    shell::{Job, Shell},
};

pub const ON_EACH_STORE: [Cases; 2] = [data::CASES, coordination::CASES];

pub fn add(suite: &mut Suite) {
    for (name, case) in [operation::CASES, limits::CASES, coordination::EMBEDDED_CASES].concat() {
        suite.add(format!("http::{name}"), &[], move || case(&Shell::embedded()));
    }
    suite.add(
        "http::a_full_disk_is_not_ready_until_it_has_room".into(),
        &["unshare", "curl"],
        || {
            limits::a_full_disk_is_not_ready_until_it_has_room(&Shell::embedded());
        },
    );
    peers::add(suite);
    dashboard::add(suite);
}

const MANIFEST: &str = r#"
[services.catalog]
token_env = "CATALOG_TOKEN"
[services.catalog.collections.counters]
[services.catalog.collections.items]
public = ["name", "owner.city"]

[services.shop]
token_env = "SHOP_TOKEN"
[services.shop.collections.items]
"#;

/// A running server. Each caller's token is its name.
struct Api {
    job: Job,
    url: String,
    client: Client,
}

struct Response {
    status: u16,
    etag: Option<String>,
    text: String,
}

impl Response {
    /// The body, if the status is as expected.
    #[track_caller]
    fn is(self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        self.text.parse().unwrap_or_default()
    }

    #[track_caller]
    fn fails(self, status: u16, phrase: &str) {
        let problem = self.is(status);
        assert!(
            problem["detail"].as_str().unwrap().contains(phrase) && problem["status"] == status,
            "{problem}"
        );
    }
}

impl Api {
    fn start(shell: &Shell, options: &str) -> Self {
        shell.write("lockstead.toml", MANIFEST);
        Self::with(
            shell,
            "LOCKSTEAD_ADMIN_TOKEN=operator CATALOG_TOKEN=catalog SHOP_TOKEN=shop",
            options,
        )
    }

    fn with(shell: &Shell, variables: &str, options: &str) -> Self {
        let said = format!("said-{:x}", rand::random::<u32>());
        let job = shell.spawn(&format!(
            "env {variables} lockstead serve --listen 127.0.0.1:0 {options} >{said} 2>>log"
        ));
        let url = shell.await_line(&said).strip_prefix("Listening on ").unwrap().to_owned();
        Self {
            job,
            url,
            client: Client::builder().no_proxy().tls_certs_only([]).timeout(None).build().unwrap(),
        }
    }

    /// `request` is a method and a path, which is under `/v1/` unless it starts with a slash.
    fn send(&self, token: &str, request: &str, headers: &[(&str, &str)], body: String) -> Response {
        let (method, path) = request.split_once(' ').unwrap();
        let url = format!("{}{}{path}", self.url, if path.starts_with('/') { "" } else { "/v1/" });
        let request =
            self.client.request(method.parse().unwrap(), url).bearer_auth(token).body(body);
        let reply = headers
            .iter()
            .fold(request, |request, (name, value)| request.header(*name, *value))
            .send()
            .unwrap();
        let header = |name| Some(reply.headers().get(name)?.to_str().unwrap().to_owned());
        let status = reply.status().as_u16();
        let etag = header("etag");
        assert!(status < 400 || header("content-type").unwrap() == "application/problem+json");
        Response { status, etag, text: reply.text().unwrap() }
    }

    fn call(&self, token: &str, request: &str, body: Value) -> Response {
        self.send(
            token,
            request,
            &[],
            if body.is_null() { String::new() } else { body.to_string() },
        )
    }

    /// A call as `catalog` on its own data.
    fn own(&self, request: &str, body: Value) -> Response {
        self.call("catalog", &request.replacen(' ', " catalog/", 1), body)
    }

    fn get(&self, path: &str) -> Value {
        self.own(&format!("GET {path}"), Value::Null).is(200)
    }

    fn fenced(&self, grant: &Value) -> Response {
        let fence = [("Lockstead-Fence", grant["fence"].as_str().unwrap())];
        self.send("catalog", "PUT catalog/collections/items/documents/k", &fence, "{}".into())
    }

    fn connect(&self) -> TcpStream {
        TcpStream::connect(self.url.split_once("://").unwrap().1).unwrap()
    }

    /// Sends a request as `catalog`, and leaves its connection open.
    fn begin(&self, request: &str, body: Value) -> TcpStream {
        let mut stream = self.connect();
        let body = body.to_string();
        let request = request.replacen(' ', " /v1/catalog/", 1);
        let headers = "Host: test\r\nAuthorization: Bearer catalog\r\nConnection: close";
        write!(
            stream,
            "{request} HTTP/1.1\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        stream
    }

    fn wait_for_lock(&self, name: &str, request_id: &str) -> TcpStream {
        self.begin(
            &format!("POST locks/{name}/acquire"),
            json!({ "request_id": request_id, "wait_ms": 600_000 }),
        )
    }
}

/// The reply on a connection that [`Api::begin`] opened.
fn finish(mut stream: TcpStream) -> Response {
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    let text = reply.split_once("\r\n\r\n").unwrap().1.to_owned();
    Response { status: reply[9..12].parse().unwrap(), etag: None, text }
}
