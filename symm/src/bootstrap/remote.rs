//! The part of the rendezvous that joins hosts.

use std::sync::Arc;

use crate::team::fabric::RemoteTransport;
use crate::transport::{Health, Setup, Transport};
use crate::{Error, Rendezvous, Result};

pub fn has_rdma() -> bool {
    std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}

/// The network devices to keep to, if any. UCX would otherwise listen on all.
pub fn devices(is_one_machine: bool) -> Option<String> {
    let gloos = std::env::var("GLOO_SOCKET_IFNAME").ok().filter(|names| !names.is_empty());
    if is_one_machine { Some("lo".into()) } else { gloos.filter(|_| !has_rdma()) }
}

impl Rendezvous<'_> {
    /// Links every rank to those on other hosts. The inner error is why the ranks must fall back.
    pub(crate) fn connect_hosts(
        &self,
        setup: Setup,
    ) -> Result<std::result::Result<RemoteTransport, String>> {
        match self.link_up(setup) {
            Err(Error::Setup { rank, reason }) => {
                Ok(Err(format!("its ranks are on different hosts, and on rank {rank} {reason}")))
            }
            outcome => outcome.map(Ok),
        }
    }

    fn link_up(&self, setup: Setup) -> Result<RemoteTransport> {
        let (hosts, me) = (setup.hosts, setup.rank);
        let remote: Vec<_> = (0..self.size).filter(|&rank| !hosts.together(me, rank)).collect();
        let started = Transport::start(setup);
        let contact = started.as_ref().map(|started| started.1.clone()).map_err(Clone::clone);
        let contacts = self.gather("contact", contact)?;
        let (transport, _) = started.expect("every rank had a contact");
        transport.connect(remote.iter().map(|&rank| (rank, contacts[rank].clone())).collect());

        let mut slowest = Ok(f64::MAX);
        for &rank in &remote {
            let rate = self.poll(|| match transport.health(rank) {
                Health::Up { bytes_per_s } => Ok(Ok(Ok(bytes_per_s))),
                Health::Lost(why) => Ok(Ok(Err(format!("UCX cannot reach rank {rank} ({why})")))),
                Health::Connecting => match self.read::<f64>("links", rank)? {
                    // Its own entry explains that.
                    Some(Err(_)) => Ok(Ok(Ok(f64::MAX))),
                    _ => Ok(Err(rank)),
                },
            })?;
            slowest = slowest.and_then(|slowest| rate.map(|rate| rate.min(slowest)));
        }
        // Every rank parses the same texts, and so gets the same bits.
        let bytes_per_s = self.gather("links", slowest)?.into_iter().fold(f64::MAX, f64::min);
        let keys = contacts.iter().map(|contact| Arc::clone(&contact.heap)).collect();
        Ok(RemoteTransport { transport, keys, bytes_per_s })
    }
}
