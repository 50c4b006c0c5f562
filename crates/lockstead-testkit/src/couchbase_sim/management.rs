//! The management API.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{
    Version,
    faults::spend,
    net::Call,
    nodes::{Membership, Node},
    roles::User,
    state::{Cluster, Collection, DEFAULT},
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

fn no_such_bucket() -> Reply {
    (404, "Requested resource not found.\r\n".into())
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
    let parts = Vec::from_iter(parts.iter().map(String::as_str));
    if cluster.nodes[call.node].membership == Membership::Removed {
        return answer_as_reset(cluster, call, &parts);
    }
    let route = cluster.authorize(call, &parts).and_then(|()| cluster.route(call, &parts, &form));
    route.unwrap_or_else(|refusal| refusal)
}

/// A node that has left the cluster is as if newly installed: to it, everyone is an administrator.
fn answer_as_reset(cluster: &Cluster, call: &Call, parts: &[&str]) -> Reply {
    let [plain, secure] = cluster.nodes[call.node].ports;
    let body = match (&*call.method, parts) {
        ("GET", ["pools"]) => cluster.pools(json!([]), json!([])),
        ("GET", ["pools", "default"]) => return (404, r#""unknown pool""#.into()),
        ("GET", ["pools", "default", "nodeServices"]) => json!({
            "rev": 1,
            "nodesExt": [{
                "thisNode": true,
                "services": {"mgmt": plain.management, "mgmtSSL": secure.management},
            }],
        }),
        ("GET", ["pools", "default", "buckets"]) => json!([]),
        ("GET", ["indexStatus"]) => json!({"indexes": [], "warnings": []}),
        ("GET", ["whoami"]) => {
            json!({"id": call.user, "domain": "admin", "roles": [{"role": "admin"}]})
        }
        _ => return no_such_bucket(),
    };
    (200, body)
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
        let body = match (method, parts) {
            ("GET", ["pools"]) => self.pools(json!([{"name": "default"}]), json!(self.uuid)),
            ("GET", ["pools", "default", "trustedCAs" | "certificate"])
                if !self.faults.is_enterprise =>
            {
                return Err((400, "This http API endpoint requires enterprise edition".into()));
            }
            ("GET", ["pools", "default", "trustedCAs"]) => {
                json!([{"id": 0, "subject": "CN=couchbase-sim", "pem": self.authority}])
            }
            ("GET", ["pools", "default", "certificate"]) => json!(self.authority),
            ("GET", ["pools", "default"]) => json!({
                "nodes": self.describe_nodes(|node| node.membership != Membership::Removed),
                "memoryQuota": MEMORY_QUOTA_MB,
                "maxBucketCount": self.faults.max_buckets,
                "maxCollectionCount": self.faults.max_collections,
            }),
            ("GET", ["pools", "default", "nodeServices"]) => self.map(call.node, None),
            ("GET", ["pools", "default", "buckets"]) => {
                let visible = self
                    .buckets
                    .iter()
                    .filter(|(name, _)| self.shows(user, std::slice::from_ref(name)));
                visible.map(|(name, _)| self.describe_bucket(name)).collect()
            }
            ("POST", ["pools", "default", "buckets"]) => return self.create_bucket(form),
            (_, ["pools", "default", "buckets", bucket, rest @ ..]) => {
                self.in_bucket(call, bucket, rest, form)?
            }
            ("GET", ["indexStatus"]) => self.index_status(user),
            ("GET", ["whoami"]) => match self.users.get(user) {
                Some(known) => known.describe(user),
                None => json!({"id": "", "domain": "anonymous", "roles": []}),
            },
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
        let (max_ttl, warm_up) = (number(form, "maxTTL", 0)?, self.faults.warm_up);
        let bucket = self.add_bucket(&name, replicas);
        (bucket.ram_mb, bucket.max_ttl, bucket.warm_up) = (ram_mb, max_ttl, warm_up);
        Ok((202, Value::Null))
    }

    fn in_bucket(
        &mut self,
        call: &Call,
        bucket_name: &str,
        parts: &[&str],
        form: &Form,
    ) -> Result<Value, Reply> {
        let described =
            self.buckets.contains_key(bucket_name).then(|| self.describe_bucket(bucket_name));
        let bucket = self.buckets.get_mut(bucket_name).ok_or_else(no_such_bucket)?;
        match (&*call.method, parts) {
            ("GET", []) => {
                spend(&mut bucket.warm_up);
                return Ok(described.into());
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
                path[0] == bucket
                    && path[1] == *scope
                    && self.allows_within(user, "query_manage_index", *path)
            });
            let collections = within.map(|(path, own)| json!({"name": path[2], "uid": format!("{:x}", own.id), "maxTTL": own.max_ttl}));
            json!({"name": scope, "uid": "0", "collections": collections.collect::<Value>()})
        };
        let visible = self.buckets[bucket].scopes.iter().filter(|scope| {
            self.allows_within(user, "query_manage_index", &[bucket.to_owned(), (*scope).clone()])
        });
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

    fn version(&self) -> String {
        let release = if self.faults.version == Version::V7_2 { "7.2.6" } else { "7.6.8" };
        let edition = if self.faults.is_enterprise { "enterprise" } else { "community" };
        format!("{release}-0000-{edition}")
    }

    fn pools(&self, pools: Value, uuid: Value) -> Value {
        json!({
            "isEnterprise": self.faults.is_enterprise,
            "implementationVersion": self.version(),
            "pools": pools,
            "uuid": uuid,
        })
    }

    fn describe_nodes(&self, is_listed: impl Fn(&Node) -> bool) -> Vec<Value> {
        let listed = self.nodes.iter().filter(|node| is_listed(node));
        listed.map(|node| node.describe(&self.version())).collect()
    }

    fn describe_bucket(&self, name: &str) -> Value {
        let bucket = &self.buckets[name];
        let mut nodes =
            self.describe_nodes(|node| node.has_data && node.membership == Membership::Active);
        if bucket.warm_up > 0 {
            nodes.iter_mut().for_each(|node| node["status"] = "warmup".into());
        }
        json!({
            "name": name,
            "bucketType": "membase",
            "replicaNumber": bucket.replicas,
            "maxTTL": bucket.max_ttl,
            "quota": {"ram": bucket.ram_mb << 20, "rawRAM": bucket.ram_mb << 20},
            "nodes": nodes,
        })
    }
}
