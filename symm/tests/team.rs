//! Each verb and each way to fail, with threads as ranks.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use shmem_symm::{
    Awaited, Connection, Error, Liveness, MemoryStore, Rendezvous, Result, Team, TeamOptions,
    WaitPolicy,
};

struct Config {
    rank: usize,
    options: TeamOptions,
    policy: WaitPolicy,
}

impl Config {
    fn new(rank: usize) -> Self {
        let options = TeamOptions { workspace_bytes: 1 << 20, host: "here".into() };
        Self { rank, options, policy: WaitPolicy::new(Duration::from_secs(20)) }
    }

    fn connect(self, store: &MemoryStore, size: usize) -> Result<Connection> {
        let liveness = Liveness::new(self.rank, size);
        let connection = Rendezvous::new(store, &liveness, self.policy).connect_team(self.options);
        connection.inspect_err(|error| liveness.leave(store, error))
    }
}

/// Connects `size` ranks, after `adjust` has had its way with their configuration.
fn connect(size: usize, adjust: impl Fn(&mut Config) + Sync) -> Vec<Result<Connection>> {
    let store = MemoryStore::default();
    each(0..size, |rank| {
        let mut config = Config::new(rank);
        adjust(&mut config);
        config.connect(&store, size)
    })
}

fn teams(size: usize, adjust: impl Fn(&mut Config) + Sync) -> Vec<Team> {
    let team = |connection| match connection {
        Ok(Connection::Team(team)) => team,
        _ => panic!("the ranks did not connect"),
    };
    connect(size, adjust).into_iter().map(team).collect()
}

fn each<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    body: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| body(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn first_signal(rank: usize) -> Awaited {
    Awaited { rank, signal: 0, count: 1 }
}

#[test]
fn puts_arrive_before_their_signals_across_the_epoch_wrap() {
    each(&mut teams(3, |_| ()), |team| {
        let (next, previous) = ((team.rank() + 1) % 3, (team.rank() + 2) % 3);
        for round in 0..3000 {
            let mut seen = [0; 8];
            team.call("ring()", |call| {
                // SAFETY: only we write to the next rank, and it reads after our signal.
                unsafe { call.put(next, 64, &(round * 3 + next).to_ne_bytes()) };
                call.signal(next, 0, 1);
                call.wait(first_signal(previous))?;
                // SAFETY: the previous rank has signalled that its put is done.
                unsafe { call.get((previous + 1) % 3, 64, &mut seen) };
                Ok(())
            })
            .unwrap();
            assert_eq!(usize::from_ne_bytes(seen), round * 3 + team.rank());
        }
    });
}

#[test]
fn get_reads_a_peers_heap() {
    let seen = each(&mut teams(2, |_| ()), |team| {
        let (me, peer, mut seen) = (team.rank(), 1 - team.rank(), [0]);
        team.call("swap()", |call| {
            // SAFETY: the peer reads only after our signal.
            unsafe { call.put(me, 0, &[10 + me as u8]) };
            call.signal(peer, 0, 1);
            call.wait(first_signal(peer))?;
            // SAFETY: the peer has signalled that its put is done.
            unsafe { call.get(peer, 0, &mut seen) };
            Ok(seen[0])
        })
    });
    assert_eq!(seen, [Ok(11), Ok(10)]);
}

#[test]
fn an_idle_signal_never_looks_set() {
    each(&mut teams(2, |_| ()), |team| {
        let peer = 1 - team.rank();
        // Only rank 0 looks, and rank 1 is held in the call until it has.
        for _ in 0..2100 {
            let body = |call: &shmem_symm::ActiveCall<'_>| match peer {
                0 => call.wait(first_signal(0)),
                _ => {
                    assert!(!call.test(Awaited { rank: 1, signal: 5, count: 1 }));
                    call.signal(1, 0, 1);
                    Ok(())
                }
            };
            team.call("look()", body).unwrap();
        }
    });
}

#[test]
#[should_panic(expected = "outside the bank")]
fn addresses_are_bounded() {
    let team = &mut teams(1, |_| ())[0];
    let last = team.bank_bytes() - 1;
    let _ = team.call("overrun()", |call| Ok(call.address(0, last, 2)));
}

#[test]
fn nobody_passes_a_barrier_early() {
    let arrivals = AtomicUsize::new(0);
    each(&mut teams(4, |_| ()), |team| {
        for round in 1..=200 {
            arrivals.fetch_add(1, Ordering::Relaxed);
            team.barrier().unwrap();
            assert!(arrivals.load(Ordering::Relaxed) >= 4 * round);
        }
    });
}

#[test]
fn disagreement_and_refusal_reach_every_rank_and_leave_the_team_usable() {
    each(&mut teams(3, |_| ()), |team| {
        let odd = team.rank() == 2;
        let error = team.call(if odd { "g()" } else { "f()" }, |_| Ok(())).unwrap_err();
        assert!(
            error.to_string().ends_with("rank 0 and rank 1 called f(), but rank 2 called g()"),
            "{error}"
        );

        if odd {
            team.refuse("bad shape").unwrap();
        } else {
            let error = team.call("f()", |call| call.wait(first_signal(2))).unwrap_err();
            assert_eq!(error, Error::Refused { rank: 2, reason: "bad shape".into() });
        }
        team.barrier().unwrap();
    });
}

#[test]
fn a_timeout_names_the_rank_and_breaks_the_team() {
    let mut teams = teams(2, |config| config.policy.timeout = Duration::from_secs(1));
    let error = teams[0].barrier().unwrap_err();
    assert!(matches!(error, Error::Timeout { rank: 1, .. }), "{error}");
    assert_eq!(teams[0].barrier(), Err(Error::Broken(Box::new(error.clone()))));
    let late = teams[1].call("barrier()", |call| call.wait(first_signal(0)));
    assert_eq!(late, Err(Error::GaveUp { rank: 0, reason: error.to_string() }));
}

#[test]
fn a_rank_that_left_is_named() {
    let mut teams = teams(2, |_| ());
    teams.pop();
    assert_eq!(teams[0].barrier(), Err(Error::Left { rank: 1 }));
}

#[test]
fn a_thread_that_leaves_does_not_make_the_others_look_dead() {
    let mut teams = teams(3, |_| ());
    teams.pop().unwrap().refuse("leaving").unwrap();
    each(&mut teams, |team| {
        let error = team.barrier().unwrap_err();
        assert!(matches!(error, Error::Refused { rank: 2, .. }), "{error}");
        assert_eq!(team.barrier(), Err(Error::Left { rank: 2 }));
    });
}

#[test]
fn texts_that_differ_only_beyond_a_headers_room_disagree() {
    each(&mut teams(2, |_| ()), |team| {
        let long = "x".repeat(5000);
        team.call(&long, |_| Ok(())).unwrap();
        let outcome = team.call(&format!("{long}{}", team.rank()), |_| Ok(()));
        assert!(matches!(outcome, Err(Error::Disagreement(_))));
    });
}

#[test]
fn a_rank_that_backs_out_by_itself_cannot_feed_its_next_call_to_a_peer() {
    let mut teams = teams(2, |_| ());
    let own = Error::Disagreement("its own idea".into());
    assert_eq!(teams[0].call("f()", |_| Err::<(), _>(own.clone())), Err(own.clone()));
    assert_eq!(teams[0].barrier(), Err(Error::Broken(Box::new(own))));
    assert!(matches!(teams[1].call("f()", |_| Ok(())), Err(Error::GaveUp { rank: 0, .. })));
}

#[test]
fn an_interrupt_ends_a_wait() {
    static CONNECTED: AtomicUsize = AtomicUsize::new(0);
    let mut teams = teams(2, |config| {
        config.policy.interrupted = Box::new(|| CONNECTED.load(Ordering::Relaxed) == 1);
    });
    CONNECTED.store(1, Ordering::Relaxed);
    assert_eq!(teams[0].barrier(), Err(Error::Interrupted));
}

#[test]
fn a_rank_that_cannot_connect_tells_the_others() {
    let store = MemoryStore::default();
    for outcome in each(0..3, |rank| {
        let (liveness, policy) = (Liveness::new(rank, 3), Config::new(rank).policy);
        let mine = if rank == 1 { Err("bad setting".into()) } else { Ok(()) };
        Rendezvous::new(&store, &liveness, policy).gather("settings", mine)
    }) {
        assert_eq!(outcome.err(), Some(Error::Setup { rank: 1, reason: "bad setting".into() }));
    }
}

#[test]
fn workspaces_must_be_equal_and_affordable() {
    let errors = |workspace_bytes: [usize; 2]| {
        let set = |config: &mut Config| {
            config.options.workspace_bytes = workspace_bytes[config.rank];
        };
        connect(2, set).into_iter().map(|connection| connection.err().unwrap().to_string())
    };
    for error in errors([1 << 20, 2 << 20]) {
        assert!(error.contains("rank 1 asked for a workspace of 2 MiB"), "{error}");
    }
    for error in errors([usize::MAX; 2]) {
        assert!(error.contains("MiB is available"), "{error}");
    }
}

#[test]
fn ranks_on_different_hosts_use_ucx_or_else_fall_back() {
    let adjust = |config: &mut Config| config.options.host = (config.rank / 2).to_string();
    each(connect(3, adjust), |connection| match (connection.unwrap(), shmem_symm::ucx_version()) {
        (Connection::Team(mut team), Ok(_)) => {
            assert_eq!(team.hosts(), shmem_symm::Hosts::new([0, 0, 1]));
            // Past the wrap-around, and a renewal.
            for round in 0..1100_usize {
                let all = team.gather("gather()", &[(round + team.rank()) as u8]).unwrap();
                assert_eq!(all, [0, 1, 2].map(|rank| (round + rank) as u8));
            }
        }
        (Connection::Fallback(why), Err(reason)) => assert!(why.ends_with(&reason), "{why}"),
        _ => panic!("the verdict does not match whether there is a UCX"),
    });
}

#[test]
fn a_rank_that_never_connects_is_named() {
    let (store, start) = (MemoryStore::default(), Barrier::new(2));
    for error in each([0, 2], |rank| {
        let policy = WaitPolicy::new(Duration::from_millis(200));
        start.wait();
        Config { policy, ..Config::new(rank) }.connect(&store, 3).err().unwrap()
    }) {
        assert!(error.to_string().contains("waiting for rank 1 to connect"), "{error}");
    }
}
