use std::any::Any;
use std::time::Duration;

/// The result of anything that involves peers.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a team could not connect, or a call could not finish.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// A rank could not set itself up. Every rank gets this error, so they may try again.
    #[error("rank {rank} could not connect: {reason}")]
    Setup {
        /// The rank that failed.
        rank: usize,
        /// Its own account.
        reason: String,
    },
    /// Two ranks made different calls.
    #[error("ranks disagree: rank {} {}, but rank {} {}", .0[0].0, .0[0].1, .0[1].0, .0[1].1)]
    Disagreement([(usize, String); 2]),
    /// A peer refused its own arguments.
    #[error("rank {rank} refused its call: {reason}")]
    Refused {
        /// The rank that refused.
        rank: usize,
        /// Its own error.
        reason: String,
    },
    /// A peer's process ended.
    #[error("rank {rank} died")]
    Died {
        /// The rank that is gone.
        rank: usize,
    },
    /// A peer released the team while this rank still needed it.
    #[error("rank {rank} destroyed the group without making this call")]
    Left {
        /// The rank that left.
        rank: usize,
    },
    /// A peer abandoned a call.
    #[error("rank {rank} gave up: {reason}")]
    GaveUp {
        /// The rank that gave up.
        rank: usize,
        /// Its own error.
        reason: String,
    },
    /// A peer took too long.
    #[error("timed out after {after:?} waiting for rank {rank} {what}")]
    Timeout {
        /// How long this rank waited.
        after: Duration,
        /// The rank that it waited for.
        rank: usize,
        /// What it waited for, and what it saw instead.
        what: String,
    },
    /// The user interrupted a wait.
    #[error("interrupted while waiting for a peer")]
    Interrupted,
    /// The rendezvous store failed.
    #[error("the process group's store failed: {0}")]
    Store(String),
    /// This rank could not go on with a call that it had begun.
    #[error("{0}")]
    Local(String),
    /// An earlier error left the ranks out of step.
    #[error("the group is unusable, so destroy it and make a new one; it failed earlier: {0}")]
    Broken(Box<Error>),
    /// The caller is a fork of the process that connected.
    #[error("the group belongs to the process that this one was forked from")]
    Forked,
}

impl Error {
    /// Whether the ranks are still in step, so that the next call can succeed.
    pub fn is_recoverable(&self) -> bool {
        matches!(self, Self::Setup { .. } | Self::Disagreement(_) | Self::Refused { .. })
    }

    /// The error for a panic that was caught.
    pub fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or_default();
        Self::Local(format!("internal error: {text}"))
    }

    /// A disagreement, told in rank order so that both ranks report the same text.
    pub fn disagreement(mut sides: [(usize, String); 2]) -> Self {
        sides.sort();
        Self::Disagreement(sides)
    }
}
