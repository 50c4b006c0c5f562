//! The `java` area: the Java library on 64 threads, against the same work on 64 Rust tasks.

use std::time::Duration;

use anyhow::Result;
use lockstead::Store;

use crate::{
    guarded::{
        cases::{Names, Shape, Work},
        contest::{self, Tally},
        jvm::Jvm,
        objects,
        ours::Ours,
    },
    mongo::Site,
    options::Options,
    report::{Better, Report, Row},
    rounds::interleave,
};

const TARGET: f64 = 0.7;
const CASES: [(&str, Work); 3] = [("lock", Work::Lock), ("write", Work::Write), ("get", Work::Get)];

/// The JVM compiles its hot paths for this long in each case.
const WARM_UP: Duration = Duration::from_secs(10);

/// The heap is all touched at the start, so that whatever grows is native.
const HEAP_MEGABYTES: u32 = 256;

/// Memory counts as flat if it grows by less than a tenth.
const MEMORY_TARGET: f64 = 0.9;
const MEMORY_LOCKS: u64 = 1_000_000;

fn shape(work: Work) -> Shape {
    Shape { work, tasks: 64, processes: 1, names: Names::Objects }
}

/// The Java side, and a store that loads and checks its documents.
struct Java {
    jvm: Jvm,
    store: Store,
}

impl Java {
    /// A service of its own, since only one process in a service has a range of tokens.
    const SERVICE: &str = "java";

    async fn start(url: &str) -> Result<Self> {
        let heap = ["ms", "mx"].map(|limit| format!("-X{limit}{HEAP_MEGABYTES}m"));
        let options = [&*heap[0], &*heap[1], "-XX:+AlwaysPreTouch"];
        let jvm = Jvm::start(&[&options[..], &["LocksteadDriver", url, Self::SERVICE]].concat())?;
        Ok(Self { jvm, store: Store::open(url).await? })
    }

    async fn contest(&self, work: Work, length: Duration) -> Result<Vec<Tally>> {
        let name = format!("objects-{}", objects::unique());
        let collection = self.store.service(Self::SERVICE)?.collection(&name)?;
        if work != Work::Lock {
            objects::load(&collection).await?;
        }
        let tallies = self.jvm.contest(shape(work), &name, length)?;
        if work == Work::Write {
            objects::check_counters(objects::total(&collection).await?, contest::cycles(&tallies))?;
        }
        Ok(tallies)
    }

    async fn native_megabytes_after(&self, locks: u64) -> Result<f64> {
        let mut taken = 0;
        while taken < locks {
            taken += contest::cycles(&self.contest(Work::Lock, Duration::from_secs(2)).await?);
        }
        Ok(self.jvm.resident_megabytes()? - f64::from(HEAP_MEGABYTES))
    }
}

pub async fn run(options: &Options, report: &mut Report) -> Result<()> {
    for kind in Site::KINDS {
        for (name, work) in CASES {
            let case = format!("java.{kind}.{name}");
            if options.wants(&case) {
                let rates = compare(&Site::new(kind).await?, work, options).await?;
                report.add(Row::new(case, "cycles/s", Some(TARGET), &rates))?;
            }
        }
    }
    let case = "java.memory";
    if options.wants(case) {
        let site = Site::new("embedded").await?;
        let java = Java::start(&site.url).await?;
        let before = java.native_megabytes_after(MEMORY_LOCKS / 4).await?;
        let after = java.native_megabytes_after(MEMORY_LOCKS).await?;
        let figures = [vec![after], vec![before]];
        let row = Row::new(case.into(), "MB, of before", Some(MEMORY_TARGET), &figures);
        report.add(Row { better: Better::Lower, ..row })?;
    }
    Ok(())
}

async fn compare(site: &Site, work: Work, options: &Options) -> Result<Vec<Vec<f64>>> {
    let java = Java::start(&site.url).await?;
    let rust = Ours::open(&site.url, shape(work)).await?;
    let rate = async |is_java: bool, length| {
        let tallies =
            if is_java { java.contest(work, length).await? } else { rust.contest(length).await? };
        anyhow::Ok(contest::rate(&tallies, length))
    };
    rate(true, WARM_UP).await?;
    rate(false, options.run_length(1)).await?;
    let sides: &[bool] = if options.ours { &[true] } else { &[true, false] };
    let rates =
        interleave(sides, options.rounds, async |side| rate(*side, options.run_length(1)).await);
    let rates = rates.await?;
    rust.close().await?;
    java.store.shutdown().await?;
    Ok(rates)
}
