//! Sessions with no network: the tests carry each message themselves, in the order they like.

use std::sync::atomic::Ordering;

use super::message::{Body, Envelope, FRAGMENT_BYTES, Position, STREAMS, Stream};
use super::session::Session;
use super::*;
use crate::memory::heap::{self, Layout, PAGE_BYTES};
use crate::protocol::signal::Stamp;
use crate::{BANKS, Runs, Update, Word};

const SEGMENT: u64 = 7;
const WORD: Word = Word { offset_bytes: 0, wide: true };
const STAMP: Stamp = Stamp { epoch: 1, count: 1 };

/// Rank 0 is on one host, and ranks 1 and 2 are on another.
struct Cluster {
    sessions: [Session; 3],
    /// The second host's.
    heaps: Arc<Heaps>,
    segment: Arc<Mapping>,
}

impl Cluster {
    fn new() -> Self {
        let (hosts, layout) = (Hosts::new([0, 1, 1]), Layout::new(3, 1 << 20));
        let file = |len_bytes| heap::create_file(len_bytes).unwrap();
        let open = |rank| Heaps::open(file(layout.file_bytes), layout, rank, &hosts).unwrap();
        let heaps = [0, 1].map(open).map(Arc::new);
        heaps[1].control(2).inboxes[0].initialise();
        let segment = Arc::new(Mapping::new(&file(3 * PAGE_BYTES), 3, 64, PAGE_BYTES).unwrap());
        let mut sessions = [0, 1, 2].map(|r| Session::new(r, hosts, heaps[r.min(1)].clone()));
        sessions[1].export(SEGMENT, Arc::clone(&segment));
        Self { sessions, heaps: heaps[1].clone(), segment }
    }

    /// Carries one message, if there is one.
    fn carry_one(&mut self, from: usize, to: usize, stream: Stream) -> bool {
        let Some((body, payload)) = self.sessions[from].next(to, stream) else { return false };
        let envelope = self.sessions[from].envelope(to, 0, body);
        // SAFETY: the payload keeps its bytes alive, and nothing writes them.
        self.sessions[to].receive(envelope, unsafe { &*payload.bytes() }).unwrap();
        true
    }

    fn carry(&mut self, from: usize, to: usize) {
        STREAMS.into_iter().for_each(|stream| while self.carry_one(from, to, stream) {});
    }

    fn write(&mut self, lane: usize, rank: usize, data: Vec<u8>) {
        let offset_bytes = self.heaps.layout.in_bank(1, 0, data.len()).start;
        self.sessions[0]
            .outbox
            .submit(rank, Operation::Write { lane, offset_bytes, data: data.into() });
    }

    fn signal(&mut self, order: Order, rank: usize, signal: usize) -> Reply {
        let proxy = self.sessions[0].inbox(0, rank).signals[signal].set(STAMP);
        let (value, reply) = (proxy.flag.load(Ordering::Relaxed), Reply::default());
        let own_reply = matches!(order, Order::Last).then(|| reply.clone());
        let flag =
            InboxFlag { index: BANKS + signal, value, text: Payload::EMPTY, reply: own_reply };
        self.sessions[0].outbox.submit(rank, Operation::InboxFlag(order, flag));
        reply
    }

    fn has_signal(&self, rank: usize, signal: usize) -> bool {
        self.heaps.control(rank).inboxes[0].signals[signal].reached(STAMP)
    }

    fn bank(&self, rank: usize, len_bytes: usize) -> Vec<u8> {
        // SAFETY: no other thread has the heap.
        unsafe { &*self.heaps.bytes(rank, self.heaps.layout.in_bank(1, 0, len_bytes)) }.to_vec()
    }
}

#[test]
fn a_signal_follows_its_data_with_no_round_trip_and_passes_other_lanes() {
    let (mut cluster, data) = (Cluster::new(), vec![9; FRAGMENT_BYTES + 1]);
    cluster.write(0, 1, data.clone());
    cluster.signal(Order::Lane(0), 1, 0);
    cluster.signal(Order::Lane(1), 1, 1);
    while cluster.carry_one(0, 1, Stream::Control) {}
    assert!(cluster.has_signal(1, 1));
    for _fragment in 0..2 {
        assert!(!cluster.has_signal(1, 0));
        assert!(cluster.carry_one(0, 1, Stream::Bulk));
    }
    assert!(cluster.has_signal(1, 0));
    assert_eq!(cluster.bank(1, data.len()), data);
}

#[test]
fn a_signal_does_not_ride_on_a_write_that_may_have_arrived_before_a_fault() {
    let mut cluster = Cluster::new();
    cluster.write(0, 1, vec![1]);
    cluster.carry(0, 1);
    cluster.sessions[0].outbox.queue(1, Stream::Bulk).rewind();
    cluster.signal(Order::Lane(0), 1, 0);
    cluster.carry(0, 1);
    assert!(cluster.has_signal(1, 0));
}

#[test]
fn a_signal_waits_for_its_lanes_data_to_the_whole_host_in_either_order() {
    for [first, second] in [[1, 2], [2, 1]] {
        let mut cluster = Cluster::new();
        cluster.write(0, 1, vec![1]);
        cluster.write(0, 2, vec![2]);
        cluster.signal(Order::Lane(0), 2, 0);
        cluster.carry(0, first);
        assert!(!cluster.has_signal(2, 0));
        cluster.carry(0, second);
        assert!(cluster.has_signal(2, 0));
    }
}

#[test]
fn a_signal_and_what_follows_it_arrive_though_the_rank_that_was_to_relay_it_has_gone() {
    let mut cluster = Cluster::new();
    cluster.write(0, 1, vec![1]);
    cluster.signal(Order::Lane(0), 2, 0);
    let reply = cluster.signal(Order::Last, 2, 1);
    cluster.carry_one(0, 1, Stream::Bulk);
    cluster.carry(0, 2);
    assert!(!cluster.has_signal(2, 0) && !cluster.has_signal(2, 1));
    let last_words = cluster.sessions[1].envelope(0, 0, Body::Ack);
    cluster.sessions[0].receive(last_words, &[]).unwrap();
    cluster.carry(0, 2);
    assert!(cluster.has_signal(2, 0) && cluster.has_signal(2, 1) && reply.get().is_none());
    cluster.carry(2, 0);
    assert!(reply.get().is_some());
}

#[test]
fn what_is_sent_again_after_a_fault_is_applied_once() {
    let (mut cluster, reply) = (Cluster::new(), Reply::default());
    let message = Message::Update { segment: SEGMENT, word: WORD, update: Update::Add(5) };
    cluster.sessions[0]
        .outbox
        .submit(1, Operation::Ask { message, len_bytes: 8, reply: reply.clone() });
    cluster.write(0, 1, vec![1]);
    cluster.carry(0, 1);
    // SAFETY: no other thread has the heap.
    unsafe { (*cluster.heaps.bytes(1, cluster.heaps.layout.in_bank(1, 0, 1)))[0] = 0 };
    cluster.sessions[0].outbox.queue(1, Stream::Bulk).rewind();
    assert!(cluster.carry_one(0, 1, Stream::Bulk) && cluster.carry_one(0, 1, Stream::Bulk));
    cluster.carry(1, 0);
    assert_eq!(cluster.segment.atomic(1, WORD).unwrap().load(), 5);
    assert_eq!((reply.get(), cluster.bank(1, 1)), (Some(&vec![0; 8]), vec![0]));
    assert!(cluster.sessions[0].outbox.is_delivered(1));
}

#[test]
fn a_message_that_is_out_of_bounds_is_refused() {
    let mut cluster = Cluster::new();
    let (segment, heap_bytes) = (SEGMENT, cluster.heaps.layout.heap_bytes);
    let runs = |offset_bytes, dims: &[_]| Runs { offset_bytes, run_bytes: 8, dims: dims.into() };
    let flag = |rank, index, after: &[_]| Message::InboxFlag {
        rank,
        index,
        value: 1,
        after: after.into(),
    };
    let write = |offset_bytes, signal| Message::Write { offset_bytes, signal };
    let put = |runs, skip_bytes| Message::Put { segment, runs, skip_bytes };
    let update = |word| Message::Update { segment, word, update: Update::Add(1) };
    let cases = [
        (write(0, None), "outside the banks"),
        (write(heap_bytes - 7, None), "outside the banks"),
        (write(usize::MAX, None), "outside the banks"),
        (write(heap_bytes - 8, Some((99, 1))), "does not exist"),
        (flag(0, 0, &[]), "another host"),
        (flag(64, 0, &[]), "another host"),
        (flag(1, 0, &[Position { rank: 3, stream: Stream::Bulk, number: 0 }]), "another host"),
        (flag(1, 99, &[]), "does not exist"),
        (flag(1, BANKS, &[]), "too long"),
        (put(runs(57, &[]), 0), "outside an allocation"),
        (put(runs(0, &[(2, usize::MAX)]), 0), "outside an allocation"),
        (put(runs(0, &[]), 1), "longer than its target"),
        (put(runs(0, &[(0, 8)]), 0), "longer than its target"),
        (put(runs(0, &[]), usize::MAX), "longer than its target"),
        (Message::Get { segment, runs: runs(0, &[(9, 8)]) }, "outside an allocation"),
        (Message::Get { segment, runs: runs(0, &[(usize::MAX, 0)]) }, "more than a bank"),
        (Message::Get { segment: 8, runs: runs(0, &[]) }, "freed tensor"),
        (update(Word { offset_bytes: 64, ..WORD }), "outside an allocation"),
        (update(Word { offset_bytes: 4, ..WORD }), "not aligned"),
        (Message::Answer { request: 1 }, "not asked for"),
    ];
    let mut refusal = |acks, number, message| {
        let body = Body::Numbered { stream: Stream::Bulk, number, wants_ack: false, message };
        cluster.sessions[1]
            .receive(Envelope { token: 0, sender: 0, acks, body }, &[1; 8])
            .unwrap_err()
    };
    for (message, reason) in cases {
        let refusal = refusal([0, 0], 1, message);
        assert!(refusal.contains(reason), "{refusal}");
    }
    assert_eq!(refusal([0, 0], 2, Message::Ping), "message 2 before message 1");
    assert_eq!(refusal([0, 1], 1, Message::Ping), "an acknowledgement of message 1 of 0");
    assert_eq!(cluster.segment.read(1, &runs(0, &[(8, 8)])).unwrap(), [0; 64]);
}

#[test]
fn a_progress_thread_that_is_stuck_is_left_behind() {
    let (release, released) = mpsc::channel();
    let transport = Transport::spawn(1, move |_, _| _ = released.recv_timeout(10 * STOP_WITHIN));
    drop(transport.unwrap());
    release.send(()).expect("the thread is still waiting");
}

#[test]
fn only_a_busy_rank_on_a_slow_link_pauses_and_a_waiter_ends_that() {
    let (mut moderator, activity) = (moderation::Moderator::new(), Activity::default());
    let now = Instant::now();
    let mut pauses_after = |len_bytes| {
        (0..8).for_each(|_| moderator.note_received(len_bytes, now));
        moderator.pause(&activity, now).is_some()
    };
    assert!(!pauses_after(1500) && !activity.add_busy(1));
    assert!(!pauses_after(4 * FRAGMENT_BYTES));
    assert!(pauses_after(1500) && activity.add_busy(-1));
    assert!(!pauses_after(1500));
}
