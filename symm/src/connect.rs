//! The rendezvous. Every rank publishes a card, rank 0 hands out the heap, and every rank
//! publishes its outcome. All ranks read all of both, so all reach the same verdict.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::handoff::{self, Port};
use crate::heap::{Heaps, Layout};
use crate::{Error, MAX_RANKS, Patience, Result, Store, Team};

const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// A rank's place in a team.
pub struct Config {
    /// This rank.
    pub rank: usize,
    /// How many ranks there are.
    pub size: usize,
    /// What this rank brings, or why it cannot take part, which every rank then reports.
    pub offer: std::result::Result<Offer, String>,
    /// How long to wait for peers.
    pub patience: Patience,
}

/// What a rank brings to a team.
#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    /// The size of all its banks together, which must be the same on all ranks.
    pub workspace_bytes: usize,
    /// Ranks with the same value can share memory.
    pub host: String,
    /// Why this rank wants no shared heap, if it does not.
    pub declined: Option<String>,
}

/// The verdict of a rendezvous, the same on all ranks.
pub enum Connection {
    /// The ranks share a heap.
    Team(Team),
    /// They cannot, for this reason.
    Apart(String),
}

/// Names the boot and the network namespace, which is how far an abstract socket reaches.
pub fn detect_host() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{} {}", boot.trim(), network.display())
}

/// Meets the other ranks through `store`.
pub fn connect(store: &dyn Store, config: Config) -> Result<Connection> {
    let Config { rank, size, offer, patience } = config;
    if size > MAX_RANKS {
        return Ok(Connection::Apart(format!("it has {size} ranks, more than {MAX_RANKS}")));
    }
    let port = Port::bind();
    let card = offer.and_then(|offer| {
        let port = port.as_ref().map_err(|error| format!("cannot open a socket: {error}"))?;
        Ok(Card { version: env!("CARGO_PKG_VERSION").into(), port: port.name.clone(), offer })
    });
    let mut meeting = Meeting { store, rank, size, patience, neighbours: Vec::new() };
    let cards = meeting.exchange_cards(card).inspect_err(|error| meeting.excuse(error))?;
    if let Some(reason) = reason_to_stay_apart(&cards)? {
        return Ok(Connection::Apart(reason));
    }
    let port = port.as_ref().expect("every rank had a card");
    let heaps = meeting.share_heaps(port, &cards).inspect_err(|error| meeting.excuse(error))?;
    Ok(Connection::Team(Team::new(rank, heaps, meeting.patience)))
}

#[derive(Serialize, Deserialize)]
struct Card {
    version: String,
    port: String,
    offer: Offer,
}

/// What a rank publishes in each phase: a value, or why it has none.
type Entry<T> = std::result::Result<T, String>;

fn reason_to_stay_apart(cards: &[Card]) -> Result<Option<String>> {
    let terms = |card: &Card| {
        let workspace_mib = card.offer.workspace_bytes as f64 / f64::from(1 << 20);
        format!("has a workspace of {workspace_mib} MiB (version {})", card.version)
    };
    let first = &cards[0];
    if let Some(rank) = cards.iter().position(|card| terms(card) != terms(first)) {
        return Err(Error::disagreement([(0, terms(first)), (rank, terms(&cards[rank]))]));
    }
    Ok(cards.iter().enumerate().find_map(|(rank, Card { offer, .. })| match &offer.declined {
        Some(reason) => Some(format!("{reason} on rank {rank}")),
        None if offer.host == first.offer.host => None,
        None => Some(format!("ranks 0 and {rank} are on different hosts")),
    }))
}

struct Meeting<'a> {
    store: &'a dyn Store,
    rank: usize,
    size: usize,
    patience: Patience,
    /// The ranks on this host that have shown up, with their ports.
    neighbours: Vec<(usize, String)>,
}

impl Meeting<'_> {
    fn exchange_cards(&mut self, mine: Entry<Card>) -> Result<Vec<Card>> {
        let host = mine.as_ref().map(|card| card.offer.host.clone()).ok();
        self.exchange("card", &mine, |rank, card| {
            (Some(&card.offer.host) == host.as_ref()).then(|| (rank, card.port.clone()))
        })
    }

    fn share_heaps(&mut self, port: &Port, cards: &[Card]) -> Result<Heaps> {
        let heaps = match Layout::new(self.size, cards[0].offer.workspace_bytes) {
            Ok(layout) if self.rank == 0 => self.deal(layout, port, cards)?,
            Ok(layout) => self.accept(layout, port, &cards[0])?,
            Err(error) => Err(error),
        };
        let outcome = match &heaps {
            Ok(_) => Ok(()),
            Err(error) => Err(format!("cannot set up its shared memory: {error}")),
        };
        self.exchange("outcome", &outcome, |_, ()| None)?;
        Ok(heaps.expect("every rank's outcome was good"))
    }

    /// Rank 0's part. The outer error ends the meeting, and the inner one is this rank's outcome.
    fn deal(&self, layout: Layout, port: &Port, cards: &[Card]) -> Result<io::Result<Heaps>> {
        let file: OwnedFd = match layout.create_file() {
            Ok(file) => file,
            Err(error) => return Ok(Err(error)),
        };
        for (rank, card) in cards.iter().enumerate().skip(1) {
            let sent =
                self.poll(|| Ok(port.send(&card.port, file.as_fd()).transpose().ok_or(rank)));
            if let Err(error) = sent? {
                return Ok(Err(error));
            }
        }
        Ok(Heaps::open(file, layout, self.rank))
    }

    /// The other ranks' part, with errors as in `deal`.
    fn accept(&self, layout: Layout, port: &Port, leader: &Card) -> Result<io::Result<Heaps>> {
        let file = self.poll(|| {
            let failed = matches!(self.read::<()>("outcome", 0)?, Some(Err(_)));
            let failure = failed.then(|| Err(io::Error::other("rank 0 has none to share")));
            Ok(port.receive(&leader.port).transpose().or(failure).ok_or(0))
        })?;
        Ok(file.and_then(|file| Heaps::open(file, layout, self.rank)))
    }

    /// Publishes `mine` and returns everybody's, or the lowest rank's failure.
    fn exchange<T: Serialize + DeserializeOwned>(
        &mut self,
        phase: &str,
        mine: &Entry<T>,
        neighbour: impl Fn(usize, &T) -> Option<(usize, String)>,
    ) -> Result<Vec<T>> {
        self.write(phase, mine)?;
        let mut entries: Vec<Option<Entry<T>>> = (0..self.size).map(|_| None).collect();
        while let Some(first_missing) = entries.iter().position(Option::is_none) {
            let (rank, entry) = self.poll(|| {
                for rank in (first_missing..self.size).filter(|&rank| entries[rank].is_none()) {
                    if let Some(entry) = self.read(phase, rank)? {
                        return Ok(Ok((rank, entry)));
                    }
                }
                Ok(Err(first_missing))
            })?;
            self.neighbours.extend(entry.as_ref().ok().and_then(|value| neighbour(rank, value)));
            entries[rank] = Some(entry);
        }
        let checked =
            |(rank, entry): (_, Entry<T>)| entry.map_err(|reason| Error::Setup { rank, reason });
        entries.into_iter().flatten().enumerate().map(checked).collect()
    }

    /// Repeats `attempt`, which gives a value or the rank that it is waiting for.
    fn poll<T>(
        &self,
        mut attempt: impl FnMut() -> Result<std::result::Result<T, usize>>,
    ) -> Result<T> {
        let start = Instant::now();
        loop {
            // Look before the attempt: a rank that has seen the whole meeting may leave.
            let gone = self.neighbours.iter().find(|(_, port)| handoff::is_closed(port));
            let awaited = match attempt()? {
                Ok(value) => return Ok(value),
                Err(rank) => rank,
            };
            if let Some(&(rank, _)) = gone {
                return Err(match self.read::<()>("excuse", rank)? {
                    Some(Err(reason)) => Error::GaveUp { rank, reason },
                    _ => Error::Died { rank },
                });
            }
            if (self.patience.interrupted)() {
                return Err(Error::Interrupted);
            }
            let after = self.patience.timeout;
            if start.elapsed() > after {
                let what = "to connect, which it does in its first call on the group".into();
                return Err(Error::Timeout { after, rank: awaited, what });
            }
            std::thread::sleep((start.elapsed() / 4).min(LONGEST_PAUSE));
        }
    }

    /// Says why this rank is leaving early, so that the others do not take it for dead.
    fn excuse(&self, error: &Error) {
        // If the store is what failed, the others will find that out for themselves.
        let _ = self.write::<()>("excuse", &Err(error.to_string()));
    }

    fn write<T: Serialize>(&self, phase: &str, entry: &Entry<T>) -> Result<()> {
        let bytes = serde_json::to_vec(entry).expect("entries are plain data");
        self.store.set(&format!("{phase}/{}", self.rank), &bytes)
    }

    fn read<T: DeserializeOwned>(&self, phase: &str, rank: usize) -> Result<Option<Entry<T>>> {
        let unreadable = |error| Err(format!("its {phase} is from another version ({error})"));
        let bytes = self.store.get(&format!("{phase}/{rank}"))?;
        Ok(bytes.map(|bytes| serde_json::from_slice(&bytes).unwrap_or_else(unreadable)))
    }
}
