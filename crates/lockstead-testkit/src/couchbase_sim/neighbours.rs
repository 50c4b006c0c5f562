//! What other programs and operators do to the cluster, without going through the network.

use super::{
    Simulator,
    roles::User,
    state::{Item, JSON_FLAGS, Lock, Path},
};

fn path(bucket: &str, scope: &str, collection: &str) -> Path {
    [bucket, scope, collection].map(str::to_owned)
}

impl Simulator {
    /// Creates whichever of a bucket, a scope and a collection is missing. A new bucket has as many
    /// replicas as the data nodes allow, up to two.
    pub fn create_keyspace(&self, bucket: &str, scope: &str, collection: &str) {
        let mut cluster = self.shared.cluster();
        let replicas = cluster.data_nodes().len().saturating_sub(1).min(2);
        cluster.ensure_keyspace(&path(bucket, scope, collection), replicas as u64);
    }

    /// Creates or replaces a user. A role is spelt `data_reader[bucket]` or
    /// `data_reader[bucket:scope]`, and what it names must exist.
    pub fn add_user(&self, name: &str, password: &str, roles: &[&str]) {
        let mut cluster = self.shared.cluster();
        let parse = |role: &&str| {
            let parsed = cluster.parse_role(role);
            parsed.unwrap_or_else(|| panic!("the role {role} is unknown, or is on nothing"))
        };
        let roles = roles.iter().map(parse).collect();
        cluster.users.insert(name.to_owned(), User { password: password.to_owned(), roles });
    }

    /// A plain upsert of a document that is not locked. It reaches the replicas at once.
    pub fn put_plain(&self, bucket: &str, scope: &str, collection: &str, id: &str, text: &str) {
        let path = path(bucket, scope, collection);
        let mut cluster = self.shared.cluster();
        assert!(cluster.collections[&path].lock_on(id).is_none(), "{id} is locked");
        let cas = cluster.next_cas();
        let item = Item { bytes: text.into(), flags: JSON_FLAGS, cas, ..Item::default() };
        cluster.store(&path, id, Some(item));
    }

    /// A plain get.
    pub fn read_plain(
        &self,
        bucket: &str,
        scope: &str,
        collection: &str,
        id: &str,
    ) -> Option<String> {
        let cluster = self.shared.cluster();
        let item = cluster.collections.get(&path(bucket, scope, collection))?.get(id)?;
        Some(String::from_utf8_lossy(&item.bytes).into_owned())
    }

    /// A `getAndLock` that never times out, of a document that exists and is not locked. Returns
    /// the lock's CAS.
    pub fn lock(&self, bucket: &str, scope: &str, collection: &str, id: &str) -> u64 {
        let mut cluster = self.shared.cluster();
        let cas = cluster.next_cas();
        let collection = cluster.collections.get_mut(&path(bucket, scope, collection)).unwrap();
        assert!(collection.get(id).is_some(), "{id} does not exist");
        assert!(collection.lock_on(id).is_none(), "{id} is locked");
        collection.locks.insert(id.to_owned(), Lock { cas, until: None });
        cas
    }

    /// Ends a document's lock, if it has one. The CAS from before the lock is current again.
    pub fn unlock(&self, bucket: &str, scope: &str, collection: &str, id: &str) {
        let mut cluster = self.shared.cluster();
        cluster.collections.get_mut(&path(bucket, scope, collection)).unwrap().locks.remove(id);
    }
}
