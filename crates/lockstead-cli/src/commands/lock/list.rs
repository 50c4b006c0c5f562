//! `lockstead lock list`.

use std::time::Duration;

use lockstead::{ServiceName, Value, json, lock::Claimant};

use crate::{context::Context, failure::Outcome, output};

#[derive(clap::Args)]
pub struct Args {
    /// [default: every service]
    service: Option<ServiceName>,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let services = match self.service {
            Some(name) => vec![context.store.service(name.as_str())?],
            None => context.store.services().await?,
        };
        let mut rows = vec![
            ["LOCK", "STATE", "MODE", "HOLDER", "HOST", "PID", "AGE", "TOKEN", "WAITERS"]
                .map(String::from),
        ];
        let mut locks = Vec::new();
        for service in services {
            for lock in service.locks().await? {
                let kind =
                    if lock.kind == "named" { String::new() } else { format!(" ({})", lock.kind) };
                let name = format!("{}/{}{kind}", service.name(), lock.name);
                rows.extend(
                    lock.holders
                        .iter()
                        .chain(&lock.waiters)
                        .map(|claimant| row(&name, claimant, lock.waiters.len())),
                );
                let all =
                    |claimants: &[Claimant]| claimants.iter().map(describe).collect::<Value>();
                locks.push(json!({
                    "service": service.name(), "kind": lock.kind, "name": lock.name,
                    "holders": all(&lock.holders), "waiters": all(&lock.waiters),
                }));
            }
        }
        let text =
            if locks.is_empty() { "No lock is held.".to_owned() } else { output::table(&rows) };
        output::either(context.is_json, locks, text).await
    }
}

fn state(claimant: &Claimant) -> &'static str {
    match claimant {
        Claimant { is_revoked: true, .. } => "revoked",
        Claimant { looks_dead: true, .. } => "silent",
        Claimant { token: Some(_), .. } => "held",
        _ => "waiting",
    }
}

fn row(lock: &str, claimant: &Claimant, waiters: usize) -> [String; 9] {
    let if_holder = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
    [
        output::printable(lock),
        state(claimant).to_owned(),
        claimant.mode.to_string(),
        output::printable(&claimant.identity),
        output::printable(&claimant.host),
        claimant.pid.to_string(),
        humantime::format_duration(Duration::from_secs(claimant.age.as_secs())).to_string(),
        if_holder(claimant.token.map(|token| token.to_string())),
        if_holder(claimant.token.map(|_| waiters.to_string())),
    ]
}

/// Tokens are text, so that no JSON reader rounds one.
pub fn describe(claimant: &Claimant) -> Value {
    json!({
        "holder": claimant.identity, "host": claimant.host, "pid": claimant.pid, "state": state(claimant),
        "mode": claimant.mode, "age_seconds": claimant.age.as_secs(), "token": claimant.token.map(|token| token.to_string()),
    })
}
