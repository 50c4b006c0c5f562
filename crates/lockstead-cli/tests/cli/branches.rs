//! A branch's environment, from its seeding to its removal. These commands cover a whole server, so
//! each test has one of its own.

use lockstead_testkit::{couchbase_sim::TestCluster, harness::Suite, mongod::Mongod, named};

use crate::{Cases, shell::Shell};

const CASES: Cases = named![
    a_pipeline_serves_a_branchs_whole_life,
    idle_environments_are_pruned_and_busy_ones_and_other_teams_kept,
];

pub fn add(suite: &mut Suite) {
    for (name, case) in CASES {
        let in_main = |url: &str| Shell::on(url).with_variables("LOCKSTEAD_ENV=main");
        suite.add(format!("embedded::{name}"), &[], move || case(&Shell::embedded()));
        suite.add(format!("couchbase::{name}"), &[], move || {
            let cluster = TestCluster::start();
            case(&in_main(&cluster.url()));
        });
        suite.add(format!("mongodb::{name}"), &["mongod"], move || {
            let mongod = Mongod::replica_set();
            case(&in_main(&mongod.url()));
        });
    }
}

const MAIN: &str = "budget.calls_per_second = 1000\n[services.s.collections.c]\n";

fn a_pipeline_serves_a_branchs_whole_life(shell: &Shell) {
    shell.write("lockstead.toml", MAIN);
    let more = "indexes = [{ name = 'n', fields = ['n'] }]\n[services.fresh.collections.d]
        [services.timer.schedules.nightly]\ncron = '0 3 * * *'\nworkflow = 'graph.toml'";
    shell.write("branch.toml", [MAIN, more].concat());
    shell.write("graph.toml", "[[tasks]]\nid = 'a'\ntype = 't'");
    shell.run("lockstead apply; lockstead put s/c k {}; lockstead workflow submit s graph.toml");
    let branch = "LOCKSTEAD_ENV=feature/x lockstead --manifest branch.toml";
    let in_branch = |command: &str| shell.run(&format!("{branch} {command}"));
    let refused =
        |command: &str| shell.run(&format!("{branch} {command} && exit 9 || test $? = 1"));

    assert!(
        in_branch("env drop --all-services feature/x --if-exists").contains("nothing was dropped")
    );
    assert!(
        in_branch("copy --to-env feature/x s")
            .ends_with("Seeded and verified s in feature/x from main.\n")
    );
    assert_eq!(in_branch("export s/c"), "{\"_id\":\"k\"}\n");
    assert_eq!(in_branch("--json workflow list s"), "");
    assert!(refused("plan --check").contains("+ s/c"));
    shell.fails(&format!("{branch} apply frseh"), 1, "did you mean `fresh`?");
    in_branch("apply s");
    in_branch("plan --check s");
    assert!(
        refused("status --check")
            .contains("critical: fresh/d in feature/x: The collection is missing")
    );
    in_branch("apply");
    assert_eq!(in_branch("status --check"), "Nothing needs attention in fresh, s, timer.\n");

    // With the manifest of `main`, which knows nothing of the new service.
    assert_eq!(shell.run("lockstead env list | cut -d' ' -f1"), "fresh\ns\ntimer\n");
    let everywhere = shell.run("lockstead status --all-envs");
    assert!(
        everywhere.contains("fresh in feature/x:\nfresh/d  collection  present"),
        "{everywhere}"
    );
    shell.run("lockstead plan --check; lockstead status --check --all-envs");
    assert_eq!(
        shell.run(
            "lockstead env drop --all-services feature/x; lockstead env list; lockstead export s/c"
        ),
        "Dropped feature/x of fresh.\nDropped feature/x of s.\nDropped feature/x of timer.\nThere is only main.\n{\"_id\":\"k\"}\n"
    );
    shell.fails("lockstead env drop --all-services feature/x", 1, "no service has");
    shell.fails("lockstead env drop --all-services main --if-exists", 1, "never dropped");
    shell.fails("lockstead --env feature/x copy --to-env main --replace", 1, "never `main`");
    shell.fails("lockstead env drop feature/x", 2, "--all-services");
    shell.run("lockstead env drop s feature/x --if-exists");
}

fn idle_environments_are_pruned_and_busy_ones_and_other_teams_kept(shell: &Shell) {
    shell.run("lockstead put theirs/c k {}; lockstead --env theirs put theirs/c k {}");
    shell.write("branch.toml", [MAIN, "[services.new.collections.c]"].concat());
    shell.run("lockstead --env old --manifest branch.toml apply new; lockstead --env staging put unclear/c k {}");
    shell.write("lockstead.toml", MAIN);
    shell.run(
        "for name in main feature/JIRA-123_Fix busy; do lockstead --env $name put s/c k {}; done",
    );
    assert_eq!(shell.run("lockstead env prune --idle 14d"), "No environment is that idle.\n");
    assert_eq!(
        shell.run("lockstead env prune --idle 0s --dry-run 2>warning | cut -d' ' -f3"),
        "s\ns\nnew\n"
    );

    shell.write(
        "meanwhile.sh",
        "until lockstead env list | grep -q 'in use'; do :; done
        LOCKSTEAD_ENV=main lockstead env drop --all-services busy 2>refusal && exit 9
        lockstead env prune --idle 0s 2>warning | tr -s ' ' | cut -d' ' -f2,3",
    );
    assert_eq!(
        shell.run("lockstead --env busy lock run s/l -- sh meanwhile.sh"),
        "s feature/JIRA-123_Fix\nnew old\n"
    );
    assert!(shell.await_line("warning").contains("staging of unclear"));
    assert!(shell.await_line("refusal").contains("--force"));
    assert_eq!(
        shell.run(
            "lockstead env drop s busy; lockstead env list | cut -d' ' -f1; lockstead export s/c"
        ),
        "Dropped busy of s.\ntheirs\nunclear\n{\"_id\":\"k\"}\n"
    );
    assert_eq!(shell.run("lockstead env prune --idle 0s --all-services | wc -l"), "2\n");
}
