//! The binary key-value protocol.

mod codes;
mod read;
mod write;

use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};

use self::codes::*;
use super::{
    Shared,
    faults::spend,
    net::Stream,
    scram::Exchange,
    state::{Cluster, DEFAULT, Path, is_legal_id},
};

/// Datatypes, attributes, extended errors, buckets, JSON, frames, durability, collections, and
/// keeping an expiry.
const FEATURES: [u16; 9] = [0x01, 0x06, 0x07, 0x08, 0x0b, 0x10, 0x11, 0x12, 0x14];

const MAX_VALUE_BYTES: usize = 20 << 20;

struct Request<'a> {
    opcode: u8,
    vbucket: usize,
    cas: u64,
    frames: Vec<u8>,
    extras: &'a [u8],
    key: &'a [u8],
    value: &'a [u8],
}

#[derive(Default)]
struct Response {
    status: u16,
    cas: u64,
    extras: Vec<u8>,
    value: Vec<u8>,
}

fn value(value: impl Into<Vec<u8>>) -> Response {
    Response { value: value.into(), ..Response::default() }
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

impl<'a> Request<'a> {
    fn parse(head: &[u8; 24], body: &'a [u8]) -> Option<Self> {
        let (frame_bytes, key_bytes) = match head[0] {
            0x80 => (0, number(&head[2..4]) as usize),
            0x08 => (head[2].into(), head[3].into()),
            _ => return None,
        };
        let (mut framing, rest) = body.split_at_checked(frame_bytes)?;
        let (extras, rest) = rest.split_at_checked(head[4].into())?;
        let (key, value) = rest.split_at_checked(key_bytes)?;
        let mut frames = Vec::new();
        while let Some((first, rest)) = framing.split_first() {
            frames.push(first >> 4);
            framing = rest.get(usize::from(first & 15)..)?;
        }
        Some(Self {
            opcode: head[1],
            vbucket: number(&head[6..8]) as usize,
            cas: number(&head[16..]),
            frames,
            extras,
            key,
            value,
        })
    }

    /// The key is a collection's id in LEB128, and then the document's.
    fn target(&self) -> Option<(u32, &'a str)> {
        let (prefix, id) = self.key.split_at(self.key.iter().position(|byte| *byte < 0x80)? + 1);
        let collection = prefix.iter().rev().fold(0, |sum, byte| sum << 7 | u32::from(byte & 0x7f));
        Some((collection, str::from_utf8(id).ok()?))
    }
}

#[derive(Default)]
struct Session {
    node: usize,
    is_secure: bool,
    exchange: Option<Exchange>,
    user: Option<String>,
    bucket: Option<String>,
}

/// Serves one connection until it closes or stops making sense.
pub(super) async fn serve(
    shared: Arc<Shared>,
    node: usize,
    stream: Box<dyn Stream>,
    is_secure: bool,
) -> Option<()> {
    let mut stream = BufReader::new(stream);
    let mut out = Vec::new();
    let mut session = Session { node, is_secure, ..Session::default() };
    loop {
        let mut head = [0; 24];
        stream.read_exact(&mut head).await.ok()?;
        let size =
            Some(number(&head[8..12]) as usize).filter(|size| *size <= 2 * MAX_VALUE_BYTES)?;
        let mut body = vec![0; size];
        stream.read_exact(&mut body).await.ok()?;
        let Response { status, cas, extras, value } =
            session.respond(&mut shared.cluster(), &Request::parse(&head, &body)?);
        out.extend([0x81, head[1], 0, 0, extras.len() as u8, 0]);
        out.extend(status.to_be_bytes());
        out.extend(((extras.len() + value.len()) as u32).to_be_bytes());
        out.extend([&head[12..16], &cas.to_be_bytes(), &extras, &value].concat());
        if stream.buffer().is_empty() {
            stream.write_all(&std::mem::take(&mut out)).await.ok()?;
            stream.flush().await.ok()?;
        }
    }
}

impl Session {
    fn respond(&mut self, cluster: &mut Cluster, request: &Request<'_>) -> Response {
        self.answer(cluster, request).unwrap_or_else(|status| match status {
            // The map tells the client where to go.
            NOT_MY_VBUCKET => Response { status, ..self.map(cluster) },
            _ => Response { status, ..Response::default() },
        })
    }

    fn map(&self, cluster: &Cluster) -> Response {
        value(cluster.map(self.node, self.bucket.as_deref()).to_string())
    }

    fn answer(&mut self, cluster: &mut Cluster, request: &Request<'_>) -> Result<Response, u16> {
        cluster.calls.note(format!("kv {:#04x}", request.opcode));
        let text = |bytes| str::from_utf8(bytes).map_err(|_| INVALID);
        match request.opcode {
            HELLO => {
                let asked = request
                    .value
                    .chunks(2)
                    .filter(|feature| FEATURES.contains(&(number(feature) as u16)));
                Ok(value(asked.collect::<Vec<_>>().concat()))
            }
            NOOP => Ok(Response::default()),
            GET_ERROR_MAP => Ok(value(r#"{"version":2,"revision":1,"errors":{}}"#)),
            LIST_MECHANISMS => {
                Ok(value(if self.is_secure { "SCRAM-SHA512 PLAIN" } else { "SCRAM-SHA512" }))
            }
            AUTHENTICATE | AUTHENTICATE_STEP => {
                self.log_in(cluster, text(request.key)?, text(request.value)?).ok_or(LOGIN_REFUSED)
            }
            SELECT_BUCKET => {
                let user = self.user.as_ref().ok_or(NO_ACCESS)?;
                let name = text(request.key)?.to_owned();
                if !cluster.buckets.contains_key(&name)
                    || !cluster.shows(user, std::slice::from_ref(&name))
                {
                    return Err(NO_ACCESS);
                }
                self.bucket = Some(name);
                Ok(Response::default())
            }
            GET_MAP if self.user.is_none() => Err(NO_ACCESS),
            GET_MAP => Ok(self.map(cluster)),
            GET_COLLECTION_ID => {
                let (scope, name) = text(request.value)?.split_once('.').ok_or(INVALID)?;
                let or_default =
                    |name: &str| if name.is_empty() { DEFAULT } else { name }.to_owned();
                let path =
                    [self.bucket.clone().ok_or(NO_BUCKET)?, or_default(scope), or_default(name)];
                let collection = cluster.collections.get_mut(&path).ok_or(UNKNOWN_COLLECTION)?;
                if spend(&mut collection.lag[0]) {
                    return Err(UNKNOWN_COLLECTION);
                }
                let extras =
                    [&u64::from(cluster.serial).to_be_bytes()[..], &collection.id.to_be_bytes()]
                        .concat();
                Ok(Response { extras, ..Response::default() })
            }
            GET | GET_REPLICA | GET_META | LOOKUP | GET_LOCKED | UNLOCK => {
                let (path, id) = self.locate(cluster, request, ["data_reader", "query_select"])?;
                match request.opcode {
                    GET => read::get(&cluster.collections[&path], id),
                    GET_REPLICA => read::get_replica(cluster, &path, id),
                    GET_META => read::get_meta(&cluster.collections[&path], id),
                    LOOKUP => read::lookup(&cluster.collections[&path], id, request),
                    GET_LOCKED => read::get_locked(cluster, &path, id, request),
                    _ => read::unlock(cluster, &path, id, request),
                }
            }
            SET | ADD | REPLACE | DELETE | APPEND => {
                let query_role = match request.opcode {
                    ADD => "query_insert",
                    DELETE => "query_delete",
                    _ => "query_update",
                };
                let (path, id) = self.locate(cluster, request, ["data_writer", query_role])?;
                write::write(cluster, &path, id, request)
            }
            _ => Err(UNKNOWN_COMMAND),
        }
    }

    fn log_in(&mut self, cluster: &Cluster, mechanism: &str, message: &str) -> Option<Response> {
        let (user, reply) = match (mechanism, self.exchange.take()) {
            ("PLAIN", _) if self.is_secure => {
                let (user, password) = message.split_once('\0')?.1.split_once('\0')?;
                (cluster.users.get(user)?.password == password)
                    .then(|| (user.to_owned(), String::new()))?
            }
            ("SCRAM-SHA512", None) => {
                let exchange = self.exchange.insert(Exchange::begin(message)?);
                return Some(Response { status: LOGIN_CONTINUES, ..value(&*exchange.challenge) });
            }
            ("SCRAM-SHA512", Some(exchange)) => {
                let proof =
                    exchange.finish(message, &cluster.users.get(&exchange.user)?.password)?;
                (exchange.user, proof)
            }
            _ => return None,
        };
        self.user = Some(user);
        Some(value(reply))
    }

    /// The document that a request is for, if this node has it and the user has either role.
    fn locate<'a>(
        &self,
        cluster: &mut Cluster,
        request: &Request<'a>,
        roles: [&str; 2],
    ) -> Result<(Path, &'a str), u16> {
        let (user, bucket) = self.user.as_ref().zip(self.bucket.as_ref()).ok_or(NO_BUCKET)?;
        if cluster.buckets.get(bucket).ok_or(NO_BUCKET)?.warm_up > 0 {
            return Err(TRY_AGAIN);
        }
        let copies =
            &cluster.buckets[bucket].vbuckets.get(request.vbucket).ok_or(NOT_MY_VBUCKET)?.copies;
        let place = copies.iter().position(|node| *node == self.node).ok_or(NOT_MY_VBUCKET)?;
        if (place > 0) != (request.opcode == GET_REPLICA) {
            return Err(NOT_MY_VBUCKET);
        }
        let (collection, id) = request.target().ok_or(INVALID)?;
        let found = cluster
            .collections
            .iter()
            .find(|(path, own)| own.id == collection && path[0] == *bucket);
        let (path, collection) = found.ok_or(UNKNOWN_COLLECTION)?;
        if !is_legal_id(path, id) {
            return Err(INVALID);
        }
        if collection.lock_on(id).is_some() {
            cluster.calls.note("locked document".into());
        }
        let is_allowed = roles.iter().any(|role| cluster.allows(user, role, path));
        if is_allowed { Ok((path.clone(), id)) } else { Err(NO_ACCESS) }
    }
}
