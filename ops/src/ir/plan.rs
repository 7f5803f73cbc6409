//! A rank's share of a call, as data.

use shmem_cpu::Elem;

use crate::ir::problem::PerOperand;
use crate::{Matrix, Region, Span};

/// What a stage holds when it holds the int32 sums of an int8 product, not yet scaled.
pub const INT32_SUMS: Elem = Elem::Bytes(4);

/// Everything that one rank does in one call. Lanes run concurrently, each in its own order.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The matrices that the caller must supply.
    pub operands: PerOperand<Matrix>,
    /// Cube lanes first, then vector lanes.
    pub lanes: Vec<Lane>,
    /// The inputs of every [`Step::Reduce`], kept here so that steps have a fixed size.
    pub parts: Vec<Region>,
    /// How much of the bank the stages take.
    pub staging_bytes: usize,
    /// How many cores there is enough work for.
    pub useful_cores: usize,
}

/// The kind of core that a lane needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Core {
    /// Multiplies tiles (an AIC).
    Cube,
    /// Moves and sums data (an AIV).
    Vector,
}

/// The steps of one core.
#[derive(Clone, Debug)]
pub struct Lane {
    /// The kind of core.
    pub core: Core,
    /// What it does.
    pub steps: Vec<Step>,
}

/// A counter that starts each call at zero, and that one lane raises.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Flag {
    /// The progress of this rank's lane with that index.
    Lane(usize),
    /// A signal between two ranks.
    Peer {
        /// The other rank: the reader in a [`Step::Signal`], the writer in a [`Step::Wait`].
        rank: usize,
        /// Which of the pair's signals it is. Even ones announce messages, and odd ones
        /// acknowledge them.
        signal: usize,
    },
    /// The cross-core flags within a block, where there is a [`crate::Profile::flag_limit`]. With
    /// B blocks, cube lane `b` signals and waits for both of the lanes `B + b` and `2B + b`.
    Partners,
}

/// A flag's reaching a count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Event {
    /// The flag.
    pub flag: Flag,
    /// The count, from 1.
    pub count: u32,
}

/// One unit of work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Holds the lane until the event has happened.
    Wait(Event),
    /// Makes the event happen, once the lane's earlier steps are complete and visible.
    Signal(Event),
    /// `dst = (a @ b) * scales + addend`, accumulated in fp32, or for int8 factors in int32.
    Matmul {
        /// The left factor.
        a: Region,
        /// The right factor.
        b: Region,
        /// For int8 factors: a column that scales the rows, and a row that scales the columns.
        scales: [Option<Region>; 2],
        /// A bias, or the sum over earlier blocks of K.
        addend: Option<Region>,
        /// The result.
        dst: Region,
    },
    /// `dst = src`: a put if `dst` is on another rank, and a get if `src` is.
    ///
    /// Where [`crate::Profile::async_puts`], one to another host is only sure to be complete
    /// before the lane's later signals to that host, and before the call ends.
    Copy {
        /// What to read.
        src: Region,
        /// What to write.
        dst: Region,
    },
    /// `dst = sum(parts) * scales / divisor + addend`, summed in fp32 in the order given.
    Reduce {
        /// A run of [`Plan::parts`].
        parts: Span,
        /// As in [`Step::Matmul`], for a tile of [`INT32_SUMS`] that its cube could not scale.
        scales: [Option<Region>; 2],
        /// The number of ranks for an average, or else 1.
        divisor: usize,
        /// A bias.
        addend: Option<Region>,
        /// The result.
        dst: Region,
    },
}

impl Step {
    /// The regions that it reads, given its plan's `parts`.
    pub fn reads<'a>(&self, parts: &'a [Region]) -> impl Iterator<Item = Region> + use<'a> {
        let (own, listed) = match *self {
            Self::Wait(_) | Self::Signal(_) => ([None; 5], 0..0),
            Self::Matmul { a, b, addend, scales: [rows, cols], .. } => {
                ([Some(a), Some(b), addend, rows, cols], 0..0)
            }
            Self::Copy { src, .. } => ([Some(src), None, None, None, None], 0..0),
            Self::Reduce { parts, scales: [rows, cols], addend, .. } => {
                ([rows, cols, addend, None, None], parts.iter())
            }
        };
        parts[listed].iter().copied().chain(own.into_iter().flatten())
    }

    /// The rank that it sends to: with a put, an announcement, or a wait for an acknowledgement.
    pub fn recipient(&self) -> Option<usize> {
        match *self {
            Self::Copy { dst, .. } => dst.in_heap().map(|(stage, _)| stage.rank),
            Self::Signal(Event { flag: Flag::Peer { rank, signal }, .. }) if signal % 2 == 0 => {
                Some(rank)
            }
            Self::Wait(Event { flag: Flag::Peer { rank, signal }, .. }) if signal % 2 == 1 => {
                Some(rank)
            }
            _ => None,
        }
    }

    /// The region that it writes.
    pub fn writes(&self) -> Option<Region> {
        match *self {
            Self::Wait(_) | Self::Signal(_) => None,
            Self::Matmul { dst, .. } | Self::Copy { dst, .. } | Self::Reduce { dst, .. } => {
                Some(dst)
            }
        }
    }
}

impl Plan {
    /// The memory that the plan itself takes.
    pub fn size_bytes(&self) -> usize {
        let lanes = self.lanes.iter().map(|lane| size_of::<Lane>() + size_of_val(&*lane.steps));
        size_of::<Self>() + size_of_val(&*self.parts) + lanes.sum::<usize>()
    }
}
