//! Who last wrote each byte of a buffer, and who has read it since.

use std::collections::BTreeMap;

use super::Violation;
use super::clock::{Clock, Timestamp};
use crate::Span;

/// Disjoint runs of written bytes, by their start.
#[derive(Clone, Default)]
pub struct AccessLog(BTreeMap<usize, Entry>);

#[derive(Clone)]
struct Entry {
    end: usize,
    write: Timestamp,
    /// The latest read by each lane.
    reads: Vec<Timestamp>,
}

impl AccessLog {
    pub fn read(&mut self, bytes: Span, now: Timestamp, clock: &Clock) -> Result<(), Violation> {
        let mut fresh_bytes = 0;
        for (&start, entry) in self.isolate(bytes) {
            if !clock.follows(entry.write, now) {
                return Err(Violation::Race(now.place, entry.write.place));
            }
            entry.reads.retain(|read| read.lane_id != now.lane_id);
            entry.reads.push(now);
            if entry.write.place.call == now.place.call {
                fresh_bytes += entry.end - start;
            }
        }
        if fresh_bytes == bytes.len { Ok(()) } else { Err(Violation::Uninitialised(now.place)) }
    }

    pub fn write(&mut self, bytes: Span, now: Timestamp, clock: &Clock) -> Result<(), Violation> {
        self.overwrite(bytes, now, |entry| {
            let mut earlier = entry.reads.iter().chain([&entry.write]);
            let rival = earlier.find(|&&earlier| !clock.follows(earlier, now))?;
            Some(Violation::Race(now.place, rival.place))
        })
    }

    /// A write to bytes that must not have been written before.
    pub fn produce(&mut self, bytes: Span, now: Timestamp) -> Result<(), Violation> {
        self.overwrite(bytes, now, |entry| {
            Some(Violation::ProducedTwice(now.place, entry.write.place))
        })
    }

    pub fn written_bytes(&self) -> usize {
        self.0.iter().map(|(start, entry)| entry.end - start).sum()
    }

    fn overwrite(
        &mut self,
        bytes: Span,
        now: Timestamp,
        objection: impl Fn(&Entry) -> Option<Violation>,
    ) -> Result<(), Violation> {
        let starts: Vec<_> = self.isolate(bytes).map(|(&start, _)| start).collect();
        if let Some(flaw) = starts.iter().find_map(|start| objection(&self.0.remove(start)?)) {
            return Err(flaw);
        }
        if bytes.len > 0 {
            self.0.insert(bytes.start, Entry { end: bytes.end(), write: now, reads: Vec::new() });
        }
        Ok(())
    }

    /// The entries within `bytes`, after splitting those that cross its ends.
    fn isolate(&mut self, bytes: Span) -> impl Iterator<Item = (&usize, &mut Entry)> {
        for edge in [bytes.start, bytes.end()] {
            if let Some((_, entry)) = self.0.range_mut(..edge).next_back()
                && entry.end > edge
            {
                let tail = entry.clone();
                entry.end = edge;
                self.0.insert(edge, tail);
            }
        }
        self.0.range_mut(bytes.iter())
    }
}
