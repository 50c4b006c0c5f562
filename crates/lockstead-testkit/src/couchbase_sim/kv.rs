//! The binary key-value protocol.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};

use super::{
    Shared,
    faults::spend,
    net::Stream,
    scram::Exchange,
    state::{Cluster, Collection, DEFAULT, Item, MAX_KEY_BYTES, Path, VBUCKETS},
};

const GET: u8 = 0x00;
const SET: u8 = 0x01;
const ADD: u8 = 0x02;
const REPLACE: u8 = 0x03;
const DELETE: u8 = 0x04;
const NOOP: u8 = 0x0a;
const APPEND: u8 = 0x0e;
const HELLO: u8 = 0x1f;
const LIST_MECHANISMS: u8 = 0x20;
const AUTHENTICATE: u8 = 0x21;
const AUTHENTICATE_STEP: u8 = 0x22;
const SELECT_BUCKET: u8 = 0x89;
const GET_MAP: u8 = 0xb5;
const GET_COLLECTION_ID: u8 = 0xbb;
const PATH_EXISTS: u8 = 0xc6;
const LOOKUP: u8 = 0xd0;
const GET_ERROR_MAP: u8 = 0xfe;

const NOT_FOUND: u16 = 0x01;
const EXISTS: u16 = 0x02;
const TOO_BIG: u16 = 0x03;
const INVALID: u16 = 0x04;
const NOT_STORED: u16 = 0x05;
const NOT_MY_VBUCKET: u16 = 0x07;
const NO_BUCKET: u16 = 0x08;
const LOGIN_REFUSED: u16 = 0x20;
const LOGIN_CONTINUES: u16 = 0x21;
const NO_ACCESS: u16 = 0x24;
const UNKNOWN_COMMAND: u16 = 0x81;
const NOT_SUPPORTED: u16 = 0x83;
const TRY_AGAIN: u16 = 0x86;
const UNKNOWN_COLLECTION: u16 = 0x88;
const DURABILITY_IMPOSSIBLE: u16 = 0xa1;
const AMBIGUOUS: u16 = 0xa3;
const NO_SUCH_PATH: u16 = 0xc0;
const SOME_PATHS_FAILED: u16 = 0xcc;

/// Datatypes, attributes, extended errors, buckets, JSON, frames, durability, collections, and
/// keeping an expiry.
const FEATURES: [u16; 9] = [0x01, 0x06, 0x07, 0x08, 0x0b, 0x10, 0x11, 0x12, 0x14];

const DURABILITY_FRAME: u8 = 1;
const KEEP_EXPIRY_FRAME: u8 = 5;

const MAX_VALUE_BYTES: usize = 20 << 20;

/// A longer expiry would be a date.
const MAX_EXPIRY: u64 = 30 * 24 * 3600;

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
        Some((
            collection,
            str::from_utf8(id).ok().filter(|id| (1..=MAX_KEY_BYTES).contains(&id.len()))?,
        ))
    }
}

#[derive(Default)]
struct Session {
    is_secure: bool,
    exchange: Option<Exchange>,
    user: Option<String>,
    bucket: Option<String>,
}

/// Serves one connection until it closes or stops making sense.
pub(super) async fn serve(
    shared: Arc<Shared>,
    stream: Box<dyn Stream>,
    is_secure: bool,
) -> Option<()> {
    let mut stream = BufReader::new(stream);
    let mut out = Vec::new();
    let mut session = Session { is_secure, ..Session::default() };
    loop {
        let mut head = [0; 24];
        stream.read_exact(&mut head).await.ok()?;
        let size =
            Some(number(&head[8..12]) as usize).filter(|size| *size <= 2 * MAX_VALUE_BYTES)?;
        let mut body = vec![0; size];
        stream.read_exact(&mut body).await.ok()?;
        let answered = session.answer(&mut shared.cluster(), &Request::parse(&head, &body)?);
        let Response { status, cas, extras, value } =
            answered.unwrap_or_else(|status| Response { status, ..Response::default() });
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
            GET_MAP => Ok(value(cluster.map(self.bucket.as_deref()).to_string())),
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
            GET | LOOKUP => {
                let (path, id) = self.locate(cluster, request, "data_reader")?;
                read(&cluster.collections[&path], id, request)
            }
            SET | ADD | REPLACE | DELETE | APPEND => {
                let (path, id) = self.locate(cluster, request, "data_writer")?;
                write(cluster, &path, id, request)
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

    fn locate<'a>(
        &self,
        cluster: &Cluster,
        request: &Request<'a>,
        role: &str,
    ) -> Result<(Path, &'a str), u16> {
        let (user, bucket) = self.user.as_ref().zip(self.bucket.as_ref()).ok_or(NO_BUCKET)?;
        if cluster.buckets.get(bucket).ok_or(NO_BUCKET)?.warm_up > 0 {
            return Err(TRY_AGAIN);
        }
        if request.vbucket >= VBUCKETS {
            return Err(NOT_MY_VBUCKET);
        }
        let (collection, id) = request.target().ok_or(INVALID)?;
        let found = cluster
            .collections
            .iter()
            .find(|(path, own)| own.id == collection && path[0] == *bucket);
        let (path, _) = found.ok_or(UNKNOWN_COLLECTION)?;
        if cluster.allows(user, role, path) { Ok((path.clone(), id)) } else { Err(NO_ACCESS) }
    }
}

fn read(collection: &Collection, id: &str, request: &Request<'_>) -> Result<Response, u16> {
    let item = collection.get(id).ok_or(NOT_FOUND)?;
    if request.opcode == GET {
        return Ok(Response {
            cas: item.cas,
            extras: item.flags.to_be_bytes().into(),
            ..value(&*item.bytes)
        });
    }
    let mut response = Response { cas: item.cas, ..Response::default() };
    let mut specs = request.value;
    let mut has_read_body = false;
    while let Some(([opcode, flags, size @ ..], rest)) = specs.split_first_chunk::<4>() {
        let (path, rest) = rest.split_at_checked(number(size) as usize).ok_or(INVALID)?;
        let (status, found) = match (*opcode, flags, path) {
            (GET, 0, b"") => (0, &item.bytes[..]),
            // Attributes must come before the body.
            (PATH_EXISTS, 4, _) if has_read_body => return Err(INVALID),
            (PATH_EXISTS, 4, b"txn") if collection.staged.contains_key(id) => (0, &[][..]),
            (PATH_EXISTS, 4, _) => (NO_SUCH_PATH, &[][..]),
            _ => return Err(NOT_SUPPORTED),
        };
        if status != 0 {
            response.status = SOME_PATHS_FAILED;
        }
        response.value.extend(
            [&status.to_be_bytes()[..], &(found.len() as u32).to_be_bytes(), found].concat(),
        );
        specs = rest;
        has_read_body = *opcode == GET;
    }
    Ok(response)
}

fn write(
    cluster: &mut Cluster,
    path: &Path,
    id: &str,
    request: &Request<'_>,
) -> Result<Response, u16> {
    if request.frames.iter().any(|frame| ![DURABILITY_FRAME, KEEP_EXPIRY_FRAME].contains(frame)) {
        return Err(NOT_SUPPORTED);
    }
    let is_durable = request.frames.contains(&DURABILITY_FRAME);
    if is_durable {
        cluster.calls.note("durable write".into());
        if !cluster.can_be_durable(&path[0]) {
            return Err(DURABILITY_IMPOSSIBLE);
        }
    }
    let cas = cluster.next_cas();
    let bucket_ttl = cluster.buckets[&path[0]].max_ttl;
    let collection = cluster.collections.get_mut(path).unwrap();
    let current = collection.get(id);
    match (request.opcode, current) {
        _ if request.value.len() > MAX_VALUE_BYTES => return Err(TOO_BIG),
        (ADD, Some(_)) => return Err(EXISTS),
        (APPEND, None) => return Err(NOT_STORED),
        (REPLACE | DELETE, None) => return Err(NOT_FOUND),
        (_, Some(item)) if ![0, item.cas].contains(&request.cas) => return Err(EXISTS),
        _ => {}
    }
    let item = match (request.opcode, current) {
        (DELETE, _) => None,
        (APPEND, Some(item)) => Some(Item {
            bytes: [&item.bytes, request.value].concat(),
            cas,
            flags: item.flags,
            expires: item.expires,
            ..Item::default()
        }),
        _ => {
            let (flags, expiry) = request
                .extras
                .split_at_checked(4)
                .filter(|(_, expiry)| number(expiry) <= MAX_EXPIRY)
                .ok_or(INVALID)?;
            let ceiling = if collection.max_ttl == 0 {
                bucket_ttl
            } else {
                collection.max_ttl.try_into().unwrap_or(0)
            };
            let seconds =
                [number(expiry), ceiling].into_iter().filter(|seconds| *seconds > 0).min();
            let expires = match current.filter(|_| request.frames.contains(&KEEP_EXPIRY_FRAME)) {
                Some(item) => item.expires,
                None => seconds.map(|seconds| Instant::now() + Duration::from_secs(seconds)),
            };
            Some(Item {
                bytes: request.value.into(),
                flags: number(flags) as u32,
                cas,
                expires,
                ..Item::default()
            })
        }
    };
    let ambiguity = cluster.faults.ambiguous_writes.pop_front_if(|_| is_durable);
    if ambiguity != Some(false) {
        collection.set(id, item);
    }
    if ambiguity.is_some() { Err(AMBIGUOUS) } else { Ok(Response { cas, ..Response::default() }) }
}
