//! What travels between ranks on different hosts: an [`Envelope`] and a [`Payload`] in each of
//! UCX's active messages.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::memory::heap::Heaps;
use crate::{Runs, Update, Word};

/// The longest payload. UCX's TCP segments hold one whole, so it has nothing to reassemble.
pub const FRAGMENT_BYTES: usize = 128 << 10;

/// The ordered streams from one rank to another. Each has a connection of its own.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stream {
    /// Short messages, which must not queue behind data.
    Control,
    /// Data, and whatever has to follow it.
    Bulk,
}

pub const STREAMS: [Stream; 2] = [Stream::Control, Stream::Bulk];

/// The message of that number, counted from 1, on the sender's stream to `rank`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Position {
    pub rank: usize,
    pub stream: Stream,
    pub number: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Envelope {
    /// The receiver's [`super::Contact::token`].
    pub token: u64,
    pub sender: usize,
    /// How many of the receiver's messages the sender has applied, by stream.
    pub acks: [u64; 2],
    pub body: Body,
}

#[derive(Serialize, Deserialize)]
pub enum Body {
    /// The first on every connection.
    Hello,
    /// Only there for the envelope's `acks`.
    Ack,
    /// The sender has given the link up, for this reason.
    Close(String),
    Numbered {
        stream: Stream,
        number: u64,
        wants_ack: bool,
        message: Message,
    },
}

/// What the receiver applies in order, and exactly once (rule 11).
#[derive(Clone, Serialize, Deserialize)]
pub enum Message {
    /// Its acknowledgement shows that the stream works.
    Ping,
    /// Copies the payload into the receiver's banks. Then it may raise a flag of the sender's inbox
    /// there, given by its index and value.
    Write { offset_bytes: usize, signal: Option<(usize, u64)> },
    /// Raises a flag of the sender's inbox on `rank`, a rank of the receiver's host, if all of
    /// `after` have been applied there (rule 10). The payload is the flag's text.
    InboxFlag { rank: usize, index: usize, value: u64, after: Vec<Position> },
    /// Copies the payload into `runs` of a segment, past their first `skip_bytes`.
    Put { segment: u64, runs: Runs, skip_bytes: usize },
    /// Asks for the bytes of `runs`.
    Get { segment: u64, runs: Runs },
    /// Changes a word, and asks for what it held.
    Update { segment: u64, word: Word, update: Update },
    /// The payload is the next part of the answer to the bulk message numbered `request`.
    Answer { request: u64 },
    /// The sender will not use the segment again.
    Release { segment: u64 },
}

/// Bytes to send, which stay allocated for as long as this lives.
#[derive(Clone)]
pub struct Payload {
    bytes: *const [u8],
    _owner: Option<Arc<dyn Send + Sync>>,
}

// SAFETY: the pointer is only read through, and what it points into may be shared by threads.
unsafe impl Send for Payload {}

impl Payload {
    pub const EMPTY: Self = Self { bytes: &[], _owner: None };

    /// A range of `rank`'s heap, which is read when it is sent, and again after a fault.
    pub fn in_heap(heaps: &Arc<Heaps>, rank: usize, range: Range<usize>) -> Self {
        Self { bytes: heaps.bytes(rank, range), _owner: Some(heaps.clone()) }
    }

    pub fn bytes(&self) -> *const [u8] {
        self.bytes
    }

    /// Its parts of at most [`FRAGMENT_BYTES`], each with its offset. There is at least one.
    pub fn fragments(&self) -> impl Iterator<Item = (usize, Self)> {
        (0..self.bytes.len().max(1)).step_by(FRAGMENT_BYTES).map(|offset_bytes| {
            let start = self.bytes.cast::<u8>().wrapping_add(offset_bytes);
            let len_bytes = FRAGMENT_BYTES.min(self.bytes.len() - offset_bytes);
            let bytes = std::ptr::slice_from_raw_parts(start, len_bytes);
            (offset_bytes, Self { bytes, ..self.clone() })
        })
    }
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Self {
        let owner = Arc::new(bytes);
        Self { bytes: owner.as_slice(), _owner: Some(owner) }
    }
}
