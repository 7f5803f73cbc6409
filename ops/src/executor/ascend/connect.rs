//! The rendezvous. Every rank reads every rank's card and outcome, so all reach the same verdict.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shmem_ascend::{Library, sys};
use shmem_symm::{BANKS, Error, Rendezvous, Result};

use super::Group;
use crate::analysis::model::Target;
use crate::trace::Trace;
use crate::{Backend, Hosts, Profile, Settings};

/// SHMEM's other instances reach only their own server.
const ROCE_INSTANCE: u8 = 0;

/// SHMEM's instances that this process has taken, or is about to.
static INSTANCES: Mutex<BTreeSet<u8>> = Mutex::new(BTreeSet::new());

/// A rank's place in a group of NPUs.
pub struct Config {
    /// This rank.
    pub rank: usize,
    /// This rank's settings, or what is wrong with them, which every rank then reports.
    pub settings: std::result::Result<Settings, String>,
    /// The device library, or why there is none.
    pub library: std::result::Result<Library, String>,
    /// The index of this rank's device.
    pub device: i32,
    /// The longest wait for a peer.
    pub timeout: Duration,
}

#[derive(Serialize, Deserialize)]
struct Card {
    /// What must be the same on all ranks, as text.
    terms: String,
    host: String,
    taken_instances: BTreeSet<u8>,
    /// Or why the rank cannot run fused.
    chip: std::result::Result<Chip, String>,
}

#[derive(Serialize, Deserialize)]
struct Chip {
    name: String,
    blocks: usize,
    pod: Option<u32>,
    /// Only rank 0 makes one.
    unique_id: Vec<u8>,
}

/// Meets the other ranks. The inner error is why the group must run serially.
pub fn connect(
    meeting: &Rendezvous<'_>,
    config: Config,
) -> Result<std::result::Result<Group, String>> {
    let Config { rank, settings, library, device, timeout } = config;
    let card = settings.clone().map(|settings| Card {
        terms: format!(
            "has a workspace of {} MiB (version {})",
            settings.workspace_bytes >> 20,
            env!("CARGO_PKG_VERSION")
        ),
        taken_instances: instances().clone(),
        chip: match settings.backend {
            Backend::Serial => Err("SHMEM_OPS_BACKEND is serial".into()),
            _ => library.clone().and_then(|library| inspect(library, device, rank)),
        },
        host: settings.host,
    });
    let cards = meeting.gather("card", card)?;
    if cards.iter().any(|card| card.terms != cards[0].terms) {
        return Err(Error::disagreement(cards.into_iter().map(|card| card.terms).enumerate()));
    }
    let settings = settings.expect("every rank had a card");
    let (target, instance) = match agree(&cards, settings.workspace_bytes / BANKS) {
        Ok(terms) => terms,
        Err(reason) => return Ok(Err(reason)),
    };

    let profile = &target.profile;
    let unique_id = &cards[0].chip.as_ref().expect("every rank had a chip").unique_id;
    let distant_ranks = (0..cards.len()).filter(|&peer| !profile.hosts.together(rank, peer));
    let wishes = sys::AscendConfig {
        id: sys::AscendUniqueId { bytes: unique_id[..].try_into().expect("rank 0 made one") },
        device,
        rank: rank as u32,
        ranks: cards.len() as u32,
        blocks: profile.cube_lanes as u32,
        instance: instance.into(),
        distant_ranks: distant_ranks.map(|peer| 1 << peer).sum(),
        bank_bytes: (profile.bank_bytes + profile.scratch_bytes()) as u64,
        timeout_s: timeout.as_secs().saturating_add(1),
    };
    let mut link = match instances().insert(instance) {
        true => library,
        false => Err("another thread is connecting a group too".into()),
    }
    .and_then(|library| library.connect(&wishes));
    // Until all ranks are known to have connected, nobody may wait for the others to leave.
    link.iter_mut().for_each(|link| link.is_abandoned = true);
    match meeting.gather("outcome", link.as_ref().map(|_| ()).map_err(Clone::clone)) {
        Err(error @ Error::Setup { .. }) => return Ok(Err(error.to_string())),
        outcomes => outcomes?,
    };
    let mut link = link.expect("every rank's outcome was good");
    link.is_abandoned = false;
    let waits = link.is_synchronous();
    let mut group = Group::new(link, instance, rank, target, timeout, waits);
    group.trace = Trace::open(&settings, rank, cards.len());
    Ok(Ok(group))
}

pub(super) fn instances() -> MutexGuard<'static, BTreeSet<u8>> {
    INSTANCES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn inspect(library: Library, device: i32, rank: usize) -> std::result::Result<Chip, String> {
    let (name, blocks, pod) = library.describe(device)?;
    let unique_id = if rank == 0 { library.unique_id()?.bytes.to_vec() } else { Vec::new() };
    Ok(Chip { name, blocks, pod, unique_id })
}

/// The group's target and SHMEM instance, or why it can have none.
fn agree(cards: &[Card], bank_bytes: usize) -> std::result::Result<(Target, u8), String> {
    let ranks = cards.len();
    let chip = |(rank, card): (usize, &Card)| {
        let chip = card.chip.as_ref().map_err(|reason| format!("{reason} on rank {rank}"))?;
        let is_a3 = chip.name.starts_with("Ascend910_93");
        match (is_a3 || chip.name.starts_with("Ascend910B")) && chip.blocks >= 2 {
            true => Ok((is_a3, chip.blocks, chip.pod)),
            false => Err(format!(
                "rank {rank} has an {} with {} blocks, which is not an Atlas A2 or A3",
                chip.name, chip.blocks
            )),
        }
    };
    let chips = cards.iter().enumerate().map(chip).collect::<std::result::Result<Vec<_>, _>>()?;
    let blocks = chips.iter().map(|&(_, blocks, _)| blocks).min().expect("there is a rank");
    let is_a3 = chips.iter().all(|&(is_a3, ..)| is_a3);
    if ranks > sys::ASCEND_MAX_RANKS as usize {
        return Err(format!(
            "it has {ranks} ranks, but at most {} run fused",
            sys::ASCEND_MAX_RANKS
        ));
    }
    // A super pod's switch makes one server of all its A3s.
    let servers =
        cards.iter().zip(&chips).map(|(card, chip)| chip.2.filter(|_| is_a3).ok_or(&card.host));
    let hosts = Hosts::new(servers);
    let most = (0..ranks).map(|rank| hosts.beside(rank, ranks).count()).max().unwrap_or(0);
    if !is_a3 && most > Profile::A2_MAX_RANKS {
        return Err(format!(
            "it has {most} ranks on one server, but at most {} A2s are linked",
            Profile::A2_MAX_RANKS
        ));
    }
    let is_free = |instance: &u8| cards.iter().all(|card| !card.taken_instances.contains(instance));
    let instance = match hosts.are_several() {
        true => Some(ROCE_INSTANCE)
            .filter(is_free)
            .ok_or("it spans servers, and another group that does has SHMEM's only RoCE engine")?,
        // From the top, as other libraries count up.
        false => (1..u8::MAX).rfind(is_free).ok_or("SHMEM has no instance left")?,
    };
    let mut target = if is_a3 { Target::a3 } else { Target::a2 }(ranks, bank_bytes, blocks);
    target.profile.hosts = hosts;
    Ok((target, instance))
}
