//! Reading a source's journal from a given moment.

use std::time::Duration;

use futures_util::{Stream, StreamExt, TryStreamExt, stream, stream::BoxStream};
use lockstead_core::{Error, ErrorKind, Result};

use super::{Entry, Feed, Moment, Standing, Transport};

/// The commits that a source's journal still has, oldest first, up to where it ends now. They start
/// with the one at `since`, if that is given.
pub async fn commits(
    source: &dyn Transport,
    since: Option<Moment>,
) -> Result<BoxStream<'_, Result<Entry>>> {
    let standing = source.standing().await?;
    let after = match since {
        Some(since) => last_before(source, &standing, since).await?,
        None => standing.reaches_back_to,
    };
    if after > 0 && after == standing.reaches_back_to {
        tracing::warn!("the journal no longer has the commits before position {}", after + 1);
    }
    let pages = pages(source, after, standing.position);
    Ok(pages.map_ok(|page| stream::iter(page).map(Ok)).try_flatten().boxed())
}

/// Times never go backwards, so this is a binary search.
async fn last_before(source: &dyn Transport, standing: &Standing, since: Moment) -> Result<u64> {
    since.check_no_timeline()?;
    let mut low = standing.reaches_back_to;
    let mut high = standing.position.max(low);
    if let Some(position) = since.position() {
        return Ok(position.saturating_sub(1).clamp(low, high));
    }
    while low < high {
        let middle = low + (high - low) / 2;
        let entries = source.fetch(middle, Duration::ZERO).await?.entries;
        match entries.iter().take_while(|entry| since.follows_entry(entry)).last() {
            Some(earlier) => low = earlier.position(),
            // It has been pruned meanwhile, and so is older than any that is left.
            None if entries.is_empty() => low = middle + 1,
            None => high = middle,
        }
    }
    Ok(low)
}

/// The commits in `(after, through]`, a few at a time. It fails rather than skip one.
pub(super) fn pages(
    source: &dyn Transport,
    after: u64,
    through: u64,
) -> impl Stream<Item = Result<Vec<Entry>>> {
    stream::try_unfold(after, move |after| async move {
        if after >= through {
            return Ok(None);
        }
        let Feed { mut entries, .. } = source.fetch(after, Duration::ZERO).await?;
        entries.retain(|entry| (after + 1..=through).contains(&entry.position()));
        let is_gapless = entries.iter().zip(after + 1..).all(|(entry, at)| entry.position() == at);
        if entries.is_empty() || !is_gapless {
            let fault = format!("the journal no longer has the commits after position {after}");
            return Err(Error::new(ErrorKind::NotFound, fault));
        }
        let last = after + entries.len() as u64;
        Ok(Some((entries, last)))
    })
}
