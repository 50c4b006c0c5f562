//! `lockstead plan`.

use lockstead::{
    Service, ServiceName,
    schema::{Item, Progress, State},
};
use serde::Serialize;

use crate::{context::Context, failure::Outcome, output};

#[derive(clap::Args)]
pub struct Args {
    /// Also show what `apply --prune` would remove
    #[arg(long)]
    prune: bool,
}

/// An item of one service's plan.
#[derive(Serialize)]
pub struct Line {
    service: ServiceName,
    #[serde(flatten)]
    pub item: Item,
}

impl Line {
    pub fn new(service: &Service, item: Item) -> Self {
        Self { service: service.name().clone(), item }
    }

    pub async fn all(
        services: &[Service],
        look: impl AsyncFn(&Service) -> lockstead::Result<Vec<Item>>,
    ) -> lockstead::Result<Vec<Self>> {
        let mut lines = Vec::new();
        for service in services {
            lines.extend(look(service).await?.into_iter().map(|item| Self::new(service, item)));
        }
        Ok(lines)
    }

    pub fn is_of(&self, service: &Service) -> bool {
        self.service == *service.name()
    }

    pub fn place(&self) -> String {
        match self.item.resource.collection() {
            Some(collection) => format!("{}/{collection}", self.service),
            None => self.service.to_string(),
        }
    }

    pub fn what(&self) -> String {
        output::printable(&self.item.resource.to_string())
    }

    pub fn state(&self) -> String {
        let state = match self.item.state {
            State::Ready => "ready".to_owned(),
            State::Missing => "missing".to_owned(),
            State::Building { progress: Some(Progress { done, total }) } => {
                format!("building, {done} of {total}")
            }
            State::Building { progress: None } => "building or queued".to_owned(),
            State::Failed => "failed".to_owned(),
            _ => "undeclared".to_owned(),
        };
        self.item
            .cause
            .iter()
            .fold(state, |state, cause| format!("{state}: {}", output::printable(cause)))
    }
}

pub fn diff(lines: &[Line]) -> String {
    let row = |line: &Line| {
        let (sign, note) = match line.item.state {
            State::Missing => ("+", String::new()),
            State::Undeclared => ("-", String::new()),
            State::Failed => ("!", line.state()),
            _ => ("~", line.state()),
        };
        [format!("{sign} {}", line.place()), line.what(), note]
    };
    output::table(&lines.iter().map(row).collect::<Vec<_>>())
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        context.store.check().await?;
        let mut lines = Line::all(&context.store.declared_services()?, Service::plan).await?;
        lines.retain(|line| {
            line.item.is_pending() || self.prune && line.item.state == State::Undeclared
        });
        let (changes, flag) = (
            output::counted(lines.len() as u64, "change"),
            if self.prune { " --prune" } else { "" },
        );
        let text = match lines.is_empty() {
            true => "Nothing to do: the store has all that the manifest declares.".to_owned(),
            false => format!("{}\n{changes} for `lockstead apply{flag}`.", diff(&lines)),
        };
        output::either(context.is_json, &lines, text).await
    }
}
