//! Six hosts on one bridge, inside the campaign's own network namespace, and partitions between them.

use std::{net::SocketAddr, process::Command};

use anyhow::{Context, Result, ensure};
use lockstead_testkit::links::Links;

/// The first three are for servers, and the rest for clients.
pub const HOSTS: usize = 6;
pub const SERVERS: usize = 3;

/// The campaign's own address.
const HUB: &str = "10.77.0.100";

const SERVER_PORT: u16 = 27017;

pub struct Network {
    /// All traffic between two servers passes through these, since not every kernel can delay packets.
    pub links: Links,
}

pub fn address(host: usize) -> String {
    format!("10.77.0.{}", host + 1)
}

/// A program on a host.
pub fn on_host(host: usize, program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new("ip");
    command.args(["netns", "exec", &format!("host{host}")]).arg(program);
    command
}

fn run(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("{command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn ip(arguments: &str) -> Result<()> {
    run(Command::new("ip").args(arguments.split(' ')))
}

impl Network {
    pub fn build() -> Result<Self> {
        // `ip netns` keeps its names in one, and faketime leaves files named by process id in the other.
        for folder in ["/run", "/dev/shm"] {
            run(Command::new("mount").args(["-t", "tmpfs", "none", folder]))?;
        }
        [
            "link set lo up",
            "link add hub type bridge",
            &format!("address add {HUB}/24 dev hub"),
            "link set hub up",
        ]
        .into_iter()
        .try_for_each(ip)?;
        for host in 0..HOSTS {
            ip(&format!("netns add host{host}"))?;
            ip(&format!("link add wire{host} type veth peer name eth0 netns host{host}"))?;
            ip(&format!("link set wire{host} master hub up"))?;
            for setting in [
                "link set lo up",
                &format!("address add {}/24 dev eth0", address(host)),
                "link set eth0 up",
            ] {
                ip(&format!("-netns host{host} {setting}"))?;
            }
            let filter =
                "add table ip cut; add chain ip cut input { type filter hook input priority 0; }";
            run(on_host(host, "nft").arg(filter))?;
        }
        let network = Self { links: Links::default() };
        (0..SERVERS).try_for_each(|server| network.relay_to(server))?;
        Ok(network)
    }

    /// Sends the other servers' connections to this one through a relay.
    fn relay_to(&self, server: usize) -> Result<()> {
        let relay = format!("{HUB}:{}", usize::from(SERVER_PORT) + 1 + server);
        let target = SocketAddr::new(address(server).parse()?, SERVER_PORT);
        let site_of = |origin: SocketAddr, _: &[u8]| {
            (0..SERVERS).find(|host| address(*host) == origin.ip().to_string())
        };
        self.links.relay(relay.parse()?, target, server, site_of)?;
        let rules = format!(
            "add table ip via; add chain ip via output {{ type nat hook output priority 0; }}; \
             add rule ip via output ip daddr {} tcp dport {SERVER_PORT} dnat to {relay}",
            address(server)
        );
        (0..SERVERS)
            .filter(|other| *other != server)
            .try_for_each(|other| run(on_host(other, "nft").arg(&rules)))
    }

    /// Drops every packet between two groups of hosts, without a word to either.
    pub fn cut(&self, one: &[usize], other: &[usize]) -> Result<()> {
        for (hosts, strangers) in [(one, other), (other, one)] {
            let strangers: Vec<_> = strangers.iter().copied().map(address).collect();
            let rule =
                format!("add rule ip cut input ip saddr {{ {} }} drop", strangers.join(", "));
            hosts.iter().try_for_each(|host| run(on_host(*host, "nft").arg(&rule)))?;
        }
        Ok(())
    }

    /// Cuts one server, and some clients with it, off from all other hosts.
    pub fn isolate(&self, server: usize, clients: &[usize]) -> Result<()> {
        let side = [&[server], clients].concat();
        self.cut(&side, &Vec::from_iter((0..HOSTS).filter(|host| !side.contains(host))))?;
        self.links.isolate(server);
        Ok(())
    }

    pub fn heal(&self) -> Result<()> {
        self.links.heal();
        (0..HOSTS).try_for_each(|host| run(on_host(host, "nft").arg("flush chain ip cut input")))
    }
}
