//! What the driver's monitors have learned about the servers. Pure.

use std::time::Duration;

use bson::{Document, Timestamp};
use lockstead_core::{Error, Result};
use mongodb::{
    ServerType, TopologyType,
    event::sdam::{SdamEvent, TopologyDescription},
    options::ServerAddress,
};

use super::trust::Term;

/// How long a majority may stand still before an arbiter's set counts as having none.
const STALL: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Topology {
    /// The primary, or every router.
    writable: Vec<ServerAddress>,
    has_secondary: bool,
    is_direct: bool,
    is_routed: bool,
    /// Whether the last member to answer named another as the primary.
    follows_another: bool,
    /// In a set with an arbiter: the last write that a majority has, and since when later ones wait.
    majority_at: Option<(Option<Timestamp>, Duration)>,
    has_no_majority: bool,
    last_failure: Option<String>,
}

impl Topology {
    pub(super) fn learn(&mut self, event: &SdamEvent, now: Duration) {
        match event {
            SdamEvent::TopologyDescriptionChanged(change) => {
                self.learn_servers(&change.new_description);
            }
            SdamEvent::ServerHeartbeatSucceeded(beat) => self.learn_hello(&beat.reply, now),
            SdamEvent::ServerHeartbeatFailed(beat) => {
                self.last_failure = Some(format!("{}: {}", beat.server_address, beat.failure.kind));
            }
            _ => {}
        }
    }

    fn learn_servers(&mut self, description: &TopologyDescription) {
        self.is_direct = description.topology_type() == TopologyType::Single;
        self.has_secondary = false;
        self.writable.clear();
        for (address, server) in description.servers() {
            match server.server_type() {
                ServerType::RsPrimary | ServerType::Standalone => {
                    self.writable.push(address.clone())
                }
                ServerType::Mongos | ServerType::LoadBalancer => {
                    self.is_routed = true;
                    self.writable.push(address.clone());
                }
                ServerType::RsSecondary => self.has_secondary = true,
                _ => {}
            }
        }
    }

    /// An arbiter's vote keeps a primary in office that can have no write confirmed.
    fn learn_hello(&mut self, hello: &Document, now: Duration) {
        self.follows_another = !is_primary(hello) && hello.contains_key("primary");
        if !is_primary(hello) {
            return;
        }
        let time_of = |name| {
            hello.get_document("lastWrite").ok()?.get_document(name).ok()?.get_timestamp("ts").ok()
        };
        let majority = time_of("majorityOpTime");
        let is_waiting = hello.contains_key("arbiters") && majority < time_of("opTime");
        let since =
            self.majority_at.filter(|(at, _)| *at == majority).map_or(now, |(_, since)| since);
        self.majority_at = is_waiting.then_some((majority, since));
        self.has_no_majority = is_waiting && now >= since + STALL;
    }

    /// Whether a server is there that takes writes, or that an election could make one.
    pub(super) fn has_answered(&self) -> bool {
        !self.writable.is_empty() || self.has_secondary
    }

    /// Whether there is a server to send to. An error says that waiting would not bring one.
    pub(super) fn has_primary(&self) -> Result<bool> {
        if self.writable.is_empty() && self.is_direct && self.has_secondary && self.follows_another
        {
            return Err(Error::unavailable(
                "MongoDB: `directConnection=true` names a secondary, whose data may be old; remove that option, or name the primary",
            ));
        }
        Ok(!self.writable.is_empty())
    }

    pub(super) fn check_majority(&self) -> Result<()> {
        if self.has_no_majority && !self.writable.is_empty() {
            return Err(Error::unavailable(
                "MongoDB: the replica set has no majority of data nodes, and only an arbiter keeps its primary in office; bring a data node back",
            ));
        }
        Ok(())
    }

    /// Whether other servers have taken the place of this one.
    pub(super) fn has_replaced(&self, server: &ServerAddress) -> bool {
        !self.writable.is_empty() && !self.writable.contains(server)
    }

    /// Whether requests go through `mongos`, which hides the primaries and their terms.
    pub(super) fn is_routed(&self) -> bool {
        self.is_routed
    }

    pub(super) fn last_failure(&self) -> &str {
        self.last_failure.as_deref().unwrap_or("no reply in time")
    }
}

/// The driver's first greeting is the older command, whose reply has the older name.
fn is_primary(hello: &Document) -> bool {
    ["isWritablePrimary", "ismaster"].iter().any(|name| hello.get_bool(name).unwrap_or(false))
}

/// The term of a primary that has just answered a heartbeat.
pub(super) fn term_in(event: &SdamEvent) -> Option<Term> {
    let SdamEvent::ServerHeartbeatSucceeded(beat) = event else { return None };
    beat.reply.get_object_id("electionId").ok()
}

#[cfg(test)]
mod tests {
    use bson::doc;

    use super::*;

    /// The seconds at which a primary that says these things, one a second, has no majority.
    fn stalled_at(has_arbiter: bool, majority_times: &[u32]) -> Vec<u64> {
        let mut topology = Topology { writable: vec![Default::default()], ..Topology::default() };
        let at = |time| doc! { "ts": Timestamp { time, increment: 1 } };
        let mut stalled = Vec::new();
        for (second, majority) in (0..).zip(majority_times) {
            let last_write = doc! { "opTime": at(9), "majorityOpTime": at(*majority) };
            let mut hello = doc! { "isWritablePrimary": true, "lastWrite": last_write };
            if has_arbiter {
                hello.insert("arbiters", ["a"].to_vec());
            }
            topology.learn_hello(&hello, Duration::from_secs(second));
            if topology.check_majority().is_err() {
                stalled.push(second);
            }
        }
        stalled
    }

    #[test]
    fn only_a_majority_that_stands_still_beside_an_arbiter_is_reported() {
        assert_eq!(stalled_at(true, &[1, 1, 1, 1, 1, 9]), [3, 4]);
        assert_eq!(stalled_at(false, &[1; 6]), [0; 0]);
        assert_eq!(stalled_at(true, &[1, 1, 2, 2, 3, 3]), [0; 0]);
        assert_eq!(stalled_at(true, &[9; 6]), [0; 0]);
    }
}
