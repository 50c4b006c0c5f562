//! `lockstead apply`.

use std::time::{Duration, Instant};

use super::plan::Line;
use crate::{context::Context, failure::Outcome, output};

#[derive(clap::Args)]
pub struct Args {
    /// How long to wait for it to be ready; another `apply` carries on
    #[arg(long, default_value = "5m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        context.store.check().await?;
        let (began, mut created, mut outcome) = (Instant::now(), Vec::new(), Ok(()));
        let spinner = output::progress(None, "{spinner} applying {msg} ({elapsed})");
        for service in context.store.declared_services()? {
            spinner.set_message(service.name().to_string());
            let left = self.timeout.saturating_sub(began.elapsed());
            // One service's failure is no reason to leave the others without storage.
            outcome = outcome.and(
                service.apply(left, |item| created.push(Line::new(&service, item.clone()))).await,
            );
        }
        drop(spinner);

        let rows: Vec<_> =
            created.iter().map(|line| [format!("created {}", line.place()), line.what()]).collect();
        let parts =
            [output::table(&rows), if outcome.is_ok() { "Ready.".into() } else { String::new() }];
        let text = parts.join("\n").trim().to_owned();
        if context.is_json || !text.is_empty() {
            output::either(context.is_json, &created, text).await?;
        }
        Ok(outcome?)
    }
}
