//! A small all-gather, for what ranks must tell each other before they can act.

use crate::{Awaited, Result, Team};

impl Team {
    /// Makes a call that returns every rank's `mine`, in rank order. The fingerprint must settle
    /// its length, and all of them must fit in a bank.
    pub fn gather(&mut self, fingerprint: &str, mine: &[u8]) -> Result<Vec<u8>> {
        let (me, peers): (_, Vec<_>) = (self.rank(), self.fabric.peers().collect());
        let mut all = vec![0; self.size() * mine.len()];
        self.call(fingerprint, |call| {
            for &rank in peers.iter().chain([&me]) {
                // SAFETY: this part of each bank is ours, and is read after our signal (rule 2).
                unsafe { call.put(rank, me * mine.len(), mine) };
            }
            peers.iter().for_each(|&rank| call.signal(rank, 0, 1));
            peers.iter().try_for_each(|&rank| call.wait(Awaited { rank, signal: 0, count: 1 }))?;
            // SAFETY: every writer has signalled. If one is making another call, this one fails,
            // and the bytes are thrown away (rule 5).
            unsafe { call.get(me, 0, &mut all) };
            Ok(())
        })?;
        Ok(all)
    }
}
