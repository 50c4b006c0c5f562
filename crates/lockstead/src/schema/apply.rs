//! The driver around the planner: observe, plan, act, and again until nothing is pending.

use std::time::Duration;

use lockstead_core::{
    CollectionName, Error, ErrorKind, Namespace, Result,
    seam::{Durability, Password, RecordWrite, Step},
    suggestion,
};

use super::{
    CollectionSpec, Item, Resource,
    plan::{Action, Actual, lockable_key, plan, view_key},
};
use crate::{Collection, Service};

/// How long a first write waits for its collection's indexes.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(300);

const POLL: Duration = Duration::from_millis(200);

/// A step can lose a race once or twice. One that keeps coming back is being ignored.
const MAX_REPEATS: usize = 3;

/// How much a run looks after, besides the namespace, the collections and their indexes.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Reach {
    /// Nothing: a collection that is not declared here may be declared elsewhere.
    Storage,
    Records,
    RecordsAndUser,
}

fn password(variable: &str) -> Result<Password> {
    let secret = std::env::var(variable).ok().filter(|secret| !secret.is_empty());
    secret.map(Password::new).ok_or_else(|| {
        Error::invalid(format!("set {variable} to the password of the service's database user"))
    })
}

impl Service {
    /// How every piece of this service's storage stands, from a fresh look at the store. The
    /// [pending](Item::is_pending) items are what [`apply`](Self::apply) would do.
    ///
    /// Fails if the store cannot do or hold what is declared.
    pub async fn plan(&self) -> Result<Vec<Item>> {
        let items = self.survey().await?;
        self.check(&items).await.map(|()| items)
    }

    pub(crate) async fn survey(&self) -> Result<Vec<Item>> {
        let declared = self.declared();
        let specs: Vec<_> = declared.iter().map(|known| &known.spec).collect();
        plan(self.provision(), &specs, &self.observe(&specs, None, Reach::RecordsAndUser).await?)
    }

    pub(crate) fn steps(&self, items: &[Item]) -> Vec<(Namespace, Step)> {
        let step = |item: &Item| match &item.action {
            Some(Action::Step(step)) => Some((self.namespace().clone(), step.clone())),
            _ => None,
        };
        items.iter().filter_map(step).collect()
    }

    async fn check(&self, items: &[Item]) -> Result<()> {
        let steps = self.steps(items);
        if steps.is_empty() { Ok(()) } else { self.backend().read(|b| b.check(&steps)).await }
    }

    /// Creates what is declared and missing, waits until it is usable, and reports each piece as it
    /// is created. After a timeout or a failure, calling it again carries on.
    pub async fn apply(&self, timeout: Duration, created: impl FnMut(&Item) + Send) -> Result<()> {
        let declared = self.declared();
        self.converge(
            &declared.iter().map(|known| &known.spec).collect::<Vec<_>>(),
            Reach::RecordsAndUser,
            timeout,
            created,
        )
        .await
    }

    async fn observe(
        &self,
        specs: &[&CollectionSpec],
        only: Option<&[CollectionName]>,
        reach: Reach,
    ) -> Result<Actual> {
        let (backend, namespace) = (self.backend(), self.namespace());
        let mut actual = Actual {
            storage: backend.read(|b| b.observe(namespace, only)).await?,
            ..Actual::default()
        };
        if reach == Reach::RecordsAndUser && self.provision().password_env.is_some() {
            actual.user = Some(backend.read(|b| b.observe_user(namespace)).await?);
        }
        for spec in specs.iter().filter(|_| reach >= Reach::Records) {
            for key in [view_key(&spec.name)]
                .into_iter()
                .chain(spec.lockable.then(|| lockable_key(&spec.source)))
            {
                let record = backend.read(|b| b.peek_record(namespace, &key)).await?;
                actual.records.extend(record.map(|record| (key, record)));
            }
        }
        Ok(actual)
    }

    async fn converge(
        &self,
        specs: &[&CollectionSpec],
        reach: Reach,
        timeout: Duration,
        mut created: impl FnMut(&Item) + Send,
    ) -> Result<()> {
        let sources: Vec<_> = specs.iter().map(|spec| spec.source.clone()).collect();
        let (mut pending, mut taken, mut failures) =
            (Vec::<Item>::new(), Vec::<Item>::new(), Vec::<(Item, Error)>::new());
        let rounds = async {
            loop {
                let observed = self.observe(specs, Some(&sources), reach).await?;
                pending = plan(self.provision(), specs, &observed)?;
                if taken.is_empty() {
                    self.check(&pending).await?;
                    for item in &pending {
                        if let Some(Action::GrantUser(variable)) = &item.action {
                            password(variable)?;
                        }
                    }
                }
                pending.retain(|item| {
                    item.is_pending()
                        && failures.iter().all(|(failed, _)| failed.resource != item.resource)
                });
                for item in pending.extract_if(.., |item| item.cause.is_some()) {
                    let cause = item.cause.clone().unwrap_or_default();
                    failures.push((item, Error::invalid(format!("the store gave up: {cause}"))));
                }
                if pending.is_empty() {
                    return Ok(());
                }
                let mut acted = false;
                while let Some(place) = pending.iter().position(|item| item.action.is_some()) {
                    let item = pending[place].clone();
                    if item.resource != Resource::Namespace
                        && pending[0].resource == Resource::Namespace
                    {
                        break;
                    }
                    let is_build =
                        matches!(item.action, Some(Action::Step(Step::BuildIndexes(..))));
                    let repeats = taken.iter().filter(|earlier| **earlier == item).count();
                    match self.act(&item, if is_build { 0 } else { repeats }).await {
                        Ok(()) => {
                            if taken.iter().all(|earlier| earlier.resource != item.resource) {
                                created(&item);
                            }
                            // A server may take a moment to show that a build has begun.
                            acted |= !is_build || repeats == 0;
                            taken.push(item);
                        }
                        Err(error) if error.is_transient() => break,
                        Err(error)
                            if error.kind() == ErrorKind::Denied
                                || item.resource == Resource::Namespace =>
                        {
                            return Err(error);
                        }
                        // One index that cannot be built need not hold up the others.
                        Err(error) => failures.push((item, error)),
                    }
                    pending.remove(place);
                }
                if !acted {
                    tokio::time::sleep(POLL).await;
                }
            }
        };
        let name = |item: &Item| match item.resource.collection() {
            Some(collection) => format!("{}/{collection} {}", self.name(), item.resource),
            None => format!("{} {}", self.name(), item.resource),
        };
        if let Ok(result) = tokio::time::timeout(timeout, rounds).await {
            result?;
            let described = failures
                .iter()
                .map(|(item, error)| format!("cannot create {}: {error}", name(item)));
            let message = described.collect::<Vec<_>>().join("\n");
            return failures
                .first()
                .map_or(Ok(()), |(_, first)| Err(Error::new(first.kind(), message)));
        }
        let unready: Vec<_> = pending.iter().map(name).collect();
        let unready = if unready.is_empty() { self.name().to_string() } else { unready.join(", ") };
        Err(Error::unavailable(format!("not ready in time: {unready}; apply again to carry on")))
    }

    async fn act(&self, item: &Item, repeats: usize) -> Result<()> {
        let namespace = self.namespace();
        match &item.action {
            _ if repeats >= MAX_REPEATS => Err(Error::new(
                ErrorKind::Conflict,
                "the store has an index with the same keys and other options, such as a hidden one; change or drop that",
            )),
            // A build takes as long as it takes; the caller's timeout bounds it.
            Some(Action::Step(step)) => self.backend().unbounded().apply(namespace, step).await,
            Some(Action::GrantUser(variable)) => {
                let password = password(variable)?;
                self.backend().read(|b| b.grant_user(namespace, &password)).await
            }
            Some(Action::Publish { key, value, over }) => {
                let write = RecordWrite {
                    key: key.clone(),
                    expect: over.as_ref().map(|record| record.version),
                    value: value.clone(),
                    durability: Durability::Durable,
                    notify: Vec::new(),
                };
                self.backend().write(|b| b.put_record(namespace, write)).await.map(drop)
            }
            None => Ok(()),
        }
    }
}

impl Collection {
    /// Makes sure, once, that the collection's storage exists. Says whether it is lockable, which
    /// another process may have declared.
    pub(crate) async fn prepare(&self) -> Result<bool> {
        let (service, spec) = (&self.service, self.spec());
        let prepare = async {
            let reach = if self.known.is_declared { Reach::Records } else { Reach::Storage };
            service.converge(&[spec], reach, PREPARE_TIMEOUT, |_| {}).await?;
            let key = lockable_key(&spec.source);
            Ok(service
                .backend()
                .read(|b| b.peek_record(service.namespace(), &key))
                .await?
                .is_some())
        };
        // Boxed, so that the rare path does not make every write's future large.
        self.known.lockable.get_or_try_init(|| Box::pin(prepare)).await.copied()
    }

    /// Whether the collection's storage exists.
    pub async fn exists(&self) -> Result<bool> {
        let (service, only) = (&self.service, std::slice::from_ref(&self.spec().source));
        Ok(!service
            .backend()
            .read(|b| b.observe(service.namespace(), Some(only)))
            .await?
            .collections
            .is_empty())
    }

    /// Fails, suggesting the nearest name, unless the collection's storage exists.
    pub async fn require(&self) -> Result<()> {
        if self.exists().await? {
            return Ok(());
        }
        let (service, name) = (&self.service, self.name());
        let advice = if self.known.is_declared {
            "; it is declared, so `lockstead apply` creates it".to_owned()
        } else {
            let all = service.backend().read(|b| b.observe(service.namespace(), None)).await?;
            suggestion(name.as_str(), all.collections.keys().map(CollectionName::as_str))
        };
        Err(Error::new(
            ErrorKind::NotFound,
            format!("this store has no collection `{}/{name}`{advice}", service.name()),
        ))
    }
}
