//! A service's own database user, on any store that has users.

use crate::shell::Shell;

/// `url` gives the store's URL for a `user:password`.
pub fn confines(url: impl Fn(&str) -> String, administrator: &str) {
    let shell = Shell::on(&url(administrator));
    shell.write("lockstead.toml", "[services.pub]\npassword_env = 'PUB_PASSWORD'\ncollections.beers = {}\n[services.bank.collections.safe]");
    shell.fails("lockstead apply", 1, "set PUB_PASSWORD");
    assert!(shell.run("lockstead plan").contains("+ pub/beers"));

    let created = shell.rows("PUB_PASSWORD=hunter2 lockstead apply --json").remove(0);
    assert_eq!(created.as_array().unwrap().last().unwrap()["kind"], "user");
    // A second environment extends the user, and leaves its password alone.
    shell.run("PUB_PASSWORD=another lockstead --env second apply; lockstead put bank/safe gold {}");
    assert!(shell.run("lockstead plan").starts_with("Nothing to do"));

    let own = format!("export LOCKSTEAD_STORE='{}'", url("pub:hunter2"));
    let write =
        "lockstead lock run pub/l -- sh -c 'lockstead put pub/beers k {} --fence $LOCKSTEAD_FENCE'";
    for environment in ["$LOCKSTEAD_ENV", "second"] {
        let script = format!(
            "{own} LOCKSTEAD_ENV={environment}; {write} >/dev/null; lockstead export pub/beers"
        );
        assert_eq!(shell.run(&script), "{\"_id\":\"k\"}\n");
    }
    for command in ["get bank/safe gold", "put bank/safe gold {}", "--env third put pub/beers k {}"]
    {
        let message = shell.fails(&format!("{own}; lockstead {command}"), 1, "in the URL");
        let advice = ["put a user with", "the user `pub` lacks the role"];
        assert!(advice.iter().any(|phrase| message.contains(phrase)), "{message}");
        assert!(!message.contains("hunter2"), "{message}");
    }
}
