//! The rendezvous. Every rank publishes a card, each host's first rank hands out its heaps, and
//! every rank publishes its outcome. All ranks read all of both, so all reach the same verdict.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::fabric::Fabric;
use crate::fork::PrivateFd;
use crate::handoff::Port;
use crate::heap::{self, Heaps, Layout};
use crate::meeting::{Entry, Rendezvous};
use crate::memory::{self, Pool};
use crate::network::Setup;
use crate::roll::Beacon;
use crate::{Error, Hosts, Liveness, MAX_RANKS, Result, Store, Team, WaitPolicy, reach};

/// A rank's place in a team.
pub struct TeamConfig {
    /// This rank.
    pub rank: usize,
    /// How many ranks there are.
    pub size: usize,
    /// What this rank brings, or why it cannot take part, which every rank then reports.
    pub offer: std::result::Result<TeamOptions, String>,
    /// How long to wait for peers.
    pub patience: WaitPolicy,
}

/// What a rank brings to a team.
#[derive(Clone, Serialize, Deserialize)]
pub struct TeamOptions {
    /// The size of all its banks together, which must be the same on all ranks.
    pub workspace_bytes: usize,
    /// Ranks with the same value can share memory.
    pub host: String,
    /// Why this rank wants no shared heap, if it does not.
    pub declined: Option<String>,
}

/// The verdict of a rendezvous, the same on all ranks.
pub enum Connection {
    /// The ranks can reach each other's heaps.
    Team(Team),
    /// They cannot, for this reason.
    Fallback(String),
}

/// Names the boot and the network namespace, which is how far an abstract socket reaches.
pub fn detect_host() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{} {}", boot.trim(), network.display())
}

/// Meets the other ranks through `store`.
pub fn connect(store: &dyn Store, config: TeamConfig) -> Result<Connection> {
    Liveness::new(config.rank, config.size).connect(store, config.offer, config.patience)
}

impl Liveness {
    /// As [`connect`], but notices the death of a rank that has signed and not yet shown up.
    pub fn connect(
        &self,
        store: &dyn Store,
        offer: std::result::Result<TeamOptions, String>,
        patience: WaitPolicy,
    ) -> Result<Connection> {
        let size = self.size;
        if size > MAX_RANKS {
            return Ok(Connection::Fallback(format!("it has {size} ranks, more than {MAX_RANKS}")));
        }
        Rendezvous::new(store, self, patience).hold(offer).inspect_err(|error| {
            if !error.is_recoverable() {
                self.leave(store, error);
            }
        })
    }
}

#[derive(Serialize, Deserialize)]
struct Card {
    version: String,
    process: (u32, Option<PathBuf>),
    beacon: Beacon,
    port: String,
    pools: Vec<Pool>,
    offer: TeamOptions,
}

fn reason_to_stay_apart(cards: &[Card]) -> Result<Option<String>> {
    let terms = |card: &Card| {
        let workspace_mib = card.offer.workspace_bytes as f64 / f64::from(1 << 20);
        format!("asked for a workspace of {workspace_mib} MiB (version {})", card.version)
    };
    let first = &cards[0];
    if cards.iter().any(|card| terms(card) != terms(first)) {
        return Err(Error::disagreement(cards.iter().map(terms).enumerate()));
    }
    let declined = |(rank, card): (_, &Card)| {
        Some(format!("{} on rank {rank}", card.offer.declined.as_ref()?))
    };
    Ok(cards.iter().enumerate().find_map(declined))
}

impl Rendezvous<'_> {
    fn hold(self, offer: Entry<TeamOptions>) -> Result<Connection> {
        // These need a descriptor for a moment, so they come before what takes one for good.
        let pools = memory::pools(Path::new("/"));
        let sockets = self.roll.light().and_then(|beacon| Ok((beacon, Port::bind()?)));
        let card = offer.and_then(|offer| {
            let (beacon, port) =
                sockets.as_ref().map_err(|error| format!("cannot open a socket: {error}"))?;
            let version = env!("CARGO_PKG_VERSION").into();
            let process = (std::process::id(), std::fs::read_link("/proc/self/ns/pid").ok());
            Ok(Card {
                version,
                process,
                beacon: beacon.clone(),
                port: port.name.clone(),
                pools,
                offer,
            })
        });
        let cards =
            self.exchange("card", &card, |rank, card| self.roll.note(rank, &card.beacon))?;
        if let Some(reason) = reason_to_stay_apart(&cards)? {
            return Ok(Connection::Fallback(reason));
        }
        let (_, port) = sockets.expect("every rank had a card");
        let hosts = Hosts::new(cards.iter().map(|card| (&card.offer.host, &card.beacon.host)));
        let mut heaps = self.share_heaps(&port, &cards, &hosts)?;
        heaps.housemates = (0..self.size)
            .filter(|&rank| cards[rank].process == cards[self.rank].process)
            .collect();
        let (rank, heaps, retries) = (self.rank, Arc::new(heaps), self.patience.retries);
        let mut fabric = Fabric { rank, heaps: Arc::clone(&heaps), hosts, beyond: None };
        if hosts.are_several() {
            let is_one_machine = cards.iter().all(|card| card.beacon.host == cards[0].beacon.host);
            let (devices, has_rdma) = (reach::devices(is_one_machine), reach::has_rdma());
            match self.reach(Setup { rank, heaps, hosts, retries, devices, has_rdma })? {
                Ok(beyond) => fabric.beyond = Some(beyond),
                Err(reason) => return Ok(Connection::Fallback(reason)),
            }
        }
        Ok(Connection::Team(Team::new(fabric, self.patience)))
    }

    fn share_heaps(&self, port: &Port, cards: &[Card], hosts: &Hosts) -> Result<Heaps> {
        let layout = Layout::new(self.size, cards[0].offer.workspace_bytes);
        let pools = cards.iter().map(|card| &card.pools[..]);
        memory::afford(pools, hosts, layout.heap_bytes, "workspaces").map_err(
            |(rank, reason)| Error::Setup {
                rank,
                reason: reason + ": lower SHMEM_OPS_WORKSPACE_MB",
            },
        )?;
        let file = match hosts.first(self.rank) {
            dealer if dealer == self.rank => self.deal(layout, port, cards, hosts)?,
            dealer => self.accept(port, dealer, &cards[dealer])?,
        };
        let heaps = file.and_then(|file| Heaps::open(file, layout, self.rank, hosts));
        let outcome = match &heaps {
            Ok(_) => Ok(()),
            Err(error) => Err(format!("cannot set up its shared memory: {error}")),
        };
        self.gather("outcome", outcome)?;
        Ok(heaps.expect("every rank's outcome was good"))
    }

    /// A host's first rank's part. The outer error ends the meeting, and the inner is its outcome.
    fn deal(
        &self,
        layout: Layout,
        port: &Port,
        cards: &[Card],
        hosts: &Hosts,
    ) -> Result<io::Result<PrivateFd>> {
        let file = match heap::create_file(layout.file_bytes) {
            Ok(file) => file,
            Err(error) => return Ok(Err(error)),
        };
        for rank in hosts.beside(self.rank, self.size).skip(1) {
            let sent = self
                .poll(|| Ok(port.send(&cards[rank].port, file.as_fd()).transpose().ok_or(rank)));
            if let Err(error) = sent? {
                return Ok(Err(io::Error::other(format!("cannot reach rank {rank}: {error}"))));
            }
        }
        Ok(Ok(file))
    }

    /// The other ranks' part, with errors as in `deal`.
    fn accept(&self, port: &Port, dealer: usize, card: &Card) -> Result<io::Result<PrivateFd>> {
        self.poll(|| {
            let failed = matches!(self.read::<()>("outcome", dealer)?, Some(Err(_)));
            let failure = || Err(io::Error::other(format!("rank {dealer} has none to share")));
            Ok(port.receive(&card.port).transpose().or(failed.then(failure)).ok_or(dealer))
        })
    }
}
