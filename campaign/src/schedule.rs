//! One campaign on one store. Each round has a fault of the store and a fault of a client at once.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::{Result, ensure};
use lockstead::{Service, Store, lock::DEFAULT_LEASE};
use nix::sys::signal::Signal;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Kind, Options, Sabotage, checker,
    client::{SERVICE, SHORT_LEASE},
    couchbase,
    embedded::{self, Pair},
    fleet::{CLIENTS, Fleet},
    history,
    network::{Network, SERVERS},
    replica_set::{self, Fault, ReplicaSet},
    survey,
};

/// The last needs a network.
const CLIENT_FAULTS: [&str; 4] =
    ["freeze a client", "kill a client", "step a client's wall clock", "cut off a client"];

const CLOCK_STEP: usize = 2;

/// Each round draws the one-way delay between servers from these, in milliseconds.
const DELAYS: [u64; 5] = [1, 2, 5, 20, 40];

/// How long a fault lasts beside default leases, in seconds: up to the longest election.
const LONG_FAULT: std::ops::Range<f64> = 12.0..20.0;

/// After a round, the clients get this many commits through before the next.
const RECOVERY_WRITES: u64 = 8;
const RECOVERY_LIMIT: Duration = Duration::from_secs(90);

enum Site {
    Cluster(ReplicaSet),
    File(Pair),
    Simulated(couchbase::Cluster),
}

impl Site {
    fn url(&self) -> String {
        match self {
            Self::Cluster(set) => set.url(),
            Self::File(pair) => pair.url(),
            Self::Simulated(cluster) => cluster.simulator.url(),
        }
    }

    fn epoch(&self) -> u64 {
        if let Self::File(pair) = self { pair.epoch } else { 0 }
    }

    fn heal(&mut self) -> Result<()> {
        match self {
            Self::Cluster(set) => set.heal(),
            Self::File(pair) => pair.heal(),
            Self::Simulated(cluster) => {
                cluster.heal();
                Ok(())
            }
        }
    }
}

struct Campaign<'a> {
    site: Site,
    fleet: Fleet,
    network: &'a Network,
    /// The campaign's own view of the store.
    service: Service,
    rng: StdRng,
    faults: BTreeMap<&'static str, usize>,
}

/// Prints what happened, and says whether every promise held.
pub async fn run(kind: Kind, options: &Options, network: &Network, folder: &Path) -> Result<bool> {
    let site = match kind {
        Kind::Mongodb => Site::Cluster(ReplicaSet::start(folder, options.default_leases).await?),
        Kind::Embedded => Site::File(Pair::new(folder)),
        Kind::Couchbase => Site::Simulated(couchbase::Cluster::start()),
    };
    let began = Instant::now();
    let service = Store::open(&site.url()).await?.service(SERVICE)?;
    survey::prepare(&service).await?;
    let lease = if options.default_leases { DEFAULT_LEASE } else { SHORT_LEASE };
    let fleet = Fleet::new(folder, lease, options.sabotage, kind != Kind::Couchbase)?;
    let rng = StdRng::seed_from_u64(options.seed);
    let mut campaign = Campaign { site, fleet, network, service, rng, faults: BTreeMap::new() };
    campaign.recover().await?;
    for _ in 0..options.faults.div_ceil(2) {
        campaign.round(options).await?;
        campaign.recover().await?;
    }

    let Campaign { site, mut fleet, service, faults, .. } = campaign;
    // New clients finish the runs, once a commit that a killed one had sent has landed.
    fleet.clients = Default::default();
    fleet.fill(&site.url(), site.epoch(), true)?;
    sleep(SHORT_LEASE).await;
    let store = survey::take(&service).await?;
    drop(fleet);
    let mut verdict = checker::judge(&history::read(&folder.join("history"))?, &store);
    if let Some(lost) = verdict.counts.get(checker::LOST).filter(|_| options.default_leases) {
        verdict.violations.push(format!("a default lease did not ride out a fault, {lost} times"));
    }
    let (name, takeovers) = match &site {
        Site::Cluster(set) => ("mongodb", format!("{} elections", set.term().await?)),
        Site::File(pair) => {
            verdict.violations.extend(pair.differences().await?);
            ("embedded", format!("{} promotions", pair.epoch))
        }
        Site::Simulated(cluster) => ("couchbase", format!("{} failovers", cluster.failovers)),
    };
    let seed = options.seed;
    let total = faults.values().sum::<usize>();
    let seconds = began.elapsed().as_secs();
    println!("{name}: seed {seed}, {total} faults and {takeovers} in {seconds} s");
    faults.iter().chain(&verdict.counts).for_each(|(what, count)| println!("{count:>8}  {what}"));
    verdict.violations.iter().take(50).for_each(|violation| println!("VIOLATION: {violation}"));
    println!("{name}: {} violations", verdict.violations.len());
    // A short campaign may never catch a holder asleep.
    let late = (total >= 100 && !options.default_leases)
        .then_some("fenced writes sent after a successor's grant");
    for needed in
        ["grants", "acknowledged writes", "values read", "results"].into_iter().chain(late)
    {
        ensure!(verdict.counts.contains_key(needed), "there were no {needed} to judge");
    }
    let is_skewed = verdict.counts.get(checker::SKEW).is_some_and(|seconds| *seconds > 10);
    ensure!(is_skewed || total < 100, "the clients' wall clocks were never apart");
    Ok(verdict.violations.is_empty())
}

impl Campaign<'_> {
    async fn round(&mut self, options: &Options) -> Result<()> {
        let sabotage = options.sabotage;
        let is_cluster = matches!(self.site, Site::Cluster(_));
        let store_faults = match self.site {
            Site::Cluster(_) => replica_set::FAULTS.map(|(_, name)| name).to_vec(),
            Site::File(_) => embedded::FAULTS.to_vec(),
            Site::Simulated(_) => couchbase::FAULTS.to_vec(),
        };
        let client_faults = CLIENT_FAULTS.len() - usize::from(!is_cluster);
        let mut of_store = self.rng.random_range(0..store_faults.len());
        let mut of_client = self.rng.random_range(0..client_faults);
        let mut client = self.rng.random_range(0..CLIENTS);
        let skew = self.rng.random_range(-600..=600);
        let mut length = SHORT_LEASE.mul_f64(self.rng.random_range(0.5..3.0));
        let wants_holder = self.rng.random_bool(0.7);
        let place_of = |fault| replica_set::FAULTS.iter().position(|(own, _)| *own == fault);
        if options.default_leases {
            // No client is harmed, so that only the store can cost it a lock.
            of_client = CLOCK_STEP;
            length = Duration::from_secs_f64(self.rng.random_range(LONG_FAULT));
        }
        match sabotage {
            // A missing fence shows only when a holder outsleeps its lease while the store works.
            Some(Sabotage::Fences) => {
                of_store = match self.site {
                    Site::Cluster(_) => place_of(Fault::CutOffSecondary).unwrap_or(0),
                    Site::File(_) => 0,
                    Site::Simulated(_) => couchbase::MILDEST,
                };
                of_client = 0;
                length = 3 * SHORT_LEASE;
            }
            // A stale read shows surely only while two servers pass for the primary.
            Some(Sabotage::Reads) if is_cluster => {
                of_store = place_of(Fault::CutOffAndReplace).unwrap_or(0);
                of_client = CLOCK_STEP;
            }
            _ => {}
        }
        if is_cluster {
            let delay = DELAYS[self.rng.random_range(0..DELAYS.len())];
            self.network.links.set_delay(Duration::from_millis(delay));
            // So that the fault meets writes that are on their way at this delay.
            sleep(SHORT_LEASE / 4).await;
        }

        // A client that is frozen in a write of the file would hold up a promotion, so this is first.
        if let Site::File(pair) = &mut self.site {
            pair.harm(of_store).await?;
        }
        if wants_holder || sabotage.is_some() {
            client = self.holder().await.unwrap_or(client);
        }
        match (of_client, &self.fleet.clients[client]) {
            (0, Some(process)) => process.signal(Signal::SIGSTOP)?,
            (1, _) => self.fleet.clients[client] = None,
            (CLOCK_STEP, _) => self.fleet.skew(client, skew)?,
            _ => self.network.cut(&[SERVERS + client], &Vec::from_iter(0..SERVERS))?,
        }
        if let Site::Cluster(set) = &mut self.site {
            let stranded = SERVERS + self.rng.random_range(0..CLIENTS);
            set.harm(replica_set::FAULTS[of_store].0, stranded, self.network).await?;
        }
        if let Site::Simulated(cluster) = &mut self.site {
            cluster.harm(of_store, self.rng.random_range(0..SERVERS)).await;
        }
        for fault in [store_faults[of_store], CLIENT_FAULTS[of_client]] {
            *self.faults.entry(fault).or_default() += 1;
        }
        sleep(length).await;

        self.network.heal()?;
        self.fleet
            .clients
            .iter()
            .flatten()
            .try_for_each(|process| process.signal(Signal::SIGCONT))?;
        if store_faults[of_store] == embedded::FAULTS[2] {
            self.fleet.clients = Default::default();
            self.service = Store::open(&self.site.url()).await?.service(SERVICE)?;
        }
        Ok(())
    }

    /// The client that holds the lock on the accounts.
    async fn holder(&self) -> Option<usize> {
        let status = timeout(Duration::from_millis(500), self.service.lock("accounts").status())
            .await
            .ok()?
            .ok()?;
        status.holders.first()?.identity.split('.').next()?.parse().ok()
    }

    /// Mends everything, and waits until the clients are committing again.
    async fn recover(&mut self) -> Result<()> {
        self.site.heal()?;
        self.fleet.fill(&self.site.url(), self.site.epoch(), false)?;
        let writes = self.service.collection("writes")?;
        let all = writes.select(writes.query())?;
        let mut before = None;
        let progress = async {
            while !all
                .count()
                .await
                .is_ok_and(|count| count >= *before.get_or_insert(count) + RECOVERY_WRITES)
            {
                sleep(Duration::from_millis(200)).await;
            }
        };
        ensure!(
            timeout(RECOVERY_LIMIT, progress).await.is_ok(),
            "the clients did not recover from a fault"
        );
        Ok(())
    }
}
