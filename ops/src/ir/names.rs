//! What explanations and traces call lanes and steps.

use super::plan::{Event, Flag, Step};
use super::profile::Profile;
use super::region::{Buffer, Region};
use super::table_step::TableStep;

impl Profile {
    /// A lane's job, and its place among the lanes with that job.
    pub(crate) fn lane_name(&self, mut lane: usize) -> String {
        let pools =
            [("cube", self.cube_lanes), ("send", self.send_lanes), ("receive", self.receive_lanes)];
        for (job, count) in pools {
            match lane.checked_sub(count) {
                Some(rest) => lane = rest,
                None => return format!("{job} {lane}"),
            }
        }
        format!("relay {lane}")
    }
}

impl Step {
    /// What it does, as a step of `rank`'s.
    pub(crate) fn kind(&self, rank: usize) -> &'static str {
        match self {
            Self::Wait(_) => "wait",
            Self::Signal(_) => "signal",
            Self::Copy { dst: Region { buffer: Buffer::Loan { .. }, .. }, .. } => "lend",
            Self::Copy { src: Region { buffer: Buffer::Loan { .. }, .. }, .. } => "get",
            Self::Matmul { .. } | Self::Table(TableStep::Matmul(_)) => "matmul",
            Self::Copy { .. } | Self::Table(_) if self.peer(rank).is_some() => "put",
            Self::Copy { .. } | Self::Unpack { .. } => "copy",
            Self::Reduce { .. }
            | Self::Norm { .. }
            | Self::Table(TableStep::Gate { .. } | TableStep::Sum { .. }) => "reduce",
            Self::Table(_) => "copy",
        }
    }

    /// The other rank that it waits for, signals or writes to.
    pub(crate) fn peer(&self, rank: usize) -> Option<usize> {
        match *self {
            Self::Wait(Event { flag: Flag::Peer { rank, .. }, .. })
            | Self::Signal(Event { flag: Flag::Peer { rank, .. }, .. }) => Some(rank),
            _ => Some(self.writes()?.in_heap()?.0.rank).filter(|&owner| owner != rank),
        }
    }
}
