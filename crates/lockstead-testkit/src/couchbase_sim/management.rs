//! The management API.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{
    faults::spend,
    net::Call,
    roles::User,
    state::{Bucket, Cluster, Collection, DEFAULT},
};

const MEMORY_QUOTA_MB: u64 = 4096;

type Reply = (u16, Value);
type Form = BTreeMap<String, String>;

fn refusal(status: u16, message: impl Into<String>) -> Reply {
    (status, json!({"errors": {"_": message.into()}}))
}

fn not_found() -> Reply {
    refusal(404, "not found")
}

fn forbidden() -> Reply {
    (403, json!({"message": "Forbidden. The user lacks a permission"}))
}

fn only(form: &Form, known: &[&str]) -> Result<(), Reply> {
    let unknown = form.keys().find(|name| !known.contains(&name.as_str()));
    unknown.map_or(Ok(()), |name| Err(refusal(400, format!("unsupported key {name}"))))
}

fn name(
    form: &Form,
    max_bytes: usize,
    punctuation: &str,
    not_first: &[char],
) -> Result<String, Reply> {
    let is_legal = |name: &&String| {
        (1..=max_bytes).contains(&name.len())
            && !name.starts_with(not_first)
            && name.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
    };
    form.get("name").filter(is_legal).cloned().ok_or_else(|| refusal(400, "the name is not legal"))
}

fn number<T: std::str::FromStr>(form: &Form, name: &str, default: T) -> Result<T, Reply> {
    form.get(name).map_or(Ok(default), |text| {
        text.parse().map_err(|_| refusal(400, format!("{name} is not a number")))
    })
}

pub(super) fn answer(cluster: &mut Cluster, call: &Call) -> Reply {
    cluster.calls.note(format!("{} {}", call.method, call.path));
    if cluster.is_too_busy() {
        return refusal(503, "the server is busy");
    }
    let decoded = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
    let parts: Vec<_> = call.path.split('/').skip(1).map(decoded).collect();
    let form = form_urlencoded::parse(&call.body).into_owned().collect();
    let route = cluster.route(call, &parts.iter().map(String::as_str).collect::<Vec<_>>(), &form);
    route.unwrap_or_else(|refusal| refusal)
}

impl Cluster {
    /// Counts a management call, and says whether to turn it away.
    pub(super) fn is_too_busy(&mut self) -> bool {
        let rate = self.calls.note_management();
        spend(&mut self.faults.busy_calls)
            || self.faults.saturation.is_some_and(|limit| rate > limit)
    }

    fn route(&mut self, call: &Call, parts: &[&str], form: &Form) -> Result<Reply, Reply> {
        let user = &*call.user;
        let method = &*call.method;
        if (method != "GET" || parts.first() == Some(&"settings")) && !self.is_administrator(user) {
            return Err(forbidden());
        }
        let body = match (method, parts) {
            ("GET", ["pools"]) => json!({"isEnterprise": self.faults.is_enterprise}),
            ("GET", ["pools", "default"]) => json!({
                "nodes": [{"services": ["index", "kv", "n1ql"]}, {"services": ["n1ql"]}],
                "memoryQuota": MEMORY_QUOTA_MB,
                "maxBucketCount": self.faults.max_buckets,
                "maxCollectionCount": self.faults.max_collections,
            }),
            ("GET", ["pools", "default", "nodeServices"]) => self.map(None),
            ("GET", ["pools", "default", "buckets"]) => {
                let visible = self
                    .buckets
                    .iter()
                    .filter(|(name, _)| self.shows(user, std::slice::from_ref(name)));
                visible.map(|(name, bucket)| describe(name, bucket)).collect()
            }
            ("POST", ["pools", "default", "buckets"]) => return self.create_bucket(form),
            (_, ["pools", "default", "buckets", bucket, rest @ ..]) => {
                if !self.shows(user, &[(*bucket).to_owned()]) {
                    return Err(forbidden());
                }
                self.in_bucket(call, bucket, rest, form)?
            }
            ("GET", ["indexStatus"]) => self.index_status(user),
            ("GET", ["whoami"]) => self.users[user].describe(user),
            ("GET", ["settings", "rbac", "users", "local", name]) => {
                self.users.get(*name).ok_or_else(not_found)?.describe(name)
            }
            ("PUT", ["settings", "rbac", "users", "local", name]) => self.put_user(name, form)?,
            _ => return Err(refusal(405, "the simulator has no such call")),
        };
        Ok((200, body))
    }

    fn create_bucket(&mut self, form: &Form) -> Result<Reply, Reply> {
        only(
            form,
            &["name", "bucketType", "storageBackend", "ramQuotaMB", "replicaNumber", "maxTTL"],
        )?;
        let name = name(form, 100, "_.%-", &['.'])?;
        let ram_mb = number(form, "ramQuotaMB", 0)?;
        let replicas = number(form, "replicaNumber", 1)?;
        let used: u64 = self.buckets.values().map(|bucket| bucket.ram_mb).sum();
        if self.buckets.contains_key(&name) {
            return Err(refusal(400, "a bucket with that name already exists"));
        }
        if ram_mb < 100
            || used + ram_mb > MEMORY_QUOTA_MB
            || replicas > 3
            || self.buckets.len() >= self.faults.max_buckets
        {
            return Err(refusal(400, "the cluster cannot hold such a bucket"));
        }
        let bucket = Bucket {
            ram_mb,
            replicas,
            max_ttl: number(form, "maxTTL", 0)?,
            warm_up: self.faults.warm_up,
            scopes: [DEFAULT.to_owned()].into(),
        };
        self.collections
            .insert([name.clone(), DEFAULT.into(), DEFAULT.into()], Collection::default());
        self.buckets.insert(name, bucket);
        self.serial += 1;
        Ok((202, Value::Null))
    }

    fn in_bucket(
        &mut self,
        call: &Call,
        bucket_name: &str,
        parts: &[&str],
        form: &Form,
    ) -> Result<Value, Reply> {
        let bucket = self.buckets.get_mut(bucket_name).ok_or_else(not_found)?;
        match (&*call.method, parts) {
            ("GET", []) => {
                let described = describe(bucket_name, bucket);
                spend(&mut bucket.warm_up);
                return Ok(described);
            }
            ("GET", ["scopes"]) => return Ok(self.manifest(&call.user, bucket_name)),
            ("DELETE", []) => {
                self.buckets.remove(bucket_name);
                self.drop_within(&[bucket_name]);
            }
            _ if bucket.warm_up > 0 => return Err(refusal(503, "the bucket is warming up")),
            // It covers the data service, and the query service goes on lagging.
            ("POST", ["scopes", "@ensureManifest", _]) => {
                self.collections
                    .iter_mut()
                    .filter(|(path, _)| path[0] == bucket_name)
                    .for_each(|(_, own)| own.lag[0] = 0);
            }
            ("POST", ["scopes"]) => {
                only(form, &["name"])?;
                if !bucket.scopes.insert(name(form, 251, "_%-", &['_', '%'])?) {
                    return Err(refusal(400, "a scope with that name already exists"));
                }
            }
            (_, ["scopes", scope, ..]) if !bucket.scopes.contains(*scope) => {
                return Err(not_found());
            }
            ("DELETE", ["scopes", DEFAULT]) => {
                return Err(refusal(400, "the default scope cannot be dropped"));
            }
            ("DELETE", ["scopes", scope]) => {
                bucket.scopes.remove(*scope);
                self.drop_within(&[bucket_name, scope]);
            }
            ("POST", ["scopes", scope, "collections"]) => {
                only(form, &["name", "maxTTL"])?;
                let path = [
                    bucket_name.to_owned(),
                    (*scope).to_owned(),
                    name(form, 251, "_%-", &['_', '%'])?,
                ];
                if self.collections.contains_key(&path) {
                    return Err(refusal(400, "a collection with that name already exists"));
                }
                if self.collections.keys().filter(|path| path[2] != DEFAULT).count()
                    >= self.faults.max_collections
                {
                    return Err(refusal(400, "the cluster has its maximum number of collections"));
                }
                let max_ttl = number(form, "maxTTL", 0)?;
                let lag = [self.faults.manifest_lag; 2];
                self.collections.insert(
                    path,
                    Collection { id: self.serial, max_ttl, lag, ..Collection::default() },
                );
            }
            ("DELETE", ["scopes", scope, "collections", collection]) => {
                let path = [bucket_name, scope, collection];
                self.collections.get(&path.map(str::to_owned)).ok_or_else(not_found)?;
                self.drop_within(&path);
            }
            _ => return Err(refusal(405, "the simulator has no such call")),
        }
        self.serial += 1;
        Ok(json!({"uid": format!("{:x}", self.serial)}))
    }

    /// Drops the collections under a path, and the roles on it.
    fn drop_within(&mut self, prefix: &[&str]) {
        let is_within =
            |path: &[String]| path.get(..prefix.len()).is_some_and(|start| start == prefix);
        self.collections.retain(|path, _| !is_within(path));
        self.users.values_mut().for_each(|user| user.roles.retain(|role| !is_within(&role[1..])));
    }

    fn manifest(&self, user: &str, bucket: &str) -> Value {
        let scope = |scope: &String| {
            let within = self.collections.iter().filter(|(path, _)| {
                path[0] == bucket && path[1] == *scope && self.shows(user, *path)
            });
            let collections = within.map(|(path, own)| json!({"name": path[2], "uid": format!("{:x}", own.id), "maxTTL": own.max_ttl}));
            json!({"name": scope, "uid": "0", "collections": collections.collect::<Value>()})
        };
        let visible = self.buckets[bucket]
            .scopes
            .iter()
            .filter(|scope| self.shows(user, &[bucket.to_owned(), (*scope).clone()]));
        json!({"uid": format!("{:x}", self.serial), "scopes": visible.map(scope).collect::<Value>()})
    }

    fn put_user(&mut self, name: &str, form: &Form) -> Result<Value, Reply> {
        only(form, &["name", "password", "roles"])?;
        let asked = form.get("roles").into_iter().flat_map(|roles| roles.split(','));
        let roles = asked.map(|role| {
            self.parse_role(role).ok_or_else(|| {
                refusal(400, format!("the role {role} is unknown, or is on nothing"))
            })
        });
        let roles = roles.collect::<Result<_, _>>()?;
        let password = form.get("password").or(self.users.get(name).map(|user| &user.password));
        let password = password
            .filter(|password| password.len() >= 6)
            .ok_or_else(|| refusal(400, "a password has at least 6 characters"))?;
        self.users.insert(name.to_owned(), User { password: password.clone(), roles });
        Ok(Value::Null)
    }
}

fn describe(name: &str, bucket: &Bucket) -> Value {
    json!({
        "name": name,
        "bucketType": "membase",
        "replicaNumber": bucket.replicas,
        "maxTTL": bucket.max_ttl,
        "quota": {"ram": bucket.ram_mb << 20, "rawRAM": bucket.ram_mb << 20},
        "nodes": [{"status": if bucket.warm_up > 0 { "warmup" } else { "healthy" }}],
    })
}
