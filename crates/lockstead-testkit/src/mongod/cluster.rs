//! Deployments of several servers: a replica set whose network can fail, and routers.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use bson::{Document, doc};
use regex::bytes::Regex;

use super::{Mongod, Release};
use crate::{harness::eventually, links::Links, server::free_port};

/// A replica set of three that holds no election by itself. Its first member starts as the primary.
pub struct ReplicaSet {
    /// Each is at the site of its index.
    pub members: [Mongod; 3],
    /// What all traffic to the members' advertised addresses passes through.
    pub links: Links,
    release: Release,
    advertised: [String; 3],
    /// The site of each server, by its port.
    sites: Arc<Mutex<BTreeMap<u16, usize>>>,
}

impl ReplicaSet {
    /// Three members with data.
    pub fn start(release: Release) -> Self {
        let set = Self::launch(release, &[]);
        set.initiate(doc! {});
        set
    }

    /// Two members with data, and the last an arbiter.
    pub fn with_arbiter(release: Release) -> Self {
        let set = Self::launch(release, &[]);
        set.initiate(doc! { "arbiterOnly": true });
        set
    }

    /// Three members that are to be a shard.
    pub fn shard(release: Release) -> Self {
        let set = Self::launch(release, &["--shardsvr"]);
        set.initiate(doc! {});
        set
    }

    fn launch(release: Release, options: &[&str]) -> Self {
        let members = std::thread::scope(|threads| {
            let start = || Mongod::start(release, &[&["--replSet", "rs0"], options].concat());
            [(); 3].map(|()| threads.spawn(start)).map(|started| started.join().unwrap())
        });
        let ports = members.iter().map(|member| member.port);
        let sites = Arc::new(Mutex::new(ports.zip(0..).collect::<BTreeMap<_, _>>()));
        let links = Links::default();
        let advertised = [0, 1, 2].map(|site| {
            // A server greets with its own port, and a client with the name from its URL.
            let greeting =
                Regex::new(r"(?s-u)hostInfo\x00.{4}[^\x00]*:(\d+)\x00|site(\d)").unwrap();
            let sites = Arc::clone(&sites);
            let site_of = move |_, message: &[u8]| {
                let found = greeting.captures(message)?;
                let number =
                    |group| str::from_utf8(found.get(group)?.as_bytes()).ok()?.parse().ok();
                let of_server =
                    number(1).and_then(|port| sites.lock().unwrap().get(&port).copied());
                of_server.or(number(2).map(usize::from))
            };
            let address = format!("127.0.0.1:{}", free_port());
            let member = members[site].address().parse().unwrap();
            links.relay(address.parse().unwrap(), member, site, site_of).unwrap();
            address
        });
        Self { members, links, release, advertised, sites }
    }

    fn initiate(&self, last_member: Document) {
        let mut members: Vec<_> = (0..)
            .zip(&self.advertised)
            .map(|(id, host)| doc! { "_id": id, "host": host })
            .collect();
        members[2].extend(last_member);
        let settings = doc! {
            "heartbeatIntervalMillis": 200, "electionTimeoutMillis": 3_600_000, "chainingAllowed": false,
        };
        let config = doc! { "_id": "rs0", "members": members, "settings": settings };
        eventually("the set is initiated", || {
            self.members[0].command("admin", doc! { "replSetInitiate": &config }).ok()
        });
        self.step_up(0);
        self.await_replication();
    }

    /// Waits until every member with data has all that the first has, so that any can be elected.
    pub fn await_replication(&self) {
        let everywhere = doc! { "w": if self.members[2].is("arbiterOnly") { 2 } else { 3 } };
        let write = doc! { "insert": "c", "documents": [{}], "writeConcern": everywhere };
        eventually("every member replicates", || {
            let reply = self.members[0].command("started", write.clone()).ok()?;
            (!reply.contains_key("writeConcernError")).then_some(())
        });
    }

    /// Makes a member the primary.
    pub fn step_up(&self, member: usize) {
        let member = &self.members[member];
        eventually("a member is elected", || {
            member.command("admin", doc! { "replSetStepUp": 1 }).ok()
        });
        eventually("it takes writes", || {
            // It would wait to hear from every member, and one may be away.
            let _ = member.command("admin", doc! { "replSetAbortPrimaryCatchUp": 1 });
            member.is("isWritablePrimary").then_some(())
        });
    }

    /// The URL for a client that reaches every member, whatever happens between them.
    pub fn url(&self) -> String {
        format!("mongodb://{}/?replicaSet=rs0", self.advertised.join(","))
    }

    /// The URL for a client that is cut off together with one member.
    pub fn url_at(&self, site: usize) -> String {
        format!("{}&appName=site{site}", self.url())
    }

    /// Routers in front of this set, one at each of the given sites.
    pub fn routers<const N: usize>(&self, sites: [usize; N]) -> Routers {
        let shard = format!("rs0/{}", self.advertised.join(","));
        let ports = sites.map(|site| {
            let port = free_port();
            self.sites.lock().unwrap().insert(port, site);
            port
        });
        Routers::start(self.release, &[shard], &ports)
    }
}

/// `mongos` routers and their configuration server.
pub struct Routers {
    /// The routers.
    pub routers: Vec<Mongod>,
    _configuration: Mongod,
}

impl Routers {
    pub(super) fn start(release: Release, shards: &[String], ports: &[u16]) -> Self {
        let configuration = Mongod::one_member(release, "config", &["--configsvr"]);
        let options = ["--configdb", &format!("config/{}", configuration.address())];
        let launch = |port: &u16| {
            Mongod::launch(release.program("mongos"), tempfile::tempdir().unwrap(), *port, &options)
        };
        let routers: Vec<_> = ports.iter().map(launch).collect();
        for shard in shards {
            eventually("a shard joins", || {
                routers[0].command("admin", doc! { "addShard": shard }).ok()
            });
        }
        Self { routers, _configuration: configuration }
    }
}
