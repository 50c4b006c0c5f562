//! Documents, queries, declarations, and who may see what.

use lockstead::{Value, json};
use lockstead_testkit::named;

use super::Api;
use crate::{Cases, shell::Shell};

pub const CASES: Cases = named![
    http_writes_are_conditional_and_numbers_exact,
    http_conditions_are_honoured_or_refused,
    http_changes_documents_by_statement_and_by_patch,
    http_services_see_only_each_others_public_fields,
    http_pages_are_bounded_by_their_rows_and_not_by_hidden_fields,
    http_declarations_reach_every_instance,
];

const NULL: Value = Value::Null;

fn http_writes_are_conditional_and_numbers_exact(shell: &Shell) {
    let api = Api::start(shell, "");
    let put = |header, body: &Value| {
        api.send(
            "catalog",
            "PUT catalog/collections/items/documents/a%2Fb",
            &[header],
            body.to_string(),
        )
    };
    let numbers =
        json!({ "_id": "a/b", "n": 9007199254740993_i64, "limits": [i64::MIN, i64::MAX] });
    put(("If-Match", "*"), &numbers).fails(412, "does not exist");
    let etag = put(("If-None-Match", "*"), &numbers).etag.unwrap();
    put(("If-None-Match", "*"), &numbers).fails(412, "already exists");
    let read = api.own("GET collections/items/documents/a%2Fb", NULL);
    assert_eq!((read.etag.clone(), read.is(200)), (Some(etag.clone()), numbers));
    let query = json!({ "statement": "SELECT n, limits FROM items WHERE n = $1 AND limits = $2", "parameters": [9007199254740993_i64, [i64::MIN, i64::MAX]] });
    assert_eq!(
        api.own("POST query", query).text,
        r#"{"rows":[{"n":9007199254740993,"limits":[-9223372036854775808,9223372036854775807]}],"cursor":null}"#
    );
    put(("If-Match", &etag), &json!({ "n": u64::MAX })).is(400);

    let newer = put(("If-Match", &etag), &json!({ "n": 0 })).etag.unwrap();
    put(("If-Match", &etag), &json!({})).fails(412, "has changed");
    let write = |op, key: i64| json!({ "op": op, "collection": "items", "key": key, "document": { "n": key } });
    let delete = |revision| json!({ "op": "delete", "collection": "items", "key": "a/b", "revision": revision });
    api.own("POST commit", json!({ "writes": [write("insert", 9), delete(&etag)] }))
        .fails(409, "has changed");
    let writes = [write("insert", 1), write("upsert", 2), write("insert", 3), delete(&newer)];
    let revisions = &api.own("POST commit", json!({ "writes": writes })).is(200)["revisions"];
    assert!(revisions[0].is_string() && revisions[3].is_null());

    let mut query = json!({ "statement": "SELECT n FROM items ORDER BY n DESC", "page_size": 2 });
    let first = api.own("POST query", query.clone()).is(200);
    query["cursor"] = first["cursor"].clone();
    assert_eq!(first["rows"], json!([{ "n": 3 }, { "n": 2 }]));
    assert_eq!(
        api.own("POST query", query).is(200),
        json!({ "rows": [{ "n": 1 }], "cursor": null })
    );
    api.own("DELETE collections/items/documents/1?json_key=true", NULL).is(204);
    api.own("DELETE collections/items/documents/2", NULL).fails(404, "no such document");
}

fn http_conditions_are_honoured_or_refused(shell: &Shell) {
    let api = Api::start(shell, "");
    let send = |method: &str, header: (&str, &str)| {
        let body = if method == "PUT" {
            json!({ "n": rand::random::<u32>() }).to_string()
        } else {
            String::new()
        };
        api.send(
            "catalog",
            &format!("{method} catalog/collections/items/documents/k"),
            &[header],
            body,
        )
    };
    send("DELETE", ("If-Match", "*")).is(412);
    send("PUT", ("If-None-Match", "*")).is(204);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..5).for_each(|_| drop(send("PUT", ("If-Match", "*")).is(204))));
        }
    });
    let etag = send("GET", ("If-Match", "*")).etag.unwrap();
    let unchanged = send("GET", ("If-None-Match", &format!("W/{etag}")));
    assert_eq!((unchanged.status, unchanged.etag), (304, Some(etag.clone())));
    send("PUT", ("If-Match", &format!("W/{etag}"))).is(204);
    send("GET", ("If-None-Match", &etag)).is(200);
    send("GET", ("If-Match", &etag)).fails(412, "ETag");
    send("PUT", ("If-Unmodified-Since", "Sat, 01 Jan 2000 00:00:00 GMT"))
        .fails(400, "cannot be conditional");

    api.own("PUT collections/items/documents/k?fence=x", json!({})).fails(400, "Lockstead-Fence");
    api.own("POST locks/l/acquire?env=feature", NULL).fails(400, "no query parameter `env`");
    api.own("GET runs/r?wait=5", NULL).fails(400, "it takes `wait_ms`");
    let grant = api.own("POST locks/l/acquire", NULL).is(200);
    api.own("POST locks/l/release", json!({ "token": grant["token"] })).is(204);
    let fence = [("Lockstead-Fence", grant["fence"].as_str().unwrap())];
    let commit = json!({ "writes": [{ "op": "delete", "collection": "items", "key": "k" }] });
    api.send("catalog", "POST catalog/commit", &fence, commit.to_string()).is(410);
    api.send("catalog", "POST catalog/runs/r/cancel", &fence, String::new()).is(400);
    api.own("PUT collections/c", json!({ "indexes": [{ "name": "i", "fields": ["total DESC"] }] }))
        .fails(400, "both directions");
}

fn http_services_see_only_each_others_public_fields(shell: &Shell) {
    let api = Api::start(shell, "");
    for key in ["a", "b"] {
        let document = json!({ "name": key, "secret": "MARKER", "owner": { "city": "Ghent", "pin": "MARKER" } });
        api.own(&format!("PUT collections/items/documents/{key}"), document).is(204);
    }
    api.own("POST locks/l/acquire", NULL).is(200);
    api.own("PUT runs/r", json!({ "tasks": [{ "id": "a", "type": "t" }] })).is(200);
    let as_shop = |request: &str, body| {
        let reply = api.call("shop", request, body);
        assert!(!reply.text.contains("MARKER") && reply.etag.is_none(), "{}", reply.text);
        reply
    };
    let select = |service, statement| {
        as_shop(&format!("POST {service}/query"), json!({ "statement": statement, "page_size": 1 }))
    };

    // The same names are its own.
    assert_eq!(
        select("shop", "SELECT COUNT(*) AS n FROM items").is(200)["rows"],
        json!([{ "n": 0 }])
    );
    assert_eq!(as_shop("GET shop/runs", NULL).is(200)["runs"], json!([]));
    as_shop("POST shop/locks/l/acquire", NULL).is(200);
    as_shop("PUT shop/runs/r", json!({ "tasks": [{ "id": "other", "type": "t" }] })).is(200);
    api.call("shop", "PUT shop/collections/items/documents/a", json!({ "own": 1 })).is(204);
    assert_eq!(
        select("shop", "SELECT * FROM items").is(200)["rows"],
        json!([{ "items": { "own": 1 } }])
    );

    let owners = select("catalog", "SELECT owner FROM items").is(200);
    assert_eq!(owners["rows"], json!([{ "owner": { "city": "Ghent" } }]));
    select("catalog", "SELECT owner.pin FROM items").fails(403, "not a public field");

    let public = as_shop("GET catalog/collections/items/documents/a", NULL).is(200);
    assert_eq!(public, json!({ "_id": "a", "name": "a", "owner": { "city": "Ghent" } }));
    let cursor = &select("catalog", "SELECT * FROM items").is(200)["cursor"];
    as_shop("POST shop/query", json!({ "statement": "SELECT * FROM items", "cursor": cursor }))
        .fails(400, "not from this query");
    for probe in
        ["WHERE secret > 'A'", "WHERE owner.pin > 'A'", "ORDER BY owner.pin", "ORDER BY owner"]
    {
        as_shop(
            "POST catalog/query",
            json!({ "statement": format!("SELECT name FROM items {probe}") }),
        )
        .fails(403, "not a public field");
    }
    as_shop("GET catalog/collections/counters/documents/a", NULL).fails(403, "no public fields");
    for request in [
        "PUT catalog/collections/items/documents/a",
        "DELETE catalog/collections/items/documents/a",
        "PUT catalog/collections/items",
        "POST catalog/commit",
        "GET catalog/locks/l",
        "POST catalog/locks/l/release",
        "GET catalog/runs/r",
        "POST catalog/tasks/claim",
        "GET undeclared/collections/items/documents/a",
        "GET /operator/alarms",
        "GET /operator/overview",
        "GET /operator/journal/snapshot",
    ] {
        as_shop(request, json!({})).is(403);
        api.call("wrong", request, json!({})).fails(401, "Bearer");
    }
    assert_eq!(
        api.call("operator", "GET catalog/collections/items/documents/a", NULL).is(200)["secret"],
        "MARKER"
    );
}

fn http_pages_are_bounded_by_their_rows_and_not_by_hidden_fields(shell: &Shell) {
    let api = Api::start(shell, "");
    let large = "x".repeat(3 << 20);
    for key in 0..7 {
        let document = json!({ "name": key, "secret": large });
        api.own(&format!("PUT collections/items/documents/{key}"), document).is(204);
    }
    let page = |query| {
        let page = api.call("shop", "POST catalog/query", query).is(200);
        (page["rows"].as_array().unwrap().len(), page["cursor"].is_string())
    };
    assert_eq!(page(json!({ "statement": "SELECT * FROM items" })), (7, false));
    let inflating = "SELECT $1 AS a, $1 AS b FROM items";
    assert_eq!(page(json!({ "statement": inflating, "parameters": [large] })), (3, true));
}

fn http_declarations_reach_every_instance(shell: &Shell) {
    let one = Api::start(shell, "");
    let two = Api::start(shell, "");
    two.own("PUT collections/beers/documents/a", json!({})).fails(400, "declares no collection");
    let declaration =
        json!({ "indexes": [{ "name": "by_abv", "fields": ["abv"] }], "public": ["abv"] });
    assert_eq!(one.own("PUT collections/beers?wait_ms=60000", declaration).is(200)["ready"], true);
    one.own("PUT collections/items", json!({ "public": ["secret"] })).fails(400, "disagree");

    let clash = json!({ "indexes": [{ "name": "by_abv", "fields": ["cost"] }] });
    one.own("PUT collections/beers", clash).fails(400, "disagree");
    for moved in ["PUT collections/beers", "PUT collections/items"] {
        one.own(moved, json!({ "source": "other" })).fails(400, "cannot change");
    }

    two.own("PUT collections/beers/documents/a", json!({ "abv": 7, "cost": 1 })).is(204);
    assert_eq!(two.get("ready?wait_ms=60000")["ready"], true);
    assert_eq!(
        two.call("shop", "GET catalog/collections/beers/documents/a", NULL).is(200),
        json!({ "_id": "a", "abv": 7 })
    );
    // Also back to a list that has been published before.
    for (public, cost) in [(json!(["abv", "cost"]), json!(1)), (json!(["abv"]), NULL)] {
        one.own("PUT collections/beers?wait_ms=60000", json!({ "public": public })).is(200);
        assert_eq!(
            two.call("shop", "GET catalog/collections/beers/documents/a", NULL).is(200)["cost"],
            cost
        );
    }
}

fn http_changes_documents_by_statement_and_by_patch(shell: &Shell) {
    let api = Api::start(shell, "");
    let path = "catalog/collections/items/documents/k";
    let etag =
        api.call("catalog", &format!("PUT {path}"), json!({ "n": 1, "old": 1 })).etag.unwrap();
    let patch = |headers: &[_]| {
        api.send("catalog", &format!("PATCH {path}"), headers, r#"{"old": null}"#.into())
    };
    assert_eq!(patch(&[("If-Match", etag.as_str())]).is(200), json!({ "_id": "k", "n": 1 }));
    patch(&[("If-Match", etag.as_str())]).fails(412, "has changed");
    api.own("PATCH collections/items/documents/gone", json!({})).fails(404, "does not exist");

    let mut update =
        json!({ "statement": "UPDATE items SET n = n + $1 RETURNING n", "parameters": [2] });
    api.own("POST query", update.clone()).fails(400, "send it to /v1/catalog/mutate");
    api.call("shop", "POST catalog/query", update.clone()).fails(403, "read-only");
    api.call("shop", "POST catalog/mutate", update.clone()).is(403);
    let reply = api.own("POST mutate", update.clone()).is(200);
    assert_eq!(reply, json!({ "changed": 1, "matched": 1, "rows": [{ "n": 3 }] }));

    let grant = api.own("POST locks/backfill/acquire", json!({ "request_id": "r" })).is(200);
    let fence = [("Lockstead-Fence", grant["fence"].as_str().unwrap())];
    update["stream"] = true.into();
    let lines = |update: &Value| -> Vec<Value> {
        let reply = api.send("catalog", "POST catalog/mutate", &fence, update.to_string());
        reply.text.lines().map(|line| line.parse().unwrap()).collect()
    };
    let streamed = lines(&update);
    assert_eq!((&streamed[0]["rows"], &streamed[1]["done"]), (&json!([{ "n": 5 }]), &json!(true)));
    shell.run("lockstead lock break catalog/backfill");
    assert_eq!(lines(&update).last().unwrap()["problem"]["status"], 410);
    update["stream"] = false.into();
    assert_eq!(lines(&update)[0]["changed"], 0);
    assert_eq!(api.get("collections/items/documents/k")["n"], 5);
}
