//! What must happen exactly once in a peer's memory (rule 12).
//!
//! After a fault, nobody can tell whether an addition on the wire was made. So the peer makes it,
//! on reading a numbered message, and answers with another. Each pair has one op out at a time.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::mailbox::{Mailbox, Post, Slot};
use super::ucx::Region;
use super::{RemoteOp, Reply, Stream};
use crate::memory::mapping::Mapping;

#[derive(Default)]
pub struct RemoteOps {
    peers: HashMap<usize, Peer>,
    segments: HashMap<u64, Exported>,
}

#[derive(Default)]
struct Peer {
    /// Ours that it has yet to answer.
    waiting: VecDeque<(RemoteOp, Reply)>,
    /// How many of ours have been posted and answered, and how many of its own we have run.
    posted: u64,
    answered: u64,
    served: u64,
}

/// A segment that stays mapped while any rank may reach for it.
struct Exported {
    _region: Region,
    mapping: Arc<Mapping>,
    /// A bit for each of those ranks.
    holders: u64,
}

impl RemoteOps {
    pub fn export(&mut self, segment: u64, region: Region, mapping: Arc<Mapping>, holders: u64) {
        self.segments.insert(segment, Exported { _region: region, mapping, holders });
    }

    /// Notes that the ranks with a bit in `ranks` are done with the segment.
    pub fn release(&mut self, segment: u64, ranks: u64) {
        self.segments.retain(|&id, export| {
            export.holders &= if id == segment { !ranks } else { !0 };
            export.holders != 0
        });
    }

    pub fn add(&mut self, rank: usize, op: RemoteOp, reply: Reply) {
        self.peers.entry(rank).or_default().waiting.push_back((op, reply));
    }

    /// Runs `rank`'s new op and takes in its answer to ours, if either is there.
    pub fn exchange(&mut self, [me, rank]: [usize; 2], mailbox: &Mailbox) -> Vec<Post> {
        let (mut posts, served) = (Vec::new(), self.peers.entry(rank).or_default().served);
        let answer = mailbox.read(rank, Slot::RemoteOp, served).map(|(number, text)| {
            let old = serde_json::from_slice(&text).ok().and_then(|new| self.run([me, rank], new));
            (number, old.map_or(Vec::new(), |old| old.to_le_bytes().into()))
        });
        let peer = self.peers.entry(rank).or_default();
        if let Some((number, text)) = answer {
            peer.served = number;
            posts.push(Post { rank, slot: Slot::Answer, stream: Stream::Urgent, number, text });
        }
        if let Some((number, text)) = mailbox.read(rank, Slot::Answer, peer.answered) {
            peer.answered = number;
            let _ = peer.waiting.pop_front().map(|(_, reply)| reply.set(text));
        }
        if let Some((op, _)) = peer.waiting.front().filter(|_| peer.posted == peer.answered) {
            peer.posted += 1;
            let text = serde_json::to_vec(op).expect("ops are plain data");
            let (slot, stream) = (Slot::RemoteOp, Stream::Last);
            posts.push(Post { rank, slot, stream, number: peer.posted, text });
        }
        posts
    }

    fn run(&mut self, [me, rank]: [usize; 2], op: RemoteOp) -> Option<i64> {
        match op {
            RemoteOp::Update { segment, word, update } => {
                self.segments.get(&segment)?.mapping.update(me, word, update).ok()
            }
            RemoteOp::Release { segment } => {
                self.release(segment, 1 << rank);
                None
            }
        }
    }
}
