//! The API against other people's programs: Java, pymongo, schemathesis and Kubernetes.

use std::time::Duration;

use lockstead::{Store, json};
use lockstead_testkit::{
    harness::{Suite, block_on},
    kube_apiserver::{self, KubeApiServer},
    mongod::Mongod,
};

use super::Api;
use crate::shell::Shell;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples");

pub fn add(suite: &mut Suite) {
    suite.add("http::java_and_rust_contend_for_one_lock".into(), &["java"], contend_with_java);
    suite.add(
        "http::pymongo_is_fenced".into(),
        &["mongod", "pymongo-python"],
        fence_pymongos_transactions,
    );
    suite.add("http::schemathesis_finds_nothing".into(), &["schemathesis"], fuzz);
    suite.add(
        "http::kubernetes_accepts_the_sidecar".into(),
        kube_apiserver::NEEDS,
        submit_the_sidecar,
    );
}

fn contend_with_java() {
    const JAVAS: u64 = 40;
    let shell = Shell::embedded();
    let api = Api::start(&shell, "");
    let java = format!(
        "env CATALOG_TOKEN=catalog java {EXAMPLES}/FencedCounter.java {} {JAVAS} >java",
        api.url
    );
    let (_java, ours) = block_on(async {
        let store = Store::open(shell.path().join("lockstead.db").to_str().unwrap()).await.unwrap();
        let catalog = store.service("catalog").unwrap();
        let mut ours = Vec::new();
        // Held until Java waits for it, so that the two contend whichever is the faster.
        let lock = catalog.lock("counter");
        let mut guard = lock.acquire().await.unwrap();
        let java = shell.spawn(&java);
        while lock.status().await.unwrap().waiters.is_empty() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        loop {
            let counters = catalog.collection("counters").unwrap().fenced(&guard);
            let visits = counters.get("visits").await.unwrap();
            let count =
                visits.map_or(0, |found| found.body.json().unwrap()["count"].as_u64().unwrap());
            if count == JAVAS + ours.len() as u64 {
                break (java, ours);
            }
            counters.upsert("visits", json!({ "count": count + 1 })).await.unwrap();
            ours.push(count + 1);
            guard.release().await.unwrap();
            guard = lock.acquire().await.unwrap();
        }
    });
    // Had both ever been inside, they would have written one count twice.
    let theirs = std::fs::read_to_string(shell.path().join("java")).unwrap();
    let mut counts: Vec<u64> =
        theirs.lines().map(|line| line.split(' ').next().unwrap().parse().unwrap()).collect();
    counts.extend(&ours);
    counts.sort_unstable();
    assert!(counts.into_iter().eq(1..=JAVAS + ours.len() as u64));
}

/// Stops inside a fenced transaction, lets the example take the lock over, and then goes on.
const STALLING: &str = r#"
import sys
from pymongo import MongoClient
from pymongo.errors import OperationFailure
from fenced_transaction import fence_statement, main, post

server, url = sys.argv[1:]
main(server, url)
client = MongoClient(url)
grant = post(server, "locks/counter/acquire", {"lease_ms": 2000})
session = client.start_session()
statement = fence_statement(server, grant["fence"], session)
# The driver's second attempt has only the old statement to go by.
stalls = [lambda: main(server, url)]

def spoil(session):
    client[statement["database"]].command(statement["command"], session=session)
    client.shop.counters.update_one({}, {"$set": {"count": -1}}, session=session)
    stalls.pop()()

try:
    session.with_transaction(spoil)
except OperationFailure as refusal:
    print(refusal.code == statement["refusal_code"], client.shop.counters.find_one()["count"])
"#;

fn fence_pymongos_transactions() {
    let mongod = Mongod::replica_set();
    let shell = Shell::on(&mongod.url());
    let api = Api::start(&shell, "");
    shell.write("stalling.py", STALLING);
    let output = shell.run(&format!(
        "CATALOG_TOKEN=catalog no_proxy='*' PYTHONPATH={EXAMPLES} pymongo-python -B stalling.py {} '{}'",
        api.url,
        mongod.url()
    ));
    assert_eq!(output, "True 2\n");
}

fn fuzz() {
    let shell = Shell::embedded();
    let api = Api::with(&shell, "LOCKSTEAD_ADMIN_TOKEN=operator", "--max-wait 5ms");
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,\
        response_headers_conformance,response_schema_conformance,ignored_auth";
    // Random names would each find an empty service, and after a demotion every write is refused.
    shell.write("schemathesis.toml", "[parameters]\n\"path.service\" = \"fuzz\"\n");
    shell.run(&format!(
        "schemathesis run {}/openapi.json --header 'Authorization: Bearer operator' --seed 1 --max-examples 15 \
         --checks {checks} --exclude-path /operator/journal/demote --phases examples,coverage,fuzzing \
         --suppress-health-check all --generation-database none --request-timeout 60 2>&1",
        api.url
    ));
    let metrics = api.call("", "GET /metrics", json!(null)).text;
    for route in
        ["documents/{key}\",status=\"204\"", "acquire\",status=\"200\"", "runs\",status=\"200\""]
    {
        assert!(metrics.contains(route), "it never got as far as {route}: {metrics}");
    }
}

fn submit_the_sidecar() {
    let server = KubeApiServer::start();
    let yaml = std::fs::read_to_string(format!("{EXAMPLES}/sidecar.yaml")).unwrap();
    let (map, deployment) = yaml.split_once("---\n").unwrap();
    block_on(async {
        let namespace = server.namespace(kube_apiserver::VERBS).await;
        let deployments = format!("/apis/apps/v1/namespaces/{namespace}/deployments");
        server.create(&format!("/api/v1/namespaces/{namespace}/configmaps"), map).await.unwrap();
        let mistyped =
            server.create(&deployments, &deployment.replace("restartPolicy", "restart")).await;
        assert!(mistyped.unwrap_err().contains("unknown field"));
        server.create(&deployments, deployment).await.unwrap();
    });
    let manifest = map.split_once("|\n").unwrap().1;
    manifest.parse::<lockstead::schema::Manifest>().unwrap();
}
