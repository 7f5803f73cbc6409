//! Teams of processes that share a symmetric heap, with one-sided transfers and signals.
//!
//! # The protocol
//!
//! Safety comments here and in the executors cite these rules by number.
//!
//! 1. Every rank owns a heap with the same layout: control words first, then two banks.
//! 2. A producer writes its data, then sets the consumer's signal with release ordering. The
//!    consumer reads the signal with acquire ordering, then the data.
//! 3. A signal has one writer and a cache line to itself. Its value carries the call's epoch and
//!    is never reset. Comparison survives wrap-around, because no signal is left to grow stale.
//! 4. Within a call, memory is reused only after its readers have acknowledged it.
//! 5. A rank starts a call by greeting every peer with the call's fingerprint. The call succeeds
//!    only if every peer's greeting matches. Until then, data from a peer may be garbage, so it
//!    is never used as an address or a count.
//! 6. A rank starts call `e + 1` only after every peer has greeted it for call `e`, and so has
//!    left call `e - 1`. Calls alternate between the banks, so the greeting acknowledges the
//!    whole bank, and calls of any shapes can follow each other without a barrier.
//! 7. Every wait spins briefly, then sleeps, and watches the deadline and the peers. A sleeper
//!    announces itself before its last look, and a writer looks for sleepers after its store,
//!    with a full fence on each side, so no wake-up is lost.
//! 8. A rank that abandons a call for any reason but rule 5 publishes why, and makes no more
//!    calls. One that dies is known by something that the kernel takes from it: a socket until it
//!    has connected, and a lock on the heap from then on.
//! 9. The heap has no name. Its descriptor goes only to the sockets that the ranks published in
//!    the store, and a forked child keeps neither it, nor those sockets, nor the mapping.
//!
//! Between hosts, rule 2's ordering and rule 8's lock give way to these:
//!
//! 10. A signal leaves only after the data that it announces is confirmed to have landed, and after
//!     its own last value is. A rank greets nobody for a call until all of its last has landed.
//! 11. After a fault, both ends of a link discard all that could still deliver its old traffic.
//!     Only then is whatever was not confirmed sent again. By rule 10 no signal has announced
//!     that data, and a signal only gets the value that it may already have. A link that cannot be
//!     mended stands for a death.
//! 12. An atomic is applied by the rank that owns the word, once for each number that it is sent.

mod call;
mod connect;
mod control;
mod error;
mod fabric;
mod fork;
mod gather;
mod handoff;
mod heap;
mod hosts;
mod mapping;
mod meeting;
mod memory;
mod network;
mod one_sided;
mod reach;
mod roll;
mod segment;
mod signal;
mod store;
mod sync;
mod team;
mod wait;

pub use call::ActiveCall;
pub use connect::{Connection, TeamConfig, TeamOptions, connect, detect_host};
pub use control::{BANKS, MAX_RANKS, SIGNALS_PER_PEER, bank_of};
pub use error::{Error, Result};
pub use fork::Process;
pub use hosts::Hosts;
pub use mapping::{Update, Word};
pub use meeting::Rendezvous;
pub use network::ucx_version;
pub use one_sided::Receipt;
pub use roll::Liveness;
pub use segment::Segment;
pub use store::{MemoryStore, Store};
pub use team::Team;
pub use wait::{Awaited, Retries, WaitPolicy};
