//! Noticing that somebody else has deleted objects that a restore of the present would need.

use std::collections::HashSet;

use futures_util::TryStreamExt;
use lockstead_core::Result;

use super::{
    bucket::Bucket,
    object::{Damage, LOG, SNAPSHOTS, record_name, record_number},
    view::View,
};

impl Bucket {
    /// One missing object of the last snapshot or of the log since then. It lists, and reads nothing.
    pub(super) async fn audit(&self, view: &View) -> Result<Option<Damage>> {
        let current = view.catalog.timelines.last();
        let Some(snapshot) = current.and_then(|own| view.catalog.snapshots_of(own).next_back())
        else {
            return Ok(None);
        };
        let parts: HashSet<_> = self.names(SNAPSHOTS, None).try_collect().await?;
        let records = self.names(LOG, Some(&record_name(snapshot.sequence)));
        let records: HashSet<_> =
            records.try_filter_map(async |name| Ok(record_number(&name))).try_collect().await?;

        let lost_part = (0..snapshot.parts)
            .map(|part| snapshot.id.part_name(part))
            .find(|name| !parts.contains(name));
        let lost_record =
            (snapshot.sequence + 1..=view.tip.sequence).find(|number| !records.contains(number));
        Ok(lost_part.or(lost_record.map(record_name)).map(|name| Damage::new(&name, "is missing")))
    }
}
