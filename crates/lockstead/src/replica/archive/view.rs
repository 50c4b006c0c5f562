//! Finding where an archive's log ends, and reading its records.

use std::ops::RangeInclusive;

use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use lockstead_core::{Error, ErrorKind, Result};

use super::{
    bucket::{Bucket, Sealed},
    catalog::{Catalog, Timeline},
    object::{self, Checked, Damage, LATEST, LOG, record_name, record_number},
    record::{Record, Tip},
};
use crate::replica::History;

/// A busy store leaves a small record every second, so many of those are fetched at once. A large
/// one waits for its turn, which bounds the memory.
const SMALL_RECORD_BYTES: u64 = 256 << 10;
const SMALL_RECORDS_AT_ONCE: usize = 32;
const LARGE_RECORDS_AT_ONCE: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Search {
    /// Lists the log, and so sees past a hole at its end.
    Thorough,
    /// Asks for one record after another, which costs less.
    Quick,
}

/// An archive that is not empty, as of its last intact record.
#[derive(Clone)]
pub(super) struct View {
    pub tip: Tip,
    pub catalog: Catalog,
    pub catalog_at: u64,
    /// The highest number that a record has had.
    pub end: u64,
    /// Why the view stops short of that, or has an empty catalog.
    pub damage: Option<Damage>,
}

impl View {
    pub(super) fn new(record: &Record, mut catalog: Catalog) -> Self {
        catalog.advance_to(&record.tip);
        let Record { tip, catalog_at, .. } = record;
        Self { tip: tip.clone(), catalog, catalog_at: *catalog_at, end: tip.sequence, damage: None }
    }

    /// The records of a timeline that are still kept.
    pub(super) fn records_of(&self, timeline: &Timeline) -> RangeInclusive<u64> {
        timeline.opened.max(self.catalog.floor)..=timeline.tip.sequence
    }
}

impl Bucket {
    /// The number in [`LATEST`]. The log says the same, so damage to that object loses nothing.
    pub(super) async fn latest(&self) -> Result<Option<Checked<u64>>> {
        let Some(sealed) = self.fetch(LATEST, u64::MAX).await? else { return Ok(None) };
        let decode = |content: Vec<u8>| {
            serde_json::from_slice(&content).map_err(|_| Damage::new(LATEST, "is damaged"))
        };
        self.read(LATEST.into(), Some(sealed), decode).await.map(Some)
    }

    pub(super) async fn set_latest(&self, sequence: u64) -> Result<()> {
        self.put(LATEST, object::seal(LATEST, sequence.to_string().as_bytes())?).await
    }

    /// The highest number that a record has had, or `None` if the archive is empty.
    pub(super) async fn find_end(&self, search: Search) -> Result<Option<u64>> {
        let latest = self.latest().await?;
        let known = latest.clone().and_then(Checked::ok);
        if let (Search::Quick, Some(mut end)) = (search, known) {
            while self.has(&record_name(end + 1)).await? {
                end += 1;
            }
            return Ok(Some(end));
        }
        let names = self.names(LOG, known.map(record_name).as_deref());
        let end =
            names.try_fold(known, async |end, name| Ok(end.max(record_number(&name)))).await?;
        match latest {
            Some(Err(damage)) if end.is_none() => return Err(damage.into()),
            Some(Err(damage)) if search == Search::Thorough => {
                tracing::warn!("{damage}; the log is listed instead");
            }
            // It is written just after the first records.
            None if search == Search::Thorough && end > Some(2) => {
                tracing::warn!(
                    "{}, so the loss of the log's end would go unnoticed",
                    Damage::new(LATEST, "is missing")
                );
            }
            _ => {}
        }
        Ok(end)
    }

    /// The archive as it is now. It is an error if it is empty.
    pub(super) async fn view(&self, search: Search) -> Result<View> {
        let empty = || {
            Error::new(ErrorKind::NotFound, format!("nothing has been archived to {}", self.name()))
        };
        self.view_at(self.find_end(search).await?.ok_or_else(empty)?).await
    }

    /// The archive, whose log ends at `end`. If that record or its catalog is damaged, this goes
    /// back to the last for which both are intact, or failing that to the last intact one.
    pub(super) async fn view_at(&self, end: u64) -> Result<View> {
        let mut first_damage = None;
        let mut without_catalog = None;
        let mut next = Some(end);
        while let Some(sequence) = next {
            let (damaged, damage) = match self.record(sequence, None).await? {
                Err(damage) => (sequence, damage),
                Ok(record) => match self.catalog_of(&record).await? {
                    Ok(catalog) => {
                        return Ok(View {
                            end,
                            damage: first_damage,
                            ..View::new(&record, catalog)
                        });
                    }
                    Err(damage) => {
                        without_catalog
                            .get_or_insert_with(|| View::new(&record, Catalog::default()));
                        damage
                    }
                },
            };
            first_damage.get_or_insert(damage);
            let earlier = |name: &str| record_number(name).filter(|number| *number < damaged);
            next = self
                .names(LOG, None)
                .try_fold(None, async |last, name| Ok(earlier(&name).max(last)))
                .await?;
        }
        match (without_catalog, first_damage) {
            (Some(view), damage) => Ok(View { end, damage, ..view }),
            (None, damage) => {
                Err(damage.unwrap_or(Damage::new(&record_name(end), "is missing")).into())
            }
        }
    }

    /// A record's catalog, or else the number of the record that is at fault, and its damage.
    async fn catalog_of(
        &self,
        record: &Record,
    ) -> Result<std::result::Result<Catalog, (u64, Damage)>> {
        if let Some(catalog) = &record.catalog {
            return Ok(Ok(catalog.clone()));
        }
        Ok(match self.record(record.catalog_at, None).await? {
            Ok(Record { catalog: Some(catalog), tip, .. })
                if tip.standing.history == record.tip.standing.history =>
            {
                Ok(catalog)
            }
            Ok(other) => {
                let fault = format!("does not belong with {}", other.name());
                Err((record.tip.sequence, Damage::new(&record.name(), fault)))
            }
            Err(damage) => Err((record.catalog_at, damage)),
        })
    }

    async fn record(&self, sequence: u64, fetched: Option<Sealed>) -> Result<Checked<Record>> {
        self.read(record_name(sequence), fetched, move |content| Record::decode(sequence, &content))
            .await
    }

    /// A record of the store with this history. Damage is an error.
    pub(super) async fn intact_record(
        &self,
        history: History,
        sequence: u64,
        fetched: Option<Sealed>,
    ) -> Result<Record> {
        let record = self.record(sequence, fetched).await??;
        if record.tip.standing.history != history {
            return Err(Damage::new(&record.name(), "is of another store").into());
        }
        Ok(record)
    }

    /// Some records, in order.
    pub(super) fn records(
        &self,
        history: History,
        numbers: RangeInclusive<u64>,
    ) -> BoxStream<'_, Result<Record>> {
        stream::iter(numbers)
            .map(move |number| async move {
                (number, self.fetch(&record_name(number), SMALL_RECORD_BYTES).await)
            })
            .buffered(SMALL_RECORDS_AT_ONCE)
            .map(move |(number, fetched)| async move {
                self.intact_record(history, number, fetched?).await
            })
            .buffered(LARGE_RECORDS_AT_ONCE)
            .boxed()
    }

    /// The first of a timeline's records whose tip `is_far_enough`, or else the number after its last.
    pub(super) async fn first_record(
        &self,
        view: &View,
        timeline: &Timeline,
        is_far_enough: impl Fn(&Tip) -> bool,
    ) -> Result<u64> {
        let (mut low, mut high) = view.records_of(timeline).into_inner();
        if !is_far_enough(&timeline.tip) {
            return Ok(high + 1);
        }
        while low < high {
            let middle = low + (high - low) / 2;
            if is_far_enough(
                &self.intact_record(view.tip.standing.history, middle, None).await?.tip,
            ) {
                high = middle;
            } else {
                low = middle + 1;
            }
        }
        Ok(low)
    }
}
