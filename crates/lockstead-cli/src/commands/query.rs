//! `lockstead query`.

use lockstead::{
    Error, ServiceName, Value,
    lock::Fence,
    query::{Explanation, Mutator, Parameters, Statement},
};

use crate::{context::Context, error::CommandResult, output};

#[derive(clap::Args)]
pub struct Args {
    service: ServiceName,
    /// A SQL++ SELECT, UPDATE or DELETE, such as 'SELECT name FROM beers WHERE abv > $1'
    statement: String,
    /// A value for $NAME, such as 1=6.5 or style=Porter: JSON, or else text
    #[arg(long = "param", value_name = "NAME=VALUE", value_parser = parameter)]
    parameters: Vec<(String, Value)>,
    /// Show the index, the native query and what is left to the evaluator, instead of rows
    #[arg(long)]
    explain: bool,
    /// Read as another service, which sees only public fields
    #[arg(long = "as", value_name = "OTHER_SERVICE")]
    reader: Option<ServiceName>,
    /// Change documents only while this lock is still held; `lock run` sets $LOCKSTEAD_FENCE
    #[arg(long, conflicts_with = "reader")]
    fence: Option<Fence>,
}

fn parameter(text: &str) -> Result<(String, Value), &'static str> {
    let (name, value) =
        text.split_once('=').ok_or("write the name, = and the value, as in style=Porter")?;
    Ok((name.to_owned(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
}

impl Args {
    pub async fn run(self, context: &Context) -> CommandResult {
        self.refuse_unused_parameters()?;
        let service = context.store.service(self.service.as_str())?;
        let parameters = self
            .parameters
            .into_iter()
            .fold(Parameters::new(), |all, (name, value)| all.with(&name, value));
        let statement = self.statement.parse::<Statement>()?.bind(&parameters)?;
        let selection = match statement {
            _ if self.reader.is_some_and(|reader| reader != self.service) => {
                service.public_view().statement(statement).await?
            }
            Statement::Query(_) if self.fence.is_some() => {
                return Err(Error::invalid(
                    "--fence guards an UPDATE or a DELETE, and a SELECT changes nothing",
                )
                .into());
            }
            Statement::Query(query) => service.select(query)?,
            Statement::Mutation(mutation) => {
                let collection =
                    service.collection(mutation.query.require_collection()?.as_str())?;
                let mutator =
                    self.fence.iter().fold(collection.mutate(mutation.clone())?, Mutator::fenced);
                collection.require().await?;
                return match self.explain {
                    true => print(context, mutator.explain().await?).await,
                    false => super::mutate::run(context, &mutation, &mutator).await,
                };
            }
        };
        selection.require_collection().await?;
        match self.explain {
            true => print(context, selection.explain().await?).await,
            false => output::lines(selection.rows_as_json().await?).await,
        }
    }

    /// A shell may have expanded `$style`, or quotes may have made text of it.
    fn refuse_unused_parameters(&self) -> lockstead::Result<()> {
        let used = self.statement.parse::<Statement>()?.parameter_uses();
        let mut given = Vec::new();
        for name in self.parameters.iter().map(|(name, _)| name.trim_start_matches('$')) {
            if given.contains(&name) {
                return Err(Error::invalid(format!("--param gives ${name} twice")));
            }
            given.push(name);
        }
        // A parameter without a value has an error of its own.
        let is_complete = used.iter().all(|name| given.contains(&name.as_str()));
        match given.iter().find(|name| is_complete && used.iter().all(|own| own != *name)) {
            Some(name) => Err(Error::invalid(format!(
                "--param gives ${name}, which the statement does not use"
            ))),
            None => Ok(()),
        }
    }
}

async fn print(context: &Context, explanation: Explanation) -> CommandResult {
    output::either(context.is_json, &explanation, describe(&explanation)).await
}

fn describe(explanation: &Explanation) -> String {
    let row = |name: &str, text: &str| [name.to_owned(), output::printable(text)];
    let mut rows = vec![row(
        "index:",
        explanation.index.as_deref().unwrap_or("none; documents are read by key"),
    )];
    rows.extend(explanation.native.lines().map(|native| row("native:", native)));
    let filter = explanation.evaluator_filter.iter().map(|filter| format!("WHERE {filter}"));
    if let Some(fields) = explanation.counted_by.as_ref().filter(|fields| !fields.is_empty()) {
        rows.push(row("counted by:", &fields.join(", ")));
    }
    let left: Vec<_> = filter
        .chain(explanation.evaluator_sort.iter().map(|order| format!("ORDER BY {order}")))
        .collect();
    rows.push(row(
        "evaluator:",
        &if left.is_empty() { "nothing left to do".to_owned() } else { left.join(" ") },
    ));
    output::table(&rows)
}
