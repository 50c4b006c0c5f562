//! Pruning, clusters, and writing a manifest.

use lockstead_testkit::named;

use crate::{Cases, shell::Shell};

pub const CASES: Cases = named![prune_shows_and_asks];

pub const EMBEDDED_CASES: Cases = named![
    services_live_on_the_clusters_that_the_manifest_names,
    init_writes_a_manifest_that_changes_nothing,
    a_failed_unique_index_is_explained_until_its_duplicates_are_deleted,
];

fn prune_shows_and_asks(shell: &Shell) {
    shell.write(
        "old.toml",
        "[services.s.collections]\ngone = {}\nkept.indexes = [{ name = 'a', fields = ['a'] }]",
    );
    shell.write("lockstead.toml", "[services.s.collections.kept]");
    shell.run("lockstead --manifest old.toml apply; lockstead put s/kept k {}; lockstead apply");
    let diff = "- s/gone  collection\n- s/kept  index a (a)\n";
    assert!(shell.run("lockstead plan --prune").starts_with(diff));
    for answer in ["true", "echo no"] {
        assert!(
            shell
                .fails(&format!("{answer} | lockstead apply --prune"), 1, "nothing was changed")
                .starts_with(diff)
        );
    }
    assert_eq!(
        shell.run("echo yes | lockstead apply --prune 2>/dev/null"),
        "removed s/gone  collection\nremoved s/kept  index a (a)\nReady.\n"
    );
    assert_eq!(
        shell.run("lockstead apply --prune --yes; lockstead export s/kept"),
        "Ready.\n{\"_id\":\"k\"}\n"
    );
}

fn services_live_on_the_clusters_that_the_manifest_names(shell: &Shell) {
    shell.write("lockstead.toml", "clusters.hot.url_env = 'HOT_URL'\n[services.a]\ncluster = 'hot'\ncollections.c = {}\n[services.b.collections.c]");
    shell.fails("lockstead put a/c k {}", 1, "set HOT_URL");
    shell.run("lockstead put b/c k {}; export HOT_URL=hot.db; lockstead apply; lockstead put a/c k {}; rm lockstead.toml");
    assert!(
        shell
            .run("lockstead --store hot.db status")
            .starts_with("a/c  collection  undeclared\nBudget")
    );
    assert!(shell.run("lockstead status").starts_with("b/c  collection  undeclared\nBudget"));
}

fn init_writes_a_manifest_that_changes_nothing(shell: &Shell) {
    shell.run("lockstead --manifest starter.toml init; lockstead --manifest starter.toml apply; lockstead put other/dotted.name k {}");
    shell.run("lockstead init --from lockstead.db");
    assert_eq!(
        shell.run("lockstead status | grep -c ' ready$'; lockstead plan --prune | cut -d: -f1"),
        "3\nNothing to do\n"
    );
    shell.fails("lockstead init", 1, "exists and was left as it is");
}

fn a_failed_unique_index_is_explained_until_its_duplicates_are_deleted(shell: &Shell) {
    shell.run(r#"for key in a b; do lockstead put s/c $key '{"sku": 7}'; done"#);
    shell.write("lockstead.toml", "[services.s.collections]\nc.indexes = [{ name = 'sku', fields = ['sku'], unique = true }]\nother = {}");
    shell.fails("lockstead put s/c k {}", 1, "{ sku: 7 }");
    assert_eq!(shell.fails("lockstead put s/c k {}", 1, "then apply again").lines().count(), 1);
    assert!(
        shell
            .run("lockstead put s/other k {}; lockstead status")
            .contains("failed: cannot create s/c index sku (sku) unique")
    );
    shell.run("lockstead delete s/c b; lockstead apply; lockstead put s/c k {}");
}
