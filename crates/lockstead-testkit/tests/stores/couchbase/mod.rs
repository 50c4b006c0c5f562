//! What is particular to Couchbase, against the simulator.

mod access;
mod manager;
mod nodes;
mod peer;
mod queries;
mod simulator;
mod storage;
mod writes;

use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use lockstead::{Result, Service, Store, Value, json};
use lockstead_core::Namespace;
use lockstead_couchbase::CouchbaseBackend;
use lockstead_testkit::{
    couchbase_sim::{ADMINISTRATOR, Simulator},
    harness::{Suite, block_on},
};

type Cases = &'static [(&'static str, for<'a> fn(&'a Site) -> LocalBoxFuture<'a, ()>)];

pub fn add(suite: &mut Suite) {
    let usual: fn() -> Simulator = Simulator::start;
    for (group, needs, cases, start) in [
        ("couchbase::storage", &[][..], storage::CASES, usual),
        ("couchbase::manager", &[], manager::CASES, usual),
        ("couchbase::writes", &[], writes::CASES, usual),
        ("couchbase::queries", &[], queries::CASES, usual),
        ("couchbase::access", &[], access::CASES, usual),
        ("couchbase::nodes", &[], nodes::CASES, || Simulator::with_data_nodes(3)),
        ("couchbase::outside", &[], nodes::FROM_OUTSIDE, Simulator::behind_alternate_addresses),
        ("couchbase::simulator", &[], simulator::CASES, usual),
        ("couchbase_python", &["couchbase-python"], peer::CASES, usual),
    ] {
        for (name, case) in cases {
            suite.add(format!("{group}::{name}"), needs, move || block_on(case(&Site(start()))));
        }
    }
}

/// A cluster of a test's own, whose service is `shop`.
struct Site(Simulator);

fn shop() -> Namespace {
    Namespace { service: "shop".parse().unwrap(), environment: Default::default() }
}

async fn apply(service: &Service) -> Result<()> {
    service.apply(Duration::from_secs(60), |_| {}).await
}

impl Site {
    async fn service(&self) -> Service {
        self.service_as(ADMINISTRATOR).await
    }

    async fn service_as(&self, login: &str) -> Service {
        Store::open(&self.0.url_as(login)).await.unwrap().service("shop").unwrap()
    }

    /// `table` is the manifest's table for the service.
    async fn declaring(&self, table: &str) -> Service {
        self.declaring_as(ADMINISTRATOR, table).await
    }

    async fn declaring_as(&self, login: &str, table: &str) -> Service {
        let builder =
            Store::builder().manifest(format!("[services.shop]\n{table}").parse().unwrap());
        builder.open(&self.0.url_as(login)).await.unwrap().service("shop").unwrap()
    }

    async fn backend(&self) -> CouchbaseBackend {
        CouchbaseBackend::connect(&self.0.url()).await.unwrap()
    }

    /// A request as another program would make it: the status and the reply.
    async fn send(&self, login: &str, method: &str, url: String, body: String) -> (u16, Value) {
        let (user, password) = login.split_once(':').unwrap();
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let request = client.request(method.parse().unwrap(), url).basic_auth(user, Some(password));
        let response = request.body(body).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap_or_default())
    }

    async fn manage(&self, method: &str, path: &str, form: &str) -> (u16, Value) {
        let [management, _] = self.0.endpoints();
        self.send(ADMINISTRATOR, method, management + path, form.into()).await
    }

    async fn create_bucket(&self, options: &str) {
        let form = format!("name=shop&ramQuotaMB=100&{options}");
        assert_eq!(self.manage("POST", "/pools/default/buckets", &form).await.0, 202);
    }

    async fn query_as(&self, login: &str, request: Value) -> Value {
        let [_, query] = self.0.endpoints();
        self.send(login, "POST", query + "/query/service", request.to_string()).await.1
    }

    async fn query(&self, statement: &str) -> Value {
        self.query_as(ADMINISTRATOR, json!({ "statement": statement })).await
    }
}
