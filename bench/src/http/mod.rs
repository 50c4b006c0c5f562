//! The `http` area: `lockstead serve` against Curator and against bare axum.

pub mod client;
mod write;

use std::{process::Command, time::Duration};

use anyhow::{Result, ensure};
use axum::{Router, http::header, routing::get, serve::ListenerExt};
use lockstead::Store;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::task::JoinSet;

use self::client::{Connection, Process};
use crate::{
    guarded::{
        self,
        cases::{LOCK_SAME, WRITE_OBJECTS},
        contest,
        curator::Curator,
    },
    mongo::Site,
    options::Options,
    report::{Report, Row},
    rounds::{WARM_UP, interleave, rate},
};

const PATH: &str = "/v1/bench/collections/items/documents/k";

fn document() -> String {
    format!("{{\"_id\":\"k\",\"text\":\"{:0479}\"}}", 0)
}

pub fn allow_many_connections() -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}

pub async fn bare_axum() -> Result<()> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("{}", listener.local_addr()?);
    let reply =
        ([(header::CONTENT_TYPE, "application/json")], hyper::body::Bytes::from(document()));
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    Ok(axum::serve(listener, Router::new().route(PATH, get(reply))).await?)
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    allow_many_connections()?;
    let site = Site::new("embedded").await?;
    let length = options.run_length(2);
    let sides = if options.ours { 1 } else { 2 };
    let server = Process::serve(&site.url)?;
    server.connect().await?.send("PUT", PATH, document()).await?;
    if options.wants("http.idle_memory") {
        let row = Row::new("http.idle_memory".into(), "MB", None, &[vec![server.resident_mb()?]]);
        report.add(Row { limit: Some(50.0), ..row })?;
    }
    if options.wants("http.get") {
        let bare = Process::start(Command::new(std::env::current_exe()?).arg("bare-axum"))?;
        let rates = interleave(&[&server, &bare][..sides], options.rounds, async |side| {
            reads(side, length).await
        })
        .await?;
        report.add(Row::new("http.get".into(), "reads/s", Some(0.4), &rates))?;
    }
    if options.wants("http.waiters") {
        let rates = interleave(&[1000, 0], options.rounds, async |waiters| {
            reads_beside(&server, *waiters, length).await
        })
        .await?;
        report.add(Row::new("http.waiters".into(), "reads/s", None, &rates))?;
    }
    let needs_curator =
        !options.ours && (options.wants("http.lock") || options.wants("http.write"));
    let curator = if needs_curator { Some(Curator::start().await?) } else { None };
    let sides: Vec<_> = [None].into_iter().chain(curator.as_ref().map(Some)).collect();
    if options.wants("http.lock") {
        let measure = async |side: &Option<&Curator>| match side {
            None => cycles(&server, WARM_UP).await.and(cycles(&server, length).await),
            Some(curator) => {
                curator.contest(LOCK_SAME.shape, WARM_UP).await?;
                Ok(contest::rate(&curator.contest(LOCK_SAME.shape, length).await?, length))
            }
        };
        let rates = interleave(&sides, options.rounds, measure).await?;
        report.add(Row::new("http.lock".into(), "cycles/s", Some(1.5), &rates))?;
    }
    if options.wants("http.write") {
        let site = Site::new("mongodb").await?;
        let server = Process::serve(&site.url)?;
        let store = Store::open(&site.url).await?;
        write::contest(&server, &store, guarded::WARM_UP).await?;
        let measure = async |side: &Option<&Curator>| {
            let tallies = match side {
                None => write::contest(&server, &store, length).await?,
                Some(curator) => curator.contest(WRITE_OBJECTS.shape, length).await?,
            };
            Ok(contest::rate(&tallies, length))
        };
        let rates = interleave(&sides, options.rounds, measure).await?;
        report.add(Row::new("http.write".into(), "cycles/s", Some(1.0), &rates))?;
        store.shutdown().await?;
    }
    Ok(())
}

async fn reads(server: &Process, length: Duration) -> Result<f64> {
    let read = async |(mut connection, expected): (Connection, String)| {
        ensure!(
            connection.send("GET", PATH, String::new()).await? == expected,
            "another document came back"
        );
        Ok((connection, expected))
    };
    let readers =
        async || anyhow::Ok(server.connections(64).await?.into_iter().map(|one| (one, document())));
    rate(readers().await?, WARM_UP, read).await?;
    rate(readers().await?, length, read).await
}

async fn reads_beside(server: &Process, waiters: usize, length: Duration) -> Result<f64> {
    let mut holder = server.connect().await?;
    let mut waiting = JoinSet::new();
    let grant = holder.acquire("crowded").await?;
    for mut waiter in server.connections(waiters).await? {
        waiting.spawn(async move { waiter.acquire("crowded").await });
    }
    holder.await_waiters("crowded", waiters).await?;
    let reads = reads(server, length).await?;
    waiting.shutdown().await;
    holder.await_waiters("crowded", 0).await?;
    holder.release("crowded", &grant).await?;
    Ok(reads)
}

async fn cycles(server: &Process, length: Duration) -> Result<f64> {
    let cycle = async |mut connection: Connection| {
        let grant = connection.acquire("alone").await?;
        connection.release("alone", &grant).await.map(|()| connection)
    };
    rate([server.connect().await?], length, cycle).await
}
