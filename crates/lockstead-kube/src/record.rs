//! A Lease, and the three changes that a candidate makes to one.

use std::time::Duration;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use lockstead_core::{Error, Result, seam::Leader};
use serde_json::{Value, json};

/// The fields that an election owns.
const FIELDS: [&str; 5] =
    ["holderIdentity", "leaseDurationSeconds", "acquireTime", "renewTime", "leaseTransitions"];

/// A Lease as plain JSON, so that an update keeps fields that are newer than this program, and
/// carries the `resourceVersion` that was read.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record(Value);

impl Record {
    /// A Lease that does not exist yet.
    pub fn blank(name: &str) -> Self {
        let metadata = json!({ "name": name });
        Self(
            json!({ "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata }),
        )
    }

    /// Reads the API server's reply. Without a version, an update would be unconditional.
    pub fn parse(reply: &str) -> Option<Self> {
        let record = Self(serde_json::from_str(reply).ok()?);
        let has_spec = matches!(record.0["spec"], Value::Object(_) | Value::Null);
        (record.0["kind"] == "Lease" && has_spec && record.is_stored()).then_some(record)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.to_string().into_bytes()
    }

    pub fn is_stored(&self) -> bool {
        self.0["metadata"]["resourceVersion"].as_str().is_some_and(|version| !version.is_empty())
    }

    pub fn holder(&self) -> Option<&str> {
        self.0["spec"]["holderIdentity"].as_str().filter(|holder| !holder.is_empty())
    }

    pub fn leader(&self) -> Option<Leader> {
        Some(Leader { identity: self.holder()?.to_owned(), term: self.transitions().into() })
    }

    pub fn duration(&self) -> Option<Duration> {
        self.number("leaseDurationSeconds").map(|seconds| Duration::from_secs(seconds.into()))
    }

    /// Whether the two differ only in what is no sign of life, such as a label.
    pub fn has_heartbeat_of(&self, other: &Self) -> bool {
        FIELDS.iter().all(|field| self.0["spec"][field] == other.0["spec"][field])
    }

    pub fn transitions(&self) -> u32 {
        self.number("leaseTransitions").unwrap_or(0)
    }

    fn number(&self, field: &str) -> Option<u32> {
        self.0["spec"][field].as_u64()?.try_into().ok()
    }

    /// At the start of a new term, which counts as a transition even if the holder is the same.
    pub fn claimed(&self, identity: &str, lease: Duration, wall: Duration) -> Result<Self> {
        // The field is a signed 32-bit number that must not be negative.
        let next = self.transitions().wrapping_add(1) & i32::MAX.unsigned_abs();
        let now = timestamp(wall)?;
        let transitions = if self.is_stored() { next } else { 0 };
        Ok(self.with(identity, lease, now.clone(), now, transitions))
    }

    /// With the term of `leader` extended.
    pub fn renewed(&self, leader: &Leader, lease: Duration, wall: Duration) -> Result<Self> {
        let now = timestamp(wall)?;
        let acquired = Some(&self.0["spec"]["acquireTime"]).filter(|time| time.is_string());
        let acquired = acquired.unwrap_or(&now).clone();
        Ok(self.with(&leader.identity, lease, acquired, now, leader.term))
    }

    /// Free for anybody, as client-go and Fabric8 leave it.
    pub fn released(&self, wall: Duration) -> Result<Self> {
        let now = timestamp(wall)?;
        Ok(self.with("", Duration::from_secs(1), now.clone(), now, self.transitions()))
    }

    /// Sets every field, because Fabric8 fails on a record that lacks one.
    fn with(
        &self,
        holder: &str,
        lease: Duration,
        acquired: Value,
        renewed: Value,
        transitions: impl Into<Value>,
    ) -> Self {
        let values = [holder.into(), lease.as_secs().into(), acquired, renewed, transitions.into()];
        let mut record = self.clone();
        for (field, value) in FIELDS.into_iter().zip(values) {
            record.0["spec"][field] = value;
        }
        record
    }
}

/// The API server accepts exactly six fractional digits, at a whole second too.
fn timestamp(wall: Duration) -> Result<Value> {
    let time =
        i64::try_from(wall.as_micros()).ok().and_then(|t| Timestamp::from_microsecond(t).ok());
    time.and_then(|time| serde_json::to_value(MicroTime(time)).ok())
        .ok_or_else(|| Error::invalid("this machine's clock is past the year 9999; set it right"))
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    const LEASE: Duration = Duration::from_secs(15);

    pub fn stored(spec: Value) -> Record {
        let lease =
            json!({ "kind": "Lease", "metadata": { "resourceVersion": "7" }, "spec": spec });
        Record::parse(&lease.to_string()).unwrap()
    }

    #[test]
    fn times_have_six_digits() {
        for (nanos, fraction) in [(0, "000000"), (120_000_000, "120000"), (999_999_999, "999999")] {
            let expected = format!("1970-01-01T00:00:01.{fraction}Z");
            assert_eq!(timestamp(Duration::new(1, nanos)), Ok(expected.into()));
        }
        assert!(timestamp(Duration::MAX).is_err());
    }

    #[test]
    fn every_change_writes_every_field_and_keeps_the_rest() {
        let record = stored(json!({ "future": 1 }));
        let leader = Leader { identity: "a".into(), term: 1 };
        let changes = [
            record.claimed("a", LEASE, LEASE),
            record.renewed(&leader, LEASE, LEASE),
            record.released(LEASE),
        ];
        for Record(changed) in changes.map(Result::unwrap) {
            assert!(FIELDS.iter().all(|field| !changed["spec"][field].is_null()), "{changed}");
            assert_eq!(changed["spec"]["future"], 1);
            assert_eq!(changed["metadata"]["resourceVersion"], "7");
        }
    }

    #[test]
    fn transitions_start_at_zero_and_never_go_negative() {
        let next = |record: Record| record.claimed("a", LEASE, LEASE).unwrap().transitions();
        assert_eq!(next(Record::blank("a")), 0);
        assert_eq!(next(stored(Value::Null)), 1);
        assert_eq!(next(stored(json!({ "leaseTransitions": i32::MAX }))), 0);
    }

    #[test]
    fn a_reply_that_is_not_a_stored_lease_is_refused() {
        let odd_spec = r#"{"kind":"Lease","metadata":{"resourceVersion":"1"},"spec":3}"#;
        for reply in ["", "<html>", "[]", r#"{"kind":"Lease"}"#, odd_spec] {
            assert_eq!(Record::parse(reply), None);
        }
    }
}
