//! `lockstead plan`.

use lockstead::{
    Service,
    schema::{Item, State},
};
use serde::Serialize;

use crate::{context::Context, failure::Outcome, output};

/// An item of one service's plan.
#[derive(Serialize)]
pub struct Line {
    service: String,
    #[serde(flatten)]
    pub item: Item,
}

impl Line {
    pub fn new(service: &Service, item: Item) -> Self {
        Self { service: service.name().to_string(), item }
    }

    pub async fn all(services: &[Service]) -> lockstead::Result<Vec<Self>> {
        let mut lines = Vec::new();
        for service in services {
            lines.extend(service.plan().await?.into_iter().map(|item| Self::new(service, item)));
        }
        Ok(lines)
    }

    pub fn place(&self) -> String {
        match self.item.resource.collection() {
            Some(collection) => format!("{}/{collection}", self.service),
            None => self.service.clone(),
        }
    }

    pub fn what(&self) -> String {
        output::printable(&self.item.resource.to_string())
    }
}

pub async fn run(context: &Context) -> Outcome {
    context.store.check().await?;
    let mut lines = Line::all(&context.store.declared_services()?).await?;
    lines.retain(|line| line.item.is_pending());
    let row = |line: &Line| {
        let (sign, note) = match line.item.state {
            State::Missing => ("+", ""),
            State::Failed => ("!", "failed"),
            _ => ("~", "still building"),
        };
        [format!("{sign} {}", line.place()), line.what(), note.to_owned()]
    };
    let text = match lines.len() {
        0 => "Nothing to do: the store has all that the manifest declares.".to_owned(),
        count => {
            let rows: Vec<_> = lines.iter().map(row).collect();
            format!(
                "{}\n{} for `lockstead apply`.",
                output::table(&rows),
                output::counted(count as u64, "change")
            )
        }
    };
    output::either(context.is_json, &lines, text).await
}
