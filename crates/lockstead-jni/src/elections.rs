//! Elections, in the store or on a Kubernetes Lease.

use lockstead::{
    Error, Result, Store,
    election::{Election, KubeLease},
};
use serde::Deserialize;

use crate::{
    handles::{self, Handle, Kept},
    leases::Held,
    reply::Reply,
    stores::{Nanos, ServiceRef},
};

pub(crate) struct Candidate {
    election: Election,
    seat: Option<KubeLease>,
    store: Option<Handle<Store>>,
}

impl Kept for Candidate {
    fn gone() -> Error {
        handles::closed("the election")
    }
}

#[derive(Deserialize)]
struct Kubernetes {
    name: String,
    namespace: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct OpenElection {
    service: Option<ServiceRef>,
    name: String,
    kubernetes: Option<Kubernetes>,
    identity: Option<String>,
    lease: Option<Nanos>,
}

impl OpenElection {
    async fn seat(&self, Kubernetes { name, namespace }: &Kubernetes) -> Result<KubeLease> {
        let mut builder = KubeLease::builder(name);
        if let Some(namespace) = namespace {
            builder = builder.namespace(namespace);
        }
        if let Some(identity) = &self.identity {
            builder = builder.identity(identity);
        }
        if let Some(lease) = self.lease {
            builder = builder.lease(lease.into());
        }
        builder.connect().await
    }

    pub(crate) async fn run(self) -> Result<Reply> {
        let service = self.service.as_ref().map(ServiceRef::get).transpose()?;
        let seat = match &self.kubernetes {
            Some(lease) => Some(self.seat(lease).await?),
            None => None,
        };
        let election = match (service, seat.clone()) {
            (Some(service), Some(seat)) => service.election_on(self.name, seat),
            (None, Some(seat)) => Election::on(seat),
            (Some(service), None) => {
                let election = service.election(self.name);
                let election = self.identity.into_iter().fold(election, Election::identity);
                self.lease.map(Into::into).into_iter().fold(election, Election::lease)
            }
            (None, None) => return Err(Error::invalid("an election needs a store or a Lease")),
        };
        let store = self.service.map(|service| service.0);
        Reply::of(Handle::new(Candidate { election, seat, store }, store))
    }
}

#[derive(Deserialize)]
pub(crate) struct Campaign {
    election: Handle<Candidate>,
}

impl Campaign {
    pub(crate) async fn run(self) -> Result<Reply> {
        let candidate = self.election.get()?;
        // On a Lease, nothing else would end the wait when the store closes.
        let dependent =
            candidate.store.map(|store| store.get()).transpose()?.map(|s| s.dependent());
        let stopping = async {
            match &dependent {
                Some(dependent) => dependent.stopping().await,
                None => std::future::pending().await,
            }
        };
        let leadership = tokio::select! {
            biased;
            () = stopping => return Err(Error::shut_down()),
            leadership = candidate.election.campaign() => leadership?,
        };
        let leader = leadership.leader();
        Held::Term(leadership, candidate.seat.clone()).keep(candidate.store)?.and(leader)
    }
}

#[derive(Deserialize)]
pub(crate) struct GetLeader {
    election: Handle<Candidate>,
}

impl GetLeader {
    pub(crate) async fn run(self) -> Result<Reply> {
        Reply::of(self.election.get()?.election.leader().await?)
    }
}

#[derive(Deserialize)]
pub(crate) struct ElectionHealth {
    election: Handle<Candidate>,
}

impl ElectionHealth {
    pub(crate) async fn run(self) -> Result<Reply> {
        self.election.get()?.election.health().map(|()| Reply::empty())
    }
}
