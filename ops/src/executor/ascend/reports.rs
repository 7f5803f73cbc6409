//! Turns the kernel's reports into errors, and holds each until a call can raise it.

use shmem_ascend::sys;
use shmem_symm::{Error, Result};

use super::{Group, digest};

impl Group {
    /// Fails if any call has that nobody has been told of.
    pub(super) fn status(&mut self, wait: bool, latest_fingerprint: &str) -> Result<()> {
        self.look(wait, latest_fingerprint)?;
        self.untold.take().map_or(Ok(()), Err)
    }

    /// Waits for the latest launch, and fails only if that did. The ranks go on together from it,
    /// so old news, which the peers may have had already, must not stop this one.
    pub(super) fn confirm(&mut self, fingerprint: &str) -> Result<()> {
        match self.look(true, fingerprint)? {
            true => self.untold.take().map_or(Ok(()), Err),
            false => Ok(()),
        }
    }

    /// Notes the device's latest failure, and says whether a call with this fingerprint had it.
    fn look(&mut self, wait: bool, latest_fingerprint: &str) -> Result<bool> {
        let report = self.link.status(wait).map_err(|reason| self.give_up(Error::Local(reason)))?;
        let Some(report) = report else { return Ok(false) };
        let (cause, call) = (self.explain(report, latest_fingerprint), report.call);
        // Each lane keeps only its latest report.
        let earlier = if self.waits { "" } else { ", and calls queued before it may have none" };
        let error = Error::Local(format!(
            "the group's NPU call {call} has no valid result{earlier}: {cause}"
        ));
        if !cause.is_recoverable() {
            return Err(self.give_up(error));
        }
        self.untold = Some(error);
        Ok(report.fingerprint == digest(latest_fingerprint))
    }

    fn explain(&self, report: sys::AscendReport, latest_fingerprint: &str) -> Error {
        let sys::AscendReport { lane, step, index, count, .. } = report;
        let (rank, after) = (report.rank as usize, self.timeout);
        let late = |what| Error::Timeout {
            after,
            rank,
            what: format!("{what} (lane {lane}, step {step})"),
        };
        let reason = "its own error says why".to_owned();
        match report.cause {
            sys::ASCEND_CAUSE_PEER_ABSENT => late("to start the call".into()),
            sys::ASCEND_CAUSE_SIGNAL_LATE => late(format!("to raise signal {index} to {count}")),
            sys::ASCEND_CAUSE_LANE_LATE => late(format!("to raise lane {index} to {count}")),
            sys::ASCEND_CAUSE_PEER_REFUSED => Error::Refused { rank, reason },
            sys::ASCEND_CAUSE_PEER_DISAGREES => {
                let is_latest = report.fingerprint == digest(latest_fingerprint);
                let mine = if is_latest { latest_fingerprint } else { "one thing" };
                Error::disagreement([
                    (self.rank, format!("called {mine}")),
                    (rank, "called something else".into()),
                ])
            }
            _ => Error::GaveUp { rank, reason },
        }
    }
}
