//! Keeps UCX's TCP sockets from child processes, where they would make a dead rank look alive.
//!
//! UCX does not expose them, so they are known by their addresses: a socket is ours if it is bound
//! to the address of one of our listeners, or connected to that of a peer's.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, Once, Weak};

use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use rustix::net::{self, SocketType, sockopt};

use super::ucx::FIRST_USER;
use crate::lock;

/// Those of every running transport.
static ALL: Mutex<Vec<Weak<Mutex<Listeners>>>> = Mutex::new(Vec::new());

thread_local! {
    /// The descriptors that the fork which this thread is making must check, and against what.
    static FORKING: Cell<(Vec<RawFd>, Vec<Listeners>)> = Cell::default();
}

/// The sockets of one transport.
pub struct Sockets(Arc<Mutex<Listeners>>);

#[derive(Clone, Default)]
struct Listeners {
    own: Vec<SocketAddr>,
    peers: Vec<SocketAddr>,
}

impl Sockets {
    pub fn new() -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers live as long as the library, and may run around any fork.
        HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), None, Some(child)) });
        let (sockets, mut all) = (Self(Arc::default()), lock(&ALL));
        all.retain(|listeners| listeners.strong_count() > 0);
        all.push(Arc::downgrade(&sockets.0));
        sockets
    }

    /// Makes a worker, and notes the listeners that it opens. Another thread may open one at the
    /// same time, so only those count that are in the worker's packed address.
    pub fn adopt_listeners<T, E>(
        &mut self,
        make: impl FnOnce() -> Result<T, E>,
        packed_address: impl Fn(&T) -> &[u8],
    ) -> Result<T, E> {
        let listening = || descriptors().into_iter().filter_map(inheritable_listener);
        let (older, worker) = (listening().collect::<Vec<_>>(), make()?);
        let has = |part: &[u8]| packed_address(&worker).windows(part.len()).any(|one| one == part);
        let is_workers = |address: &SocketAddr| {
            let has_ip = match address.ip() {
                IpAddr::V4(ip) => has(&ip.octets()),
                IpAddr::V6(ip) => has(&ip.octets()),
            };
            // UCX leaves a loopback address out.
            let has_ip = has_ip || address.ip().is_loopback();
            has_ip && has(&address.port().to_be_bytes()) && !older.contains(address)
        };
        lock(&self.0).own.extend(listening().filter(is_workers));
        self.close_on_exec();
        Ok(worker)
    }

    pub fn listeners(&self) -> Vec<SocketAddr> {
        lock(&self.0).own.clone()
    }

    pub fn add_peer(&mut self, listeners: &[SocketAddr]) {
        lock(&self.0).peers.extend(listeners);
    }

    /// Marks those that are open now. A program that is spawned runs no fork handlers.
    pub fn close_on_exec(&self) {
        let listeners = lock(&self.0);
        for fd in descriptors().into_iter().filter(|&fd| listeners.has_socket(fd)) {
            let _ = fcntl_setfd(borrow(fd), FdFlags::CLOEXEC);
        }
    }
}

impl Listeners {
    fn has_socket(&self, fd: RawFd) -> bool {
        let is_bound = local_address(fd).is_some_and(|address| self.own.contains(&address));
        let peer = || SocketAddr::try_from(net::getpeername(borrow(fd)).ok()??).ok();
        let is_ours = is_bound || peer().is_some_and(|address| self.peers.contains(&address));
        is_ours && sockopt::socket_type(borrow(fd)) == Ok(SocketType::STREAM)
    }
}

extern "C" fn before() {
    // In a child of a fork, which has no transport, the locks may be held for ever.
    if FIRST_USER.get().is_some_and(|process| process.is_current()) {
        let all =
            lock(&ALL).iter().filter_map(Weak::upgrade).map(|one| lock(&one).clone()).collect();
        let _ = FORKING.try_with(|forking| forking.set((descriptors(), all)));
    }
}

extern "C" fn child() {
    let Ok((fds, all)) = FORKING.try_with(Cell::take) else { return };
    // Only now is it sure that no other thread gives the number to another file.
    for fd in fds.into_iter().filter(|&fd| all.iter().any(|listeners| listeners.has_socket(fd))) {
        // SAFETY: only the progress thread used it, and a child has no such thread.
        unsafe { libc::close(fd) };
    }
}

fn descriptors() -> Vec<RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// The address of a listener that lacks `FD_CLOEXEC`, as UCX's do at first.
fn inheritable_listener(fd: RawFd) -> Option<SocketAddr> {
    let is_inheritable = fcntl_getfd(borrow(fd)).is_ok_and(|flags| flags.is_empty());
    local_address(fd)
        .filter(|_| is_inheritable && sockopt::socket_acceptconn(borrow(fd)) == Ok(true))
}

fn local_address(fd: RawFd) -> Option<SocketAddr> {
    net::getsockname(borrow(fd)).ok()?.try_into().ok()
}

fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: it is only queried, which at worst fails, until it is known to be our own.
    unsafe { BorrowedFd::borrow_raw(fd) }
}
