//! Turns the kernel's reports into errors, and holds each until a call can raise it.

use std::time::Duration;

use shmem_ascend::sys;
use shmem_symm::{Error, Result};

use super::{AscendExecutor, digest};

pub(super) const OP_TIMEOUT_REMEDY: &str = "as the NPU's runtime would stop a longer kernel: \
    torch_npu.npu.set_op_timeout_ms lifts that limit";

impl AscendExecutor {
    /// Fails if any call has that nobody has been told of.
    pub(super) fn status(&mut self, wait: bool, latest_fingerprint: &str) -> Result<()> {
        self.poll_report(wait, latest_fingerprint)?;
        self.unreported.take().map_or(Ok(()), Err)
    }

    /// Waits for the latest launch, and fails only if that did. The ranks go on together from it,
    /// so an earlier error, which the peers may have raised already, must not stop this one.
    pub(super) fn confirm(&mut self, fingerprint: &str) -> Result<()> {
        match self.poll_report(true, fingerprint)? {
            true => self.unreported.take().map_or(Ok(()), Err),
            false => Ok(()),
        }
    }

    /// Notes the device's latest failure, and says whether a call with this fingerprint had it.
    fn poll_report(&mut self, wait: bool, latest_fingerprint: &str) -> Result<bool> {
        let status = self.context.status(wait).map_err(|reason| self.fail(Error::Local(reason)))?;
        if let sys::AscendWaitReport { number: 1.., seen, value, waited_us } = status.wait {
            let after = Duration::from_micros(waited_us);
            self.unreported = Some(Error::Local(format!(
                "a wait_until for {value} timed out after {after:?}, when the signal was {seen}"
            )));
        }
        let report = status.call;
        if report.cause == sys::ASCEND_CAUSE_NONE {
            return Ok(false);
        }
        let (cause, call) = (self.explain(report, latest_fingerprint), report.call);
        // Each lane keeps only its latest report.
        let earlier = if self.context.is_synchronous() {
            ""
        } else {
            ", and calls queued before it may have none"
        };
        let error = Error::Local(format!(
            "the group's NPU call {call} has no valid result{earlier}: {cause}"
        ));
        if !cause.is_recoverable() {
            return Err(self.fail(error));
        }
        self.unreported = Some(error);
        Ok(report.fingerprint == digest(latest_fingerprint))
    }

    fn explain(&self, report: sys::AscendReport, latest_fingerprint: &str) -> Error {
        let sys::AscendReport { lane, step, index, count, .. } = report;
        let rank = report.rank as usize;
        let (after, remedy) = match report.cut_short_after_ms {
            0 => (self.timeout, String::new()),
            cut_ms => (Duration::from_millis(cut_ms.into()), format!(", {OP_TIMEOUT_REMEDY}")),
        };
        let late = |what| Error::Timeout {
            after,
            rank,
            what: format!("{what} (lane {lane}, step {step}){remedy}"),
        };
        let reason = "its own error says why".to_owned();
        let refused = |reason| Error::Refused { rank, reason };
        let choice = format!("token {index} of its expert_ids names expert {}", count as i32);
        match report.cause {
            sys::ASCEND_CAUSE_NO_SUCH_EXPERT => refused(format!("{choice}, which does not exist")),
            sys::ASCEND_CAUSE_EXPERT_TWICE => refused(format!("{choice} twice")),
            sys::ASCEND_CAUSE_TOO_FEW_ROWS => {
                refused(format!("it has {index} rows, but {count} tokens chose its experts"))
            }
            sys::ASCEND_CAUSE_PEER_ABSENT => late("to start the call".into()),
            sys::ASCEND_CAUSE_SIGNAL_LATE => late(format!("to raise signal {index} to {count}")),
            sys::ASCEND_CAUSE_LANE_LATE => late(format!("to raise lane {index} to {count}")),
            sys::ASCEND_CAUSE_SDMA_LATE => Error::Local(format!(
                "an SDMA put to rank {rank} did not arrive (lane {lane}, step {step})"
            )),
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
