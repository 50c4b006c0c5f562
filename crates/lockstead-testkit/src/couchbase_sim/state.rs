//! What the cluster holds.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock},
    time::{Instant, SystemTime},
};

use lockstead_core::Document;

use super::{
    ADMINISTRATOR, Calls, Faults,
    indexes::Index,
    nodes::{Node, Undo, VBucket, balanced, vbucket_of},
    query::{StatementLog, Transaction},
    roles::User,
};

pub(super) const DEFAULT: &str = "_default";
pub(super) const JSON_FLAGS: u32 = 0x0200_0000;

/// Bucket, scope and collection.
pub(super) type Path = [String; 3];

/// Outside the default collection, four of an id's 250 bytes are kept for the collection's own.
pub(super) fn is_legal_id(path: &Path, id: &str) -> bool {
    let max_bytes = if path[1..] == [DEFAULT; 2] { 250 } else { 246 };
    (1..=max_bytes).contains(&id.len())
}

pub(super) struct Cluster {
    pub uuid: String,
    /// The PEM certificate that signed the nodes'.
    pub authority: String,
    /// Data nodes come first.
    pub nodes: Vec<Node>,
    pub users: BTreeMap<String, User>,
    pub buckets: BTreeMap<String, Bucket>,
    pub collections: BTreeMap<Path, Collection>,
    pub transactions: BTreeMap<String, Transaction>,
    pub faults: Faults,
    pub calls: Calls,
    pub statements: StatementLog,
    /// The source of collection ids, manifest ids and map revisions.
    pub serial: u32,
    cas: u64,
}

pub(super) struct Bucket {
    pub ram_mb: u64,
    pub replicas: u64,
    pub max_ttl: u64,
    pub warm_up: u32,
    pub scopes: BTreeSet<String>,
    pub vbuckets: Vec<VBucket>,
}

#[derive(Default)]
pub(super) struct Collection {
    pub id: u32,
    pub max_ttl: i64,
    pub items: BTreeMap<String, Arc<Item>>,
    /// What the indexes still believe of the documents that have changed.
    pub unindexed: BTreeMap<String, Option<Arc<Item>>>,
    /// The CAS of each deleted document, and of each staged insert.
    pub tombstones: BTreeMap<String, u64>,
    pub locks: BTreeMap<String, Lock>,
    /// What stands in the `txn` attribute of documents and tombstones.
    pub staged: BTreeMap<String, Staged>,
    pub indexes: Vec<Index>,
    /// How many more requests the data service and the query service turn away.
    pub lag: [u32; 2],
}

#[derive(Clone, Default)]
pub(super) struct Item {
    pub bytes: Vec<u8>,
    pub flags: u32,
    pub cas: u64,
    pub expires: Option<Instant>,
    /// As queries see it.
    pub view: OnceLock<Document>,
}

impl Item {
    pub(super) fn with_cas(&self, cas: u64) -> Self {
        Self { bytes: self.bytes.clone(), cas, view: OnceLock::new(), ..*self }
    }

    /// When it expires, in seconds since 1970, or 0 for never.
    pub(super) fn expiry_date(&self) -> u64 {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
        self.expires.map_or(0, |at| (now + at.saturating_duration_since(Instant::now())).as_secs())
    }
}

/// A native lock. The document keeps its own CAS meanwhile.
pub(super) struct Lock {
    pub cas: u64,
    pub until: Option<Instant>,
}

/// A transaction's write that plain reads do not see yet.
pub(super) struct Staged {
    pub bytes: Option<Vec<u8>>,
    /// The query node that runs its transaction.
    pub node: usize,
    /// Whether its transaction has committed and will never finish.
    pub is_abandoned: bool,
}

impl Collection {
    pub(super) fn get(&self, id: &str) -> Option<&Arc<Item>> {
        self.items.get(id).filter(|item| item.expires.is_none_or(|at| Instant::now() < at))
    }

    /// The CAS of what is left of a document that was deleted or has expired.
    pub(super) fn tombstone(&self, id: &str) -> Option<u64> {
        self.tombstones.get(id).copied().or(self.items.get(id).map(|item| item.cas))
    }

    /// The CAS of the lock on a document, if it is locked.
    pub(super) fn lock_on(&self, id: &str) -> Option<u64> {
        let lock = self.locks.get(id).filter(|_| self.get(id).is_some())?;
        lock.until.is_none_or(|until| Instant::now() < until).then_some(lock.cas)
    }

    /// The CAS that a reader is told, which is a useless one while the document is locked.
    pub(super) fn shown_cas(&self, id: &str, item: &Item) -> u64 {
        if self.lock_on(id).is_some() { u64::MAX } else { item.cas }
    }

    /// Like any whole-document write, this ends a lock and drops a transaction's attribute.
    pub(super) fn set(&mut self, id: &str, item: Option<Item>) {
        self.staged.remove(id);
        self.locks.remove(id);
        self.tombstones.remove(id);
        let earlier = match item {
            Some(item) => self.items.insert(id.to_owned(), Arc::new(item)),
            None => self.items.remove(id),
        };
        self.unindexed.entry(id.to_owned()).or_insert(earlier);
    }
}

impl Cluster {
    pub(super) fn new(nodes: Vec<Node>, authority: String) -> Self {
        let (name, password) = ADMINISTRATOR.split_once(':').unwrap();
        let administrator = User { password: password.into(), roles: vec![vec!["admin".into()]] };
        Self {
            uuid: format!("{:032x}", rand::random::<u128>()),
            authority,
            nodes,
            users: [(name.to_owned(), administrator)].into(),
            buckets: BTreeMap::new(),
            collections: BTreeMap::new(),
            transactions: BTreeMap::new(),
            faults: Faults::default(),
            calls: Calls::default(),
            statements: StatementLog::default(),
            serial: 8,
            // Real ones are nanoseconds, and too large for a double.
            cas: 1_700_000_000_000_000_000,
        }
    }

    pub(super) fn next_cas(&mut self) -> u64 {
        self.cas += 1;
        self.cas
    }

    /// Writes or deletes a document on every copy.
    pub(super) fn store(&mut self, path: &Path, id: &str, item: Option<Item>) {
        let tombstone = item.is_none().then_some((id.to_owned(), self.cas));
        let collection = self.collections.get_mut(path).unwrap();
        collection.set(id, item);
        collection.tombstones.extend(tombstone);
        self.replicate(&path[0], id);
    }

    /// Writes or deletes a document, so that a failover would undo it until its vBucket's next write.
    pub(super) fn store_on_active_node(&mut self, path: &Path, id: &str, item: Option<Item>) {
        let earlier = self.collections[path].get(id).cloned();
        self.store(path, id, item);
        self.vbucket(&path[0], id).unreplicated = Some(Undo {
            path: path.clone(),
            id: id.to_owned(),
            earlier: earlier.map(Arc::unwrap_or_clone),
        });
    }

    /// Brings the replicas of a document's vBucket up to date.
    pub(super) fn replicate(&mut self, bucket: &str, id: &str) {
        self.vbucket(bucket, id).unreplicated = None;
    }

    fn vbucket(&mut self, bucket: &str, id: &str) -> &mut VBucket {
        &mut self.buckets.get_mut(bucket).unwrap().vbuckets[vbucket_of(id)]
    }

    /// Adds a bucket with its default collection.
    pub(super) fn add_bucket(&mut self, name: &str, replicas: u64) -> &mut Bucket {
        let vbuckets = balanced(&self.data_nodes(), replicas);
        let scopes = [DEFAULT.to_owned()].into();
        let bucket = Bucket { ram_mb: 128, replicas, max_ttl: 0, warm_up: 0, scopes, vbuckets };
        self.collections.insert([name, DEFAULT, DEFAULT].map(str::to_owned), Collection::default());
        self.serial += 1;
        self.buckets.entry(name.to_owned()).or_insert(bucket)
    }

    /// Creates whatever is missing of a path. `replicas` is for a new bucket.
    pub(super) fn ensure_keyspace(&mut self, path: &Path, replicas: u64) {
        if !self.buckets.contains_key(&path[0]) {
            self.add_bucket(&path[0], replicas);
        }
        self.buckets.get_mut(&path[0]).unwrap().scopes.insert(path[1].clone());
        let id = if path[1..] == [DEFAULT; 2] { 0 } else { self.serial };
        self.collections.entry(path.clone()).or_insert(Collection { id, ..Collection::default() });
        self.serial += 1;
    }
}
