//! Connects a team. Every rank publishes its details, each host's leader hands out the heaps, and
//! every rank publishes its outcome. All ranks read all of both, so all reach the same verdict.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::liveness::Address;
use super::rendezvous::{Entry, Rendezvous};
use crate::bootstrap::fd_socket::FdSocket;
use crate::fork::PrivateFd;
use crate::memory::budget::{self, Pool};
use crate::memory::heap::{self, Heaps, Layout};
use crate::team::fabric::Fabric;
use crate::{Error, Hosts, Liveness, MAX_RANKS, Result, Store, Team, WaitPolicy};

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

/// Connects to the other ranks through `store`.
pub fn connect(store: &dyn Store, config: TeamConfig) -> Result<Connection> {
    Liveness::new(config.rank, config.size).connect(store, config.offer, config.patience)
}

impl Liveness {
    /// As [`connect`], but notices the death of a rank that has registered and not yet connected.
    pub fn connect(
        &self,
        store: &dyn Store,
        offer: std::result::Result<TeamOptions, String>,
        patience: WaitPolicy,
    ) -> Result<Connection> {
        Rendezvous::new(store, self, patience).try_connect(offer).inspect_err(|error| {
            if !error.is_recoverable() {
                self.leave(store, error);
            }
        })
    }
}

type HeapFile = io::Result<PrivateFd>;

#[derive(Serialize, Deserialize)]
struct PeerInfo {
    version: String,
    process: (u32, Option<PathBuf>),
    address: Address,
    socket: String,
    pools: Vec<Pool>,
    offer: TeamOptions,
}

fn reason_to_fall_back(peers: &[PeerInfo]) -> Result<Option<String>> {
    let terms = |info: &PeerInfo| {
        let workspace_mib = info.offer.workspace_bytes as f64 / f64::from(1 << 20);
        format!("asked for a workspace of {workspace_mib} MiB (version {})", info.version)
    };
    if peers.iter().any(|info| terms(info) != terms(&peers[0])) {
        return Err(Error::disagreement(peers.iter().map(terms).enumerate()));
    }
    let declined = |(rank, info): (_, &PeerInfo)| {
        Some(format!("{} on rank {rank}", info.offer.declined.as_ref()?))
    };
    Ok(peers.iter().enumerate().find_map(declined))
}

impl Rendezvous<'_> {
    /// Connects a team, in phases of its own. After an error the caller may [`Liveness::leave`].
    pub fn connect_team(self, options: TeamOptions) -> Result<Connection> {
        self.try_connect(Ok(options))
    }

    fn try_connect(self, offer: Entry<TeamOptions>) -> Result<Connection> {
        let size = self.size;
        if size > MAX_RANKS {
            return Ok(Connection::Fallback(format!("it has {size} ranks, more than {MAX_RANKS}")));
        }
        // Reading files takes a descriptor briefly, so do it before sockets take the last ones.
        let pools = budget::pools(Path::new("/"));
        let sockets = self.liveness.address().and_then(|address| Ok((address, FdSocket::bind()?)));
        let info = offer.and_then(|offer| {
            let (address, socket) =
                sockets.as_ref().map_err(|error| format!("cannot open a socket: {error}"))?;
            let version = env!("CARGO_PKG_VERSION").into();
            let process = (std::process::id(), std::fs::read_link("/proc/self/ns/pid").ok());
            let (address, socket) = (address.clone(), socket.name.clone());
            Ok(PeerInfo { version, process, address, socket, pools, offer })
        });
        let track = |rank, info: &PeerInfo| self.liveness.add_peer(rank, &info.address);
        let peers = self.exchange("peer_info", &info, track)?;
        if let Some(reason) = reason_to_fall_back(&peers)? {
            return Ok(Connection::Fallback(reason));
        }
        let (_, socket) = sockets.expect("every rank published its details");
        let hosts = Hosts::new(peers.iter().map(|info| (&info.offer.host, &info.address.host)));
        let mut heaps = match self.open_heaps(&socket, &peers, &hosts)? {
            Ok(heaps) => heaps,
            Err(error) => {
                let failure: Entry<()> = Err(format!("cannot set up its shared memory: {error}"));
                return Err(self.gather("outcome", failure).expect_err("this rank has failed"));
            }
        };
        let is_in_process = |&rank: &usize| peers[rank].process == peers[self.rank].process;
        heaps.in_process = (0..self.size).filter(is_in_process).collect();
        let (rank, heaps, link_bytes_per_s) = (self.rank, Arc::new(heaps), f64::INFINITY);
        let mut fabric = Fabric { rank, heaps, hosts, transport: None, link_bytes_per_s };
        let is_one_machine = peers.iter().all(|one| one.address.host == peers[0].address.host);
        let fallback = self.gather("outcome", Ok(())).and_then(|_| match hosts.are_several() {
            true => self.connect_hosts(&mut fabric, is_one_machine),
            false => Ok(None),
        });
        // A peer that has all our entries goes on to its call, and would take us for dead.
        Ok(match fallback.inspect_err(|error| fabric.give_up(error))? {
            Some(reason) => Connection::Fallback(reason),
            None => Connection::Team(Team::new(fabric, self.policy)),
        })
    }

    /// An outer error ends the rendezvous, and an inner one is this rank's to publish.
    fn open_heaps(
        &self,
        socket: &FdSocket,
        peers: &[PeerInfo],
        hosts: &Hosts,
    ) -> Result<io::Result<Heaps>> {
        let layout = Layout::new(self.size, peers[0].offer.workspace_bytes);
        let pools = peers.iter().map(|info| &info.pools[..]);
        let advise = |reason: String| reason + ": lower SHMEM_OPS_WORKSPACE_MB";
        budget::check(pools, hosts, layout.heap_bytes, "workspaces")
            .map_err(|(rank, reason)| Error::Setup { rank, reason: advise(reason) })?;
        let file = match hosts.first(self.rank) {
            leader if leader == self.rank => self.send_heaps(layout, socket, peers, hosts)?,
            leader => self.receive_heaps(socket, leader, &peers[leader])?,
        };
        Ok(file.and_then(|file| Heaps::open(file, layout, self.rank, hosts)))
    }

    /// The host leader's part.
    fn send_heaps(
        &self,
        layout: Layout,
        socket: &FdSocket,
        peers: &[PeerInfo],
        hosts: &Hosts,
    ) -> Result<HeapFile> {
        let file = match heap::create_file(layout.file_bytes) {
            Ok(file) => file,
            Err(error) => return Ok(Err(error)),
        };
        for rank in hosts.beside(self.rank, self.size).skip(1) {
            let send = || socket.send(&peers[rank].socket, file.as_fd()).transpose().ok_or(rank);
            if let Err(error) = self.poll(|| Ok(send()))? {
                return Ok(Err(io::Error::other(format!("cannot reach rank {rank}: {error}"))));
            }
        }
        Ok(Ok(file))
    }

    /// The other ranks' part.
    fn receive_heaps(&self, socket: &FdSocket, leader: usize, info: &PeerInfo) -> Result<HeapFile> {
        self.poll(|| {
            let failed = matches!(self.read::<()>("outcome", leader)?, Some(Err(_)));
            let failure = || Err(io::Error::other(format!("rank {leader} has none to share")));
            Ok(socket.receive(&info.socket).transpose().or(failed.then(failure)).ok_or(leader))
        })
    }
}
