//! The ticks of a cron expression in a time zone, in milliseconds since 1970. Pure.

use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule, Year},
};
use jiff::{ZonedDateTime, tz::TimeZone};
use lockstead_core::{Error, Result, suggestion};

use super::time::timestamp;

const MAX_CRON_BYTES: usize = 1000;

pub(crate) struct Calendar {
    cron: Cron,
    zone: TimeZone,
}

pub(crate) fn parse_cron(text: &str) -> Result<Cron> {
    let refusal = |cause: &dyn std::fmt::Display| {
        Error::invalid(format!(
            "{text:.100?} is no cron expression such as \"0 3 * * *\": {:.200}",
            cause.to_string()
        ))
    };
    if text.len() > MAX_CRON_BYTES {
        return Err(refusal(&format_args!("it is over {MAX_CRON_BYTES} bytes")));
    }
    let parse = |rule| {
        // Spring writes `0/5` for `*/5`.
        let parser =
            CronParser::builder().year(Year::Disallowed).sloppy_ranges(true).fixed_time_rule(rule);
        parser.build().parse(text).map_err(|cause| refusal(&cause))
    };
    // A time of day runs once when the clocks change. What runs in every hour just goes on.
    let mut cron = parse(FixedTimeRule::All)?;
    if (0..24).all(|hour| cron.pattern.hour_match(hour).unwrap_or(false)) {
        cron = parse(FixedTimeRule::SingleValue)?;
    }
    match Calendar::new(cron.clone(), TimeZone::UTC).next_after(0) {
        Some(_) => Ok(cron),
        None => Err(refusal(&"no such day ever comes")),
    }
}

pub(crate) fn parse_zone(name: &str) -> Result<TimeZone> {
    TimeZone::get(name).ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
        let known: Vec<_> = jiff::tz::db().available().map(|name| name.to_string()).collect();
        let nearest = suggestion(name, known.iter().map(String::as_str));
        Error::invalid(format!(
            "{name:.100?} is no IANA time zone such as \"Europe/Bucharest\"{nearest}"
        ))
    })
}

impl Calendar {
    pub(crate) fn new(cron: Cron, zone: TimeZone) -> Self {
        Self { cron, zone }
    }

    pub(crate) fn next_after(&self, time: u64) -> Option<u64> {
        let whole_second = ZonedDateTime::new(timestamp(time - time % 1000), self.zone.clone());
        let tick = self.cron.find_next_occurrence(&whole_second, false).ok()?;
        tick.timestamp().as_millisecond().try_into().ok()
    }

    /// The last tick that has come by `now`, given one that has.
    pub(crate) fn latest(&self, mut tick: u64, now: u64) -> u64 {
        // By halves, since an outage can cover millions. No tick lies after `limit` and by `now`.
        let mut limit = now;
        while tick < limit {
            let middle = tick.midpoint(limit);
            match self.next_after(middle).filter(|later| *later <= now) {
                Some(later) => tick = later,
                None => limit = middle,
            }
        }
        tick
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::definition::time::{parse_time, to_millis};

    fn at(text: &str) -> u64 {
        to_millis(parse_time(text).unwrap())
    }

    fn calendar(cron: &str) -> Calendar {
        Calendar::new(parse_cron(cron).unwrap(), parse_zone("Europe/Bucharest").unwrap())
    }

    #[test]
    fn a_time_that_the_clocks_skip_or_repeat_runs_once() {
        for (cron, from, expected) in [
            (
                "30 3 * * *",
                "2027-03-27T12:00:00Z",
                ["2027-03-28T04:00:00+03:00", "2027-03-29T03:30:00+03:00"],
            ),
            (
                "30 3,15 * * *",
                "2027-03-27T18:00:00Z",
                ["2027-03-28T04:00:00+03:00", "2027-03-28T15:30:00+03:00"],
            ),
            (
                "30 3 * * *",
                "2027-10-30T12:00:00Z",
                ["2027-10-31T03:30:00+03:00", "2027-11-01T03:30:00+02:00"],
            ),
            (
                "0 0/30 3 * * ?",
                "2027-10-31T03:10:00+03:00",
                ["2027-10-31T03:30:00+03:00", "2027-11-01T03:00:00+02:00"],
            ),
            (
                "30 * * * *",
                "2027-10-31T03:10:00+03:00",
                ["2027-10-31T03:30:00+03:00", "2027-10-31T03:30:00+02:00"],
            ),
        ] {
            let first = calendar(cron).next_after(at(from)).unwrap();
            assert_eq!(
                [first, calendar(cron).next_after(first).unwrap()],
                expected.map(at),
                "{cron}"
            );
        }
    }

    #[test]
    fn the_latest_tick_is_found_among_millions() {
        let first = at("2027-01-01T00:00:00+02:00");
        let latest = |now| calendar("* * * * 1 *").latest(first, at(now));
        assert_eq!(latest("2027-06-01T00:00:00Z"), at("2027-01-31T23:59:59+02:00"));
        assert_eq!(latest("2027-01-02T00:00:00.5Z"), at("2027-01-02T00:00:00Z"));
    }

    #[test]
    fn an_expression_that_never_ticks_is_refused() {
        for cron in ["0 3 30 2 *", "61 * * * *", "* * * *", "", "@reboot"] {
            assert!(parse_cron(cron).is_err(), "{cron}");
        }
    }
}
