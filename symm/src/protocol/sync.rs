//! All that `signal` and `control` ask of the machine. `tests/loom.rs` compiles those two files
//! against a model of this one.

pub use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::time::Duration;

use rustix::thread::futex;

/// A word that threads of any process can sleep on.
#[repr(transparent)]
#[derive(Default)]
pub struct Futex {
    pub word: AtomicU32,
}

impl Futex {
    /// Sleeps if the word is still `seen`. May return for no reason.
    pub fn wait(&self, seen: u32, at_most: Duration) {
        let timeout = futex::Timespec::try_from(at_most).ok();
        // A wake, a timeout and a POSIX signal all mean the same: look again.
        let _ = futex::wait(&self.word, futex::Flags::empty(), seen, timeout.as_ref());
    }

    pub fn wake_all(&self) {
        // It can only fail on a bad address.
        let _ = futex::wake(&self.word, futex::Flags::empty(), i32::MAX as u32);
    }
}
