//! The control words at the start of every heap. All are atomics, so any bytes are valid.

use std::ops::Deref;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use crate::heap::{BANKS, bank_of};
use crate::signal::{Doorbell, Signal, Stamp};

/// The largest team.
pub const MAX_RANKS: usize = 64;

/// How many signals each rank can set on each peer.
pub const SIGNALS_PER_PEER: usize = 8;

const NOTE_WORDS: usize = 124;

/// Keeps its content off other cache lines. Arm servers and paired prefetchers move 128 bytes.
#[repr(C, align(128))]
pub struct Line<T>(T);

impl<T> Deref for Line<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

#[repr(C)]
pub struct Control {
    pub doorbell: Line<Doorbell>,
    pub status: Line<Status>,
    /// Entry `r` is written by rank `r` alone.
    pub inboxes: [Inbox; MAX_RANKS],
}

#[repr(C)]
pub struct Inbox {
    greetings: [Line<Greeting>; BANKS],
    pub signals: [Line<Signal>; SIGNALS_PER_PEER],
}

impl Inbox {
    pub fn greeting(&self, epoch: u64) -> &Greeting {
        &self.greetings[bank_of(epoch)]
    }

    /// Dates every word to before the first call.
    pub fn initialise(&self) {
        let greetings = self.greetings.iter().map(|greeting| &greeting.signal);
        for signal in greetings.chain(self.signals.iter().map(Deref::deref)) {
            signal.set(Stamp { epoch: 0, count: 0 });
        }
    }
}

/// What a rank says when it starts a call.
#[derive(Clone, Copy, PartialEq)]
pub enum Intent {
    /// The note is the call's fingerprint.
    Run = 0,
    /// The note is the reason.
    Refuse = 1,
}

/// A call's first signal, and the text that travels with it (rule 5).
#[repr(C)]
pub struct Greeting {
    pub signal: Signal,
    pub note: Note,
}

impl Greeting {
    pub fn send(&self, epoch: u64, intent: Intent, text: &str) {
        self.note.write(text);
        self.signal.set(Stamp { epoch, count: intent as u32 });
    }

    pub fn arrived(&self, epoch: u64) -> Option<Intent> {
        let seen = self.signal.read(epoch);
        let intent = if seen.count == Intent::Run as u32 { Intent::Run } else { Intent::Refuse };
        (seen.epoch == epoch).then_some(intent)
    }
}

/// What a rank tells those who wonder why it is silent.
#[repr(C)]
pub struct Status {
    /// The last call that the rank owes nothing more to.
    finished_epoch: AtomicU64,
    state: AtomicU32,
    reason: Note,
}

pub enum State {
    Member,
    Left,
    GaveUp(String),
}

impl Status {
    const LEFT: u32 = 1;
    const GAVE_UP: u32 = 2;

    pub fn finish(&self, epoch: u64) {
        self.finished_epoch.store(epoch, Ordering::Release);
    }

    pub fn has_finished(&self, epoch: u64) -> bool {
        self.finished_epoch.load(Ordering::Acquire) >= epoch
    }

    pub fn leave(&self) {
        self.state.store(Self::LEFT, Ordering::Release);
    }

    pub fn give_up(&self, reason: &str) {
        self.reason.write(reason);
        self.state.store(Self::GAVE_UP, Ordering::Release);
    }

    pub fn state(&self) -> State {
        match self.state.load(Ordering::Acquire) {
            Self::LEFT => State::Left,
            Self::GAVE_UP => State::GaveUp(self.reason.read()),
            _ => State::Member,
        }
    }
}

/// A short text, published by a release store that follows it. Longer texts are cut.
#[repr(C)]
pub struct Note {
    len_bytes: AtomicU64,
    words: [AtomicU64; NOTE_WORDS],
}

impl Note {
    fn write(&self, text: &str) {
        self.len_bytes.store(text.len() as u64, Ordering::Relaxed);
        for (slot, word) in self.words.iter().zip(words_of(text)) {
            slot.store(word, Ordering::Relaxed);
        }
    }

    pub fn equals(&self, text: &str) -> bool {
        let same = |(slot, word): (&AtomicU64, u64)| slot.load(Ordering::Relaxed) == word;
        self.len_bytes.load(Ordering::Relaxed) == text.len() as u64
            && self.words.iter().zip(words_of(text)).all(same)
    }

    pub fn read(&self) -> String {
        let bytes = self.words.iter().flat_map(|slot| slot.load(Ordering::Relaxed).to_le_bytes());
        // The length comes from a peer, so it only ever shortens the read.
        let len_bytes = self.len_bytes.load(Ordering::Relaxed) as usize;
        String::from_utf8_lossy(&bytes.take(len_bytes).collect::<Vec<_>>()).into_owned()
    }
}

fn words_of(text: &str) -> impl Iterator<Item = u64> {
    let word = |chunk: &[u8]| chunk.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
    text.as_bytes().chunks(8).map(word)
}
