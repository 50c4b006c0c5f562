//! The task that makes all of one process's changes to one run. What is asked while it writes goes
//! into the next write together.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use lockstead_core::{
    ErrorKind, Result,
    seam::{Durability, Outcome},
};

use super::{
    RunState,
    board::{Pending, Reply, View},
    claim::Grant,
    engine::Engine,
    records::{Live, Plan, Stage, SubRun, TOPIC, live_key, run_key},
    transition::{Answer, Request, deposed},
};
use crate::{
    Dependent,
    lock::delete_fence,
    stored::{self, millis},
};

/// A live record that no definition names by then was left by a submitter that died.
const ORPHANED_AFTER: Duration = Duration::from_secs(3600);

/// How much a round must know about the record.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Sight {
    Remembered,
    Peeked,
    Certain,
}

/// The answers to a batch, and the state that they are true of, if the run is live.
struct Served {
    answers: Vec<Result<Answer>>,
    state: Option<(Arc<Plan>, Arc<Live>)>,
}

/// Boxed, since one run's end has other runs driven.
pub(super) fn drive(
    engine: Arc<Engine>,
    live: u64,
    dependent: Dependent,
) -> BoxFuture<'static, ()> {
    Box::pin(async move {
        let (driver, _dependent) = (Driver { engine, live }, dependent);
        while let Some(batch) = driver.next_batch() {
            driver.serve(batch).await;
            // Whoever has just been answered may have more to ask.
            tokio::task::yield_now().await;
        }
    })
}

struct Driver {
    engine: Arc<Engine>,
    live: u64,
}

impl Driver {
    fn next_batch(&self) -> Option<Vec<Pending>> {
        let mut board = self.engine.board();
        let cell = board.cell(self.live);
        let mut batch = std::mem::take(&mut cell.queue);
        batch.retain(|pending| {
            let is_abandoned = pending.reply.as_ref().is_some_and(|reply| reply.is_closed());
            !(is_abandoned && pending.wished().is_some())
        });
        cell.is_driven = !batch.is_empty();
        let is_wanted = cell.view.is_some() || cell.was_reported;
        if batch.is_empty() && !is_wanted {
            board.clear(self.live);
        } else if batch.is_empty() {
            self.engine.reoffer(&mut board, self.live);
        }
        (!batch.is_empty()).then_some(batch)
    }

    async fn serve(&self, batch: Vec<Pending>) {
        let (engine, requests) = (&self.engine, batch.iter().map(|pending| &pending.request));
        let requests: Vec<_> = requests.cloned().collect();
        let rounds = engine.table.persist(|is_retry| self.settle(&requests, is_retry)).await;
        let Served { answers, state } = rounds.unwrap_or_else(|error| {
            if error.kind() == ErrorKind::Incompatible {
                engine.set_aside(self.live, &error);
            }
            Served { answers: requests.iter().map(|_| Err(error.clone())).collect(), state: None }
        });
        // Before the answers, so that whoever has ended a task finds its children.
        engine.reoffer(&mut engine.board(), self.live);
        for (pending, answer) in batch.into_iter().zip(answers) {
            let reply = answer.map(|answer| match (answer, &state) {
                (Answer::Claimed(token), Some((plan, state))) => {
                    Reply::Grant(Grant::new(engine, self.live, token, plan, state))
                }
                (answer, _) => Reply::Answer(answer),
            });
            pending.reply.map(|sender| sender.send(reply));
        }
        if state.iter().any(|(_, state)| state.claims().any(|(_, claim)| claim.is_void)) {
            engine.tell(self.live, Request::Tend);
        }
        if let Some((plan, state)) = state.filter(|(_, state)| state.ended.is_some()) {
            // If this fails, the next scan of any process comes back to it.
            let archived = engine.archive(&plan, &state).await;
            drop(archived.inspect_err(|error| tracing::debug!(%error, "a run was not archived")));
        }
    }

    /// Answers from a state that a write or a linearizable read has proven current.
    async fn settle(&self, requests: &[Request], is_retry: bool) -> Result<Served> {
        let mut sight = if is_retry { Sight::Peeked } else { Sight::Remembered };
        loop {
            let (view, seen) = self.look(sight, requests).await?;
            let served = match &view {
                Some(view) => self.revise(view, requests).await?,
                None => Some((Self::refusals(requests), false)),
            };
            let is_idle = |answer: &Result<Answer>| *answer == Ok(Answer::Nothing);
            sight = match served {
                None => Sight::Peeked,
                Some((served, is_written)) => {
                    let is_held = || !self.engine.board().cell(self.live).held.is_empty();
                    let needs_proof = !served.answers.iter().all(is_idle)
                        || served.state.as_ref().is_some_and(|(_, state)| state.ended.is_some())
                        || view.is_none() && is_held();
                    if is_written || seen == Sight::Certain || !needs_proof {
                        if view.is_none() {
                            self.engine.forget(self.live);
                        }
                        return Ok(served);
                    }
                    Sight::Certain
                }
            };
        }
    }

    fn refusals(requests: &[Request]) -> Served {
        let refusal = |request: &Request| match request {
            Request::Renew(..) | Request::End(..) | Request::AddSubRun(..) => Err(deposed()),
            _ => Ok(Answer::Nothing),
        };
        Served { answers: requests.iter().map(refusal).collect(), state: None }
    }

    async fn look(&self, sight: Sight, requests: &[Request]) -> Result<(Option<View>, Sight)> {
        // A durable write learns of a conflict only after the disk, so among rivals it looks first.
        let remembered =
            self.engine.board().cell(self.live).view.clone().filter(|view| view.is_own);
        let is_tend = |request: &Request| matches!(request, Request::Tend);
        if sight == Sight::Remembered && remembered.is_some() && !requests.iter().all(is_tend) {
            return Ok((remembered, sight));
        }
        let sight = sight.max(Sight::Peeked);
        let key = live_key(self.live);
        let record = match sight {
            Sight::Certain => self.engine.read(&key, true).await?,
            _ => self.engine.peek(&key).await?,
        };
        let Some(record) = record else { return Ok((None, sight)) };
        let view = View {
            version: record.version,
            live: Arc::new(stored::decode(&record)?),
            is_own: false,
        };
        self.engine.observe(self.live, view.clone(), true);
        Ok((Some(view), sight))
    }

    /// Applies the requests and writes what changes. `None` is a conflict.
    async fn revise(&self, view: &View, requests: &[Request]) -> Result<Option<(Served, bool)>> {
        let (engine, wall) = (&self.engine, self.engine.wall());
        let is_idle = |request: &Request| match request {
            Request::Claim(wish) => {
                view.live.best_for(wish, wall).is_none()
                    && view.live.claims().all(|(_, claim)| claim.ticket != wish.ticket)
            }
            other => matches!(other, Request::Tend),
        };
        if requests.iter().all(is_idle)
            && !engine.board().cell(self.live).needs_tending(engine.now())
        {
            return Ok(Some((Self::refusals(requests), false)));
        }
        let Some(plan) = self.plan(&view.live).await? else {
            return Ok(Some((Self::refusals(requests), false)));
        };

        let mut draft = Live::clone(&view.live);
        let answers: Vec<_> =
            requests.iter().map(|request| draft.apply(&plan, request, wall)).collect();
        let overdue: Vec<_> = {
            let (mut board, now) = (engine.board(), engine.now());
            let cell = board.cell(self.live);
            draft
                .claims()
                .filter_map(|(place, claim)| Some((place, cell.overdue(claim, now)?)))
                .collect()
        };
        for (place, is_timeout) in overdue {
            draft.depose(&plan, place, is_timeout, wall);
        }
        self.join_sub_runs(&plan, &mut draft).await?;
        draft.advance(&plan, wall);
        if draft == *view.live {
            return Ok(Some((
                Served { answers, state: Some((plan, Arc::clone(&view.live))) },
                false,
            )));
        }
        let written = self.write(view, draft).await?;
        Ok(written.map(|state| (Served { answers, state: Some((plan, state)) }, true)))
    }

    /// The run's plan, unless no definition names this live record.
    async fn plan(&self, state: &Live) -> Result<Option<Arc<Plan>>> {
        let engine = &self.engine;
        let known = engine.board().cell(self.live).plan.clone();
        let plan = match known {
            Some(plan) => Some(plan),
            None => {
                let record = engine.read(&run_key(&state.id), true).await?;
                record.as_ref().map(Plan::decode).transpose()?.map(Arc::new)
            }
        };
        match plan.filter(|plan| plan.definition.live == self.live) {
            Some(plan) if plan.definition.outcome.is_none() => {
                plan.check(state)?;
                engine.board().cell(self.live).plan = Some(Arc::clone(&plan));
                return Ok(Some(plan));
            }
            None if state.ended.is_none()
                && millis(engine.wall()).saturating_sub(state.created) < millis(ORPHANED_AFTER) =>
            {
                // The definition may have arrived while the read was on its way back.
                let mut board = engine.board();
                let cell = board.cell(self.live);
                cell.is_dormant = cell.plan.is_none();
            }
            _ => {
                engine.delete(&live_key(self.live)).await?;
                engine.forget(self.live);
            }
        }
        Ok(None)
    }

    async fn join_sub_runs(&self, plan: &Plan, draft: &mut Live) -> Result<()> {
        for place in 0..draft.tasks.len() {
            let (slot, mut setback, mut is_open) = (&mut draft.tasks[place], None, false);
            if slot.stage != Stage::Joining || draft.is_cancelled {
                continue;
            }
            for id in slot.awaited().cloned().collect::<Vec<_>>() {
                match self.engine.snapshot(&id, true).await.map(|sub_run| sub_run.state().state()) {
                    Ok(RunState::Running) => is_open = true,
                    Ok(RunState::Succeeded) => _ = slot.sub_runs.insert(id, SubRun::Succeeded),
                    Ok(other) => setback = Some(format!("its sub-run {id} ended as {other}")),
                    Err(error) if error.is_transient() => return Err(error),
                    // Without its result, a retry runs the task again, which starts the sub-run anew.
                    Err(error) => (slot.result, setback) = (None, Some(error.to_string())),
                }
            }
            if !is_open {
                draft.join(plan, place, setback, self.engine.wall());
            }
        }
        Ok(())
    }

    async fn write(&self, view: &View, mut draft: Live) -> Result<Option<Arc<Live>>> {
        let (table, mut is_news) = (&self.engine.table, false);
        for (before, after) in view.live.tasks.iter().zip(&draft.tasks) {
            is_news |= matches!(after.stage, Stage::Ready { .. }) && after.stage != before.stage;
            let Stage::Running(claim) = &before.stage else { continue };
            if !matches!(&after.stage, Stage::Running(same) if same.token == claim.token) {
                // Its worker must hear of an end that it did not ask for.
                is_news |= after.settled != Some(claim.token);
                if let Some(fence) = claim.fence {
                    delete_fence(table, fence).await?;
                }
            }
        }
        draft.writes += 1;
        let (key, topics) = (live_key(self.live), if is_news { &[TOPIC][..] } else { &[] });
        let place = (&*key, Some(view.version));
        let write = stored::write(
            &table.backend,
            &table.namespace,
            place,
            &draft,
            Durability::Durable,
            topics,
        );
        let Outcome::Applied(version) = write.await? else { return Ok(None) };
        let live = Arc::new(draft);
        self.engine.observe(
            self.live,
            View { version, live: Arc::clone(&live), is_own: true },
            false,
        );
        Ok(Some(live))
    }
}
