//! `lockstead lock list`.

use std::time::Duration;

use lockstead::{ServiceName, Value, json, lock::Participant};

use crate::{context::Context, error::CommandResult, output};

#[derive(clap::Args)]
pub struct Args {
    /// [default: every service]
    service: Option<ServiceName>,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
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
                        .map(|participant| row(&name, participant, lock.waiters.len())),
                );
                let all = |participants: &[Participant]| {
                    participants.iter().map(describe).collect::<Value>()
                };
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

fn state(participant: &Participant) -> &'static str {
    match participant {
        Participant { min_hold_left: Some(_), .. } => "min-hold",
        Participant { is_revoked: true, .. } => "revoked",
        Participant { looks_dead: true, .. } => "silent",
        Participant { token: Some(_), .. } => "held",
        _ => "waiting",
    }
}

fn row(lock: &str, participant: &Participant, waiters: usize) -> [String; 9] {
    let if_holder = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
    [
        output::printable(lock),
        state(participant).to_owned(),
        participant.mode.to_string(),
        output::printable(&participant.identity),
        output::printable(&participant.host),
        participant.pid.to_string(),
        humantime::format_duration(Duration::from_secs(participant.age.as_secs())).to_string(),
        if_holder(participant.token.map(|token| token.to_string())),
        if_holder(participant.token.map(|_| waiters.to_string())),
    ]
}

/// Tokens are text, so that no JSON reader rounds one.
pub fn describe(participant: &Participant) -> Value {
    json!({
        "holder": participant.identity, "host": participant.host, "pid": participant.pid, "state": state(participant),
        "mode": participant.mode, "age_seconds": participant.age.as_secs(), "token": participant.token.map(|token| token.to_string()),
        "min_hold_left_seconds": participant.min_hold_left.map(|left| left.as_secs()),
    })
}
