//! Memory into which each peer puts messages, which the network's thread reads.
//!
//! A put may land in pieces, and UCX's atomics do not work on endpoints that survive a peer's
//! failure. So a message has a number and a checksum, and one that is half there, old or repeated
//! is ignored.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Stream;
use crate::protocol::control::Inbox;

/// A message starts with its number, its length and its checksum.
const HEAD_WORDS: usize = 3;
const SLOT_WORDS: usize = 32;
const SLOTS: usize = 3 + Inbox::FLAGS;

/// Each peer's places in the mailbox.
#[derive(Clone, Copy)]
pub enum Slot {
    /// Never read. A put that lands there shows that a connection works.
    Trial,
    RemoteOp,
    Answer,
    /// The next value of that one of [`Inbox::flags`].
    Flag(usize),
}

/// A message for a peer's mailbox.
pub struct Post {
    pub rank: usize,
    pub slot: Slot,
    pub stream: Stream,
    pub number: u64,
    pub text: Vec<u8>,
}

pub struct Mailbox(Box<[AtomicU64]>);

impl Slot {
    pub fn offset_bytes(self, writer: usize) -> usize {
        self.words(writer).start * 8
    }

    fn words(self, writer: usize) -> Range<usize> {
        let index = match self {
            Self::Trial => 0,
            Self::RemoteOp => 1,
            Self::Answer => 2,
            Self::Flag(index) => 3 + index,
        };
        let start = (writer * SLOTS + index) * SLOT_WORDS;
        start..start + SLOT_WORDS
    }
}

impl Mailbox {
    pub fn new(ranks: usize) -> Self {
        Self((0..ranks * SLOTS * SLOT_WORDS).map(|_| AtomicU64::new(0)).collect())
    }

    /// Any bytes may be written there at any time.
    pub fn memory(&self) -> (*mut u8, usize) {
        (self.0.as_ptr().cast_mut().cast(), size_of_val(&*self.0))
    }

    /// The number and text of `writer`'s message, if it is whole and its number is above `after`.
    pub fn read(&self, writer: usize, slot: Slot, after: u64) -> Option<(u64, Vec<u8>)> {
        let mut words = self.0[slot.words(writer)].iter().map(|word| word.load(Ordering::Acquire));
        let number = words.next().filter(|&number| number > after)?;
        let (len_bytes, claimed) = (words.next()?, words.next()?);
        let text: Vec<_> = words.flat_map(u64::to_ne_bytes).take(len_bytes as usize).collect();
        (checksum(number, &text) == claimed).then_some((number, text))
    }
}

/// The bytes to put in a slot.
pub fn message(number: u64, text: &[u8]) -> Vec<u8> {
    assert!(text.len() <= (SLOT_WORDS - HEAD_WORDS) * 8, "the message is too long");
    let head: [u64; HEAD_WORDS] = [number, text.len() as u64, checksum(number, text)];
    [head.map(u64::to_ne_bytes).as_flattened(), text].concat()
}

/// The same on every rank, as all run one version.
fn checksum(number: u64, text: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    (number, text).hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_new_message_is_read() {
        let (mailbox, bytes) = (Mailbox::new(2), message(7, b"sixteen bytes ok"));
        let slot = &mailbox.0[Slot::RemoteOp.offset_bytes(1) / 8..];
        for (word, chunk) in slot.iter().zip(bytes.as_chunks().0) {
            assert_eq!(mailbox.read(1, Slot::RemoteOp, 0), None);
            word.store(u64::from_ne_bytes(*chunk), Ordering::Relaxed);
        }
        assert_eq!(mailbox.read(1, Slot::RemoteOp, 6), Some((7, b"sixteen bytes ok".to_vec())));
        assert_eq!(mailbox.read(1, Slot::RemoteOp, 7), None);
    }
}
