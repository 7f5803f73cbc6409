//! Transfers, atomics and waits on a [`Segment`]. They are no calls of the team: one rank makes
//! them alone, from any thread.

use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::protocol::wait;
use crate::team::fabric::Fabric;
use crate::transport::{Message, Operation, Reply, Transport};
use crate::{Error, Result, Runs, Segment, Update, WaitPolicy, Word};

/// An operation in progress on a rank on another host.
#[must_use]
pub struct Receipt {
    rank: usize,
    reply: Reply,
    fabric: Weak<Fabric>,
    policy: Arc<WaitPolicy>,
}

impl Segment {
    /// The most that one [`Self::put`] or [`Self::get`] may move: half of the workspace.
    pub fn transfer_limit_bytes(&self) -> Result<usize> {
        Ok(live(&self.fabric)?.heaps.layout.bank_bytes)
    }

    /// Starts to copy the packed `data` into `runs` on `rank`, which is on another host.
    pub fn put(&self, rank: usize, runs: Runs, data: Vec<u8>) -> Result<Receipt> {
        assert_eq!(data.len(), runs.len_bytes(), "the data must fill the runs");
        self.check(rank, &runs)?;
        self.start(rank, |reply| Operation::Put {
            segment: self.id,
            runs,
            data: data.into(),
            reply,
        })
    }

    /// Starts to read `runs` from there.
    pub fn get(&self, rank: usize, runs: Runs) -> Result<Receipt> {
        self.check(rank, &runs)?;
        let (len_bytes, message) = (runs.len_bytes(), Message::Get { segment: self.id, runs });
        self.start(rank, |reply| Operation::Ask { message, len_bytes, reply })
    }

    /// Changes `rank`'s word after this thread's earlier puts to it, and returns what it held.
    pub fn update(&self, rank: usize, word: Word, update: Update) -> Result<i64> {
        let fabric = live(&self.fabric)?;
        self.mapping.atomic(rank, word)?;
        if self.is_local(rank) {
            let old = self.mapping.update(rank, word, update);
            fabric.heaps.control(rank).doorbell.ring();
            return old;
        }
        let message = Message::Update { segment: self.id, word, update };
        let receipt = self.start(rank, |reply| Operation::Ask { message, len_bytes: 8, reply })?;
        Ok(i64::from_le_bytes(receipt.wait()?.try_into().expect("an answer has its full length")))
    }

    /// Fails if the team is gone. Otherwise wakes `rank`, which may be waiting for a store through
    /// [`Self::address`].
    pub fn wake(&self, rank: usize) -> Result<()> {
        let fabric = live(&self.fabric)?;
        if self.is_local(rank) {
            fabric.heaps.control(rank).doorbell.ring();
        }
        Ok(())
    }

    /// Waits until this rank's word is `wanted`, which should read well after "to be" as `what`.
    pub fn wait_until(&self, word: Word, wanted: impl Fn(i64) -> bool, what: &str) -> Result<()> {
        let atomic = self.mapping.atomic(self.rank, word)?;
        let expired = |after| {
            let wait = format!("waiting for the signal to be {what}: it is {}", atomic.load());
            Error::Local(format!("timed out after {after:?} {wait}"))
        };
        wait_for(&self.fabric, &self.policy, || wanted(atomic.load()), any_peer_failure, expired)
    }

    fn check(&self, rank: usize, runs: &Runs) -> Result<()> {
        self.mapping.address(rank, runs.offset_bytes, runs.span_bytes())?;
        match (runs.len_bytes(), self.transfer_limit_bytes()?) {
            (len, limit) if len <= limit => Ok(()),
            (len, limit) => Err(Error::Local(format!("{len} bytes at once are more than {limit}"))),
        }
    }

    fn start(&self, rank: usize, operation: impl FnOnce(Reply) -> Operation) -> Result<Receipt> {
        let (fabric, reply) = (live(&self.fabric)?, Reply::default());
        let is_here = || Error::Local(format!("rank {rank} is on this host"));
        let transport = fabric.route(rank).ok_or_else(is_here)?;
        fabric.peer_failure(rank).map_or(Ok(()), Err)?;
        transport.submit(rank, operation(Arc::clone(&reply)));
        Ok(Receipt { rank, reply, fabric: self.fabric.clone(), policy: Arc::clone(&self.policy) })
    }
}

impl Receipt {
    /// Waits until it is done, and returns the bytes that it read, if any.
    pub fn wait(&self) -> Result<&[u8]> {
        let (rank, is_done) = (self.rank, || self.reply.get().is_some());
        let expired = |after| Error::Timeout { after, rank, what: "to confirm a transfer".into() };
        if !is_done() {
            let obstacle = |fabric: &Fabric| fabric.peer_failure(rank);
            wait_for(&self.fabric, &self.policy, is_done, obstacle, expired)?;
        }
        Ok(self.reply.get().expect("it is done"))
    }
}

fn wait_for(
    fabric: &Weak<Fabric>,
    policy: &WaitPolicy,
    ready: impl Fn() -> bool,
    obstacle: impl Fn(&Fabric) -> Option<Error>,
    expired: impl Fn(Duration) -> Error,
) -> Result<()> {
    let (fabric, after) = (live(fabric)?, policy.timeout);
    let _waiting = fabric.transport.as_ref().map(Transport::waiting);
    let watch = |waited: Duration| {
        let interrupt = (policy.interrupted)().then_some(Error::Interrupted);
        let expiry = || (waited >= after).then(|| expired(after));
        interrupt.or_else(|| obstacle(&fabric)).or_else(expiry).map_or(Ok(()), Err)
    };
    wait::until(&fabric.heaps.control(fabric.rank).doorbell, ready, watch, after)
}

/// Any peer may be the one to write, so those that left in good order count only if all did.
fn any_peer_failure(fabric: &Fabric) -> Option<Error> {
    let failures = fabric.peers().filter_map(|rank| fabric.peer_failure(rank));
    let (mut left, others): (Vec<_>, Vec<_>) =
        failures.partition(|failure| matches!(failure, Error::Left { .. }));
    let all_left = left.len() == fabric.peers().count();
    Error::root_cause(others.into_iter()).or(left.pop().filter(|_| all_left))
}

fn live(fabric: &Weak<Fabric>) -> Result<Arc<Fabric>> {
    match fabric.upgrade() {
        None => Err(Error::Local("the tensor's group has been destroyed".into())),
        Some(fabric) if fabric.heaps.is_forked() => Err(Error::Forked),
        Some(fabric) => Ok(fabric),
    }
}
