//! Operations on the memory of ranks on other hosts, as UCX's active messages.
//!
//! A rank's threads only queue operations. A progress thread sends them, applies the peers' to
//! this rank's memory, and repairs connections.

#![cfg_attr(not(ucx), allow(dead_code, reason = "nothing can start a transport"))]

#[cfg(ucx)]
mod driver;
#[cfg(ucx)]
mod link;
mod message;
mod moderation;
mod outbox;
mod queue;
mod session;
#[cfg(ucx)]
mod sockets;
#[cfg(test)]
mod tests;
#[cfg(ucx)]
mod ucx;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, Once, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use message::{Message, Payload};
use moderation::Activity;
pub use outbox::{InboxFlag, Operation, Order, Reply};
use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};

use crate::fork::PrivateFd;
use crate::memory::heap::Heaps;
use crate::memory::mapping::Mapping;
use crate::{Error, Hosts, Retries, lock};

const STOPPED: &str = "the progress thread has stopped";

/// A progress thread that takes longer to stop is stuck in UCX, and is left behind.
const STOP_WITHIN: Duration = Duration::from_secs(2);

static FALLBACK_UCX_HOME: OnceLock<PathBuf> = OnceLock::new();

/// Names a folder with UCX's `lib/`, to use if the system has no UCX. Only the first call counts.
pub fn set_fallback_ucx_home(home: PathBuf) {
    let _ = FALLBACK_UCX_HOME.set(home);
}

/// The version and the file of the UCX that teams on several hosts use, or why there is none.
pub fn ucx_version() -> Result<String, String> {
    #[cfg(ucx)]
    return ucx::version();
    #[cfg(not(ucx))]
    Err("shmem-ops was built without UCX's headers".into())
}

/// The RDMA devices that UCX can use, or why there are none.
pub fn rdma_devices() -> Result<Vec<String>, String> {
    #[cfg(ucx)]
    return ucx::Context::new(&Network::Rdma).and_then(|context| context.rdma_devices());
    #[cfg(not(ucx))]
    ucx_version().map(|_| Vec::new())
}

#[derive(Clone)]
pub struct Setup {
    pub rank: usize,
    pub heaps: Arc<Heaps>,
    pub hosts: Hosts,
    pub retries: Retries,
    pub network: Network,
}

#[derive(Clone, PartialEq)]
pub enum Network {
    Rdma,
    /// On these interfaces, or else on all.
    Tcp(Option<String>),
}

/// What a rank tells its peers on other hosts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Contact {
    /// That of its receiving worker.
    address: Vec<u8>,
    /// A random number, which marks the messages that are meant for it.
    token: u64,
    listeners: Vec<SocketAddr>,
}

/// A link's state. One that is being repaired is still up.
#[derive(Clone, PartialEq)]
pub enum Health {
    Connecting,
    Up { bytes_per_s: f64 },
    Lost(String),
}

enum Command {
    Connect(Vec<(usize, Contact)>),
    Submit(usize, Operation),
    Export(u64, Arc<Mapping>),
    Release(u64, u64),
    Stop,
}

/// What the progress thread and its callers both see.
struct Shared {
    commands: Sender<Command>,
    /// An eventfd that wakes the thread, and whether it has been written since it last did.
    wakeup: PrivateFd,
    is_woken: AtomicBool,
    activity: Activity,
    thread: Mutex<Option<JoinHandle<()>>>,
    health: Vec<Mutex<Health>>,
}

/// A rank's links to other hosts.
pub struct Transport(Arc<Shared>);

impl Transport {
    pub fn start(setup: Setup) -> Result<(Self, Contact), String> {
        let (answer, answers) = mpsc::channel();
        let ranks = setup.heaps.layout.ranks;
        let transport =
            Self::spawn(ranks, move |shared, commands| drive(setup, shared, commands, &answer))?;
        let contact = answers.recv().or(Err(STOPPED))??;
        stop_at_exit(&transport.0);
        Ok((transport, contact))
    }

    fn spawn(
        ranks: usize,
        body: impl FnOnce(Arc<Shared>, &Receiver<Command>) + Send + 'static,
    ) -> Result<Self, String> {
        let (commands, received) = mpsc::channel();
        let wakeup =
            PrivateFd::open(|| Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?));
        let shared = Arc::new(Shared {
            commands,
            wakeup: wakeup.map_err(|error| error.to_string())?,
            is_woken: AtomicBool::new(false),
            activity: Activity::default(),
            thread: Mutex::default(),
            health: (0..ranks).map(|_| Mutex::new(Health::Connecting)).collect(),
        });
        let transport = Self(Arc::clone(&shared));
        let serve = move || {
            let serve = || body(Arc::clone(&shared), &received);
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(serve));
            let reason = outcome.err().map(|panic| Error::from_panic(&*panic).to_string());
            let lost = Health::Lost(reason.unwrap_or(STOPPED.into()));
            (0..ranks).for_each(|rank| shared.report(rank, &lost));
        };
        let thread = std::thread::Builder::new().name("shmem-ops-net".into()).spawn(serve);
        *lock(&transport.0.thread) = Some(thread.map_err(|error| error.to_string())?);
        Ok(transport)
    }

    /// Starts to connect to all the peers on other hosts.
    pub fn connect(&self, contacts: Vec<(usize, Contact)>) {
        self.0.command(Command::Connect(contacts));
    }

    /// A lane's write may stay here until the next operation. Nobody reads it before its signal,
    /// and the two can then share a message.
    pub fn submit(&self, rank: usize, operation: Operation) {
        match operation {
            Operation::Write { .. } => _ = self.0.enqueue(Command::Submit(rank, operation)),
            _ => self.0.command(Command::Submit(rank, operation)),
        }
    }

    /// Says that the rank is in a call, and for now needs nothing from the network.
    pub fn busy(&self) -> impl Drop + use<> {
        BusyChange::new(&self.0, 1)
    }

    /// Says that one of the call's threads does.
    pub fn waiting(&self) -> impl Drop + use<> {
        BusyChange::new(&self.0, -1)
    }

    /// Opens this rank's part of a segment to its peers, until they and it have released it.
    pub fn export(&self, segment: u64, mapping: Arc<Mapping>) {
        self.0.command(Command::Export(segment, mapping));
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

/// A change to the rank's [`Activity`], which is undone when this is dropped.
struct BusyChange(Arc<Shared>, isize);

impl BusyChange {
    fn new(shared: &Arc<Shared>, change: isize) -> Self {
        shared.add_busy(change);
        Self(Arc::clone(shared), change)
    }
}

impl Drop for BusyChange {
    fn drop(&mut self) {
        self.0.add_busy(-self.1);
    }
}

impl Shared {
    fn command(&self, command: Command) {
        if self.enqueue(command) {
            self.wake();
        }
    }

    fn enqueue(&self, command: Command) -> bool {
        // A forked child has no thread. If the parent's has stopped, every link shows as lost.
        self.wakeup.owner.is_current() && self.commands.send(command).is_ok()
    }

    fn add_busy(&self, change: isize) {
        if self.activity.add_busy(change) && self.wakeup.owner.is_current() {
            self.wake();
        }
    }

    fn wake(&self) {
        if !self.is_woken.swap(true, SeqCst) {
            let _ = rustix::io::write(&self.wakeup, &1_u64.to_ne_bytes());
        }
    }

    fn report(&self, rank: usize, health: &Health) {
        lock(&self.health[rank]).clone_from(health);
    }

    /// A thread that is left behind owns all the memory that it can reach.
    fn stop(&self) {
        let thread = self.wakeup.owner.is_current().then(|| lock(&self.thread).take());
        let (Some(thread), start) = (thread.flatten(), Instant::now()) else { return };
        self.command(Command::Stop);
        while !thread.is_finished() {
            if start.elapsed() > STOP_WITHIN {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        let _ = thread.join();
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
            let _ = answer.send(Ok(driver.contact.clone()));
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
