//! The first round of every rendezvous, whichever executor follows it.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use shmem_symm::{Error, MAX_RANKS, Rendezvous, Result};

use super::interface::Fallback;
use crate::settings::{Backend, Settings};

/// Names the framework's own part of the product, which makes the fall-back's and the gradients' calls.
pub static FRAMEWORK_SOURCE: OnceLock<u32> = OnceLock::new();

#[derive(Serialize, Deserialize)]
struct Proposal {
    /// What must be the same on all ranks, as text that follows the rank's name.
    terms: String,
    backend: Backend,
}

/// Checks that all `ranks` run the same code with compatible settings, on the same kind of
/// `device`. Returns this rank's settings, or why the group has no use for an executor of plans.
pub fn agree(
    rendezvous: &Rendezvous<'_>,
    ranks: usize,
    settings: std::result::Result<Settings, String>,
    device: &str,
) -> Result<std::result::Result<Settings, Fallback>> {
    if ranks > MAX_RANKS {
        return Ok(Err(format!("it has {ranks} ranks, more than {MAX_RANKS}").into()));
    }
    let proposal = settings.clone().map(
        |Settings { workspace_bytes, backend, batch_invariant, .. }| Proposal {
            terms: format!(
                "asked for a workspace of {} MiB for {device} tensors{}{} (version {}, source {}-{:08x})",
                workspace_bytes >> 20,
                if backend == Backend::Twin { " with SHMEM_OPS_BACKEND=twin" } else { "" },
                if batch_invariant { " with SHMEM_OPS_BATCH_INVARIANT=1" } else { "" },
                env!("CARGO_PKG_VERSION"),
                env!("SOURCE_HASH"),
                FRAMEWORK_SOURCE.get().unwrap_or(&0),
            ),
            backend,
        },
    );
    let all = rendezvous.gather("settings", proposal)?;
    if all.iter().any(|proposal| proposal.terms != all[0].terms) {
        return Err(Error::disagreement(
            all.into_iter().map(|proposal| proposal.terms).enumerate(),
        ));
    }
    for (backend, name) in [(Backend::Serial, "serial"), (Backend::Pipelined, "pipelined")] {
        if let Some(rank) = all.iter().position(|proposal| proposal.backend == backend) {
            let reason = format!("SHMEM_OPS_BACKEND is {name} on rank {rank}");
            return Ok(Err(Fallback { is_serial: backend == Backend::Serial, ..reason.into() }));
        }
    }
    Ok(Ok(settings.expect("every rank made a proposal")))
}
