//! What users with few roles can do, and what they are told when they cannot.

use lockstead::{
    ErrorKind::{Denied, NotFound},
    Store, json,
    query::Parameters,
};
use lockstead_core::seam::{Admin, Password};
use lockstead_testkit::{
    conformance::{assert_fails, body},
    couchbase_sim::{ADMINISTRATOR, Version},
    named_async,
};

use super::{Cases, Site, apply, shop};

pub const CASES: Cases = named_async![
    an_applications_ordinary_roles_are_enough_for_documents_and_locks,
    a_denial_names_the_user_the_bucket_and_the_role,
    a_scope_that_a_user_cannot_list_does_not_look_missing,
    a_missing_index_is_recognised_on_each_version,
    a_confined_user_is_sent_to_the_server_for_a_public_view,
];

const ITEMS: &str = "collections.items = { public = ['a'] }";

async fn an_applications_ordinary_roles_are_enough_for_documents_and_locks(site: &Site) {
    apply(&site.declaring(ITEMS).await).await.unwrap();
    site.0.add_user(
        "app",
        "secret",
        &["data_reader[shop]", "data_writer[shop]", "query_select[shop]"],
    );
    let service = site.service_as("app:secret").await;
    let items = service.collection("items").unwrap();
    items.insert("k", json!({"a": 1})).await.unwrap();
    assert_eq!(body(&items, "k").await, Some(json!({"a": 1})));
    let selection = service.query("SELECT RAW a FROM items", &Parameters::new()).unwrap();
    assert_eq!(selection.all().await.unwrap(), [json!(1)]);
    service.lock("l").acquire().await.unwrap().release().await.unwrap();
}

async fn a_denial_names_the_user_the_bucket_and_the_role(site: &Site) {
    let owner = site.declaring(ITEMS).await;
    owner.collection("items").unwrap().insert("k", json!({})).await.unwrap();
    site.0.add_user("app", "secret", &["data_reader[shop]"]);
    site.0.add_user("reader", "secret", &["data_reader[shop]", "query_select[shop]"]);
    let service = site.service_as("app:secret").await;
    let items = service.collection("items").unwrap();
    let query = service.query("SELECT a FROM items", &Parameters::new()).unwrap();
    for (error, user, role) in [
        (items.upsert("k", json!({})).await.unwrap_err(), "`app`", "data_writer"),
        (query.all().await.unwrap_err(), "`app`", "query_select"),
        (
            site.declaring_as("reader:secret", ITEMS).await.plan().await.unwrap_err(),
            "`reader`",
            "query_manage_index",
        ),
    ] {
        let message = error.to_string();
        assert_eq!(error.kind(), Denied, "{message}");
        assert!([user, "shop", role].iter().all(|part| message.contains(part)), "{message}");
    }
}

async fn a_missing_index_is_recognised_on_each_version(site: &Site) {
    apply(&site.declaring(ITEMS).await).await.unwrap();
    site.backend().await.grant_user(&shop(), &Password::new("secret")).await.unwrap();
    site.query("DROP INDEX `#primary` ON `shop`.`_default`.`items`").await;
    let is_refused = async |version, login| {
        site.0.inject(|faults| faults.version = version);
        let service = site.service_as(login).await;
        let query = service.query("SELECT a FROM items", &Parameters::new()).unwrap();
        assert_fails(query.all().await, NotFound, "`lockstead apply` builds its primary index");
    };
    is_refused(Version::V7_6, "shop:secret").await;
    is_refused(Version::V7_2, ADMINISTRATOR).await;
    site.query(r#"CREATE PRIMARY INDEX ON `shop`.`_default`.`items` WITH {"defer_build":true}"#)
        .await;
    is_refused(Version::V7_2, ADMINISTRATOR).await;
}

async fn a_confined_user_is_sent_to_the_server_for_a_public_view(site: &Site) {
    apply(&site.declaring(ITEMS).await).await.unwrap();
    site.0.create_keyspace("other", "_default", "_default");
    site.0.add_user("other", "secret", &["data_reader[other]"]);
    let store = Store::open(&site.0.url_as("other:secret")).await.unwrap();
    let view = store.service("shop").unwrap().public_view();
    assert_fails(view.get("items", "k").await, Denied, "`lockstead serve`");
}

async fn a_scope_that_a_user_cannot_list_does_not_look_missing(site: &Site) {
    let table = format!("scope = 'stock'\n{ITEMS}");
    let owner = site.declaring(&table).await;
    owner.collection("items").unwrap().insert("k", json!({})).await.unwrap();
    let reading = ["data_reader[shop:stock]", "query_select[shop:stock]"];
    for other in ["data_reader[shop:_default]", "query_manage_index[shop:_default]"] {
        site.0.add_user("app", "secret", &[reading[0], reading[1], other]);
        let service = site.declaring_as("app:secret", &table).await;
        assert_eq!(body(&service.collection("items").unwrap(), "k").await, Some(json!({})));
        assert_fails(service.status().await, Denied, "query_manage_index on the scope `stock`");
    }
}
