//! The cross-core flags of a block. Each is a counter that a set raises and a wait lowers.

use std::collections::HashMap;

use super::clock::{Clock, Timestamp};
use super::{Cursor, StepId, Violation};

/// The flags of one call, by rank and lane.
#[derive(Default)]
pub struct Partners(HashMap<(usize, usize), History>);

#[derive(Default)]
struct History {
    /// What the lane knew at each of its sets.
    sets: Vec<(StepId, Clock)>,
    waits: Vec<Timestamp>,
}

/// A cube lane's two vector lanes, or a vector lane's cube lane.
fn partners_of(place: StepId, blocks: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
    let rows = if place.lane < blocks { 1..3 } else { 0..1 };
    rows.map(move |row| (place.rank, row * blocks + place.lane % blocks))
}

impl Partners {
    /// Says whether the wait can end now.
    pub fn wait(
        &mut self,
        cursor: &mut Cursor,
        count: u32,
        blocks: usize,
    ) -> Result<bool, Violation> {
        let place = cursor.place;
        let index = self.of(place).waits.len();
        in_turn(place, count, index)?;
        let sets = partners_of(place, blocks).map(|lane| self.0.get(&lane)?.sets.get(index));
        let Some(sets) = sets.collect::<Option<Vec<_>>>() else { return Ok(false) };
        sets.into_iter().for_each(|(_, clock)| cursor.clock.join(clock));
        let now = cursor.clock.tick(cursor.id, place);
        self.of(place).waits.push(now);
        Ok(true)
    }

    pub fn set(
        &mut self,
        cursor: &mut Cursor,
        count: u32,
        blocks: usize,
        limit: usize,
    ) -> Result<(), Violation> {
        let place = cursor.place;
        let index = self.of(place).sets.len();
        in_turn(place, count, index)?;
        let now = cursor.clock.tick(cursor.id, place);
        if let Some(oldest) = index.checked_sub(limit) {
            let mut waits =
                partners_of(place, blocks).map(|lane| self.0.get(&lane)?.waits.get(oldest));
            if !waits.all(|wait| wait.is_some_and(|&wait| cursor.clock.follows(wait, now))) {
                return Err(Violation::FlagOverflow(place));
            }
        }
        self.of(place).sets.push((place, cursor.clock.clone()));
        Ok(())
    }

    /// Flags outlive a call, so each set must have met its waits by the end.
    pub fn check_spent(&self, blocks: usize) -> Result<(), Violation> {
        for &(place, _) in self.0.values().filter_map(|history| history.sets.last()) {
            let sets = self.0[&(place.rank, place.lane)].sets.len();
            let waits = |lane| self.0.get(&lane).map_or(0, |history| history.waits.len());
            if partners_of(place, blocks).any(|lane| waits(lane) != sets) {
                return Err(Violation::Malformed(place, "it leaves a cross-core flag set"));
            }
        }
        Ok(())
    }

    fn of(&mut self, place: StepId) -> &mut History {
        self.0.entry((place.rank, place.lane)).or_default()
    }
}

fn in_turn(place: StepId, count: u32, earlier: usize) -> Result<(), Violation> {
    match count as usize == earlier + 1 {
        true => Ok(()),
        false => Err(Violation::Malformed(place, "a cross-core flag counts in ones")),
    }
}
