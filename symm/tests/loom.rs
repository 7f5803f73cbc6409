//! Runs the shipped signal, header and sleep code through every interleaving, under the weak
//! ordering that the language allows. x86 would hide a missing fence; Arm would not.
//!
//! Payloads are loom's cells, so an access that no signal orders fails the model, and a lost
//! wake-up is a deadlock, since the model's sleep has no timeout.

#![expect(dead_code, reason = "the models use only part of the shipped files")]

#[path = "../src/protocol/control.rs"]
mod control;
#[path = "../src/protocol/signal.rs"]
mod signal;

/// Stands in for `src/protocol/sync.rs`.
mod sync {
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
    use loom::sync::{Condvar, Mutex};

    #[derive(Default)]
    pub struct Futex {
        pub word: AtomicU32,
        queue: Mutex<()>,
        woken: Condvar,
    }

    impl Futex {
        pub fn wait(&self, seen: u32, _at_most: std::time::Duration) {
            let queue = self.queue.lock().unwrap();
            if self.word.load(Ordering::Relaxed) == seen {
                drop(self.woken.wait(queue));
            }
        }

        pub fn wake_all(&self) {
            let _queue = self.queue.lock().unwrap();
            self.woken.notify_all();
        }
    }
}

use std::rc::Rc;
use std::time::Duration;

use control::{BANKS, Inbox, Intent, State, Status, bank_of};
use loom::cell::UnsafeCell;
use signal::{Doorbell, FIRST_WRAP_EPOCH, RENEWAL_EPOCHS, Signal, Stamp};

/// The models start on the last epoch before the tags wrap.
const EPOCH: u64 = FIRST_WRAP_EPOCH as u64 - 1;

/// One of two ranks: its control words for the other, and a stage in each bank.
#[derive(Default)]
struct Heap {
    doorbell: Doorbell,
    status: Status,
    inbox: Inbox,
    banks: [UnsafeCell<u64>; BANKS],
}

impl Heap {
    fn write(&self, epoch: u64, value: u64) {
        // SAFETY: loom fails the model if the access is not ordered against all others.
        self.banks[bank_of(epoch)].with_mut(|stage| unsafe { *stage = value });
    }

    fn read(&self, epoch: u64) -> u64 {
        // SAFETY: as above.
        self.banks[bank_of(epoch)].with(|stage| unsafe { *stage })
    }

    fn signal(&self, signal: usize, epoch: u64, count: u32) {
        self.inbox.signals[signal].set(Stamp { epoch, count });
        self.doorbell.ring();
    }

    fn has(&self, signal: usize, epoch: u64, count: u32) -> bool {
        self.inbox.signals[signal].reached(Stamp { epoch, count })
    }

    fn sleep_until(&self, ready: impl Fn() -> bool) {
        while !ready() {
            self.doorbell.sleep_unless(&ready, Duration::MAX);
        }
    }
}

/// Runs `body(rank, own heap, peer's heap)` on `threads` threads, where all but 0 are rank 1's.
fn model(threads: usize, body: fn(usize, &Heap, &Heap)) {
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (Some(3), 10_000);
    builder.check(move || {
        // loom runs all its threads on one.
        let heaps = Rc::new([(); 2].map(|()| Box::<Heap>::default()));
        heaps.iter().for_each(|heap| heap.inbox.initialise());
        let spawn = |_| {
            let heaps = Rc::clone(&heaps);
            loom::thread::spawn(move || body(1, &heaps[1], &heaps[0]))
        };
        let others: Vec<_> = (1..threads).map(spawn).collect();
        body(0, &heaps[0], &heaps[1]);
        others.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn rule_2_data_is_there_when_its_signal_is() {
    model(2, |rank, own, peer| {
        if rank == 0 {
            peer.write(EPOCH, 7);
            peer.inbox.signals[0].set(Stamp { epoch: EPOCH, count: 1 });
        } else if own.has(0, EPOCH, 1) {
            assert_eq!(own.read(EPOCH), 7);
        }
    });
}

#[test]
fn rule_3_comparison_survives_wrap_around() {
    loom::model(|| {
        let (signal, wrap) = (Signal::default(), u64::from(FIRST_WRAP_EPOCH));
        for epoch in [1, wrap - 1, wrap, wrap + (1 << 31) - 1, (1 << 32) - 1, wrap + (1 << 32)] {
            signal.set(Stamp { epoch, count: 7 });
            assert!(signal.reached(Stamp { epoch, count: 7 }));
            assert!(signal.reached(Stamp { epoch: epoch - 1, count: u32::MAX }));
            assert!(!signal.reached(Stamp { epoch, count: 8 }));
            assert!(!signal.reached(Stamp { epoch: epoch + 1, count: 0 }));
            assert!(!signal.reached(Stamp { epoch: epoch + RENEWAL_EPOCHS, count: 0 }));
            let seen = signal.read(epoch + 3);
            assert_eq!((seen.epoch, seen.count), (epoch, 7));
        }
    });
}

#[test]
fn rule_4_a_stage_is_reused_only_after_its_acknowledgement() {
    model(2, |rank, own, peer| {
        for round in 1..=2 {
            if rank == 0 {
                own.sleep_until(|| round == 1 || own.has(1, EPOCH, round - 1));
                peer.write(EPOCH, round.into());
                peer.signal(0, EPOCH, round);
            } else {
                own.sleep_until(|| own.has(0, EPOCH, round));
                assert_eq!(own.read(EPOCH), round.into());
                peer.signal(1, EPOCH, round);
            }
        }
    });
}

#[test]
fn rules_5_and_6_a_header_carries_its_text_and_acknowledges_a_bank() {
    model(2, |rank, own, peer| {
        let text = |epoch: u64| epoch.to_string();
        for epoch in EPOCH..EPOCH + 3 {
            peer.inbox.header(epoch).send(epoch, Intent::Run, &text(epoch));
            peer.doorbell.ring();
            // The first and third calls share a bank, and no signal runs from reader to writer.
            if rank == 0 && epoch != EPOCH + 1 {
                peer.write(epoch, epoch);
                peer.signal(0, epoch, 1);
            } else if epoch == EPOCH {
                own.sleep_until(|| own.has(0, epoch, 1));
                assert_eq!(own.read(epoch), epoch);
            }
            let header = own.inbox.header(epoch);
            own.sleep_until(|| header.arrived(epoch).is_some());
            assert!(header.text.equals(&text(epoch)));
        }
    });
}

#[test]
fn rule_7_no_sleeper_misses_its_wake_up() {
    model(3, |rank, own, peer| match rank {
        0 => peer.signal(0, EPOCH, 1),
        _ => own.sleep_until(|| own.has(0, EPOCH, 1)),
    });
}

#[test]
fn rule_8_a_rank_that_gave_up_has_said_why_and_one_that_left_has_finished() {
    model(2, |rank, own, peer| {
        if rank == 0 {
            own.status.give_up("too slow");
        } else {
            own.status.finish(EPOCH);
            own.status.leave();
        }
        match peer.status.state() {
            State::GaveUp(reason) => assert_eq!(reason, "too slow"),
            State::Left => assert!(peer.status.has_finished(EPOCH)),
            State::Member => {}
        }
    });
}
