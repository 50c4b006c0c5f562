//! Which snapshot and which records give the store as it was at a moment. Pure.

use std::{ops::RangeInclusive, time::SystemTime};

use lockstead_core::{Error, ErrorKind, Result};

use super::catalog::{Catalog, Origin, Snapshot, Timeline};
use crate::replica::{Moment, moment::describe};

/// Some records of one timeline, to be replayed up to a moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Leg {
    pub records: RangeInclusive<u64>,
    pub until: Moment,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    /// What to start from, or `None` for an empty store.
    pub snapshot: Option<Snapshot>,
    pub legs: Vec<Leg>,
}

impl Plan {
    pub(super) fn first_record(&self) -> u64 {
        self.legs.first().map_or(0, |leg| *leg.records.start())
    }
}

fn not_found(fault: String) -> Error {
    Error::new(ErrorKind::NotFound, fault)
}

impl Catalog {
    /// How to rebuild a moment of one timeline, if what that needs is still kept.
    pub(super) fn plan(&self, timeline: &Timeline, until: Moment) -> Option<Plan> {
        let leg_from = |first| Leg { records: first..=timeline.tip.sequence, until };
        let is_early_enough = |own: &&Snapshot| !until.precedes(own.position, own.time);
        if let Some(snapshot) = self.snapshots_of(timeline).rfind(is_early_enough) {
            let legs = vec![leg_from(snapshot.sequence)];
            return Some(Plan { snapshot: Some(snapshot.clone()), legs });
        }
        let mut plan = match timeline.origin {
            _ if timeline.opened < self.floor => return None,
            Origin::Snapshot => return None,
            Origin::Empty => Plan { snapshot: None, legs: Vec::new() },
            Origin::Fork(parent) => {
                let parent = self.timeline(parent).filter(|_| parent < timeline.number)?;
                self.plan(parent, Moment::Position(timeline.after))?
            }
        };
        plan.legs.push(leg_from(timeline.opened));
        Some(plan)
    }

    /// How to rebuild a moment, or why it cannot be.
    pub(super) fn resolve(&self, until: Moment) -> Result<Plan> {
        let timeline = match until {
            Moment::Time(time) => self.timeline_at_time(time)?,
            Moment::Position(position) => self.timeline_at_position(position),
            Moment::InTimeline { timeline, position } => {
                let found = self.timeline(timeline).filter(|found| found.has(position));
                Some(found.ok_or_else(|| {
                    not_found(format!(
                        "timeline {timeline} has no position {position}; {}",
                        self.extent()
                    ))
                })?)
            }
        };
        let plan = timeline.and_then(|timeline| self.plan(timeline, until));
        plan.ok_or_else(|| {
            not_found(format!("the archive cannot restore {until}; {}", self.extent()))
        })
    }

    /// The timeline that was the store's history at a time.
    fn timeline_at_time(&self, time: SystemTime) -> Result<Option<&Timeline>> {
        let Some(place) = self.timelines.iter().rposition(|own| own.began <= Some(time)) else {
            return Ok(None);
        };
        let found = &self.timelines[place];
        let next = self.timelines.get(place + 1);
        if next.is_some_and(|next| next.origin == Origin::Snapshot) && found.tip.time < Some(time) {
            return Err(not_found(format!(
                "the archive may lack commits of that time, since it had to go on from a snapshot; {}",
                self.extent()
            )));
        }
        Ok(Some(found))
    }

    /// The timeline in which the store's present history has a position.
    fn timeline_at_position(&self, position: u64) -> Option<&Timeline> {
        let current = self.timelines.last()?;
        let is_present =
            |own: &&Timeline| own.tip.standing.shared_with(&current.tip.standing) >= position;
        self.timelines.iter().filter(|own| own.has(position)).rfind(is_present)
    }

    /// The timelines that have a commit at a position which is not the present history's.
    pub(super) fn rivals_at(&self, position: u64) -> Vec<u32> {
        let Some(current) = self.timelines.last() else { return Vec::new() };
        let differs =
            |own: &&Timeline| own.tip.standing.shared_with(&current.tip.standing) < position;
        let rivals = self.timelines.iter().filter(|own| own.has(position)).filter(differs);
        rivals.map(|rival| rival.number).collect()
    }

    /// What can be restored, for a message.
    fn extent(&self) -> String {
        let span = |timeline: &Timeline| {
            let (first, time) = match self.snapshots_of(timeline).next() {
                _ if timeline.opened >= self.floor && timeline.origin != Origin::Snapshot => {
                    (timeline.after + 1, timeline.began)
                }
                first => first.map(|first| (first.position, first.time))?,
            };
            let last = describe(timeline.tip.position(), timeline.tip.time);
            Some(format!(
                "timeline {} goes from {} to {last}",
                timeline.number,
                describe(first, time)
            ))
        };
        let spans: Vec<_> = self.timelines.iter().filter_map(span).collect();
        if spans.is_empty() { "it has no catalog".into() } else { spans.join("; ") }
    }
}

impl Timeline {
    fn has(&self, position: u64) -> bool {
        (self.after..=self.tip.position()).contains(&position)
    }
}

#[cfg(test)]
mod tests {
    use super::{super::catalog::tests::*, *};

    /// The position of the snapshot, and the first record of each leg.
    fn outline(story: &Story, until: Moment) -> Result<(Option<u64>, Vec<u64>)> {
        let Plan { snapshot, legs } = story.catalog.resolve(until)?;
        Ok((
            snapshot.map(|own| own.position),
            legs.iter().map(|leg| *leg.records.start()).collect(),
        ))
    }

    /// Positions 1 to 19 in records 2 to 20, and then a restore to 5 that has got to 8.
    fn restored() -> Story {
        let story = Story::default().open(Origin::Empty, 0, &[]).commits(9).snapshot().commits(10);
        story.open(Origin::Fork(1), 5, &[(5, 77)]).commits(3)
    }

    #[test]
    fn a_time_leads_to_the_timeline_that_was_current_then() {
        let story = restored();
        assert_eq!(outline(&story, Moment::Time(hour(9))), Ok((None, vec![1])));
        assert_eq!(outline(&story, Moment::Time(hour(20))), Ok((Some(9), vec![10])));
        assert_eq!(outline(&story, Moment::Time(hour(22))), Ok((None, vec![1, 21])));
        assert!(
            outline(&story, Moment::Time(hour(0))).unwrap_err().to_string().contains("goes from")
        );
    }

    #[test]
    fn a_position_is_the_present_historys() {
        let story = restored();
        assert_eq!(outline(&story, Moment::Position(7)), Ok((None, vec![1, 21])));
        assert_eq!(story.catalog.rivals_at(7), [1]);
        assert_eq!(story.catalog.rivals_at(5), [0; 0]);
        assert!(outline(&story, Moment::Position(12)).is_err());
        assert_eq!(story.catalog.rivals_at(12), [1]);
        assert_eq!(
            outline(&story, Moment::InTimeline { timeline: 1, position: 7 }),
            Ok((None, vec![1]))
        );
        assert!(outline(&story, Moment::Position(20)).is_err());
        assert!(outline(&story, Moment::InTimeline { timeline: 2, position: 9 }).is_err());
    }

    #[test]
    fn an_abandoned_timeline_never_stands_in_for_the_present_history() {
        let story = restored().open(Origin::Fork(1), 15, &[(15, 88)]).commits(1);
        assert_eq!(outline(&story, Moment::Position(7)), Ok((None, vec![1])));
        let story = restored().open(Origin::Snapshot, 50, &[(5, 77)]);
        assert!(outline(&story, Moment::Position(12)).is_err());
    }

    #[test]
    fn no_time_in_a_gap_is_restored() {
        let story =
            Story::default().open(Origin::Empty, 0, &[]).commits(4).open(Origin::Snapshot, 50, &[]);
        let in_gap = Moment::Time(hour(5) + std::time::Duration::from_secs(1));
        assert!(outline(&story, in_gap).unwrap_err().to_string().contains("may lack commits"));
        assert_eq!(outline(&story, Moment::Time(hour(5))), Ok((None, vec![1])));
        assert_eq!(outline(&story, Moment::Time(hour(6))), Ok((Some(50), vec![6])));
    }
}
