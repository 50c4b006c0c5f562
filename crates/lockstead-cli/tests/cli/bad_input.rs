//! Mistakes get one clear message, which never has a password in it. And the demo.

use std::fs;

use bson::doc;
use lockstead_testkit::{mongod::Mongod, named, server::free_port};

use crate::{Cases, shell::Shell};

pub const CASES: Cases = named![
    the_demo_shows_a_quota_kept_and_a_late_write_refused,
    no_mistake_in_a_url_shows_the_password_or_creates_a_file,
    mistakes_in_files_and_arguments_name_the_place,
    a_reader_that_stops_early_is_no_error,
    a_closed_output_neither_cuts_work_short_nor_hides_a_failure,
    odd_arguments_mean_what_they_say,
];

pub const MONGODB_CASES: &[(&str, fn())] = named![
    a_standalone_server_is_refused_with_the_remedy,
    a_wrong_or_missing_login_is_named_and_a_right_one_works,
    a_ttl_index_on_the_records_is_reported,
    a_services_user_is_created_last_and_confined,
];

fn the_demo_shows_a_quota_kept_and_a_late_write_refused(shell: &Shell) {
    let story = shell.run("lockstead demo");
    for phrase in [
        "index used: by_team",
        "Under a lock, the team ends up with 3",
        "the store refused the fence",
        "the team has 3 of 3",
    ] {
        assert!(story.contains(phrase), "{story}");
    }
    assert_eq!(shell.run("ls"), "");
}

fn no_mistake_in_a_url_shows_the_password_or_creates_a_file(shell: &Shell) {
    let closed = format!("127.0.0.1:{}", free_port());
    for (url, phrase) in [
        (format!("mongodb://u:hunter2@{closed}"), "Connection refused"),
        (format!("mongodb://u:12/hunter2@{closed}"), "percent-encode"),
        (format!("mongodb://u:a@hunter2@{closed}"), "percent-encode"),
        (format!("mongodb://u:hunter2%zz@{closed}"), "not valid"),
        (format!("mongodb://u:hunter2@{closed}/?nonsense=1"), "not valid"),
        (format!("mongodb://{closed}/?tlsCertificateKeyFilePasword=hunter2"), "not valid"),
        ("mongodb://u:hunter2".to_owned(), "not valid"),
        (format!("mongo://u:hunter2@{closed}"), "not one that Lockstead knows"),
        (format!("u:hunter2@{closed}"), "not one that Lockstead knows"),
    ] {
        let message = shell.fails(&format!("lockstead --store '{url}' put s/c k {{}}"), 1, phrase);
        assert!(!message.contains("hunter2") && message.lines().count() == 1, "{message}");
    }
    for misplaced in [
        "mongodb://u:hunter2@h status",
        "status mongodb://u:hunter2@h",
        "export mongodb://u:hunter2@h",
        "query mongodb://u:hunter2@h x",
        "import s/c mongodb://u:hunter2@h",
        "--manifest=mongodb://u:hunter2@h plan",
    ] {
        assert!(!shell.fails(&format!("lockstead {misplaced}"), 2, "--store").contains("hunter2"));
    }
    assert!(
        !shell.run("LOCKSTEAD_STORE=mongodb://u:hunter2@h lockstead --help").contains("hunter2")
    );
    assert_eq!(shell.run("ls"), "");
}

fn mistakes_in_files_and_arguments_name_the_place(shell: &Shell) {
    shell.write("typo.toml", "\u{feff}[services.pub.collections.beers]\r\nindexs = []\r\n");
    shell.write("good.toml", "[services.pub.collections.beers]");
    shell.write("broken.json", "{}\n{\"a\": tru}\n{}");
    for (arguments, code, phrase) in [
        (
            "--manifest typo.toml plan",
            1,
            "typo.toml: line 2: unknown key `indexs`; did you mean `indexes`?",
        ),
        ("--manifest gone.toml status", 1, "gone.toml: no such manifest"),
        ("--manifest good.toml put pub/beer k {}", 1, "did you mean `beers`?"),
        ("apply", 1, "there is no manifest"),
        ("--store broken.json put s/c k {}", 1, "broken.json is not a Lockstead store"),
        ("import s/c gone.json", 1, "gone.json: No such file"),
        ("import s/c broken.json", 1, "broken.json: line 2, column 10: broken JSON"),
        ("import s/c broken.json", 1, "The first document is in the store, and none after it."),
        ("export s/d", 1, "did you mean `c`?"),
        ("put s/c k '{a}'", 1, "not valid JSON"),
        ("put s/c k {} --fence ''", 2, "not a fence"),
        ("get beers k", 2, "as in pub/beers"),
        ("query s 'SELECT a FROM c JOIN d'", 1, "column 17: a query reads one collection"),
        ("--json query s SELEC", 1, r#""kind":"Invalid""#),
        ("lock run s/l --ttl 1ms -- true", 1, "too short to renew"),
        ("lock run s/l -- ./nothing", 127, "cannot run ./nothing"),
        ("lock break s/l", 1, "has no holder"),
    ] {
        shell.fails(&format!("lockstead {arguments}"), code, phrase);
    }
    assert_eq!(
        fs::read_to_string(shell.path().join("broken.json")).unwrap(),
        "{}\n{\"a\": tru}\n{}"
    );
}

fn a_closed_output_neither_cuts_work_short_nor_hides_a_failure(shell: &Shell) {
    shell.run("lockstead put a/c k {}; lockstead put b/c k {}");
    // Descriptor 4 is a pipe whose only reader has gone.
    shell.run("mkfifo pipe; exec 3<>pipe 4>pipe 3<&-; lockstead copy --to other.db >&4");
    shell.run("lockstead --store other.db get b/c k");
}

fn odd_arguments_mean_what_they_say(shell: &Shell) {
    shell.run(r#"lockstead put s/c k '{"n": 1}'; lockstead put s/c '"k"' '{"n": 2}'"#);
    assert!(shell.run("lockstead get s/c k").contains(r#""n":1"#));
    let wide = format!(
        "lockstead query s --explain 'SELECT n FROM c WHERE LOWER(t) = \"{}\"'",
        "x".repeat(70_000)
    );
    assert!(shell.run(&wide).len() > 70_000);
    assert_eq!(
        shell.run("lockstead --env branch lock run s/l -- printenv LOCKSTEAD_ENV").trim(),
        "branch"
    );
}

fn a_reader_that_stops_early_is_no_error(shell: &Shell) {
    shell.write("many", format!("{{\"text\": \"{}\"}}", "x".repeat(1000)).repeat(1000));
    assert_eq!(
        shell.run("lockstead import s/c many >/dev/null; lockstead export s/c | head -c 7"),
        "{\"_id\":"
    );
}

fn a_standalone_server_is_refused_with_the_remedy() {
    let mongod = Mongod::standalone();
    Shell::on(&mongod.url()).fails("lockstead put s/c k {}", 1, "start it with `--replSet rs0`");
}

fn a_wrong_or_missing_login_is_named_and_a_right_one_works() {
    let mongod = Mongod::with_root_password("s3cr/t");
    let shell = |login: &str| Shell::on(&format!("mongodb://{login}{}", mongod.address()));
    assert!(
        !shell("root:hunter2@")
            .fails("lockstead status", 1, "the login was refused")
            .contains("hunter2")
    );
    for command in ["put s/c k {}", "lock run s/l -- true", "status"] {
        shell("").fails(&format!("lockstead {command}"), 1, "put a user with `readWrite`");
    }
    shell("root:s3cr%2Ft@")
        .run("lockstead lock run s/l -- sh -c 'lockstead put s/c k {} --fence $LOCKSTEAD_FENCE'");
}

fn a_ttl_index_on_the_records_is_reported() {
    let mongod = Mongod::replica_set();
    let index = doc! { "name": "sweeper", "key": { "version": 1 }, "expireAfterSeconds": 0 };
    mongod.command("s", doc! { "createIndexes": "_lockstead", "indexes": [index] }).unwrap();
    Shell::on(&mongod.url()).fails(
        "lockstead --env main status",
        0,
        "s._lockstead has the TTL index \"sweeper\"",
    );
}

fn a_services_user_is_created_last_and_confined() {
    let mongod = Mongod::with_root_password("root");
    super::users::confines(
        |login| {
            format!(
                "mongodb://{login}@{}/{}",
                mongod.address(),
                if login.starts_with("pub:") { "pub" } else { "" }
            )
        },
        "root:root",
    );
}
