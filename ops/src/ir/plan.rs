//! A rank's share of a call, as data.

use smallvec::SmallVec;

use super::epilogue::Epilogue;
use super::group_scales::GroupScales;
use super::operand::Operands;
use super::region::{Region, Span};
use super::table_step::{RowMove, TableStep};
use super::unpack_ring::UnpackRing;

/// Everything that one rank does in one call. Lanes run concurrently, each in its own order.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The matrices that the caller must supply.
    pub operands: Operands,
    /// Cube lanes first, then vector lanes.
    pub lanes: Vec<Lane>,
    /// The inputs of every [`Step::Reduce`], kept here so that steps have a fixed size.
    pub parts: Vec<Region>,
    /// How much of the bank the stages take.
    pub staging_bytes: usize,
    /// The stages that hold unpacked weights, if cubes cannot read quantised ones.
    pub unpack_ring: Option<UnpackRing>,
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
    /// The cross-core flags within a block, where there is a [`super::Profile::flag_limit`]. With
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

/// How parts combine into one value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// Their sum: in fp32 for narrower floats, and wrapping round for integers.
    #[default]
    Sum,
    /// Their sum over their number.
    Avg,
    /// The largest, or NaN if any is.
    Max,
    /// The smallest, or NaN if any is.
    Min,
    /// Their sum over this number, for parts that are sums already. Like those below, it is for CPUs.
    SumOver(u8),
    /// Their product, in their own type.
    Product,
    /// The bits that all have.
    And,
    /// The bits that any has.
    Or,
    /// The bits that an odd number have.
    Xor,
}

/// One unit of work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Holds the lane until the event has happened.
    Wait(Event),
    /// Makes the event happen, once the lane's earlier steps are complete and visible.
    Signal(Event),
    /// `dst = epilogue(a @ b)`, accumulated in fp32, or for int8 factors in int32.
    Matmul {
        /// The left factor.
        a: Region,
        /// The right factor.
        b: Region,
        /// What `b` stands for, if it holds integers and `a` does not.
        scales: Option<GroupScales>,
        /// What is done to the sums.
        epilogue: Epilogue,
        /// The result.
        dst: Region,
    },
    /// `dst = src`: a put if `dst` is on another rank, and a get if `src` is.
    ///
    /// Where [`super::Profile::async_puts`], one to another host is only sure to be complete
    /// before the lane's later signals to that host, and before the call ends.
    Copy {
        /// What to read.
        src: Region,
        /// What to write.
        dst: Region,
    },
    /// `dst = epilogue(reduction(parts))`, in the order given. `dst` may be one of the parts.
    Reduce {
        /// A run of [`Plan::parts`].
        parts: Span,
        /// How they combine.
        reduction: Reduction,
        /// What is done to a sum of floats, or to the int32 sums that a cube could not scale.
        epilogue: Epilogue,
        /// The result.
        dst: Region,
    },
    /// `dst = src / sqrt(mean(src^2) + eps) * gamma` in fp32, where the mean is a row's. A row's
    /// bits depend on no other row.
    Norm {
        /// Whole rows.
        src: Region,
        /// A row with a factor for each column.
        gamma: Region,
        /// What keeps a row of zeros finite.
        eps: f32,
        /// The result.
        dst: Region,
    },
    /// `dst` = the floats that a block of a quantised weight stands for, where a cube takes no others.
    Unpack {
        /// Whole bytes.
        src: Region,
        /// Their scales.
        scales: GroupScales,
        /// For an expert, two words of a table: its first row and its end. If it has no rows, the
        /// step does nothing.
        group: Option<Region>,
        /// Part of a stage of the [`UnpackRing`].
        dst: Region,
    },
    /// One that fills a table, or takes its rows from one.
    Table(TableStep),
}

impl Step {
    /// Whether it is work for a cube.
    pub fn multiplies(&self) -> bool {
        matches!(self, Self::Matmul { .. } | Self::Table(TableStep::Matmul(_)))
    }

    /// What it reads and writes, if it copies one run of rows as a put can.
    pub fn plain_copy(&self) -> Option<(Region, Region)> {
        match *self {
            Self::Copy { src, dst }
            | Self::Table(TableStep::Move(RowMove { src, from: None, to: None, dst, .. })) => {
                Some((src, dst))
            }
            _ => None,
        }
    }

    /// For the cost model: [`TableStep::usual_work`], or else the step itself, once.
    pub fn usual_work(&self) -> (Self, usize) {
        if let Self::Table(step) = self { step.usual_work() } else { (*self, 1) }
    }

    /// The regions that it reads, given its plan's `parts`. Its epilogue's come last.
    pub fn reads(&self, parts: &[Region]) -> smallvec::IntoIter<[Region; 3]> {
        let mut reads = SmallVec::new();
        match self {
            Self::Wait(_) | Self::Signal(_) => {}
            Self::Table(step) => reads.extend(step.reads().into_iter().flatten()),
            Self::Copy { src, .. } => reads.push(*src),
            Self::Norm { src, gamma, .. } => reads.extend_from_slice(&[*src, *gamma]),
            Self::Unpack { src, scales, group, .. } => {
                reads.extend([*src, scales.values].into_iter().chain(*group));
            }
            Self::Reduce { parts: own, .. } => reads.extend_from_slice(&parts[own.iter()]),
            Self::Matmul { a, b, scales, .. } => {
                reads.extend_from_slice(&[*a, *b]);
                scales.iter().for_each(|scales| reads.push(scales.values));
            }
        }
        if let Self::Matmul { epilogue, .. } | Self::Reduce { epilogue, .. } = self {
            let Epilogue { row_scales, col_scales, addend } = epilogue;
            [row_scales, col_scales, addend].into_iter().flatten().for_each(|own| reads.push(*own));
        }
        reads.into_iter()
    }

    /// The rank that it sends to: with a put, an announcement, or a wait for an acknowledgement.
    pub fn recipient(&self) -> Option<usize> {
        match *self {
            Self::Copy { dst, .. } | Self::Table(TableStep::Move(RowMove { dst, .. })) => {
                dst.in_heap().map(|(stage, _)| stage.rank)
            }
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
            Self::Table(step) => Some(step.dst()),
            Self::Matmul { dst, .. }
            | Self::Copy { dst, .. }
            | Self::Norm { dst, .. }
            | Self::Unpack { dst, .. }
            | Self::Reduce { dst, .. } => Some(dst),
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
