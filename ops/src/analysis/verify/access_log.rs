//! Who last wrote each byte of a buffer, and who has read it since.

use std::collections::BTreeMap;

use super::Violation;
use super::clock::{Clock, Timestamp};
use crate::ir::Span;

/// Runs of bytes that have one history, by their start. Together they cover every byte.
#[derive(Clone)]
pub struct AccessLog(BTreeMap<usize, Entry>);

#[derive(Clone)]
struct Entry {
    end: usize,
    write: Option<Timestamp>,
    /// The latest read by each lane.
    reads: Vec<Timestamp>,
}

impl Default for AccessLog {
    fn default() -> Self {
        Self([(0, Entry { end: usize::MAX, write: None, reads: Vec::new() })].into())
    }
}

impl AccessLog {
    /// A read of bytes that this call must have written.
    pub fn read(&mut self, bytes: Span, now: Timestamp, clock: &Clock) -> Result<(), Violation> {
        let mut is_written = true;
        for entry in self.isolate(bytes) {
            entry.add_read(now, clock)?;
            is_written &= entry.write.is_some_and(|write| write.place.call == now.place.call);
        }
        if is_written { Ok(()) } else { Err(Violation::Uninitialised(now.place)) }
    }

    /// A read of bytes that must still be the caller's.
    pub fn read_input(
        &mut self,
        bytes: Span,
        now: Timestamp,
        clock: &Clock,
    ) -> Result<(), Violation> {
        self.isolate(bytes).try_for_each(|entry| {
            entry.add_read(now, clock)?;
            entry.write.map_or(Ok(()), |write| Err(Violation::Overwritten(now.place, write.place)))
        })
    }

    pub fn write(&mut self, bytes: Span, now: Timestamp, clock: &Clock) -> Result<(), Violation> {
        let mut earlier =
            self.isolate(bytes).flat_map(|entry| entry.reads.iter().chain(&entry.write));
        if let Some(unordered) = earlier.find(|&&earlier| !clock.follows(earlier, now)) {
            return Err(Violation::Race(now.place, unordered.place));
        }
        drop(earlier);
        if bytes.len > 0 {
            self.0.extract_if(bytes.iter(), |_, _| true).for_each(drop);
            self.0.insert(
                bytes.start,
                Entry { end: bytes.end(), write: Some(now), reads: Vec::new() },
            );
        }
        Ok(())
    }

    /// A write to bytes that must not have been written before.
    pub fn produce(&mut self, bytes: Span, now: Timestamp, clock: &Clock) -> Result<(), Violation> {
        let earlier = self.isolate(bytes).find_map(|entry| entry.write);
        match earlier {
            Some(earlier) => Err(Violation::ProducedTwice(now.place, earlier.place)),
            None => self.write(bytes, now, clock),
        }
    }

    pub fn written_bytes(&self) -> usize {
        let written = self.0.iter().filter(|(_, entry)| entry.write.is_some());
        written.map(|(start, entry)| entry.end - start).sum()
    }

    /// The entries within `bytes`, after splitting those that cross its ends.
    fn isolate(&mut self, bytes: Span) -> impl Iterator<Item = &mut Entry> {
        for edge in [bytes.start, bytes.end()] {
            if let Some((_, entry)) = self.0.range_mut(..edge).next_back()
                && entry.end > edge
            {
                let tail = entry.clone();
                entry.end = edge;
                self.0.insert(edge, tail);
            }
        }
        self.0.range_mut(bytes.iter()).map(|(_, entry)| entry)
    }
}

impl Entry {
    fn add_read(&mut self, now: Timestamp, clock: &Clock) -> Result<(), Violation> {
        if let Some(write) = self.write.filter(|&write| !clock.follows(write, now)) {
            return Err(Violation::Race(now.place, write.place));
        }
        self.reads.retain(|read| read.lane_id != now.lane_id);
        self.reads.push(now);
        Ok(())
    }
}
