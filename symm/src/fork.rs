//! Keeps a forked child out of its parent's teams (rule 9).

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once};

use crate::lock;

/// How many forks lie between the process that loaded this library and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// Every open [`PrivateFd`]. A fork waits for the lock, so it never copies one that is not listed.
static PRIVATE: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

type Guard = MutexGuard<'static, Vec<RawFd>>;

thread_local! {
    /// The lock on `PRIVATE`, while this thread forks.
    static FORKING: Cell<Option<Guard>> = const { Cell::new(None) };
}

/// A process, as distinct from its forks. Comparing takes no system call.
#[derive(Clone, Copy, PartialEq)]
pub struct Process(u32);

impl Process {
    /// The caller's.
    pub fn current() -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers live as long as the library, and may run around any fork.
            let status = unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) };
            assert_eq!(status, 0, "there is no memory for fork handlers");
        });
        Self(GENERATION.load(Ordering::Relaxed))
    }

    /// Whether the caller is this process, and not a fork of it.
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Ordering::Relaxed)
    }
}

/// A descriptor that no forked child keeps.
pub struct PrivateFd {
    fd: ManuallyDrop<OwnedFd>,
    pub owner: Process,
}

impl PrivateFd {
    /// Takes what `open` gives, with no chance for a fork in between.
    pub fn open(open: impl FnOnce() -> io::Result<OwnedFd>) -> io::Result<Self> {
        let (owner, mut listed) = (Process::current(), lock(&PRIVATE));
        let fd = ManuallyDrop::new(open()?);
        listed.push(fd.as_raw_fd());
        Ok(Self { fd, owner })
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        assert!(self.owner.is_current(), "the descriptor was closed by a fork");
        self.fd.as_fd()
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        if self.owner.is_current() {
            let mut listed = lock(&PRIVATE);
            listed.retain(|&fd| fd != self.fd.as_raw_fd());
            // SAFETY: nothing uses the field after this.
            unsafe { ManuallyDrop::drop(&mut self.fd) };
        }
    }
}

/// Runs `body`, which must neither open nor drop a [`PrivateFd`], while no thread forks.
pub fn without_forks<T>(body: impl FnOnce() -> T) -> T {
    let _listed = lock(&PRIVATE);
    body()
}

extern "C" fn before() {
    let _ = FORKING.try_with(|forking| forking.set(Some(lock(&PRIVATE))));
}

extern "C" fn parent() {
    let _ = FORKING.try_with(Cell::take);
}

extern "C" fn child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    if let Ok(Some(mut listed)) = FORKING.try_with(Cell::take) {
        for fd in listed.drain(..) {
            // SAFETY: its `PrivateFd` is of an older generation, so neither uses nor closes it.
            unsafe { libc::close(fd) };
        }
    }
}
