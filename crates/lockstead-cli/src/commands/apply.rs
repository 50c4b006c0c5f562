//! `lockstead apply`.

use std::time::{Duration, Instant};

use lockstead::{
    Service,
    schema::{ApplyEvent, State},
};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::plan::{Line, diff};
use crate::{
    context::Context,
    failure::{Failure, Outcome},
    output,
};

#[derive(clap::Args)]
pub struct Args {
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
    pub async fn run(self, context: &Context) -> Outcome {
        context.store.check().await?;
        let services = context.store.declared_services()?;
        let mut doomed =
            if self.prune { Line::all(&services, Service::plan).await? } else { Vec::new() };
        doomed.retain(|line| line.item.state == State::Undeclared);
        if !doomed.is_empty() && !self.yes {
            confirm(&doomed).await?;
        }

        let (began, mut done, mut outcome) = (Instant::now(), Vec::new(), Ok(()));
        let spinner = output::progress(None, "{spinner} {elapsed} {wide_msg}");
        for service in &services {
            spinner.set_message(format!("{}: waiting for its turn", service.name()));
            let applied =
                service.apply(self.timeout.saturating_sub(began.elapsed()), |event| match event {
                    ApplyEvent::Created(item) => {
                        done.push(Line::new(service, item.clone()));
                        spinner.set_message(format!("{}: created {}", service.name(), done.len()));
                    }
                    ApplyEvent::Waiting(items) => {
                        let lines = items.iter().map(|item| Line::new(service, item.clone()));
                        let lines: Vec<_> = lines
                            .map(|line| {
                                format!("{} {}: {}", line.place(), line.what(), line.state())
                            })
                            .collect();
                        spinner.set_message(lines.join("; "));
                    }
                });
            // One service's failure is no reason to leave the others without storage.
            outcome = outcome.and(applied.await);
        }
        // Only now, so that an old index goes after the one that replaces it is ready.
        for service in &services {
            let own: Vec<_> = doomed
                .iter()
                .filter(|line| line.is_of(service))
                .map(|line| line.item.clone())
                .collect();
            if outcome.is_ok() && !own.is_empty() {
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

async fn confirm(doomed: &[Line]) -> Outcome {
    let question = format!("{}\nRemove these, and the documents in them? Type yes: ", diff(doomed));
    let (mut stderr, mut answer) = (tokio::io::stderr(), String::new());
    stderr.write_all(question.as_bytes()).await.and(stderr.flush().await)?;
    BufReader::new(tokio::io::stdin()).read_line(&mut answer).await?;
    match answer.trim().eq_ignore_ascii_case("yes") {
        true => Ok(()),
        false => Err(Failure::new("nothing was changed; answer yes, or pass --yes")),
    }
}
