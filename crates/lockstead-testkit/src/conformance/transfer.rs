//! Import and export.

use std::io::Cursor;

use lockstead::{
    Collection, ErrorKind, json,
    transfer::{ImportFailure, ImportOptions, Imported, OnConflict},
};

use super::{Cases, body, export, import, refuses_unique_index};
use crate::{
    faults::{Call, Fault},
    named_async,
    world::World,
};

pub(super) const CASES: Cases = named_async![
    every_key_and_bson_type_survives_export_and_import,
    generated_keys_keep_equal_documents_apart_whatever_the_layout,
    a_broken_file_stores_its_good_start_and_a_rerun_finishes,
    a_rerun_finishes_after_a_lost_reply,
    a_taken_key_fails_or_is_skipped_or_replaced,
    a_field_can_be_the_key,
    a_unique_index_stops_an_import_at_the_offending_line,
];

fn counts(stored: u64, unchanged: u64, skipped: u64) -> Imported {
    Imported { stored, unchanged, skipped }
}

async fn import_with(
    collection: &Collection,
    text: &str,
    key: Option<&str>,
    on_conflict: OnConflict,
) -> Result<Imported, ImportFailure> {
    let options = ImportOptions { key: key.map(|key| key.parse().unwrap()), on_conflict };
    collection.import(Cursor::new(text.to_owned()), options, |_| {}).await
}

async fn every_key_and_bson_type_survives_export_and_import(world: &World) {
    let lines = [
        r#"{"_id":null,"never":{"$date":{"$numberLong":"9223372036854775807"}},"soon":{"$date":{"$numberLong":"253402300800000"}}}"#,
        r#"{"_id":1.5,"z":1,"a":1.0,"long":{"$numberLong":"1"},"big":9007199254740993,"zero":-0.0,"tiny":5e-324}"#,
        r#"{"_id":{"$numberLong":"2"},"d":{"$numberDecimal":"1.10"},"nan":{"$numberDouble":"NaN"},"inf":{"$numberDouble":"-Infinity"}}"#,
        r#"{"_id":"text","$schema":"s","a.b":[[],{},null,{"$ref":"c","$id":1}],"":"é\u0000\n"}"#,
        r#"{"_id":{"b":1,"a":"x"},"r":{"$regularExpression":{"pattern":"^a","options":"i"}},"t":{"$timestamp":{"t":1,"i":2}}}"#,
        r#"{"_id":{"$binary":{"base64":"AAECAwQFBgcICQoLDA0ODw==","subType":"04"}},"min":{"$minKey":1},"js":{"$code":"x"}}"#,
        r#"{"_id":{"$oid":"507d95d5719dbef170f15bf9"},"old":{"$date":{"$numberLong":"-1"}}}"#,
        r#"{"_id":{"$date":"2020-02-29T12:00:00.123Z"}}"#,
    ];
    let client = world.client().await;
    for (name, on_conflict) in [("inserted", OnConflict::Fail), ("replaced", OnConflict::Replace)] {
        let collection = client.collection(name);
        let reversed = lines.iter().rev().copied().collect::<String>();
        assert_eq!(
            import_with(&collection, &reversed, None, on_conflict).await.unwrap(),
            counts(8, 0, 0)
        );
        assert_eq!(export(&collection).await, lines);
        assert_eq!(import(&collection, reversed).await.unwrap(), counts(0, 8, 0));
    }
}

async fn generated_keys_keep_equal_documents_apart_whatever_the_layout(world: &World) {
    let items = world.client().await.collection("items");
    assert_eq!(import(&items, "{\"a\":1}\n{\"a\":1}\n").await.unwrap(), counts(2, 0, 0));
    assert_eq!(
        import(&items, "[\r\n  {\"a\": {\"$numberInt\": \"1\"}},\r\n  {\"a\": 1}\r\n]")
            .await
            .unwrap(),
        counts(0, 2, 0)
    );
    assert_eq!(import(&items, "{\"another\": \"file\"}").await.unwrap(), counts(1, 0, 0));
}

fn numbered(count: usize) -> Vec<String> {
    (1..=count).map(|n| format!(r#"{{"n":{n}}}"#)).collect()
}

async fn a_broken_file_stores_its_good_start_and_a_rerun_finishes(world: &World) {
    let items = world.client().await.collection("items");
    let mut broken = numbered(2500);
    broken[2300] = r#"{"n":oops}"#.into();
    let failure = import(&items, broken.join("\n")).await.unwrap_err().to_string();
    assert!(
        failure.starts_with("line 2301, column 6")
            && failure.contains("first 2300 documents are in the store, and none after"),
        "{failure}"
    );
    assert_eq!(export(&items).await.len(), 2300);

    assert_eq!(import(&items, numbered(2500).join("\n")).await.unwrap(), counts(200, 2300, 0));
    assert_eq!(export(&items).await.len(), 2500);
}

async fn a_rerun_finishes_after_a_lost_reply(world: &World) {
    let client = world.client().await;
    let items = client.collection("items");
    let file = numbered(10_100).join("\n");
    client.faults.once(|call| *call == Call::WriteDocuments, Fault::LoseReply);
    let failure = import(&items, &file).await.unwrap_err();
    assert_eq!(
        (failure.error.kind(), failure.imported.total(), failure.in_doubt),
        (ErrorKind::OutcomeUnknown, 0, 10_000)
    );
    // A store may end a load early when it is slow, so any of those in doubt may have landed.
    let landed = export(&items).await.len() as u64;
    assert!((1..=10_000).contains(&landed), "{landed}");
    assert_eq!(import(&items, &file).await.unwrap(), counts(10_100 - landed, landed, 0));
}

async fn a_taken_key_fails_or_is_skipped_or_replaced(world: &World) {
    let items = world.client().await.collection("items");
    import(&items, r#"{"_id":"same"}"#).await.unwrap();
    let file = [
        "{\"_id\":\"a\",\"v\":1}",
        "{\"_id\":\"same\"}",
        "{\"_id\":\"b\"}",
        "{\"_id\":\"a\",\"v\":2}",
        "{\"_id\":\"c\"}",
    ]
    .join("\n");

    let failure = import(&items, &file).await.unwrap_err();
    assert!(failure.to_string().starts_with(r#"line 4: the key "a" is taken"#), "{failure}");
    assert_eq!((failure.imported, export(&items).await.len()), (counts(2, 1, 0), 3));

    assert_eq!(import_with(&items, &file, None, OnConflict::Skip).await.unwrap(), counts(1, 3, 1));
    assert_eq!(body(&items, "a").await, Some(json!({"v": 1})));
    assert_eq!(
        import_with(&items, &file, None, OnConflict::Replace).await.unwrap(),
        counts(5, 0, 0)
    );
    assert_eq!(body(&items, "a").await, Some(json!({"v": 2})));
}

async fn a_field_can_be_the_key(world: &World) {
    let items = world.client().await.collection("items");
    let failure = import_with(&items, "{\"sku\":\"x\"}\n\n{}", Some("sku"), OnConflict::Fail)
        .await
        .unwrap_err();
    assert!(failure.to_string().starts_with("line 3: the document has no `sku`"), "{failure}");
    assert_eq!(export(&items).await, [r#"{"_id":"x","sku":"x"}"#]);
}

async fn a_unique_index_stops_an_import_at_the_offending_line(world: &World) {
    let manifest = "services.shop.collections.items.indexes = [{ name = 'sku', fields = ['sku'], unique = true }]";
    let client = world.declaring(manifest).await;
    if refuses_unique_index(world, &client.service).await {
        return;
    }
    let items = client.collection("items");
    for on_conflict in [OnConflict::Fail, OnConflict::Skip, OnConflict::Replace] {
        let failure = import_with(
            &items,
            "{\"sku\":1}\n{\"sku\":2}\n{\"sku\":1}\n{\"sku\":3}",
            None,
            on_conflict,
        )
        .await
        .unwrap_err();
        assert!(failure.to_string().starts_with("line 3: the unique index `sku`"), "{failure}");
        assert_eq!((failure.imported.total(), export(&items).await.len()), (2, 2));
    }
}
