//! Storage as `plan`, `apply` and `status` show it.

use lockstead::{
    Service, ServiceName,
    schema::{BuildProgress, Item, State},
};
use serde::Serialize;

use crate::output;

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
            State::Building { progress: Some(BuildProgress { done, total }) } => {
                format!("building, {done} of {total}")
            }
            State::Building { progress: None } => "building or queued".to_owned(),
            State::Failed => "failed".to_owned(),
            State::Ignored => "ignored".to_owned(),
            _ => "undeclared".to_owned(),
        };
        let details: Vec<_> = self.item.cause.iter().chain(&self.item.notes).cloned().collect();
        match details.is_empty() {
            true => state,
            false => format!("{state}: {}", output::printable(&details.join("; "))),
        }
    }

    /// Logs how something that is declared differs from its declaration.
    pub fn warn(&self) {
        for warning in self.item.warnings(self.service.as_str()) {
            tracing::warn!("{}", output::printable(&warning));
        }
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
