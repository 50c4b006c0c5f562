//! From a URL to a client that is known to work. No message here repeats the URL.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use bson::doc;
use lockstead_core::{Error, Result, locked};
use mongodb::{
    Client,
    error::ErrorKind,
    event::{EventHandler, sdam::SdamEvent},
    options::{ClientOptions, ReadConcern, ReadPreference},
};

use crate::{durable, error, stalled::APP_NAME};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Longer than an election, and shorter than a call's default deadline, so that a write that was
/// never sent is reported as such.
const SELECTION_TIMEOUT: Duration = Duration::from_secs(20);

/// Each watch keeps a connection busy, and the driver's default of 10 would soon be used up.
const MAX_CONNECTIONS: u32 = 500;

/// MongoDB 6.0, the first to allow `$or` in a partial index.
const MIN_WIRE_VERSION: i32 = 17;

const ESCAPE_ADVICE: &str = "percent-encode any of @ : / ? # % [ ] in the user name and password";

pub(crate) async fn connect(url: &str) -> Result<Client> {
    let mut options = parse(url).await?;
    options.write_concern = Some(durable());
    options.read_concern = Some(ReadConcern::majority());
    options.selection_criteria = Some(ReadPreference::Primary.into());
    options.server_selection_timeout.get_or_insert(SELECTION_TIMEOUT);
    options.max_pool_size.get_or_insert(MAX_CONNECTIONS);
    options.app_name = Some(match options.app_name {
        Some(own) => format!("{APP_NAME} {own}"),
        None => APP_NAME.to_owned(),
    });

    // A timeout alone would not say whether the port was closed or the certificate wrong.
    let last_failure = Arc::new(Mutex::new(None));
    let failure = Arc::clone(&last_failure);
    options.sdam_event_handler = Some(EventHandler::callback(move |event| {
        if let SdamEvent::ServerHeartbeatFailed(event) = event {
            let cause = format!("{}: {}", event.server_address, event.failure.kind);
            *locked(&failure) = Some(cause);
        }
    }));
    let hosts: Vec<_> = options.hosts.iter().map(ToString::to_string).collect();
    let client = Client::with_options(options).map_err(error::of_read)?;

    let admin = client.database("admin");
    let hello = match tokio::time::timeout(CONNECT_TIMEOUT, admin.run_command(doc! { "hello": 1 }))
        .await
    {
        Ok(Ok(hello)) => hello,
        Ok(Err(e)) if !matches!(*e.kind, ErrorKind::ServerSelection { .. }) => {
            return Err(error::of_read(e));
        }
        _ => {
            let cause = locked(&last_failure).take();
            return Err(Error::unavailable(format!(
                "no MongoDB primary answered at {} ({}); check the address, and that the replica set is initiated and has the name that the URL gives",
                hosts.join(", "),
                cause.as_deref().unwrap_or("no reply in time"),
            )));
        }
    };
    if !hello.contains_key("setName") && hello.get_str("msg").ok() != Some("isdbgrid") {
        return Err(Error::invalid(
            "this mongod is not part of a replica set, which transactions and change streams need; start it with `--replSet rs0` and run `rs.initiate()` once (one node is enough)",
        ));
    }
    if hello.get_i32("maxWireVersion").unwrap_or(0) < MIN_WIRE_VERSION {
        return Err(Error::invalid("this server is too old: Lockstead needs MongoDB 6.0 or later"));
    }
    Ok(client)
}

async fn parse(url: &str) -> Result<ClientOptions> {
    let invalid = |fault: &str| Error::invalid(format!("the MongoDB URL is not valid: {fault}"));
    let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
    let (credentials, address) = rest.rsplit_once('@').unwrap_or(("", rest));
    // The driver would take part of such a password for a host or an option, and name it.
    if credentials.contains(['/', '?', '@']) {
        return Err(invalid(ESCAPE_ADVICE));
    }
    let parsed = tokio::time::timeout(CONNECT_TIMEOUT, ClientOptions::parse(url)).await;
    let parsed =
        parsed.map_err(|_| Error::unavailable("the DNS lookup for the MongoDB URL timed out"))?;
    parsed.map_err(|e| match *e.kind {
        ErrorKind::DnsResolve { message, .. } => {
            Error::unavailable(format!("the DNS lookup for the MongoDB URL failed: {message}"))
        }
        // Options can hold secrets too, and a forgotten `@host` leaves the password as the port.
        ErrorKind::InvalidArgument { message, .. }
            if credentials.is_empty() && !holds_secret(address) =>
        {
            invalid(&message)
        }
        _ => invalid(&format!("write mongodb://user:password@host:port/?option=value, check each option, and {ESCAPE_ADVICE}")),
    })
}

fn holds_secret(address: &str) -> bool {
    let address = address.to_ascii_lowercase();
    let (hosts, options) = address.split_once(['/', '?']).unwrap_or((&address, ""));
    let has_odd_port =
        |host: &str| host.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
    hosts.split(',').any(has_odd_port)
        || options.contains("pass")
        || options.contains("authmechanismproperties")
}
