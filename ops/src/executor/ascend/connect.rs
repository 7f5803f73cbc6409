//! Connects NPUs. Every rank reads every rank's chip and outcome, so all reach the same verdict.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shmem_ascend::{Library, sys};
use shmem_symm::{BANKS, Error, Rendezvous, Result};

use super::reports::OP_TIMEOUT_REMEDY;
use super::{AscendExecutor, PROGRAM_CACHE_BYTES};
use crate::analysis::model::{Target, Tuner};
use crate::executor::Fallback;
use crate::executor::cache::PlanCache;
use crate::ir::{Hosts, Profile};
use crate::settings::Settings;
use crate::trace::Trace;

/// SHMEM's other instances have neither RoCE nor SDMA.
const FULL_INSTANCE: u8 = 0;

/// SHMEM's instances that this process has taken, or is about to.
static INSTANCES: Mutex<BTreeSet<u8>> = Mutex::new(BTreeSet::new());

#[derive(Serialize, Deserialize)]
struct DeviceInfo {
    host: String,
    wants_sdma: bool,
    taken_instances: BTreeSet<u8>,
    /// Or why the rank cannot run fused.
    chip: std::result::Result<Chip, String>,
}

#[derive(Serialize, Deserialize)]
struct Chip {
    name: String,
    blocks: usize,
    pod: Option<u32>,
    card: usize,
    /// Only rank 0 makes one.
    unique_id: Vec<u8>,
}

impl AscendExecutor {
    /// Connects ranks that have [agreed](crate::executor::agree). This one is `rank`, on the device with
    /// that index, and `library` is the device library or why there is none.
    pub fn connect(
        rendezvous: &Rendezvous<'_>,
        settings: Settings,
        library: std::result::Result<Library, String>,
        rank: usize,
        device: i32,
        timeout: Duration,
    ) -> Result<std::result::Result<Self, Fallback>> {
        let info = DeviceInfo {
            host: settings.host,
            wants_sdma: settings.npu_sdma,
            taken_instances: instances().clone(),
            chip: library.clone().and_then(|library| inspect(library, device, rank)),
        };
        let peers = rendezvous.gather("device", Ok(info))?;
        let (mut target, instance) = match choose_target(&peers, settings.workspace_bytes / BANKS) {
            Ok(terms) => terms,
            Err(reason) => return Ok(Err(reason.into())),
        };

        target.profile.batch_invariant = settings.batch_invariant;
        let uses_sdma = instance == FULL_INSTANCE && peers.iter().all(|peer| peer.wants_sdma);
        if uses_sdma {
            // The engine takes only contiguous bytes.
            target.profile.row_align_bytes = 1;
        }
        let profile = &target.profile;
        let unique_id = &peers[0].chip.as_ref().expect("every rank had a chip").unique_id;
        let distant_ranks = (0..peers.len()).filter(|&peer| !profile.hosts.together(rank, peer));
        let config = sys::AscendConfig {
            id: sys::AscendUniqueId { bytes: unique_id[..].try_into().expect("rank 0 made one") },
            device,
            rank: rank as u32,
            ranks: peers.len() as u32,
            blocks: profile.cube_lanes as u32,
            instance: instance.into(),
            distant_ranks: distant_ranks.map(|peer| 1 << peer).sum(),
            bank_bytes: (profile.bank_bytes + profile.scratch_bytes()) as u64,
            uses_sdma: uses_sdma.into(),
        };
        let mut context = match instances().insert(instance) {
            true => library,
            false => Err("another thread is connecting a group too".into()),
        }
        .and_then(|library| library.connect(&config));
        // Until all ranks are known to have connected, nobody may wait for the others to leave.
        context.iter_mut().for_each(|context| context.is_abandoned = true);
        match rendezvous.gather("outcome", context.as_ref().map(|_| ()).map_err(Clone::clone)) {
            Err(error @ Error::Setup { .. }) => return Ok(Err(error.to_string().into())),
            outcomes => outcomes?,
        };
        let mut context = context.expect("every rank's outcome was good");
        context.is_abandoned = false;
        let mut executor = Self {
            timeout,
            warnings: Vec::new(),
            context,
            instance,
            rank,
            profile: target.profile.clone(),
            tuner: Tuner::new(target),
            trace: Trace::open(settings.trace.as_deref(), rank, peers.len()),
            programs: PROGRAM_CACHE_BYTES.map(PlanCache::new),
            segments: Vec::new(),
            unreported: None,
            failure: None,
        };
        let allowed_us = executor.context.library().allow_waits(device, executor.timeout_us());
        let allowed = Duration::from_micros(
            allowed_us.map_err(|reason| executor.fail(Error::Local(reason)))?,
        );
        if allowed < timeout {
            executor.warnings.push(format!(
                "calls wait for a peer for at most {} s, and not for the group's timeout, {OP_TIMEOUT_REMEDY}",
                allowed.as_secs()
            ));
        }
        if settings.npu_sdma && !uses_sdma {
            let why = "not every rank asks for it, or another group has SHMEM's only SDMA engine";
            executor
                .warnings
                .push(format!("puts use MTE though SHMEM_OPS_NPU_ENGINE is sdma: {why}"));
        }
        Ok(Ok(executor))
    }
}

pub(super) fn instances() -> MutexGuard<'static, BTreeSet<u8>> {
    INSTANCES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An instance for use within a server. They are taken from the top, as other libraries count up.
pub(super) fn free_instance(is_free: impl Fn(u8) -> bool) -> std::result::Result<u8, String> {
    (1..u8::MAX).rfind(|&instance| is_free(instance)).ok_or("SHMEM has no instance left".into())
}

fn inspect(library: Library, device: i32, rank: usize) -> std::result::Result<Chip, String> {
    let (name, found) = library.describe(device)?;
    let pod = Some(found.pod).filter(|&pod| pod != sys::ASCEND_NO_POD);
    let unique_id = if rank == 0 { library.unique_id()?.bytes.to_vec() } else { Vec::new() };
    Ok(Chip { name, blocks: found.blocks as usize, pod, card: found.card as usize, unique_id })
}

/// The group's target and SHMEM instance, or why it can have none.
fn choose_target(
    peers: &[DeviceInfo],
    bank_bytes: usize,
) -> std::result::Result<(Target, u8), String> {
    let ranks = peers.len();
    let chip = |rank: usize| {
        let chip =
            peers[rank].chip.as_ref().map_err(|reason| format!("{reason} on rank {rank}"))?;
        let is_a3 = chip.name.starts_with("Ascend910_93");
        match (is_a3 || chip.name.starts_with("Ascend910B")) && chip.blocks >= 2 {
            true => Ok((is_a3, chip)),
            false => Err(format!(
                "rank {rank} has an {} with {} blocks, which is not an Atlas A2 or A3",
                chip.name, chip.blocks
            )),
        }
    };
    let chips = (0..ranks).map(chip).collect::<std::result::Result<Vec<_>, _>>()?;
    let blocks = chips.iter().map(|(_, chip)| chip.blocks).min().expect("there is a rank");
    let is_a3 = chips.iter().all(|&(is_a3, ..)| is_a3);
    if ranks > sys::ASCEND_MAX_RANKS as usize {
        return Err(format!(
            "it has {ranks} ranks, but at most {} run fused",
            sys::ASCEND_MAX_RANKS
        ));
    }
    // A super pod's switch makes one server of all its A3s. A2s are linked only in sets of cards.
    let servers = peers.iter().zip(&chips).map(|(peer, (_, chip))| {
        let set = if is_a3 { 0 } else { chip.card / Profile::A2_MAX_RANKS };
        chip.pod.filter(|_| is_a3).ok_or((&peer.host, set))
    });
    let hosts = Hosts::new(servers);
    let most = (0..ranks).map(|rank| hosts.beside(rank, ranks).count()).max().unwrap_or(0);
    if !is_a3 && most > Profile::A2_MAX_RANKS {
        return Err(format!(
            "it has {most} ranks on one server, but at most {} A2s are linked",
            Profile::A2_MAX_RANKS
        ));
    }
    let is_free = |instance| peers.iter().all(|peer| !peer.taken_instances.contains(&instance));
    let wants_full = hosts.are_several() || peers.iter().all(|peer| peer.wants_sdma);
    let instance = if wants_full && is_free(FULL_INSTANCE) {
        FULL_INSTANCE
    } else if hosts.are_several() {
        return Err("it spans servers, and another group that does has SHMEM's only RoCE engine, or one that uses SDMA".into());
    } else {
        free_instance(is_free)?
    };
    let mut target = if is_a3 { Target::a3 } else { Target::a2 }(ranks, bank_bytes, blocks);
    target.profile.hosts = hosts;
    Ok((target, instance))
}
