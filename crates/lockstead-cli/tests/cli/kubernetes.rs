//! `elect --kubernetes`, against a real API server.

use lockstead_testkit::kube_apiserver::{ADMIN, KubeApiServer};

use crate::shell::Shell;

pub fn a_branch_has_a_lease_of_its_own() {
    let server = KubeApiServer::start();
    let shell = Shell::embedded();
    let lockstead = format!("env KUBECONFIG={} lockstead", server.kubeconfig(ADMIN).display());
    let election = "shop/compactor --kubernetes --namespace default";
    let _leaders = ["main", "feature/X"].map(|name| {
        let file = &name[..4];
        let leader = shell.spawn(&format!(
            "{lockstead} --env {name} elect run {election} -- sh -c 'echo >{file}; sleep 600'"
        ));
        shell.await_line(file);
        leader
    });
    let who = |name: &str| shell.run(&format!("{lockstead} --env {name} elect who {election}"));
    assert_ne!(who("main"), who("feature/X"));
    shell.fails(&format!("{lockstead} --env other elect who {election}"), 1, "has no leader");
}
