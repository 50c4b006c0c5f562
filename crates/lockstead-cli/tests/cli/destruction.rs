//! Commands that replace or remove, given what they were not meant for.

use lockstead_testkit::named;

use crate::{Cases, shell::Shell};

pub const CASES: Cases = named![
    a_copy_from_a_mistyped_source_fails_and_removes_nothing,
    an_option_that_would_be_ignored_is_refused,
    a_stale_store_is_backed_up_or_copied_only_if_that_is_asked_for,
    a_drafted_manifest_keeps_every_public_view,
];

fn a_copy_from_a_mistyped_source_fails_and_removes_nothing(shell: &Shell) {
    shell.write("lockstead.toml", "[services.s.collections.c]\npublic = ['a']\n[services.unused]");
    shell.write("g", r#"{"tasks": [{"id": "a", "type": "t"}]}"#);
    shell.run("lockstead put s/c k {}; lockstead workflow submit s g --id r");
    shell.run("lockstead copy --to new.db 2>said; grep -q 'no collections or runs in unused' said");
    shell.run("lockstead --store locked.db lock run s/l -- true");
    for source in ["--store typo.db", "--env mian", "--store locked.db"] {
        let to_main = if source.contains("env") { "new.db" } else { "new.db s" };
        shell.fails(
            &format!("lockstead {source} copy --replace --to {to_main}"),
            1,
            "nothing was copied",
        );
    }
    shell.run("test ! -e typo.db; export LOCKSTEAD_STORE=new.db; lockstead workflow show s/r; lockstead get s/c k --as t");

    // The view of a collection that is not being copied is not the copy's to remove.
    shell.run("rm lockstead.toml; lockstead --store other.db put s/d k {}");
    shell.run("lockstead --store other.db copy --replace --to new.db; lockstead --store new.db get s/c k --as t");
}

fn an_option_that_would_be_ignored_is_refused(shell: &Shell) {
    shell.run("lockstead put s/c old {}; lockstead backup b.db; lockstead put s/c new {}");
    for command in [
        "restore b.db --replace",
        "backup b.db",
        "replica follow b.db --rejoin",
        "env drop s other",
    ] {
        shell.fails(&format!("lockstead --env feature {command}"), 2, "would ignore --env");
        shell.fails(&format!("lockstead {command} --env feature"), 2, "would ignore --env");
        shell.fails(
            &format!("LOCKSTEAD_ENV=feature lockstead {command}"),
            2,
            "would ignore LOCKSTEAD_ENV",
        );
    }
    shell.fails("lockstead --env feature env prune --idle 0s", 2, "every idle environment");
    shell.fails("lockstead --manifest m.toml restore b.db --replace", 2, "would ignore --manifest");
    shell.fails("lockstead --store lockstead.db init", 2, "--from");
    shell.fails(
        "lockstead query s 'SELECT * FROM c WHERE a = \"$a\"' --param a=1",
        1,
        "does not use",
    );
    shell.fails("lockstead --env Main put s/c k {}", 1, "beside `main`");
    assert_eq!(shell.rows("lockstead export s/c").len(), 2);

    shell.run("export LOCKSTEAD_ENV=feature; lockstead put s/c k {}; lockstead completions bash; lockstead env list");
    assert!(
        shell
            .run("LOCKSTEAD_ENV=feature lockstead env prune --idle 0s")
            .starts_with("No environment")
    );
    shell.run("LOCKSTEAD_ENV=feature lockstead env drop s feature");
}

fn a_stale_store_is_backed_up_or_copied_only_if_that_is_asked_for(shell: &Shell) {
    shell.run("lockstead put s/c k {}; for name in b c; do lockstead --store $name.db replica follow lockstead.db --once; done");
    shell.run("lockstead --store b.db replica promote; lockstead --store c.db replica follow lockstead.db --once");
    for (store, why) in [("lockstead.db", "was demoted"), ("c.db", "an unhealthy replica")] {
        for command in ["backup out.db", "copy --to out.db"] {
            shell.fails(&format!("lockstead --store {store} {command}"), 1, why);
            shell.run("test ! -e out.db");
            shell.fails(
                &format!("lockstead --store {store} {command} --allow-unhealthy; rm out.db"),
                0,
                why,
            );
        }
    }
}

fn a_drafted_manifest_keeps_every_public_view(shell: &Shell) {
    let typed = "[services.s.collections.cats]\nsource = 'pets'\npublic = ['a']\ntype = { field = 'kind', value = 'cat' }
        [services.s.collections.dogs]\npublic = ['b']\ntype = { field = 'kind', value = 'dog' }";
    shell.write("old.toml", typed);
    shell.run("for name in cats dogs; do lockstead --manifest old.toml put s/$name k {}; done");
    shell.run("lockstead init --from lockstead.db");
    assert_eq!(shell.run("lockstead apply --prune --yes"), "Ready.\n");
    shell.run("for name in cats dogs; do lockstead get s/$name k --as t; done");
}
