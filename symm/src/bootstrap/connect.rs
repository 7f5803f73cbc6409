//! Connects a team. Every rank publishes its details, each host's leader hands out the heaps, and
//! every rank publishes its outcome. All ranks read all of both, so all reach the same verdict.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::liveness::Address;
use super::rendezvous::{Entry, Rendezvous};
use crate::bootstrap::fd_socket::FdSocket;
use crate::fork::PrivateFd;
use crate::memory::budget::{self, MemoryPool};
use crate::memory::heap::{self, Heaps, Layout};
use crate::team::fabric::Fabric;
use crate::team::loan::Probe;
use crate::{Error, Hosts, Result, Team};

/// What a rank brings to a team.
#[derive(Clone, Serialize, Deserialize)]
pub struct TeamOptions {
    /// The size of all its banks together, which must be the same on all ranks.
    pub workspace_bytes: usize,
    /// Ranks with the same value can share memory.
    pub host: String,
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

type HeapFile = io::Result<PrivateFd>;

#[derive(Serialize, Deserialize)]
struct PeerInfo {
    process: (u32, Option<PathBuf>),
    probe: Probe,
    address: Address,
    socket: String,
    pools: Vec<MemoryPool>,
    options: TeamOptions,
}

impl Rendezvous<'_> {
    /// Connects a team of at most [`crate::MAX_RANKS`] ranks that run the same code.
    pub fn connect_team(self, options: TeamOptions) -> Result<Connection> {
        // Reading files takes a descriptor briefly, so do it before sockets take the last ones.
        let pools = budget::pools(Path::new("/"));
        let sockets = self.liveness.address().and_then(|address| Ok((address, FdSocket::bind()?)));
        let probed = RandomState::new().hash_one(self.rank).to_le_bytes();
        let info = sockets.as_ref().map_err(|error| format!("cannot open a socket: {error}"));
        let info = info.map(|(address, socket)| {
            let process = (std::process::id(), std::fs::read_link("/proc/self/ns/pid").ok());
            PeerInfo {
                process,
                probe: Probe::new(&probed),
                address: address.clone(),
                socket: socket.name.clone(),
                pools,
                options,
            }
        });
        let track = |rank, info: &PeerInfo| self.liveness.add_peer(rank, &info.address);
        let peers = self.exchange("peer_info", &info, track)?;
        // The heaps' layout depends on it, so no caller's own check can stand in for this one.
        let sizes_bytes = peers.iter().map(|info| info.options.workspace_bytes);
        if sizes_bytes.clone().min() != sizes_bytes.clone().max() {
            let terms = sizes_bytes.map(|n| format!("asked for a workspace of {} MiB", n >> 20));
            return Err(Error::disagreement(terms.enumerate()));
        }
        let (_, socket) = sockets.expect("every rank published its details");
        let hosts = Hosts::new(peers.iter().map(|info| (&info.options.host, &info.address.host)));
        let mut heaps = match self.open_heaps(&socket, &peers, &hosts)? {
            Ok(heaps) => heaps,
            Err(error) => {
                let failure: Entry<bool> = Err(format!("cannot set up its shared memory: {error}"));
                return Err(self.gather("outcome", failure).expect_err("this rank has failed"));
            }
        };
        let is_in_process = |&rank: &usize| peers[rank].process == peers[self.rank].process;
        heaps.in_process = (0..self.size).filter(is_in_process).collect();
        let (rank, heaps, link_bytes_per_s) = (self.rank, Arc::new(heaps), f64::INFINITY);
        let mut fabric =
            Fabric { rank, heaps, hosts, transport: None, link_bytes_per_s, lenders: None };
        let is_one_machine = peers.iter().all(|one| one.address.host == peers[0].address.host);
        // A process id means nothing in another namespace.
        let can_read = hosts.beside(rank, self.size).filter(|&peer| peer != rank).all(|peer| {
            peers[peer].process.1 == peers[rank].process.1 && peers[peer].probe.is_readable()
        });
        let fallback = self.gather("outcome", Ok(can_read)).and_then(|can_read| {
            let pids = peers.iter().map(|info| info.probe.pid);
            fabric.lenders = (!can_read.contains(&false)).then(|| pids.collect());
            match hosts.are_several() {
                true => self.connect_hosts(&mut fabric, is_one_machine),
                false => Ok(None),
            }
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
        let layout = Layout::new(self.size, peers[0].options.workspace_bytes);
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
            let failed = matches!(self.read::<bool>("outcome", leader)?, Some(Err(_)));
            let failure = || Err(io::Error::other(format!("rank {leader} has none to share")));
            Ok(socket.receive(&info.socket).transpose().or(failed.then(failure)).ok_or(leader))
        })
    }
}
