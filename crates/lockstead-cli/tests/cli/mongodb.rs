//! MongoDB as people deploy it: their databases, their users, and their URLs.

use bson::doc;
use lockstead_testkit::{mongod::Mongod, named};

use crate::shell::Shell;

pub const CASES: &[(&str, fn())] = named![
    init_status_and_copy_name_all_that_they_leave_out,
    init_gives_back_our_own_declarations,
    an_environment_is_dropped_with_read_write_alone,
    a_user_who_may_read_one_collection_reads_it,
    urls_of_other_tools_connect,
    a_certificates_name_is_checked_and_the_option_is_named,
];

fn init_status_and_copy_name_all_that_they_leave_out() {
    let mongod = Mongod::replica_set();
    let indexes = vec![
        doc! { "name": "ttl", "key": { "at": 1 }, "expireAfterSeconds": 60 },
        doc! { "name": "words", "key": { "bio": "text" } },
    ];
    for (database, command) in [
        ("café", doc! { "insert": "c", "documents": [{}] }),
        ("names", doc! { "insert": "order items", "documents": [{}] }),
        ("names", doc! { "insert": "año", "documents": [{}] }),
        ("kinds", doc! { "createIndexes": "users", "indexes": indexes }),
        ("kinds", doc! { "create": "log", "capped": true, "size": 4096 }),
        ("kinds", doc! { "create": "checked", "validator": { "n": 1 } }),
        ("kinds", doc! { "create": "readings", "timeseries": { "timeField": "at" } }),
        ("kinds", doc! { "create": "warnings", "viewOn": "log" }),
        ("kinds", doc! { "insert": "log", "documents": [{ "_id": "k" }] }),
    ] {
        mongod.command(database, command).unwrap();
    }
    let shell = Shell::on(&mongod.url());
    // An environment's database is not another program's.
    shell.run("lockstead put kinds/users k {}");

    let status = shell.run("lockstead --env main status");
    let copy = shell.fails("lockstead --env main copy --to copy.db", 1, "was not copied");
    let init = shell.fails("lockstead --env main init --from $LOCKSTEAD_STORE", 0, "left out");
    for said in [status, copy, init, shell.run("cat lockstead.toml")] {
        let named = ["café", "order items", "año", "expire", "words", "capped", "validator"];
        for phrase in named.into_iter().chain(["time-series", "a view"]) {
            assert!(said.contains(phrase), "{phrase}: {said}");
        }
        assert!(!said.contains('~'), "{said}");
    }
    shell.run("lockstead --env main --store copy.db get kinds/log k");
    assert!(shell.run("lockstead --env main plan 2>/dev/null").starts_with("Nothing to do"));
}

fn init_gives_back_our_own_declarations() {
    let mongod = Mongod::replica_set();
    let shell = Shell::on(&mongod.url());
    let manifest = r#"[services.pub.collections.beers]
public = ["name"]
lockable = true
indexes = [
  { name = "by_tag", fields = ["style", "tags[]"] },
  { name = "by_age", fields = ["kids[].age"] },
  { name = "by_hop", fields = ["recipe.hops[]"] },
  { name = "by_sku", fields = ["sku"], unique = true },
]
"#;
    shell.write("lockstead.toml", manifest);
    shell.run("lockstead apply");
    let drafted = "rm -f new.toml; lockstead --manifest new.toml init --from $LOCKSTEAD_STORE >/dev/null; cat new.toml";
    assert_eq!(shell.run(drafted), manifest);

    // Pruning makes the ledger forget what is ready.
    shell.write(
        "more.toml",
        manifest.replace("indexes = [", "indexes = [{ name = 'n', fields = ['n'] },"),
    );
    shell.run("lockstead --manifest more.toml apply; lockstead apply --prune --yes");
    assert_eq!(shell.run(drafted), manifest);

    shell.run("rm lockstead.toml; lockstead copy --to copy.db");
    assert!(shell.run("lockstead --store copy.db status").contains("(style, tags[])"));
}

fn an_environment_is_dropped_with_read_write_alone() {
    let mongod = Mongod::with_root_password("root");
    let shell = Shell::on(&format!("mongodb://root:root@{}", mongod.address()));
    shell.write(
        "lockstead.toml",
        "[services.pub]\npassword_env = 'P'\ncollections = { a = {}, b = {} }",
    );
    shell.run("export P=own; lockstead --env main apply; lockstead --env x apply");
    let own = format!("export LOCKSTEAD_STORE=mongodb://pub:own@{}/pub", mongod.address());
    shell.run(&format!("{own}; rm lockstead.toml; lockstead --env x put pub/a k {{}}"));
    assert!(shell.run(&format!("{own}; lockstead env list")).contains('x'));
    shell.run(&format!("{own}; unset LOCKSTEAD_ENV; lockstead env drop pub x"));
    assert_eq!(shell.run("lockstead --env x status"), "Nothing is declared or stored.\n");
}

fn a_user_who_may_read_one_collection_reads_it() {
    let mongod = Mongod::with_root_password("root");
    let privilege = doc! { "resource": { "db": "s", "collection": "c" }, "actions": ["find"] };
    for command in [
        doc! { "insert": "c", "documents": [{ "_id": "k", "n": 7 }] },
        doc! { "createRole": "one", "privileges": [privilege], "roles": [] },
        doc! { "createUser": "u", "pwd": "p", "roles": ["one"] },
    ] {
        mongod.command_as("root:root@", "s", command).unwrap();
    }
    let shell = Shell::on(&format!("mongodb://u:p@{}/s", mongod.address()));
    assert!(shell.run("lockstead --env main get s/c k").contains('7'));
    shell.fails("lockstead --env main get s/other k", 1, "not authorized");
}

fn urls_of_other_tools_connect() {
    let mongod = Mongod::with_root_password("root");
    let shell =
        |options: &str| Shell::on(&format!("mongodb://root:root@{}/?{options}", mongod.address()));
    for options in [
        "socketTimeoutMS=30000&timeoutMS=5000&authMechanism=DEFAULT&uuidRepresentation=standard",
        "appName=@acct@&3t.uriVersion=3&compressors=zlib",
        "compressors=zstd&retryWrites=false&w=0",
        "compressors=snappy",
        &format!("appName=a{}", "%C3%A9".repeat(62)),
    ] {
        shell(options).run("lockstead put s/c k {}; lockstead get s/c k");
    }
    // Only Atlas takes this login. The key is in the URL, so the driver asks nobody for one.
    let iam = shell("authMechanism=MONGODB-AWS&authSource=%24external");
    iam.fails("AWS_EC2_METADATA_DISABLED=true lockstead get s/c k", 1, "the login was refused");
}

fn a_certificates_name_is_checked_and_the_option_is_named() {
    let shell = Shell::embedded();
    let issued = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    shell.write("ca.pem", issued.cert.pem());
    shell.write("server.pem", issued.cert.pem() + &issued.signing_key.serialize_pem());
    let mongod = Mongod::with_tls(&shell.path().join("server.pem"), &shell.path().join("ca.pem"));
    let status = |address: &str| {
        let options = "tls=true&tlsCAFile=ca.pem&tlsAllowInvalidHostnames=true";
        format!("lockstead --store 'mongodb://{address}/?{options}' status")
    };
    shell.fails(&status(&mongod.address()), 1, "`tlsAllowInvalidHostnames` cannot be honoured");
    // This server is in no replica set, which only a client that has connected can know.
    shell.fails(&status(&mongod.address().replace("127.0.0.1", "localhost")), 1, "--replSet");
}
