//! From a URL to a link that is known to work. No message here repeats the URL.

use std::time::Duration;

use bson::doc;
use lockstead_core::{Error, Result};
use mongodb::options::{ClientOptions, ReadPreference};

use crate::{link::Link, stalled::APP_NAME, url::Url};

/// How long a call waits for a primary. It outlasts an election of 20 s, and is shorter than a
/// call's default deadline, so that a write that was never sent is reported as such.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(25);

/// The driver gives a silent server up after one heartbeat and this, and fails its requests. That
/// is sooner than the other members elect a new primary.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const HEARTBEAT: Duration = Duration::from_secs(1);

/// Each watch keeps a connection busy, and the driver's default of 10 would soon be used up.
const MAX_CONNECTIONS: u32 = 500;

/// The server refuses a connection whose name is longer.
const MAX_APP_NAME_BYTES: usize = 128;

/// MongoDB 6.0, the first to allow `$or` in a partial index.
const MIN_WIRE_VERSION: i32 = 17;

pub(crate) async fn connect(text: &str) -> Result<Link> {
    let url = Url::parse(text)?;
    let options = url.resolve().await?;
    let hosts: Vec<_> = options.hosts.iter().map(ToString::to_string).collect();
    let election_timeout = options.server_selection_timeout.unwrap_or(ELECTION_TIMEOUT);
    let link = Link::open(with_our_settings(options), election_timeout)?;

    if let Err(cause) = link.first_contact(CONNECT_TIMEOUT).await {
        let advice = if url.allows_any_hostname && cause.contains("not valid for name") {
            "`tlsAllowInvalidHostnames` cannot be honoured, so connect by a name that the certificate has"
        } else {
            "check the address, and that the replica set is initiated and has the name that the URL gives"
        };
        let hosts = hosts.join(", ");
        return Err(Error::unavailable(format!(
            "no MongoDB primary answered at {hosts} ({cause}); {advice}"
        )));
    }
    let admin = link.client().database("admin");
    let hello = link.command(&admin, doc! { "hello": 1 }).await?;
    if !hello.contains_key("setName") && hello.get_str("msg").ok() != Some("isdbgrid") {
        return Err(Error::invalid(
            "this mongod is not part of a replica set, which transactions and change streams need; start it with `--replSet rs0` and run `rs.initiate()` once (one node is enough)",
        ));
    }
    if hello.get_i32("maxWireVersion").unwrap_or(0) < MIN_WIRE_VERSION {
        return Err(Error::invalid("this server is too old: Lockstead needs MongoDB 6.0 or later"));
    }
    Ok(link)
}

fn with_our_settings(mut options: ClientOptions) -> ClientOptions {
    options.selection_criteria = Some(ReadPreference::Primary.into());
    // The link waits for a primary itself, so that a caller who gives up leaves nothing queued.
    options.server_selection_timeout = Some(HEARTBEAT);
    options.heartbeat_freq = Some(options.heartbeat_freq.unwrap_or(HEARTBEAT).min(HEARTBEAT));
    options.connect_timeout.get_or_insert(CONNECT_TIMEOUT);
    options.max_pool_size.get_or_insert(MAX_CONNECTIONS);
    let mut name = match options.app_name {
        Some(own) => format!("{APP_NAME} {own}"),
        None => APP_NAME.to_owned(),
    };
    name.truncate(name.floor_char_boundary(MAX_APP_NAME_BYTES));
    options.app_name = Some(name);
    options
}
