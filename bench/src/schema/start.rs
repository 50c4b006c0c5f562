//! One start of a fleet, as the server saw it.

use anyhow::Result;
use mongodb::Client;

use super::{
    fleet,
    layout::{self, Index},
    member::{Code, Orders},
    server_log::Recording,
};

const WINDOW_MILLISECONDS: i64 = 1000;

pub struct Start {
    /// Until every process was ready.
    pub seconds: f64,
    /// When each management call began, in ascending milliseconds from the start.
    pub calls: Vec<i64>,
    /// For each declared index, how many times a `createIndexes` named it.
    pub creations: Vec<usize>,
}

impl Start {
    pub async fn measure(client: &Client, url: &str, code: Code, size: usize) -> Result<Self> {
        let orders = Orders { code, url: url.into() };
        let recording = Recording::start(client).await?;
        let timing = tokio::task::spawn_blocking(move || fleet::run(size, &orders)).await??;
        let calls = recording.finish(client).await?;
        layout::verify(client).await?;

        // Work that begins while the processes are still connecting must not be free.
        let zero = calls.iter().map(|call| call.began).fold(timing.signalled, i64::min);
        let named: Vec<&Index> = calls.iter().flat_map(|call| &call.indexes).collect();
        let creations = layout::declared()
            .map(|(name, fields)| named.iter().filter(|index| index.is(&name, fields)).count())
            .collect();
        Ok(Self {
            seconds: timing.seconds + (timing.signalled - zero) as f64 / 1000.0,
            calls: calls.iter().map(|call| call.began - zero).collect(),
            creations,
        })
    }

    /// How many calls began in the second that ends at `millisecond`.
    pub fn rate_at(&self, millisecond: i64) -> usize {
        let until = |end: i64| self.calls.partition_point(|&began| began <= end);
        until(millisecond) - until(millisecond - WINDOW_MILLISECONDS)
    }

    /// The most calls in any one second.
    pub fn peak(&self) -> usize {
        self.calls.iter().map(|&began| self.rate_at(began)).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_slides_and_is_open_at_one_end() {
        let peak = |calls: Vec<i64>| Start { seconds: 0.0, calls, creations: Vec::new() }.peak();
        assert_eq!(peak(vec![0, 900, 950, 1050, 1100]), 4);
        assert_eq!(peak(vec![0, 1000, 2000]), 1);
        assert_eq!(peak(Vec::new()), 0);
    }
}
