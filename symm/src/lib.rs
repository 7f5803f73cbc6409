//! Teams of processes that share a symmetric heap, with one-sided transfers and signals.
//!
//! # The protocol
//!
//! Safety comments here and in the executors cite these rules by number.
//!
//! 1. Every rank owns a heap with the same layout: control words first, then two banks.
//! 2. A producer writes its data, then sets the consumer's signal with release ordering. The
//!    consumer reads the signal with acquire ordering, then the data.
//! 3. A signal is set by one rank and has a cache line to itself. Its value carries the call's epoch and
//!    is never reset. Comparison survives wrap-around, because no signal is left to grow stale.
//! 4. Within a call, memory is reused only after its readers have acknowledged it.
//! 5. A rank starts a call by sending each peer a header with its fingerprint. The call succeeds
//!    only if every peer's header matches. Until then, data from a peer may be garbage, so it
//!    is used as an index or a count only once it has been copied out of the heap and checked.
//! 6. A rank starts call `e + 1` only after it has every peer's header for call `e`: all have then
//!    left call `e - 1`. Calls alternate between the banks, so the header acknowledges the
//!    whole bank, and calls of any shapes can follow each other without a barrier.
//! 7. Every wait spins briefly, then sleeps, and watches the deadline and the peers. A sleeper
//!    announces itself before its last check, and a writer checks for sleepers after its store,
//!    with a full fence on each side, so no wake-up is lost.
//! 8. A rank that abandons a call for any reason but rule 5 publishes why, and makes no more
//!    calls. One that dies is known by something that the kernel takes from it: a socket until it
//!    has connected, and a lock on the heap from then on.
//! 9. The heap has no name. Its descriptor goes only to the sockets that the ranks published in
//!    the store, and a forked child keeps neither it, nor those sockets, nor the mapping.
//!
//! Between hosts, these stand in for rule 2's ordering and rule 8's lock:
//!
//! 10. A signal travels behind the data that it announces, and waits for no round trip. If that
//!     data is under way to several ranks of the reader's host, a copy follows each part, and the
//!     last to arrive raises the signal. Raising never lowers it, so a late copy does no harm. A
//!     rank starts no call until all of its previous one has landed.
//! 11. Messages are numbered, and kept until they are acknowledged. After a fault the sender
//!     connects again and repeats them. The receiver applies only the next number, so every write,
//!     signal and atomic happens exactly once. A link that cannot be repaired counts as a death.
//! 12. Only a rank's own progress thread writes what other hosts send it, after checking that the
//!     message stays within the banks, the sender's inbox or a segment. A bad one ends the link.
//!
//! Within a host, a message may also skip the heap:
//!
//! 13. A rank lends a peer some of its own memory by signalling its address, and ends the call only
//!     once the peer has acknowledged it. The peer has the kernel copy it, after all headers have
//!     matched, and then checks that the lender has not given up meanwhile.

mod bootstrap;
mod error;
mod fork;
mod memory;
mod protocol;
mod team;
mod transport;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use bootstrap::connect::{Connection, TeamOptions, detect_host};
pub use bootstrap::liveness::Liveness;
pub use bootstrap::rendezvous::Rendezvous;
pub use bootstrap::store::{MemoryStore, Store};
pub use error::{Error, Result};
pub use fork::Process;
pub use memory::mapping::{Update, Word};
pub use memory::one_sided::Receipt;
pub use memory::runs::Runs;
pub use memory::segment::Segment;
pub use protocol::control::{BANKS, MAX_RANKS, SIGNALS_PER_PEER, bank_of};
pub use protocol::wait::{Awaited, Retries, WaitPolicy};
pub use team::{ActiveCall, Hosts, Team};
pub use transport::{rdma_devices, set_fallback_ucx_home, ucx_version};

/// Ignores poisoning: a panic leaves none of this crate's shared values half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
