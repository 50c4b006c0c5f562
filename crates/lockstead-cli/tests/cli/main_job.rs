//! Declare, load, query, and write under a lock. Every store must print exactly this.

use lockstead::json;
use lockstead_testkit::named;

use crate::{Cases, shell::Shell};

pub const CASES: Cases = named![
    statements_change_documents_and_say_how_many,
    the_main_job,
    documents_are_found_by_the_key_as_typed,
    processes_take_turns_at_a_counter,
    another_service_sees_only_public_fields,
    reading_creates_nothing,
];

const MANIFEST: &str = r#"[services.pub.collections.beers]
public = ["name"]
indexes = [{ name = "by_style", fields = ["style", "abv"] }]"#;

const BEERS: &str = r#"[
  {"name": "Night", "style": "Porter", "abv": 7.5},
  {"name": "Dusk", "style": "Porter", "abv": 7.5},
  {"name": "Noon", "style": "Lager", "abv": 9},
  {"name": "Dawn", "style": "Porter", "abv": 6},
  {"name": "Eve", "style": "Porter", "abv": 7}
]"#;

pub const PORTERS: &str = r#"lockstead query pub 'SELECT abv, name FROM beers WHERE style = "Porter" AND abv > 6 ORDER BY abv, name'"#;

fn the_main_job(shell: &Shell) {
    shell.write("lockstead.toml", MANIFEST);
    shell.write("beers.json", BEERS);
    // A lock needs no declaration. It also creates the namespace, which only some stores plan.
    shell.run("lockstead lock run pub/menu -- true");
    let transcript = shell.run(&format!(
        r#"lockstead plan; lockstead apply; lockstead apply; lockstead plan; lockstead status | grep -v -e Budget -e Role
        lockstead import pub/beers beers.json; lockstead import pub/beers - < beers.json
        {PORTERS}; {PORTERS} --explain | grep -v native:
        lockstead lock run pub/menu -- sh -c 'lockstead put pub/beers new {{}} --fence $LOCKSTEAD_FENCE; echo $LOCKSTEAD_FENCE > fence'
        lockstead export pub/beers | sed -n '1p;$p'"#
    ));
    let expected = r#"+ pub/beers  collection
+ pub/beers  index by_style (style, abv)
+ pub/beers  public view (name)
3 changes for `lockstead apply`.
created pub/beers  collection
created pub/beers  index by_style (style, abv)
created pub/beers  public view (name)
Ready.
Ready.
Nothing to do: the store has all that the manifest declares.
pub/beers  collection                   ready
pub/beers  index by_style (style, abv)  ready
pub/beers  public view (name)           ready
Imported 5 documents into pub/beers.
Imported 0 documents into pub/beers; 5 already there.
{"abv":7,"name":"Eve"}
{"abv":7.5,"name":"Dusk"}
{"abv":7.5,"name":"Night"}
index:      by_style (style, abv)
evaluator:  ORDER BY abv, name
Stored "new" in pub/beers.
{"_id":"0000000001-5b40f7fb12686b6c","name":"Night","style":"Porter","abv":7.5}
{"_id":"new"}
"#;
    assert_eq!(transcript, expected);
    shell.fails(
        "lockstead put pub/beers late {} --fence $(cat fence)",
        76,
        "the store refused the fence",
    );
    shell.fails("lockstead get pub/beers late", 1, r#"pub/beers has no document "late""#);
    assert_eq!(
        shell.rows("lockstead status --json")[0][0],
        json!({"service": "pub", "kind": "collection", "collection": "beers", "state": "ready"})
    );
}

fn documents_are_found_by_the_key_as_typed(shell: &Shell) {
    let id = "507d95d5719dbef170f15bf9";
    shell.write("in", format!(r#"{{"_id": {{"$oid": "{id}"}}}} {{"_id": -7}} {{"_id": 8}} {{"_id": "8", "text": true}}"#));
    shell.run("lockstead import s/c in");
    let found = shell.rows(&format!(r#"lockstead get s/c {id}; lockstead get s/c -7; lockstead get s/c 8; lockstead get s/c '{{"$numberInt": "8"}}'"#));
    assert_eq!(
        found,
        [
            json!({"_id": {"$oid": id}}),
            json!({"_id": -7}),
            json!({"_id": "8", "text": true}),
            json!({"_id": 8})
        ]
    );

    shell.run(&format!(r#"lockstead put s/c {id} '{{"n": 1}}'; lockstead put s/c 9 {{}}; lockstead delete s/c -7; lockstead delete s/c 8"#));
    assert_eq!(
        shell.rows("lockstead export s/c"),
        [json!({"_id": 8}), json!({"_id": "9"}), json!({"_id": {"$oid": id}, "n": 1})]
    );
    assert_eq!(
        shell.rows(
            "lockstead query s 'SELECT n FROM c WHERE n = $1 OR n = $x' --param 1=1 --param x=text"
        ),
        [json!({"n": 1})]
    );
    shell.fails("lockstead delete s/c -7", 1, "no document");
}

fn processes_take_turns_at_a_counter(shell: &Shell) {
    let increment = r#"n=$(lockstead get s/c n 2>/dev/null | tr -dc 0-9); lockstead put s/c n "{\"n\": $((${n:-0} + 1))}" --fence "$LOCKSTEAD_FENCE""#;
    shell.write("increment", increment);
    // They also race to create the store itself.
    shell.run("for process in 1 2 3 4 5 6; do (for round in 1 2; do lockstead lock run s/l -- sh increment; done) & done; wait");
    assert_eq!(shell.rows("lockstead get s/c n"), [json!({"_id": "n", "n": 12})]);
}

fn another_service_sees_only_public_fields(shell: &Shell) {
    shell.write("owner.toml", MANIFEST);
    shell.run(r#"lockstead --manifest owner.toml put pub/beers a '{"name": "Night", "abv": 7.5}'"#);
    let seen = shell.rows(
        "lockstead query pub 'SELECT * FROM beers' --as web; lockstead get pub/beers a --as web",
    );
    assert_eq!(seen, [json!({"beers": {"name": "Night"}}), json!({"_id": "a", "name": "Night"})]);
    shell.fails(
        "lockstead query pub 'SELECT name FROM beers WHERE abv > 7' --as web",
        1,
        "abv is not a public field",
    );
    assert_eq!(
        shell.rows("lockstead query pub 'SELECT abv FROM beers' --as pub"),
        [json!({"abv": 7.5})]
    );
}

fn reading_creates_nothing(shell: &Shell) {
    for read in [
        "get pub/beers k",
        "export pub/beers",
        "query pub 'SELECT * FROM beers'",
        "delete pub/beers k",
    ] {
        shell.fails(&format!("lockstead {read}"), 1, "this store has no collection `pub/beers`");
    }
    shell.write("m.toml", MANIFEST);
    let script =
        "lockstead --manifest m.toml plan >/dev/null; lockstead lock list; lockstead status; ls";
    assert_eq!(shell.run(script), "No lock is held.\nNothing is declared or stored.\nm.toml\n");
}

fn statements_change_documents_and_say_how_many(shell: &Shell) {
    shell.run(r#"lockstead put s/items a '{"n": 1}'; lockstead put s/items b '{"n": 2}'"#);
    let said = shell.run("lockstead query s 'UPDATE items SET n = $n' --param n=2");
    assert_eq!(said, "Updated 1 document; 1 more matched and needed no change.\n");
    let returning =
        "lockstead query s 'UPDATE items USE KEYS \"a\" SET n = 5 RETURNING n' 2>said; cat said";
    assert_eq!(shell.run(returning), "{\"n\":5}\nUpdated 1 document.\n");
    assert_eq!(shell.run("lockstead query s 'SELECT RAW SUM(n) FROM items'"), "7\n");

    shell.run("lockstead lock run s/backfill -- sh -c 'echo $LOCKSTEAD_FENCE > fence'");
    shell.fails(
        "lockstead query s 'DELETE FROM items' --fence $(cat fence)",
        76,
        "changing 0 documents",
    );
    shell.fails("lockstead query s 'DELETE FROM items' --as other", 1, "read-only");
    shell.fails("lockstead query s 'DELETE FROM itmes'", 1, "did you mean `items`?");
    shell.run("lockstead query s 'DELETE FROM items' --explain");
    let deleted = shell.rows("lockstead query s 'DELETE FROM items' --json");
    assert_eq!(deleted, [lockstead::json!({ "changed": 2, "matched": 2 })]);
}
