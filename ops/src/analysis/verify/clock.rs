//! Vector clocks.

use super::StepId;

/// When a step ran, by its own lane's count.
#[derive(Clone, Copy)]
pub struct Timestamp {
    pub place: StepId,
    pub lane_id: usize,
    tick: u32,
}

/// For every lane of every rank, how many of its steps are sure to be complete.
#[derive(Clone)]
pub struct Clock(Vec<u32>);

impl Clock {
    pub fn new(lanes: usize) -> Self {
        Self(vec![0; lanes])
    }

    pub fn tick(&mut self, lane_id: usize, place: StepId) -> Timestamp {
        self.0[lane_id] += 1;
        Timestamp { place, lane_id, tick: self.0[lane_id] }
    }

    pub fn join(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(mine, &theirs)| *mine = theirs.max(*mine));
    }

    /// Whether `moment` is an earlier step than `now`, in every run.
    pub fn follows(&self, moment: Timestamp, now: Timestamp) -> bool {
        self.0[moment.lane_id] >= moment.tick && moment.place != now.place
    }
}
