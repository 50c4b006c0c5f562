//! The cases that both stores run.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use lockstead::{Service, Store};
use tokio::task::block_in_place;

use super::{
    command::Lockstead,
    data::{self, STORED},
    ours::{MANIFEST, Ours, SAMPLE_SERVICE, SERVICE},
    statements::{self, Statements},
    workload::{Operation, Orders, Subject},
};
use crate::{
    options::Options,
    report::{Better, Report, Row},
    rounds::{WARM_UP, interleave},
};

const TASKS: usize = 64;
const MEMORY_LIMIT_MB: f64 = 200.0;

/// Each case's name, operation and callers. Writes come last, so that reads see equal data.
const RATES: [(&str, Operation, usize); 6] = [
    ("get", Operation::Get, TASKS),
    ("single.get", Operation::Get, 1),
    ("query", Operation::Query, TASKS),
    ("single.query", Operation::Query, 1),
    ("put", Operation::Put, TASKS),
    ("single.put", Operation::Put, 1),
];
const MEMORY: [&str; 3] = ["memory.import", "memory.export", "memory.query"];
const SCALING: &str = "scaling";

/// A baseline as many tasks use it, as one caller does, and as it runs statements of its own.
pub struct Baseline<Many, One, Own> {
    pub many: Arc<Subject<Many>>,
    pub one: Arc<Subject<One>>,
    pub statements: Own,
}

pub struct Cases<'a> {
    pub options: &'a Options,
    pub store_name: &'static str,
    /// By the operation and the number of callers.
    pub target: fn(Operation, usize) -> Option<f64>,
}

impl Cases<'_> {
    fn wanted(&self, name: &str) -> Option<String> {
        let case = format!("documents.{}.{name}", self.store_name);
        self.options.wants(&case).then_some(case)
    }

    fn wants_rates(&self) -> bool {
        let names = RATES.iter().map(|(name, ..)| name);
        names
            .chain(statements::CASES.iter().map(|(name, ..)| name))
            .any(|name| self.wanted(name).is_some())
    }

    pub fn wants_any(&self) -> bool {
        self.wants_rates() || MEMORY.iter().chain([&SCALING]).any(|n| self.wanted(n).is_some())
    }

    pub fn needs_baseline(&self) -> bool {
        self.wants_rates() && !self.options.ours
    }

    /// Loads `file` into the empty store at `url`, and runs the wanted cases on it.
    pub async fn run(
        &self,
        url: &str,
        file: &Path,
        baseline: Option<Baseline<impl Orders, impl Orders, impl Statements>>,
        report: &mut Report,
    ) -> Result<()> {
        let folder = tempfile::tempdir()?;
        let command = Lockstead::new(url, folder.path())?;
        block_in_place(|| self.load_and_weigh(&command, file, report))?;

        let store = Store::builder().manifest(MANIFEST.parse()?).open(url).await?;
        let ours = Subject::checked(Ours::new(&store, SERVICE).await?, STORED).await?;
        if let Some(case) = self.wanted(SCALING) {
            let file = folder.path().join("sample.jsonl");
            data::write_file(&file, STORED / 10)?;
            block_in_place(|| command.import(SAMPLE_SERVICE, &file))?;
            let sample =
                Subject::checked(Ours::new(&store, SAMPLE_SERVICE).await?, STORED / 10).await?;
            report.add(self.scaling(case, [&ours, &sample]).await?)?;
        }
        let service = store.service(SERVICE)?;
        self.statements(&service, baseline.as_ref().map(|bare| &bare.statements), report).await?;
        for (name, operation, callers) in RATES {
            let Some(case) = self.wanted(name) else { continue };
            let sides: Vec<_> = [None].into_iter().chain(baseline.as_ref().map(Some)).collect();
            let rates = self.timed(&sides, async |side, length| match side {
                None => ours.rate(operation, callers, length).await,
                Some(bare) if callers == 1 => bare.one.rate(operation, callers, length).await,
                Some(bare) => bare.many.rate(operation, callers, length).await,
            });
            let unit = match operation {
                Operation::Get => "reads/s",
                Operation::Put => "writes/s",
                Operation::Query => "queries/s",
            };
            let target = (self.target)(operation, callers);
            report.add(Row::new(case, unit, target, &rates.await?))?;
        }
        Ok(store.shutdown().await?)
    }

    /// One caller's statements. They come before the inserts, which would change their answers.
    async fn statements(
        &self,
        ours: &Service,
        bare: Option<&impl Statements>,
        report: &mut Report,
    ) -> Result<()> {
        for (name, work, target) in statements::CASES {
            let Some(case) = self.wanted(name) else { continue };
            let sides: Vec<_> = [None].into_iter().chain(bare.map(Some)).collect();
            let rates = self.timed(&sides, async |side, length| {
                let began = Instant::now();
                let mut done = 0.0;
                while began.elapsed() < length / 2 {
                    match side {
                        None => work.checked(ours).await?,
                        Some(bare) => work.checked(*bare).await?,
                    }
                    done += 1.0;
                }
                Ok(60.0 * done / began.elapsed().as_secs_f64())
            });
            report.add(Row::new(case, "statements/min", Some(target), &rates.await?))?;
        }
        Ok(())
    }

    fn load_and_weigh(&self, command: &Lockstead, file: &Path, report: &mut Report) -> Result<()> {
        let import = command.import(SERVICE, file)?;
        let peaks: [&dyn Fn() -> Result<f64>; 3] =
            [&|| Ok(import), &|| command.export(STORED), &|| command.query(STORED)];
        for (name, peak) in MEMORY.into_iter().zip(peaks) {
            let Some(case) = self.wanted(name) else { continue };
            let row =
                Row::new(case, "MB, of limit", Some(1.0), &[vec![peak()?], vec![MEMORY_LIMIT_MB]]);
            report.add(Row { better: Better::Lower, ..row })?;
        }
        Ok(())
    }

    /// One caller's query on all of the documents, against the same on a tenth.
    async fn scaling(&self, case: String, sizes: [&Arc<Subject<Ours>>; 2]) -> Result<Row> {
        let times = self.timed(&sizes, async |subject, length| {
            Ok(1e6 / subject.rate(Operation::Query, 1, length).await?)
        });
        Ok(Row { better: Better::Lower, ..Row::new(case, "µs/query", Some(0.5), &times.await?) })
    }

    async fn timed<Side>(
        &self,
        sides: &[Side],
        run: impl AsyncFn(&Side, Duration) -> Result<f64>,
    ) -> Result<Vec<Vec<f64>>> {
        for side in sides {
            run(side, WARM_UP).await?;
        }
        let length = self.options.run_length(1);
        interleave(sides, self.options.rounds, async |side| run(side, length).await).await
    }
}
