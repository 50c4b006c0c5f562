//! Runs that are stepped through by hand.

use lockstead_core::seam::Version;
use serde_json::json;

use super::*;
use crate::lease::GrantRecord;
use crate::workflow::{Graph, RunStatus, TaskState, graph::Edges, records::Definition};

const SECOND: Duration = Duration::from_secs(1);

/// A run, and the time by the wall clock.
struct Stepper {
    plan: RunPlan,
    record: RunRecord,
    wall: Duration,
    tickets: u64,
}

fn task(id: &str) -> Task {
    Task::new(id, "t")
}

impl Stepper {
    fn new(tasks: impl IntoIterator<Item = Task>) -> Self {
        let graph = Graph::new(tasks);
        let edges = Edges::of(&graph).unwrap();
        let mut record = RunRecord::new("r".into(), 1, graph.tasks.len(), SECOND);
        let definition = Definition {
            tick: None,
            format: Format,
            graph,
            root: 1,
            live: 1,
            submitted: 0,
            parent: None,
            outcome: None,
        };
        let plan = RunPlan { version: Version(1), definition, edges };
        record.advance(&plan, SECOND);
        Self { plan, record, wall: SECOND, tickets: 0 }
    }

    /// Applies a request as the driver would.
    fn apply(&mut self, request: &RunRequest) -> Result<Answer, ErrorKind> {
        let answer = self.record.apply(&self.plan, request, self.wall);
        self.record.advance(&self.plan, self.wall);
        answer.map_err(|error| error.kind())
    }

    fn claim_request(&mut self) -> RunRequest {
        self.tickets += 1;
        RunRequest::Claim(ClaimRequest {
            kind: "t".into(),
            worker: "w".into(),
            lease: SECOND,
            ticket: self.tickets,
            at_least: i32::MIN,
        })
    }

    /// The token of a new claim, if a task is due.
    fn claim(&mut self) -> Option<u64> {
        let request = self.claim_request();
        match self.apply(&request) {
            Ok(Answer::Claimed(token)) => Some(token),
            _ => None,
        }
    }

    /// Claims a task, and ends the attempt.
    fn attempt(&mut self, ending: Result<(), Consequence>) {
        let token = self.claim().unwrap();
        assert_eq!(self.apply(&end(token, ending)), Ok(Answer::Done));
    }

    /// Takes the first task from a worker that has died.
    fn depose(&mut self) {
        self.record.depose(&self.plan, 0, Overdue::Lease, self.wall);
        self.record.advance(&self.plan, self.wall);
    }

    fn states(&self) -> Vec<TaskState> {
        let status = RunStatus::of(&self.plan, &self.record, self.wall);
        self.plan.tasks().iter().map(|task| status.task(&task.id).unwrap().state).collect()
    }
}

fn end(token: u64, ending: Result<(), Consequence>) -> RunRequest {
    let ending = ending.map(|()| StoredResult::Here(json!(1)));
    RunRequest::End(token, ending.map_err(|consequence| Failure::new(consequence, "no")))
}

#[test]
fn a_task_is_ready_once_all_its_parents_have_ended() {
    use TaskState::{Ready, Succeeded, Waiting};
    let mut run = Stepper::new([task("a"), task("b"), task("c").after(["a", "b"])]);
    for expected in
        [[Ready, Ready, Waiting], [Succeeded, Ready, Waiting], [Succeeded, Succeeded, Ready]]
    {
        assert_eq!(run.states(), expected);
        assert_eq!(run.record.state(), RunState::Running);
        run.attempt(Ok(()));
    }
    assert_eq!(run.record.state(), RunState::Succeeded);
}

#[test]
fn the_highest_priority_is_claimed_first_and_tokens_rise() {
    let mut run = Stepper::new([task("low"), task("high").with(|task| task.priority = 1)]);
    let first = run.claim().unwrap();
    assert_eq!(run.states(), [TaskState::Ready, TaskState::Running]);
    assert!(run.claim().unwrap() > first);
    assert_eq!(run.claim(), None);
}

#[test]
fn a_request_that_is_repeated_gets_the_same_answer_and_changes_nothing() {
    let mut run = Stepper::new([task("a"), task("b")]);
    let claim = run.claim_request();
    let Ok(Answer::Claimed(token)) = run.apply(&claim) else { panic!("nothing was claimed") };
    let sub_run = RunRequest::AddSubRun(token, blake3::hash(b"graph"));
    for request in [claim, sub_run, end(token, Ok(())), RunRequest::Cancel] {
        let answer = run.apply(&request);
        let state = run.record.clone();
        assert!(answer.is_ok());
        assert_eq!(run.apply(&request), answer);
        assert_eq!(run.record, state);
    }
}

#[test]
fn retries_wait_twice_as_long_each_time_and_then_the_run_fails() {
    let mut run = Stepper::new([task("a"), task("b").after(["a"])]);
    for backoff in [SECOND, 2 * SECOND, 4 * SECOND] {
        run.attempt(Err(Consequence::Retry));
        run.wall += backoff - Duration::from_millis(1);
        assert_eq!(run.claim(), None);
        run.wall += Duration::from_millis(1);
    }
    run.attempt(Err(Consequence::Retry));
    assert_eq!(run.states(), [TaskState::Failed, TaskState::Skipped]);
    assert_eq!(run.record.state(), RunState::Failed);
}

#[test]
fn a_consequence_decides_whether_children_run() {
    for (consequence, on_failure, child) in [
        (Consequence::GiveUp, OnFailure::Stop, TaskState::Skipped),
        (Consequence::GiveUp, OnFailure::Continue, TaskState::Ready),
        (Consequence::Continue, OnFailure::Stop, TaskState::Ready),
        (Consequence::Stop, OnFailure::Continue, TaskState::Skipped),
    ] {
        let parent = task("a").with(|task| task.on_failure = on_failure);
        let mut run = Stepper::new([parent, task("b").after(["a"])]);
        run.attempt(Err(consequence));
        assert_eq!(run.states(), [TaskState::Failed, child], "{consequence:?}");
    }
}

#[test]
fn a_task_that_is_not_idempotent_is_parked_with_its_worker_but_not_if_it_never_started() {
    let mut run = Stepper::new([task("a").with(|task| task.idempotent = false)]);
    run.attempt(Err(Consequence::NotStarted));
    assert_eq!(run.record.tasks[0].attempts, 0);

    let token = run.claim().unwrap();
    run.depose();
    assert_eq!(run.record.state(), RunState::Parked);
    assert_eq!(run.apply(&end(token, Ok(()))), Err(ErrorKind::LockLost));
}

#[test]
fn a_claim_with_a_fence_is_revoked_before_it_is_removed() {
    let mut run = Stepper::new([task("a")]);
    let token = run.claim().unwrap();
    *run.record.fence_of(token).unwrap() = Some(9);

    run.depose();
    assert_eq!(run.states(), [TaskState::Running]);
    assert_eq!(run.apply(&RunRequest::Renew(token, None)), Err(ErrorKind::LockLost));
    run.depose();
    assert_eq!(run.states(), [TaskState::Delayed]);
}

#[test]
fn a_task_with_a_sub_run_ends_as_that_does() {
    for (setback, state) in [(None, RunState::Succeeded), (Some("no".to_owned()), RunState::Failed)]
    {
        let mut run = Stepper::new([task("a")]);
        let token = run.claim().unwrap();
        run.apply(&RunRequest::AddSubRun(token, blake3::hash(b"graph"))).unwrap();
        run.apply(&end(token, Ok(()))).unwrap();
        assert_eq!(run.states(), [TaskState::Joining]);

        run.record.join(&run.plan, 0, setback, run.wall);
        run.apply(&RunRequest::Tick).unwrap();
        assert_eq!(run.record.state(), state);
    }
}

#[test]
fn a_cancelled_run_refuses_results_and_its_retry_keeps_what_succeeded() {
    use TaskState::{Cancelled, Ready, Succeeded, Waiting};
    let mut run = Stepper::new([task("a"), task("b"), task("c").after(["b"])]);
    run.attempt(Ok(()));
    let token = run.claim().unwrap();
    run.apply(&RunRequest::Cancel).unwrap();
    assert_eq!(run.states(), [Succeeded, Cancelled, Cancelled]);
    assert_eq!(run.apply(&end(token, Ok(()))), Err(ErrorKind::LockLost));

    run.record = run.record.retried(run.wall);
    run.apply(&RunRequest::Tick).unwrap();
    assert_eq!(run.states(), [Succeeded, Ready, Waiting]);
    assert!(run.claim().unwrap() > token);
}
