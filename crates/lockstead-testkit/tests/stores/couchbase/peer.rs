//! Couchbase's Python SDK, which shares no code with the Rust one, as a Spring Data application.

use std::process::Command;

use lockstead::{ErrorKind::Conflict, Revision, Value, json};
use lockstead_testkit::{
    conformance::{assert_fails, body, export, rows},
    couchbase_sim::ADMINISTRATOR,
    named_async,
};

use super::{Cases, Site, apply};

pub const CASES: Cases = named_async![a_spring_bucket_works_in_place_for_both_programs];

const BEERS: &str = "[services.shop.collections.beers]
source = '_default'
type = { field = '_class', value = 'com.example.Beer' }
indexes = [{ name = 'by_name', fields = ['name'] }]";

async fn python(site: &Site, action: &str) -> Vec<Value> {
    let url = site.0.url();
    let address = url.split(['@', '?']).nth(1).unwrap();
    let mut command = Command::new("couchbase-python");
    command.args(["-c", include_str!("peer.py"), &format!("couchbase://{address}")]);
    command.args(ADMINISTRATOR.split(':')).arg(action);
    let output = tokio::task::spawn_blocking(move || command.output().unwrap()).await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

async fn a_spring_bucket_works_in_place_for_both_programs(site: &Site) {
    site.create_bucket("replicaNumber=0").await;
    python(site, "write").await;
    let service = site.declaring(BEERS).await;
    let beers = service.collection("beers").unwrap();
    let theirs =
        json!({"_class": "com.example.Beer", "name": "Dusk", "brewed": 1_580_468_400_000_i64});
    assert_eq!(body(&beers, "42").await.as_ref(), Some(&theirs));

    apply(&service).await.unwrap();
    assert_eq!(
        rows(&service, "SELECT META().id FROM beers WHERE name = 'Dusk'").await,
        json!([{"id": "42"}])
    );
    let guard = service.lock("l").acquire().await.unwrap();
    let fenced =
        beers.fenced(&guard).insert("é", json!({"name": "Night", "abv": 7.0})).await.unwrap();
    let plain = beers.upsert("42", &theirs).await.unwrap();

    let ours = json!({"name": "Night", "abv": 7.0, "_class": "com.example.Beer"});
    let row = |id, Revision(cas), body| json!({"id": id, "cas": cas as u64, "body": body});
    assert_eq!(python(site, "read").await, [row("42", plain, theirs), row("é", fenced, ours)]);
    assert_fails(beers.replace("42", json!({}), plain).await, Conflict, "has changed");
    let exported = export(&beers).await;
    assert!(
        exported.len() == 2 && exported.iter().all(|line| line.ends_with(r#","edited":true}"#)),
        "{exported:?}"
    );
}
