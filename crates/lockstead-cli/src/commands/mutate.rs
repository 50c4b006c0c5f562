//! `lockstead query` with an `UPDATE` or a `DELETE`.

use std::io::{IsTerminal, Write};

use futures_util::{FutureExt, stream};
use lockstead::{
    Error,
    query::{Action, Mutation, MutationRun, Mutator, Progress},
};

use crate::{context::Context, error::CommandResult, output, supervise::Signals};

/// Runs it, prints the rows of its `RETURNING`, and says how many documents it changed.
pub async fn run(context: &Context, mutation: &Mutation, mutator: &Mutator) -> CommandResult {
    let verb = if mutation.action == Action::Delete { "Deleted" } else { "Updated" };
    let mut run = mutator.start()?;
    let bar = output::progress(None, "{spinner} {msg}");
    if !mutation.query.projection.is_empty() && std::io::stdout().is_terminal() {
        // The rows are its progress.
        bar.finish_and_clear();
    }
    let ending = steps(&mut run, |progress| bar.set_message(summary(verb, progress))).await;
    bar.finish_and_clear();
    ending?;

    let Progress { changed, matched, .. } = run.progress();
    let json = lockstead::json!({ "changed": changed, "matched": matched });
    let text = summary(verb, run.progress()) + ".";
    if mutation.query.projection.is_empty() {
        return output::either(context.is_json, json, text).await;
    }
    // Standard output has the rows.
    Ok(writeln!(std::io::stderr(), "{}", if context.is_json { json.to_string() } else { text })?)
}

/// A signal ends it between two steps, so that the count is exact.
async fn steps(run: &mut MutationRun, show: impl Fn(Progress)) -> CommandResult {
    let mut signals = Signals::to_stop().await?;
    while let Some(rows) = run.next().await? {
        show(run.progress());
        if !rows.is_empty() {
            let printed = output::lines(stream::iter(rows.into_iter().map(Ok))).await;
            printed.map_err(|cause| run.stopped_by(Error::invalid(cause.into_message())))?;
        }
        if let Some(Err(exit)) = signals.interrupt(std::future::pending::<()>()).now_or_never() {
            let message = run.stopped_by(Error::invalid("it was interrupted")).to_string();
            return Err(exit.saying(message));
        }
    }
    Ok(())
}

fn summary(verb: &str, Progress { changed, matched, .. }: Progress) -> String {
    let text = format!("{verb} {}", output::counted(changed, "document"));
    match matched - changed {
        0 => text,
        more => format!("{text}; {more} more matched and needed no change"),
    }
}
