//! Points in a store's history, as users name them. Pure.

use std::{fmt, str::FromStr, time::SystemTime};

use jiff::Timestamp;
use lockstead_core::{Error, Result};

use super::Entry;
use crate::definition::time::parse_time;

/// A point in a store's history. As text it is a time in RFC 3339, a position such as `1042`, or a
/// timeline and a position such as `2:1042`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// A time on the primary's wall clock.
    Time(SystemTime),
    /// A commit, by its position.
    Position(u64),
    /// A commit in one of an archive's timelines. After a restore, two commits can have one position.
    InTimeline {
        /// The timeline's number, from 1.
        timeline: u32,
        /// The commit's position there.
        position: u64,
    },
}

impl Moment {
    /// Whether a commit with this position and time came after this moment. One without a time
    /// comes before every time.
    pub(super) fn precedes(self, position: u64, time: Option<SystemTime>) -> bool {
        match self {
            Self::Time(own) => Some(own) < time,
            Self::Position(own) | Self::InTimeline { position: own, .. } => own < position,
        }
    }

    /// Whether it came before this moment.
    pub(super) fn follows(self, position: u64, time: Option<SystemTime>) -> bool {
        match self {
            Self::Time(own) => Some(own) > time,
            Self::Position(own) | Self::InTimeline { position: own, .. } => own > position,
        }
    }

    pub(super) fn precedes_entry(self, entry: &Entry) -> bool {
        self.precedes(entry.position(), entry.time())
    }

    pub(super) fn follows_entry(self, entry: &Entry) -> bool {
        self.follows(entry.position(), entry.time())
    }

    pub(super) fn position(self) -> Option<u64> {
        match self {
            Self::Time(_) => None,
            Self::Position(position) | Self::InTimeline { position, .. } => Some(position),
        }
    }

    /// Refuses a timeline, for a source that has one history.
    pub(super) fn check_no_timeline(self) -> Result<()> {
        if let Self::InTimeline { .. } = self {
            return Err(Error::invalid("only an archive has timelines; write the position alone"));
        }
        Ok(())
    }
}

impl FromStr for Moment {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let in_timeline = || {
            let (timeline, position) = text.split_once(':')?;
            Some(Self::InTimeline {
                timeline: timeline.parse().ok()?,
                position: position.parse().ok()?,
            })
        };
        match text.parse().ok().map(Self::Position).or_else(in_timeline) {
            Some(commit) => Ok(commit),
            None => parse_time(text)
                .map(Self::Time)
                .map_err(|error| Error::invalid(format!("{error}, or a position such as 1042"))),
        }
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Time(time) => {
                write!(f, "{:.6}", Timestamp::try_from(*time).unwrap_or(Timestamp::MAX))
            }
            Self::Position(position) => write!(f, "{position}"),
            Self::InTimeline { timeline, position } => write!(f, "{timeline}:{position}"),
        }
    }
}

/// A commit in a message: "position 7, of 2027-…".
pub(super) fn describe(position: u64, time: Option<SystemTime>) -> String {
    match time {
        Some(time) => format!("position {position}, of {}", Moment::Time(time)),
        None => format!("position {position}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_reads_back_as_it_is_shown() {
        for text in ["1042", "2:1042", "2027-03-01T03:00:00.000007Z"] {
            assert_eq!(text.parse::<Moment>().unwrap().to_string(), text);
        }
        assert_eq!(
            " 2027-03-01 05:00:00+02:00\n".parse::<Moment>(),
            "2027-03-01T03:00:00Z".parse::<Moment>()
        );
    }

    #[test]
    fn a_time_without_a_date_or_an_offset_is_refused() {
        for text in ["", "-1", "yesterday", "03:00:00", "2027-03-01", "2027-03-01T03:00:00"] {
            let error = text.parse::<Moment>().unwrap_err().to_string();
            assert!(error.ends_with("or a position such as 1042"), "{error}");
        }
    }
}
