use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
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
        /// Its own error.
        reason: String,
    },
    /// Ranks made different calls. The text says who did what.
    #[error("ranks disagree: {0}")]
    Disagreement(String),
    /// Ranks called the same operator with different arguments. The text says who gave what.
    #[error("ranks disagree: {0}")]
    ArgumentsDiffer(String),
    /// A peer refused its own arguments.
    #[error("rank {rank} refused its call: {reason}")]
    Refused {
        /// The rank that refused.
        rank: usize,
        /// Its own error.
        reason: String,
    },
    /// A peer took its turn with no reason to refuse, because it does that work by other means.
    #[error("rank {rank} runs this step on the process group")]
    Declined {
        /// The rank that declined.
        rank: usize,
    },
    /// This rank refused a valid call, whose size is past a limit.
    #[error("the call is too large: {0}")]
    TooLarge(String),
    /// A peer's process ended.
    #[error("rank {rank} died")]
    Died {
        /// The rank that is gone.
        rank: usize,
    },
    /// The link to a peer on another host failed, and could not be repaired.
    #[error("rank {rank} died, or the link to it is down ({reason})")]
    Unreachable {
        /// The rank that is out of reach.
        rank: usize,
        /// The last attempt's error.
        reason: String,
    },
    /// A peer that shares no heap with this rank is no longer there.
    #[error("rank {rank} died, or destroyed the group without making this call")]
    Gone {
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
    /// The user interrupted a call.
    #[error("the call was interrupted")]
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
        matches!(
            self,
            Self::Setup { .. }
                | Self::Disagreement(_)
                | Self::ArgumentsDiffer(_)
                | Self::Refused { .. }
                | Self::Declined { .. }
                | Self::TooLarge(_)
        )
    }

    /// The error for a panic that was caught.
    pub fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or_default();
        Self::Local(format!("internal error: {text}"))
    }

    /// A disagreement between ranks, each with what it did. Every rank tells it the same way.
    pub fn disagreement(actions: impl IntoIterator<Item = (usize, String)>) -> Self {
        Self::Disagreement(Self::sides(actions))
    }

    fn sides(actions: impl IntoIterator<Item = (usize, String)>) -> String {
        let mut sides = BTreeMap::<String, BTreeSet<usize>>::new();
        for (rank, action) in actions {
            sides.entry(action).or_default().insert(rank);
        }
        let sides: BTreeMap<_, _> =
            sides.into_iter().map(|(action, ranks)| (ranks, action)).collect();
        let tell = |(ranks, action): (BTreeSet<usize>, String)| {
            let names: Vec<_> = ranks.iter().map(|rank| format!("rank {rank}")).collect();
            format!("{} {action}", names.join(" and "))
        };
        sides.into_iter().map(tell).collect::<Vec<_>>().join(", but ")
    }

    /// Rule 5's verdict on the call headers, in rank order: a fingerprint, or why they refused.
    pub fn conflict(headers: &[(usize, std::result::Result<String, String>)]) -> Option<Self> {
        let mut actions = Vec::new();
        for (rank, header) in headers {
            match header {
                Ok(fingerprint) => actions.push((*rank, format!("called {fingerprint}"))),
                Err(reason) if reason.is_empty() => return Some(Self::Declined { rank: *rank }),
                Err(reason) => return Some(Self::Refused { rank: *rank, reason: reason.clone() }),
            }
        }
        // A fingerprint starts with its operator's name, and its arguments follow in parentheses.
        let operators: BTreeSet<_> = actions.iter().map(|own| own.1.split('(').next()).collect();
        let kind = if operators.len() == 1 { Self::ArgumentsDiffer } else { Self::Disagreement };
        actions.iter().any(|action| action.1 != actions[0].1).then(|| kind(Self::sides(actions)))
    }

    /// Of several peers' failures, the one that led to the others.
    pub(crate) fn root_cause(failures: impl Iterator<Item = Self>) -> Option<Self> {
        failures.min_by_key(|failure| match failure {
            // A rank that gave up because another did quotes that one's reason.
            Self::GaveUp { reason, .. } => 1 + reason.len(),
            _ => 0,
        })
    }
}
