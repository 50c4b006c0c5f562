//! The `scale` area: the cost of one unit of work at the usual size and at ten times it. Each size
//! runs once, in a store of its own.

use std::{
    io::{BufWriter, Write},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use lockstead::{
    OnInUse, Store, json,
    query::field,
    schema::{Budget, CollectionSpec},
};
use tokio::task::JoinSet;

use crate::{
    http::{allow_many_connections, client::Process},
    mongo::Site,
    options::Options,
    report::{Better, Report, Row},
};

/// What each step cost for each unit, in microseconds.
#[derive(Default)]
struct Costs(Vec<(&'static str, f64)>);

impl Costs {
    async fn of<T>(
        &mut self,
        step: &'static str,
        units: u32,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let began = Instant::now();
        let output = work.await?;
        self.0.push((step, began.elapsed().as_secs_f64() * 1e6 / f64::from(units)));
        Ok(output)
    }
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    allow_many_connections()?;
    for kind in Site::KINDS {
        for (subject, usual) in
            [("documents", 100_000), ("locks", 10_000), ("waiters", 100), ("environments", 30)]
        {
            let case = format!("scale.{kind}.{subject}");
            if !options.wants(&case) {
                continue;
            }
            let mut large = Costs::default();
            let mut small = Costs::default();
            for (size, costs) in [(usual, &mut small), (10 * usual, &mut large)] {
                let site = Site::new(kind).await?;
                match subject {
                    "documents" => documents(&site, size, costs).await,
                    "locks" => lock_names(&site, size, costs).await,
                    "waiters" => waiters(&site, size, costs).await,
                    _ => environments(&site, size, costs).await,
                }?;
            }
            for ((step, large), (_, small)) in large.0.into_iter().zip(small.0) {
                let row = Row::new(
                    format!("{case}.{step}"),
                    "µs each",
                    Some(0.5),
                    &[vec![large], vec![small]],
                );
                report.add(Row { better: Better::Lower, ..row })?;
            }
        }
    }
    Ok(())
}

async fn documents(site: &Site, count: u32, costs: &mut Costs) -> Result<()> {
    const READS: u32 = 2000;
    let store = Store::open(&site.url).await?;
    let file = tempfile::NamedTempFile::new()?;
    let mut lines = BufWriter::new(&file);
    for n in 0..count {
        writeln!(
            lines,
            "{}",
            json!({ "_id": n, "owner": n % 1000, "created": n, "text": format!("{n:0200}") })
        )?;
    }
    lines.flush()?;
    let service = store.service("bench")?;
    let spec = CollectionSpec::new("orders".parse()?);
    let orders = service.declare(spec.clone()).await?;
    let import = async {
        Ok(orders
            .import(file.reopen()?, Default::default(), |_| {})
            .await
            .map_err(lockstead::Error::from)?)
    };
    costs.of("import", count, import).await?;
    costs
        .of("index", count, async {
            Ok(service.declare(spec.index("by_owner", &["owner", "created"])?).await?)
        })
        .await?;
    let gets = stream::iter(0..READS).map(Ok).try_for_each(async |_| {
        ensure!(orders.get(i64::from(rand::random_range(0..count))).await?.is_some());
        Ok(())
    });
    costs.of("get", READS, gets).await?;
    let queries = stream::iter(0..READS).map(Ok).try_for_each(async |n| {
        let query = orders
            .query()
            .filter(field("owner").eq(i64::from(n % 1000)))
            .order_by(field("created").asc());
        ensure!(orders.select(query.limit(20))?.all().await?.len() == 20);
        Ok(())
    });
    costs.of("query", READS, queries).await?;
    let export =
        async { Ok(orders.export().await?.try_fold(0, async |lines, _| Ok(lines + 1)).await?) };
    ensure!(costs.of("export", count, export).await? == count);
    Ok(store.shutdown().await?)
}

async fn lock_names(site: &Site, count: u32, costs: &mut Costs) -> Result<()> {
    let store = Store::open(&site.url).await?;
    let service = store.service("bench")?;
    let cycles = stream::iter(0..count).map(Ok).try_for_each_concurrent(64, async |name| {
        Ok(service.lock(name.to_string()).acquire().await?.release().await?)
    });
    costs.of("cycle", count, cycles).await?;
    let swept = costs.of("sweep", count, async { Ok(service.sweep_locks().await?) }).await?;
    ensure!(swept > 0 && service.sweep_locks().await? == 0, "the sweep left records behind");
    Ok(store.shutdown().await?)
}

/// All queue up behind one holder, and then each takes the lock once.
async fn waiters(site: &Site, count: u32, costs: &mut Costs) -> Result<()> {
    let store = Store::open(&site.url).await?;
    let lock = store.service("bench")?.lock("local");
    let mut tasks = JoinSet::new();
    let first = lock.acquire().await?;
    for lock in std::iter::repeat_n(lock.clone(), count as usize) {
        tasks.spawn(async move { anyhow::Ok(lock.acquire().await?.release().await?) });
    }
    while lock.status().await?.waiters.len() < count as usize {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let drain = async |tasks: JoinSet<Result<()>>| {
        tasks.join_all().await.into_iter().collect::<Result<()>>()
    };
    costs
        .of("tasks", count, async {
            first.release().await?;
            drain(tasks).await
        })
        .await?;
    store.shutdown().await?;

    let server = Process::serve(&site.url)?;
    let mut clients = JoinSet::new();
    let mut holder = server.connect().await?;
    let grant = holder.acquire("remote").await?;
    for mut client in server.connections(count as usize).await? {
        clients.spawn(async move {
            let grant = client.acquire("remote").await?;
            client.release("remote", &grant).await
        });
    }
    holder.await_waiters("remote", count as usize).await?;
    costs
        .of("clients", count, async {
            holder.release("remote", &grant).await?;
            drain(clients).await
        })
        .await
}

/// Without the budget's limit, which would make the time of each a constant.
async fn environments(site: &Site, count: u32, costs: &mut Costs) -> Result<()> {
    let mut budget = Budget::default();
    budget.calls_per_second = 100_000;
    let open = async |name: &str| {
        anyhow::Ok(
            Store::builder()
                .budget(budget.clone())
                .environment(name.parse()?)
                .open(&site.url)
                .await?,
        )
    };
    let create = stream::iter(0..count).map(Ok).try_for_each(async |n| {
        let store = open(&format!("feature/{n}")).await?;
        store
            .service("bench")?
            .declare(CollectionSpec::new("orders".parse()?).index("by_owner", &["owner"])?)
            .await?;
        Ok(store.shutdown().await?)
    });
    costs.of("create", count, create).await?;
    let store = open("main").await?;
    let service = store.service("bench")?;
    let listed = costs.of("list", count, async { Ok(service.environments().await?) }).await?;
    ensure!(listed.len() == count as usize);
    let drops = stream::iter(&listed)
        .map(Ok)
        .try_for_each(async |one| Ok(service.drop_environment(&one.name, OnInUse::Refuse).await?));
    costs.of("drop", count, drops).await?;
    Ok(store.shutdown().await?)
}
