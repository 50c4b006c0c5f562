//! `lockstead apply`.

use std::time::Duration;

use futures_util::future::join_all;
use indicatif::ProgressBar;
use lockstead::{
    Error, Service, ServiceName,
    schema::{ApplyEvent, State},
};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::{
    context::Context,
    error::{CommandError, CommandResult},
    output,
    plan_lines::{Line, diff},
};

#[derive(clap::Args)]
pub struct Args {
    /// [default: every service of the manifest]
    #[arg(value_name = "SERVICE")]
    services: Vec<ServiceName>,
    /// How long to wait for it to be ready; another `apply` carries on
    #[arg(long, default_value = "5m", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Then remove the declared services' other collections and indexes, after asking
    #[arg(long)]
    prune: bool,
    /// Do not ask
    #[arg(long, short, requires = "prune")]
    yes: bool,
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        let services = context.declared(&self.services)?;
        context.store.check_services(&services).await?;
        let mut doomed =
            if self.prune { Line::all(&services, Service::plan).await? } else { Vec::new() };
        doomed.retain(|line| line.item.state == State::Undeclared);
        if !doomed.is_empty() && !self.yes {
            confirm(&doomed).await?;
        }

        let spinner = output::progress(None, "{spinner} {elapsed} {wide_msg}");
        // Side by side, so that one service's trouble leaves no other without storage.
        let applies = services.iter().map(|service| apply(service, self.timeout, &spinner));
        let (created, results): (Vec<_>, Vec<_>) = join_all(applies).await.into_iter().unzip();
        let mut done: Vec<_> = created.into_iter().flatten().collect();
        let errors = results.into_iter().filter_map(Result::err);
        let mut outcome = errors
            .reduce(|all, next| Error::new(all.kind(), format!("{all}\n{next}")))
            .map_or(Ok(()), Err);
        // Only now, so that an old index goes after the one that replaces it is ready.
        for service in &services {
            let own: Vec<_> = doomed
                .iter()
                .filter(|line| line.is_of(service))
                .map(|line| line.item.clone())
                .collect();
            if outcome.is_ok() && self.prune {
                outcome = service.prune(&own).await.map(|removed| {
                    done.extend(removed.into_iter().map(|item| Line::new(service, item)))
                });
            }
        }
        drop(spinner);

        let verb =
            |line: &Line| if line.item.state == State::Undeclared { "removed" } else { "created" };
        let rows: Vec<_> = done
            .iter()
            .map(|line| [format!("{} {}", verb(line), line.place()), line.what()])
            .collect();
        let parts =
            [output::table(&rows), if outcome.is_ok() { "Ready.".into() } else { String::new() }];
        let text = parts.join("\n").trim().to_owned();
        if context.is_json || !text.is_empty() {
            output::either(context.is_json, &done, text).await?;
        }
        Ok(outcome?)
    }
}

/// What was created for one service, and how it ended.
async fn apply(
    service: &Service,
    timeout: Duration,
    spinner: &ProgressBar,
) -> (Vec<Line>, lockstead::Result<()>) {
    let mut created = Vec::new();
    spinner.set_message(format!("{}: waiting for its turn", service.name()));
    let report = |event: ApplyEvent<'_>| match event {
        ApplyEvent::Created(item) => {
            created.push(Line::new(service, item.clone()));
            spinner.set_message(format!("{}: created {}", service.name(), created.len()));
        }
        ApplyEvent::Waiting(items) => {
            let lines = items.iter().map(|item| Line::new(service, item.clone()));
            let lines: Vec<_> = lines
                .map(|line| format!("{} {}: {}", line.place(), line.what(), line.state()))
                .collect();
            spinner.set_message(lines.join("; "));
        }
    };
    let result = service.apply(timeout, report).await;
    (created, result)
}

async fn confirm(doomed: &[Line]) -> CommandResult {
    let question = format!("{}\nRemove these, and the documents in them? Type yes: ", diff(doomed));
    let mut stderr = tokio::io::stderr();
    let mut answer = String::new();
    stderr.write_all(question.as_bytes()).await.and(stderr.flush().await)?;
    BufReader::new(tokio::io::stdin()).read_line(&mut answer).await?;
    match answer.trim().eq_ignore_ascii_case("yes") {
        true => Ok(()),
        false => Err(CommandError::new("nothing was changed; answer yes, or pass --yes")),
    }
}
