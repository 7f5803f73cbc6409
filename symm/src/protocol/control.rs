//! The control words at the start of every heap. All are atomics, so any bytes are valid.

use std::ops::Deref;

use super::signal::{Change, Doorbell, Signal, Stamp};
use super::sync::{AtomicU64, Ordering};

/// Calls alternate between this many banks of the workspace (rule 6).
pub const BANKS: usize = 2;

/// The largest team.
pub const MAX_RANKS: usize = 64;

/// How many signals each rank can set on each peer.
pub const SIGNALS_PER_PEER: usize = 8;

const TEXT_WORDS: usize = 124;

/// The bank that the call numbered `epoch` uses.
pub fn bank_of(epoch: u64) -> usize {
    (epoch % BANKS as u64) as usize
}

/// Keeps its content off other cache lines. Arm servers and paired prefetchers move 128 bytes.
#[repr(C, align(128))]
#[cfg_attr(test, derive(Default))]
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
#[cfg_attr(test, derive(Default))]
pub struct Inbox {
    headers: [Line<CallHeader>; BANKS],
    pub signals: [Line<Signal>; SIGNALS_PER_PEER],
    /// The address and the length of what a writer on this host lends in this call (rule 13).
    pub loan: Line<[AtomicU64; 2]>,
    /// A copy of the writer's status, if it is on another host.
    pub status: Line<Status>,
    /// How many of such a writer's messages the reader has applied, by channel (rule 11).
    pub applied: Line<[AtomicU64; 2]>,
}

impl Inbox {
    /// The words that publish something, the call headers' first.
    pub fn flags(&self) -> impl Iterator<Item = &AtomicU64> {
        let status = [&*self.status.finished_epoch, &self.status.state];
        self.all_signals().map(Signal::word).chain(status)
    }

    /// Repeats what a writer on another host did to that one of the [`Self::flags`], unless the
    /// flag is there or further already (rule 10).
    pub fn raise(&self, index: usize, value: u64, text: &[u8]) -> Result<(), &'static str> {
        let flag = self.flags().nth(index).ok_or("a signal that does not exist")?;
        let slots = match self.headers.get(index) {
            Some(header) => &header.text.0[..],
            None if std::ptr::eq(flag, &self.status.state) => &self.status.reason.0,
            None => &[],
        };
        let slots = slots.get(..text.len().div_ceil(8)).ok_or("a text that is too long")?;
        for (slot, word) in slots.iter().zip(text.as_chunks().0) {
            slot.store(u64::from_le_bytes(*word), Ordering::Relaxed);
        }
        let advance = |old: u64| (value.wrapping_sub(old) as i64 > 0).then_some(value);
        let _ = flag.fetch_update(Ordering::Release, Ordering::Relaxed, advance);
        Ok(())
    }

    pub fn header(&self, epoch: u64) -> &CallHeader {
        &self.headers[bank_of(epoch)]
    }

    /// Sets every signal to epoch 0, before the first call.
    pub fn initialise(&self) {
        for signal in self.all_signals() {
            signal.set(Stamp { epoch: 0, count: 0 });
        }
    }

    fn all_signals(&self) -> impl Iterator<Item = &Signal> {
        let headers = self.headers.iter().map(|header| &header.signal);
        headers.chain(self.signals.iter().map(Deref::deref))
    }
}

/// What a call header announces.
#[derive(Clone, Copy, PartialEq)]
pub enum Intent {
    /// The text is the call's fingerprint.
    Run = 0,
    /// The text is the reason.
    Refuse = 1,
}

/// A call's first signal, and the text that travels with it (rule 5).
#[repr(C)]
#[cfg_attr(test, derive(Default))]
pub struct CallHeader {
    pub signal: Signal,
    pub text: InlineText,
}

impl CallHeader {
    pub fn send(&self, epoch: u64, intent: Intent, text: &str) -> Change<'_> {
        let text = self.text.write(text);
        Change { text, ..self.signal.set(Stamp { epoch, count: intent as u32 }) }
    }

    pub fn arrived(&self, epoch: u64) -> Option<Intent> {
        let seen = self.signal.read(epoch);
        let intent = if seen.count == Intent::Run as u32 { Intent::Run } else { Intent::Refuse };
        (seen.epoch == epoch).then_some(intent)
    }
}

/// How far a rank has come, and whether it has left, for peers that wait on it (rule 8).
#[repr(C)]
#[cfg_attr(test, derive(Default))]
pub struct Status {
    /// The last call in which it has done its part. On its own line, so that `state` stays cached.
    finished_epoch: Line<AtomicU64>,
    state: AtomicU64,
    reason: InlineText,
}

pub enum State {
    Member,
    Left,
    GaveUp(String),
}

impl Status {
    const LEFT: u64 = 1;
    const GAVE_UP: u64 = 2;

    pub fn finish(&self, epoch: u64) -> Change<'_> {
        Change::publish(&[], &self.finished_epoch, epoch)
    }

    pub fn has_finished(&self, epoch: u64) -> bool {
        self.finished_epoch.load(Ordering::Acquire) >= epoch
    }

    pub fn leave(&self) -> Change<'_> {
        Change::publish(&[], &self.state, Self::LEFT)
    }

    pub fn give_up(&self, reason: &str) -> Change<'_> {
        Change::publish(self.reason.write(reason), &self.state, Self::GAVE_UP)
    }

    pub fn has_given_up(&self) -> bool {
        self.state.load(Ordering::Relaxed) == Self::GAVE_UP
    }

    pub fn state(&self) -> State {
        match self.state.load(Ordering::Acquire) {
            Self::LEFT => State::Left,
            Self::GAVE_UP => State::GaveUp(self.reason.read()),
            _ => State::Member,
        }
    }
}

/// A short text, published by a release store that follows it. Of a longer one it keeps the
/// start, and a digest of the rest.
#[repr(transparent)]
pub struct InlineText([AtomicU64; 1 + TEXT_WORDS]);

impl InlineText {
    const TEXT_BYTES: usize = (TEXT_WORDS - 1) * 8;

    /// Returns the words that it wrote.
    fn write(&self, text: &str) -> &[AtomicU64] {
        let slots = self.0.iter().zip(Self::words_of(text));
        &self.0[..slots.inspect(|&(slot, word)| slot.store(word, Ordering::Relaxed)).count()]
    }

    pub fn equals(&self, text: &str) -> bool {
        let same = |(slot, word): (&AtomicU64, u64)| slot.load(Ordering::Relaxed) == word;
        self.0.iter().zip(Self::words_of(text)).all(same)
    }

    pub fn read(&self) -> String {
        let words = self.0[1..].iter().map(|slot| slot.load(Ordering::Relaxed));
        // The length comes from a peer, so it only ever shortens the read.
        let len_bytes = self.0[0].load(Ordering::Relaxed) as usize;
        let bytes: Vec<_> =
            words.flat_map(u64::to_le_bytes).take(len_bytes.min(Self::TEXT_BYTES)).collect();
        let start = String::from_utf8_lossy(&bytes);
        if len_bytes <= Self::TEXT_BYTES {
            return start.into_owned();
        }
        format!("{start}... (digest {:x})", self.0[TEXT_WORDS].load(Ordering::Relaxed))
    }

    /// The length, the start and the digest.
    fn words_of(text: &str) -> impl Iterator<Item = u64> {
        let (start, rest) = text.as_bytes().split_at(text.len().min(Self::TEXT_BYTES));
        let word = |chunk: &[u8]| chunk.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        // FNV-1a, which is the same in every build.
        let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let digest = (!rest.is_empty()).then(|| rest.iter().fold(0xcbf2_9ce4_8422_2325, mix));
        [text.len() as u64].into_iter().chain(start.chunks(8).map(word)).chain(digest)
    }
}

#[cfg(test)]
impl Default for InlineText {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::new(0)))
    }
}
