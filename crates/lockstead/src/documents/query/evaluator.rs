//! Evaluating documents without holding up other tasks, such as those that renew locks.
//!
//! A document that takes little work is evaluated in place, with a yield now and then. Any other is
//! evaluated on a blocking thread, which stops soon after its caller has gone.

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use lockstead_core::{Document, Error, MemoryAccount, Reservation, Result, query::Meter, value};
use tokio::sync::Semaphore;

/// The most that is done in place for one document, and between two yields. Each takes some
/// hundreds of microseconds.
const SMALL_BYTES: usize = 32 << 10;
const SMALL_STEPS: usize = 1 << 13;

/// The blocking threads that evaluate at once. The runtime has other uses for the rest.
static THREADS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(4 * std::thread::available_parallelism().map_or(2, usize::from))
});

/// Something to work out from a document and a context `C`. It may be stopped and run again.
pub(crate) type Evaluation<C, T> = fn(&C, &Document, &Meter) -> Result<T>;

pub(super) struct Evaluator {
    memory: MemoryAccount,
    /// Covers the latest document's parsed form, and what was made of it.
    latest: Reservation,
    steps_since_yield: usize,
}

struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl Evaluator {
    pub(super) fn new(memory: &MemoryAccount) -> Self {
        Self { memory: memory.clone(), latest: memory.empty(), steps_since_yield: 0 }
    }

    pub(super) async fn run<C: Send + Sync + 'static, T: Send + 'static>(
        &mut self,
        context: &Arc<C>,
        document: &Document,
        evaluation: Evaluation<C, T>,
    ) -> Result<T> {
        self.latest.shrink(usize::MAX);
        if self.steps_since_yield > SMALL_STEPS {
            self.steps_since_yield = 0;
            tokio::task::yield_now().await;
        }
        let bytes = document.body.as_str().len();
        if bytes <= SMALL_BYTES {
            let meter = Meter::up_to(SMALL_STEPS);
            let result = evaluation(context, document, &meter);
            if !meter.is_exhausted() {
                self.steps_since_yield += meter.steps() + bytes * SMALL_STEPS / SMALL_BYTES / 2;
                return result;
            }
        }
        // Boxed, so that the rare path does not make every query's future large.
        Box::pin(self.run_elsewhere(Arc::clone(context), document.clone(), evaluation)).await
    }

    async fn run_elsewhere<C: Send + Sync + 'static, T: Send + 'static>(
        &mut self,
        context: Arc<C>,
        document: Document,
        evaluation: Evaluation<C, T>,
    ) -> Result<T> {
        let work = move |new_meter: &dyn Fn() -> Meter| {
            let meter = new_meter();
            meter.reserve(value::parsed_size(document.body.as_str().as_bytes()))?;
            let output = evaluation(&context, &document, &meter)?;
            Ok((output, meter.into_reservation()))
        };
        let (output, reservation) = offload(&self.memory, work).await?;
        self.latest = reservation;
        Ok(output)
    }
}

/// Runs work on a blocking thread. Each meter that it makes reserves memory, and stops evaluation
/// once the caller has gone.
pub(crate) async fn offload<T: Send + 'static>(
    memory: &MemoryAccount,
    work: impl FnOnce(&dyn Fn() -> Meter) -> Result<T> + Send + 'static,
) -> Result<T> {
    let thread = THREADS.acquire().await;
    let cancel = CancelOnDrop(Arc::default());
    let is_cancelled = Arc::clone(&cancel.0);
    let memory = memory.clone();
    let task = tokio::task::spawn_blocking(move || {
        let _thread = thread;
        work(&|| Meter::cancellable(&memory, Arc::clone(&is_cancelled)))
    });
    task.await.map_err(|e| Error::internal(format!("query: {e}")))?
}

#[cfg(test)]
mod tests {
    use lockstead_core::{
        Body, ErrorKind, MemoryPool, Revision,
        query::{Parameters, Query, Row},
    };

    use super::*;

    fn keeps(query: &Query, document: &Document, meter: &Meter) -> Result<bool> {
        Row::new(document)?.metered(meter).satisfies(query.filter.as_ref().unwrap())
    }

    fn bound(condition: &str) -> Arc<Query> {
        let query = Query::parse_condition("c".parse().unwrap(), condition).unwrap();
        query.bind(&Parameters::positional([vec![0; 1000]])).unwrap().into()
    }

    fn document(json: String) -> Document {
        Document { key: "k".into(), revision: Revision(1), body: Body::stored(json) }
    }

    #[tokio::test]
    async fn costly_work_leaves_the_runtime_and_stops_when_its_caller_goes() {
        /// Evaluates for ever, and reports the error that ends it.
        fn endless(
            (query, report): &(Arc<Query>, tokio::sync::mpsc::Sender<Result<()>>),
            document: &Document,
            meter: &Meter,
        ) -> Result<()> {
            keeps(query, document, meter)?;
            report.blocking_send(Ok(())).unwrap();
            let error =
                std::iter::repeat_with(|| keeps(query, document, meter)).find_map(Result::err);
            report.blocking_send(Err(error.unwrap())).unwrap();
            Ok(())
        }
        let (report, mut reports) = tokio::sync::mpsc::channel(2);
        let costly =
            bound("ANY a IN [0, 1, 2, 3, 4] SATISFIES ANY b IN $1 SATISFIES b = x END END");
        let context = Arc::new((costly, report));
        let document = document("{}".into());
        let mut evaluator = Evaluator::new(&MemoryAccount::default());
        tokio::select! {
            _ = evaluator.run(&context, &document, endless) => panic!("it ended by itself"),
            begun = reports.recv() => begun.unwrap().unwrap(),
        }
        assert!(reports.recv().await.unwrap().unwrap_err().to_string().contains("cancelled"));
    }

    #[tokio::test]
    async fn parsing_and_copying_count_towards_the_memory_limit() {
        let pool = MemoryPool::new(4 << 20);
        let mut evaluator = Evaluator::new(&pool.account());
        let numbers = |count| document(format!("{{\"a\":[{}0]}}", "0,".repeat(count)));
        assert!(evaluator.run(&bound("a IS VALUED"), &numbers(20_000), keeps).await.unwrap());
        for (condition, count) in [("a IS VALUED", 100_000), ("[a, a, a] IS VALUED", 20_000)] {
            let refusal =
                evaluator.run(&bound(condition), &numbers(count), keeps).await.unwrap_err();
            assert_eq!((refusal.kind(), pool.used()), (ErrorKind::TooLarge, 0));
        }
    }
}
