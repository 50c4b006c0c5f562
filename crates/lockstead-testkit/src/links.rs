//! The network between a replica set's members, as TCP relays that can delay, stall and lose.
//!
//! Each member has a *site*, numbered from 0. Traffic within one site, or from a caller that has no
//! site, passes untouched.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    runtime::Runtime,
    sync::{mpsc, watch},
    time::Instant,
};

/// How many pieces can be on their way in one direction of a connection.
const IN_FLIGHT: usize = 256;

#[derive(Clone, Copy, Default)]
struct State {
    delay: Duration,
    isolated: Option<usize>,
    lost: Option<usize>,
}

/// Relays, which stop when this is dropped.
pub struct Links {
    state: watch::Sender<State>,
    runtime: Option<Runtime>,
}

impl Default for Links {
    fn default() -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        Self { state: Default::default(), runtime: Some(runtime.unwrap()) }
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        // A plain drop would block, which is not allowed inside another runtime.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Links {
    /// Passes connections to `address` on to `member`, which is at `site`. `site_of` tells a caller's
    /// site from its address and its first message.
    pub fn relay(
        &self,
        address: SocketAddr,
        member: SocketAddr,
        site: usize,
        site_of: impl Fn(SocketAddr, &[u8]) -> Option<usize> + Send + Sync + 'static,
    ) -> io::Result<()> {
        let listener = std::net::TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let state = self.state.subscribe();
        let site_of = Arc::new(site_of);
        self.runtime.as_ref().unwrap().spawn(async move {
            let listener = TcpListener::from_std(listener).unwrap();
            while let Ok((caller, origin)) = listener.accept().await {
                let state = state.clone();
                let site_of = Arc::clone(&site_of);
                tokio::spawn(async move {
                    let mut greeting = vec![0; 4096];
                    let length = caller.peek(&mut greeting).await?;
                    let from = site_of(origin, &greeting[..length]).filter(|from| *from != site);
                    Link { state, ends: from.map(|from| [from, site]) }.carry(caller, member).await
                });
            }
        });
        Ok(())
    }

    /// Makes everything take this long from one site to another.
    pub fn set_delay(&self, delay: Duration) {
        self.state.send_modify(|state| state.delay = delay);
    }

    /// Lets nothing into or out of a site until it is [healed](Self::heal). Nobody is told.
    pub fn isolate(&self, site: usize) {
        self.state.send_modify(|state| state.isolated = Some(site));
    }

    /// Closes a site's connections, and loses what was on its way, as when its machine dies.
    pub fn lose(&self, site: usize) {
        self.state.send_modify(|state| state.lost = Some(site));
    }

    /// Ends every fault but the delay.
    pub fn heal(&self) {
        self.state.send_modify(|state| *state = State { delay: state.delay, ..State::default() });
    }
}

/// One connection.
struct Link {
    state: watch::Receiver<State>,
    /// Its two sites, if it is between two.
    ends: Option<[usize; 2]>,
}

impl Link {
    fn touches(&self, site: Option<usize>) -> bool {
        self.ends.zip(site).is_some_and(|(ends, site)| ends.contains(&site))
    }

    async fn until(&self, condition: impl Fn(&State) -> bool) {
        let _ = self.state.clone().wait_for(condition).await;
    }

    async fn carry(&self, caller: TcpStream, member: SocketAddr) -> io::Result<()> {
        let both_ways = async {
            self.until(|state| !self.touches(state.isolated)).await;
            let member = TcpStream::connect(member).await?;
            caller.set_nodelay(true)?;
            member.set_nodelay(true)?;
            let (from_caller, to_caller) = caller.into_split();
            let (from_member, to_member) = member.into_split();
            tokio::select! {
                ended = self.pass(from_caller, to_member) => ended,
                ended = self.pass(from_member, to_caller) => ended,
            }
        };
        tokio::select! {
            biased;
            () = self.until(|state| self.touches(state.lost)) => Ok(()),
            ended = both_ways => ended,
        }
    }

    /// Carries one direction, until its sender has closed and everything has arrived.
    async fn pass(&self, mut from: OwnedReadHalf, mut to: OwnedWriteHalf) -> io::Result<()> {
        let (departures, mut arrivals) = mpsc::channel(IN_FLIGHT);
        let send = async move {
            let mut buffer = vec![0; 64 << 10];
            while let Ok(length @ 1..) = from.read(&mut buffer).await {
                let delay = self.ends.map(|_| self.state.borrow().delay).unwrap_or_default();
                let _ = departures.send((Instant::now() + delay, buffer[..length].to_vec())).await;
            }
            Ok(())
        };
        let deliver = async {
            while let Some((due, bytes)) = arrivals.recv().await {
                if due > Instant::now() {
                    tokio::time::sleep_until(due).await;
                }
                self.until(|state| !self.touches(state.isolated)).await;
                to.write_all(&bytes).await?;
            }
            Ok(())
        };
        tokio::try_join!(send, deliver).map(drop)
    }
}
