//! The part of the rendezvous that joins hosts.

use crate::team::fabric::Fabric;
use crate::transport::{self, Health, Network, Setup, Transport};
use crate::{Error, Rendezvous, Result};

impl Rendezvous<'_> {
    /// Links every rank to those on other hosts, or returns why the ranks must fall back.
    pub(super) fn connect_hosts(
        &self,
        fabric: &mut Fabric,
        is_one_machine: bool,
    ) -> Result<Option<String>> {
        let has_rdma = || self.gather("rdma", Ok(transport::rdma_devices().is_ok()));
        let mut rdma_failure = None;
        if !is_one_machine && !has_rdma()?.contains(&false) {
            rdma_failure = self.link_up(fabric, Network::Rdma)?;
            if rdma_failure.is_none() {
                return Ok(None);
            }
        }
        // UCX would otherwise listen on every interface.
        let gloos = std::env::var("GLOO_SOCKET_IFNAME").ok().filter(|names| !names.is_empty());
        let interfaces = if is_one_machine { Some("lo".into()) } else { gloos };
        let failure = self.link_up(fabric, Network::Tcp(interfaces))?;
        if let (Some(reason), None, 0) = (&rdma_failure, &failure, self.rank) {
            eprintln!("shmem-ops: a group uses TCP and not RDMA, because {reason}");
        }
        let explain = |reason| format!("its ranks are on different hosts, and {reason}");
        Ok(failure.map(|over_tcp| explain(rdma_failure.unwrap_or(over_tcp))))
    }

    /// Returns why the network cannot be used, which is the same on every rank.
    fn link_up(&self, fabric: &mut Fabric, network: Network) -> Result<Option<String>> {
        match self.try_link_up(fabric, network) {
            Err(Error::Setup { rank, reason }) => {
                fabric.transport = None;
                Ok(Some(format!("on rank {rank} {reason}")))
            }
            outcome => outcome.map(|()| None),
        }
    }

    fn try_link_up(&self, fabric: &mut Fabric, network: Network) -> Result<()> {
        let prefix = if network == Network::Rdma { "rdma_" } else { "" };
        let [contact_phase, links_phase] =
            ["contact", "links"].map(|name| format!("{prefix}{name}"));
        let (rank, heaps, hosts) = (self.rank, fabric.heaps.clone(), fabric.hosts);
        let remote: Vec<_> = (0..self.size).filter(|&peer| !hosts.together(rank, peer)).collect();
        let started =
            Transport::start(Setup { rank, heaps, hosts, retries: self.policy.retries, network });
        let contact = started.as_ref().map(|started| started.1.clone()).map_err(Clone::clone);
        let contacts = self.gather(&contact_phase, contact)?;
        let transport = fabric.transport.insert(started.expect("every rank had a contact").0);
        transport.connect(remote.iter().map(|&rank| (rank, contacts[rank].clone())).collect());

        let mut slowest = Ok(f64::MAX);
        for &rank in &remote {
            let rate = self.poll(|| match transport.health(rank) {
                Health::Up { bytes_per_s } => Ok(Ok(Ok(bytes_per_s))),
                Health::Lost(why) => Ok(Ok(Err(format!("UCX cannot reach rank {rank} ({why})")))),
                Health::Connecting => match self.read::<f64>(&links_phase, rank)? {
                    // Its own entry explains that.
                    Some(Err(_)) => Ok(Ok(Ok(f64::MAX))),
                    _ => Ok(Err(rank)),
                },
            })?;
            slowest = slowest.and_then(|slowest| rate.map(|rate| rate.min(slowest)));
        }
        // Every rank parses the same texts, and so gets the same bits.
        let rates = self.gather(&links_phase, slowest)?;
        fabric.link_bytes_per_s = rates.into_iter().fold(f64::MAX, f64::min);
        Ok(())
    }
}
