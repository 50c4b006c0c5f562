//! Results go to standard output, and progress to standard error.

use std::{fmt::Display, io::ErrorKind};

use futures_util::{Stream, StreamExt};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use tokio::io::{AsyncWriteExt, BufWriter};

use crate::error::CommandResult;

/// Prints one line.
pub async fn line(text: impl Display) -> CommandResult {
    lines(futures_util::stream::iter([Ok(text)])).await
}

/// Prints lines as they come. Those before a failure are printed too.
pub async fn lines(
    mut lines: impl Stream<Item = lockstead::Result<impl Display>> + Unpin,
) -> CommandResult {
    let mut stdout = BufWriter::with_capacity(1 << 16, tokio::io::stdout());
    let mut ending = Ok(());
    let print = async {
        while let Some(next) = lines.next().await {
            match next {
                Ok(text) => stdout.write_all(format!("{text}\n").as_bytes()).await?,
                Err(error) => {
                    ending = Err(error.into());
                    break;
                }
            }
        }
        stdout.flush().await
    };
    match print.await {
        // A reader such as `head` has had enough. The command goes on, and its exit code is its own.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => ending,
    }
}

/// Prints a result for a program or for a person.
pub async fn either(is_json: bool, json: impl Serialize, text: impl Display) -> CommandResult {
    if is_json { line(serde_json::json!(json)).await } else { line(text).await }
}

/// Rows in aligned columns.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|i| rows.iter().map(|row| row[i].chars().count()).max().unwrap_or(0));
    let render = |row: &[String; N]| {
        // `format!` panics at a width over 65,535.
        let pad = |(cell, width): (&String, usize)| {
            cell.clone() + &" ".repeat(width - cell.chars().count())
        };
        let cells: Vec<_> = row.iter().zip(widths).map(pad).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(render).collect::<Vec<_>>().join("\n")
}

/// Somebody else's text, with nothing in it that a terminal would act on.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// "1 document", "2 documents".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A progress display, which shows only on a terminal and clears itself.
pub fn progress(length: Option<u64>, template: &str) -> ProgressBar {
    let bar = length.map_or_else(ProgressBar::new_spinner, ProgressBar::new);
    bar.set_style(
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner()),
    );
    bar.enable_steady_tick(std::time::Duration::from_millis(100));
    bar
}
