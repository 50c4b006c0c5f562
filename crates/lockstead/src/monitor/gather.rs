//! Reading what a survey has.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream};
use lockstead_core::{Environment, Error, Result, ServiceName};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Monitor, ServiceSurvey, Survey, alarm, looks::Look, no_answer};
use crate::{
    context::millis, service::Service, storage::EnvironmentStatus, workflow::KnownEndings,
};

/// Listing services is a management call.
const SERVICES_FRESH_FOR: Duration = Duration::from_secs(10);

/// How long a polled survey waits for a service's first answer, and for all of any other read.
const FIRST_ANSWER_LIMIT: Duration = Duration::from_secs(5);
const READ_LIMIT: Duration = Duration::from_secs(20);

const SERVICES_AT_ONCE: usize = 8;

/// Whether a survey is one of many.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pace {
    Once,
    Polled,
}

impl Pace {
    pub(super) async fn within<T>(
        self,
        limit: Duration,
        read: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        match self {
            Self::Once => read.await,
            Self::Polled => {
                tokio::time::timeout(limit, read).await.unwrap_or_else(|_| Err(no_answer()))
            }
        }
    }
}

/// One service in one environment, from one survey to the next.
pub(super) struct Watched {
    pub service: Service,
    pub found: Mutex<ServiceSurvey>,
    pub look: Mutex<Option<Look>>,
    endings: KnownEndings,
}

/// Each service, and which of `main` and the store's own environment it is in.
type Listing = BTreeMap<ServiceName, BTreeSet<Environment>>;

/// What is kept from one survey to the next.
#[derive(Default)]
pub(super) struct Gatherer {
    listing: Listing,
    listed: Option<(Instant, Option<Error>)>,
    watched: BTreeMap<(ServiceName, Environment), Arc<Watched>>,
    #[cfg(feature = "embedded")]
    replication: super::Reading<super::Replication>,
}

impl Monitor {
    pub(super) fn wall_ms(&self) -> u64 {
        millis(self.0.store.clock().wall())
    }

    pub(super) async fn gather(&self, pace: Pace) -> Arc<Survey> {
        let gatherer = &mut *self.0.gatherer.lock().await;
        let mut survey = Survey { time_ms: Some(self.wall_ms()), ..Survey::default() };
        survey.error = self.update_listing(gatherer, pace).await;

        let places =
            gatherer.listing.iter().map(|(name, known)| self.places(name, known, gatherer, pace));
        let places: Vec<_> = join_all(Vec::from_iter(places)).await.into_iter().flatten().collect();
        let reads =
            places.iter().filter(|(_, answers)| *answers).map(|(one, _)| self.read(one, pace));
        stream::iter(Vec::from_iter(reads))
            .buffer_unordered(SERVICES_AT_ONCE)
            .collect::<()>()
            .await;
        let watched: Vec<_> = places.into_iter().map(|(one, _)| one).collect();
        let key = |one: &Watched| (one.service.name().clone(), one.service.environment().clone());
        gatherer.watched = watched.iter().map(|one| (key(one), Arc::clone(one))).collect();

        if !self.0.coverage.trusts_storage_manager {
            survey.waited = self.look_at_storage(&watched, pace).await;
        }
        survey.services = watched.iter().map(|one| one.found.lock().clone()).collect();
        survey.services.sort_by_key(|one| *one.service.environment() != Environment::default());
        #[cfg(feature = "embedded")]
        if let Ok(journal) = self.0.store.journal() {
            let read = super::Replication::read(&journal, self.0.store.clock().wall());
            gatherer.replication.update(pace.within(READ_LIMIT, read).await, self.wall_ms());
            survey.replication = Some(gatherer.replication.clone());
        }
        survey.alarms = alarm::all(&survey);
        Arc::new(survey)
    }

    /// Lists the services again if that is due. Says why the last attempt failed, if it did.
    async fn update_listing(&self, gatherer: &mut Gatherer, pace: Pace) -> Option<Error> {
        let is_costly = pace == Pace::Polled && self.0.store.capabilities().has_management_api;
        if let Some((at, error)) = &gatherer.listed
            && is_costly
            && at.elapsed()
                < if error.is_some() { SERVICES_FRESH_FOR / 10 } else { SERVICES_FRESH_FOR }
        {
            return error.clone();
        }
        let mut listing = self.named_services();
        let error = pace.within(READ_LIMIT, self.add_stored_services(&mut listing)).await.err();
        if error.is_some() {
            listing.extend(std::mem::take(&mut gatherer.listing));
        }
        gatherer.listing = listing;
        gatherer.listed = Some((Instant::now(), error.clone()));
        error
    }

    /// The environments that no list names: the store's own, and `main`.
    fn unlisted_environments(&self) -> BTreeSet<Environment> {
        let main = (!self.0.coverage.own_environment_only).then(Environment::default);
        main.into_iter().chain([self.0.store.environment().clone()]).collect()
    }

    fn named_services(&self) -> Listing {
        let declared =
            || self.0.store.manifest().map(|manifest| manifest.services.keys().cloned().collect());
        let names = self.0.coverage.services.clone().or_else(declared).unwrap_or_default();
        names.into_iter().map(|name| (name, self.unlisted_environments())).collect()
    }

    async fn add_stored_services(&self, listing: &mut Listing) -> Result<()> {
        if self.0.coverage.services.is_some() {
            return Ok(());
        }
        for environment in self.unlisted_environments() {
            for name in self.0.store.undeclared_services(&environment).await? {
                listing.entry(name).or_default().insert(environment.clone());
            }
        }
        Ok(())
    }

    /// One service in each of its environments, and whether it is worth asking there.
    async fn places(
        &self,
        name: &ServiceName,
        known: &BTreeSet<Environment>,
        gatherer: &Gatherer,
        pace: Pace,
    ) -> Vec<(Arc<Watched>, bool)> {
        let watch = |environment: &Environment| {
            gatherer.watched.get(&(name.clone(), environment.clone())).cloned().unwrap_or_else(
                || {
                    let service = self.0.store.inspect(name, environment);
                    let found = ServiceSurvey::new(service.clone()).into();
                    Arc::new(Watched {
                        service,
                        found,
                        look: Mutex::default(),
                        endings: KnownEndings::default(),
                    })
                },
            )
        };
        let mut all: BTreeMap<_, _> = known.iter().map(|one| (one.clone(), watch(one))).collect();
        let Some(first) = all.values().next().cloned() else { return Vec::new() };
        let listed = match self.0.coverage.own_environment_only {
            true => Ok(Vec::new()),
            false => pace.within(FIRST_ANSWER_LIMIT, first.service.environments()).await,
        };
        match &listed {
            Ok(branches) => {
                for usage @ EnvironmentStatus { name, .. } in branches {
                    let branch = all.entry(name.clone()).or_insert_with(|| watch(name));
                    branch.found.lock().usage = Some(usage.clone());
                }
            }
            Err(_) => {
                let earlier = gatherer.watched.iter().filter(|((service, _), _)| service == name);
                all.extend(
                    earlier.map(|((_, environment), one)| (environment.clone(), Arc::clone(one))),
                );
            }
        }
        let error = listed.err();
        let outage = error.clone().filter(Error::is_transient);
        for one in all.values() {
            let found = &mut *one.found.lock();
            found.listing_error = error.clone().filter(|_| Arc::ptr_eq(one, &first));
            // Asking again in each environment would only take as many timeouts.
            if outage.is_some() {
                for part in [
                    &mut found.report.error,
                    &mut found.locks.error,
                    &mut found.schedules.error,
                    &mut found.runs.error,
                ] {
                    part.clone_from(&outage);
                }
            }
        }
        all.into_values().map(|one| (one, outage.is_none())).collect()
    }

    /// Reads all that takes no management call.
    async fn read(&self, watched: &Watched, pace: Pace) {
        let service = &watched.service;
        let workflows = service.workflows();
        let time = self.wall_ms();
        let (report, locks, schedules, runs) = tokio::join!(
            pace.within(READ_LIMIT, service.storage_report()),
            pace.within(READ_LIMIT, service.storage().locks.peek_at_all()),
            pace.within(READ_LIMIT, workflows.schedules()),
            pace.within(READ_LIMIT, workflows.troubles(&watched.endings)),
        );
        let mut found = watched.found.lock();
        found.report.update(report, time);
        found.locks.update(locks, time);
        found.schedules.update(schedules, time);
        found.runs.update(runs, time);
    }
}
