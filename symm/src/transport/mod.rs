//! One-sided transfers to ranks on other hosts, over UCX.
//!
//! A rank's threads only queue transfers. A thread of the network's own starts them, drives the
//! peers' transfers into this rank's memory, and repairs connections.

#![cfg_attr(not(ucx), allow(dead_code, reason = "nothing can start a network"))]

#[cfg(ucx)]
mod driver;
#[cfg(ucx)]
mod link;
#[cfg(ucx)]
mod mailbox;
#[cfg(ucx)]
mod remote_ops;
#[cfg(ucx)]
mod sockets;
mod transfer;
#[cfg(ucx)]
mod ucx;

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread::JoinHandle;

use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};
pub use transfer::{Action, RemoteKey, Reply, Stream, Transfer};

use crate::fork::PrivateFd;
use crate::memory::heap::Heaps;
use crate::memory::mapping::Mapping;
use crate::{Error, Hosts, Retries, Update, Word, lock};

const STOPPED: &str = "the network's thread has stopped";

/// The version and the file of the UCX that teams on several hosts use, or why there is none.
pub fn ucx_version() -> Result<String, String> {
    #[cfg(ucx)]
    return ucx::version();
    #[cfg(not(ucx))]
    Err("shmem-ops was built without UCX's headers".into())
}

pub struct Setup {
    pub rank: usize,
    pub heaps: Arc<Heaps>,
    pub hosts: Hosts,
    pub retries: Retries,
    /// The network devices to use, if not all.
    pub devices: Option<String>,
    /// Whether an adapter may write to memory without waking anybody.
    pub has_rdma: bool,
}

/// What a rank tells its peers on other hosts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Contact {
    listener: Vec<u8>,
    pub heap: Arc<RemoteKey>,
    mailbox: Arc<RemoteKey>,
}

/// A link's state. One that is being repaired is still up.
#[derive(Clone, PartialEq)]
pub enum Health {
    Connecting,
    Up { bytes_per_s: f64 },
    Lost(String),
}

/// What a peer is asked to do exactly once, after all earlier transfers to it.
#[derive(Serialize, Deserialize)]
pub enum RemoteOp {
    Update { segment: u64, word: Word, update: Update },
    Release { segment: u64 },
}

enum Command {
    Connect(Vec<(usize, Contact)>),
    Transfer(Transfer),
    Signal { rank: usize, stream: Stream, index: usize, value: u64, reply: Option<Reply> },
    RemoteOp(usize, RemoteOp, Reply),
    Export(u64, Arc<Mapping>, Sender<Result<RemoteKey, String>>),
    Release(u64, u64),
    Stop,
}

/// What the thread and its callers both see.
struct Shared {
    commands: Sender<Command>,
    /// Wakes the thread.
    bell: PrivateFd,
    thread: Mutex<Option<JoinHandle<()>>>,
    health: Vec<Mutex<Health>>,
}

/// A rank's links to other hosts.
pub struct Transport(Arc<Shared>);

impl Transport {
    pub fn start(setup: Setup) -> Result<(Self, Contact), String> {
        let ((commands, inbox), (answer, answers)) = (mpsc::channel(), mpsc::channel());
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let ranks = 0..setup.heaps.layout.ranks;
        let transport = Self(Arc::new(Shared {
            commands,
            bell: PrivateFd::open(|| Ok(eventfd(0, flags)?)).map_err(|error| error.to_string())?,
            thread: Mutex::default(),
            health: ranks.map(|_| Mutex::new(Health::Connecting)).collect(),
        }));
        let shared = Arc::clone(&transport.0);
        let serve = move || {
            let serve = || drive(setup, Arc::clone(&shared), &inbox, &answer);
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(serve));
            let reason = outcome.err().map(|panic| Error::from_panic(&*panic).to_string());
            let lost = Health::Lost(reason.unwrap_or(STOPPED.into()));
            (0..shared.health.len()).for_each(|rank| shared.report(rank, &lost));
        };
        let thread = std::thread::Builder::new().name("shmem-ops-net".into()).spawn(serve);
        *lock(&transport.0.thread) = Some(thread.map_err(|error| error.to_string())?);
        let contact = answers.recv().or(Err(STOPPED))??;
        stop_at_exit(&transport.0);
        Ok((transport, contact))
    }

    /// Starts to connect to all the peers on other hosts.
    pub fn connect(&self, contacts: Vec<(usize, Contact)>) {
        self.0.command(Command::Connect(contacts));
    }

    pub fn submit(&self, transfer: Transfer) {
        self.0.command(Command::Transfer(transfer));
    }

    /// Sets that one of the flags of our inbox on `rank`, after the stream's puts to its host.
    pub fn signal(&self, rank: usize, stream: Stream, index: usize, value: u64) -> Reply {
        let done = Reply::default();
        self.0.command(Command::Signal { rank, stream, index, value, reply: Some(done.clone()) });
        done
    }

    pub fn ask(&self, rank: usize, op: RemoteOp) -> Reply {
        let reply = Reply::default();
        self.0.command(Command::RemoteOp(rank, op, Arc::clone(&reply)));
        reply
    }

    /// Opens this rank's part of a segment to its peers, until they and it have released it.
    pub fn export(&self, segment: u64, mapping: Arc<Mapping>) -> Result<RemoteKey, String> {
        let (answer, answers) = mpsc::channel();
        self.0.command(Command::Export(segment, mapping, answer));
        answers.recv().or(Err(STOPPED))?
    }

    /// Says that the ranks with a bit in `ranks` will not touch this rank's part of a segment.
    pub fn release(&self, segment: u64, ranks: u64) {
        self.0.command(Command::Release(segment, ranks));
    }

    pub fn health(&self, rank: usize) -> Health {
        lock(&self.0.health[rank]).clone()
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Shared {
    fn command(&self, command: Command) {
        // A forked child has no thread. If the parent's has stopped, every link shows as lost.
        if self.bell.owner.is_current() && self.commands.send(command).is_ok() {
            let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
        }
    }

    fn report(&self, rank: usize, health: &Health) {
        lock(&self.health[rank]).clone_from(health);
    }

    fn stop(&self) {
        if self.bell.owner.is_current() {
            self.command(Command::Stop);
            let _ = lock(&self.thread).take().map(JoinHandle::join);
        }
    }
}

#[cfg_attr(not(ucx), expect(unused_variables))]
fn drive(
    setup: Setup,
    shared: Arc<Shared>,
    commands: &Receiver<Command>,
    answer: &Sender<Result<Contact, String>>,
) {
    #[cfg(not(ucx))]
    let _ = answer.send(Err(ucx_version().unwrap_err()));
    #[cfg(ucx)]
    match driver::Driver::new(setup, shared) {
        Ok(driver) => {
            let _ = answer.send(Ok(driver.contact()));
            driver.run(commands);
        }
        Err(reason) => _ = answer.send(Err(reason)),
    }
}

/// A thread that is still in UCX when the process exits would race with UCX's own clean-up.
fn stop_at_exit(shared: &Arc<Shared>) {
    static RUNNING: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());
    static HANDLER: Once = Once::new();
    extern "C" fn stop_all() {
        // In a forked child the lock may be held for ever.
        let Ok(running) = RUNNING.try_lock() else { return };
        running.iter().filter_map(Weak::upgrade).for_each(|shared| shared.stop());
    }
    // SAFETY: the handler lives as long as the library.
    HANDLER.call_once(|| _ = unsafe { libc::atexit(stop_all) });
    let mut running = lock(&RUNNING);
    running.retain(|shared| shared.strong_count() > 0);
    running.push(Arc::downgrade(shared));
}
