//! How the simulator can be told to misbehave, and what it counts.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

/// How one index's build goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Build {
    /// It advances steadily for this long.
    Takes(Duration),
    /// It stops at this percentage.
    Stuck(u8),
    /// It goes offline with this message.
    Fails(String),
    /// It fails, and the index stays `deferred` with this message.
    Errs(String),
    /// It fails, and the index stays `building` with this message.
    ErrsWhileBuilding(String),
    /// The index stays scheduled for creation.
    Queued,
    /// It begins, and the indexer pauses.
    Paused,
}

/// The release of Couchbase Server whose roles and messages the cluster has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Version {
    /// A query without a usable index fails.
    V7_2,
    /// A query without a usable index is a sequential scan, which needs a role of its own.
    #[default]
    V7_6,
}

/// What happens to one `COMMIT` once its writes are staged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommitFault {
    /// It waits for [`release_commits`](super::Simulator::release_commits).
    Hold,
    /// It takes effect and is reported as ambiguous.
    Ambiguous,
    /// It is committed, and its node dies with the documents still staged.
    Abandon,
}

/// The cluster's faults and limits. A count is used up by the requests that it hits.
#[derive(Clone, Debug)]
pub struct Faults {
    /// For an index's name, how the next indexes that are created with it get built.
    pub builds: BTreeMap<String, VecDeque<Build>>,
    /// How any other index gets built.
    pub usual_build: Build,
    /// For the next `CREATE INDEX` statements, each answered with code 5000: the message, and
    /// whether the index is created all the same.
    pub index_replies: VecDeque<(String, bool)>,
    /// How many requests each of the data and query services turns away for a new collection.
    pub manifest_lag: u32,
    /// How many looks at a new bucket show it warming up.
    pub warm_up: u32,
    /// For the next durable writes, each answered as ambiguous: whether it takes effect.
    pub ambiguous_writes: VecDeque<bool>,
    /// What happens to the next commits.
    pub commits: VecDeque<CommitFault>,
    /// How many management calls to turn away as busy.
    pub busy_calls: u32,
    /// Past this many management calls in a second, the rest are turned away as busy.
    pub saturation: Option<usize>,
    /// The most buckets.
    pub max_buckets: usize,
    /// The most collections in all buckets, not counting default ones.
    pub max_collections: usize,
    /// Without it there are no index replicas, and no roles narrower than a bucket.
    pub is_enterprise: bool,
    /// The server's release.
    pub version: Version,
}

impl Default for Faults {
    fn default() -> Self {
        Self {
            builds: BTreeMap::new(),
            usual_build: Build::Takes(Duration::ZERO),
            index_replies: VecDeque::new(),
            manifest_lag: 0,
            warm_up: 0,
            ambiguous_writes: VecDeque::new(),
            commits: VecDeque::new(),
            busy_calls: 0,
            saturation: None,
            max_buckets: 30,
            max_collections: 1000,
            is_enterprise: true,
            version: Version::default(),
        }
    }
}

/// Uses up one of a count, if any is left.
pub(super) fn spend(count: &mut u32) -> bool {
    count.checked_sub(1).map(|left| *count = left).is_some()
}

/// Counts of requests.
#[derive(Clone, Debug, Default)]
pub struct Calls {
    /// By kind: `kv 0x03`, `POST /pools/default/buckets`, or a statement's first words, such as
    /// `BUILD INDEX`. Some count again as `durable write`, `sequential scan` or, for a key-value
    /// request that meets a native lock, `locked document`.
    pub by_kind: BTreeMap<String, usize>,
    /// The most management calls within one second, counting statements about indexes.
    pub peak_management_rate: usize,
    /// The most indexes that were building at once.
    pub peak_builds: usize,
    /// The rows that `SELECT`s on collections have sent.
    pub rows_returned: usize,
    last_second: VecDeque<Instant>,
}

impl Calls {
    /// How many requests there were of the kinds that start with `prefix`.
    pub fn count(&self, prefix: &str) -> usize {
        self.by_kind.iter().filter(|(kind, _)| kind.starts_with(prefix)).map(|(_, n)| n).sum()
    }

    pub(super) fn note(&mut self, kind: String) {
        *self.by_kind.entry(kind).or_default() += 1;
    }

    /// Counts a management call, and returns how many the last second has had.
    pub(super) fn note_management(&mut self) -> usize {
        self.last_second.retain(|at| at.elapsed() < Duration::from_secs(1));
        self.last_second.push_back(Instant::now());
        self.peak_management_rate = self.peak_management_rate.max(self.last_second.len());
        self.last_second.len()
    }
}
