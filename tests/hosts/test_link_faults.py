"""A link between hosts is reset, cut or loses its far end."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops import symm
from support import network, ranks, soak
from support.faults import SharedEvent, assert_broken, good_call, open_handles, raises_soon
from support.network import Loopback, namespaces, on_hosts, use_the_systems_ucx
from support.tensors import stepped


@pytest.mark.timely
@pytest.mark.parametrize("ucx", ["current", "system"])
def test_resets_at_random_moments(ucx, monkeypatch):
    if ucx == "system":
        use_the_systems_ucx(monkeypatch)
    with namespaces(2, 1) as hosts:
        hosts.shape(100e6)
        assert soak.resets(hosts, count=21, seed=0, deadline_s=120) > 21


@pytest.mark.timely
def test_with_no_retries_a_reset_fails_every_rank():
    def body(rank):
        good_call()
        dist.barrier()
        if rank == 2:
            assert network.reset_connections() > 0
        dist.barrier()
        peer = "[01]" if rank == 2 else "2"
        with raises_soon(f"rank {peer} died, or the link to it is down.*SHMEM_OPS_RETRIES is 0"):
            good_call()
        assert_broken("link to it is down")

    on_hosts(Loopback(2, 1), body, env={"RETRIES": 0})


@pytest.mark.timely
@pytest.mark.parametrize("comes_back", [True, False])
def test_a_link_that_is_cut_in_a_call(comes_back):
    hosts, x = namespaces(1, 1), torch.arange(1 << 20)

    def body(rank):
        good_call()
        before = {copy.getsockname() for copy in network.tcp_sockets()}
        dist.barrier()
        if rank == 0:
            hosts.shape(5e6)
            if os.fork() == 0:
                time.sleep(0.2)
                hosts.cut()
                # Long enough for both ends to give the connection up.
                time.sleep(6)
                if comes_back:
                    hosts.restore()
                os._exit(0)
        if comes_back:
            assert torch.equal(shmem_ops.all_gather(x + rank), torch.cat([x, x + 1]))
            good_call()
            assert {copy.getsockname() for copy in network.tcp_sockets()} != before
        else:
            with raises_soon(f"rank {1 - rank} died, or the link to it is down", within_s=40):
                shmem_ops.all_gather(x)

    on_hosts(hosts, body, env={"RETRIES": 3 if comes_back else 1, "RETRY_INTERVAL_S": 0.1})


@pytest.mark.timely
@pytest.mark.parametrize("child", [None, "fork", "program"])
def test_a_death_on_another_host_is_named(child):
    death = SharedEvent()

    def body(rank):
        good_call()
        if rank == 2:
            if child == "program":
                os.posix_spawnp("sleep", ["sleep", "2.5"], os.environ)
            if child == "fork" and os.fork() == 0:
                time.sleep(2.5)
                os._exit(0)
            death.die(after_s=0.05)
        with death.raises("rank 2 died"):
            while True:
                shmem_ops.all_gather(torch.ones(1 << 18))
        dist.destroy_process_group()
        assert open_handles() == []
        assert network.reset_connections() == 0

    on_hosts(Loopback(2, 1), body, killed=[2])


@pytest.mark.timely
def test_a_rank_that_finishes_may_vanish_at_once():
    def body(rank):
        good_call()
        # A weight with gaps makes rank 1 much slower.
        b = torch.ones(2048, 1024)
        y, _ = shmem_ops.allgather_matmul(torch.ones(64, 2048), b if rank == 0 else stepped(b))
        if rank == 0:
            SharedEvent().die()
        assert y.eq(2048).all()

    on_hosts(Loopback(1, 1), body, killed=[0], env={"RETRIES": 100, "TIMEOUT_S": 5})


@pytest.mark.timely
def test_a_flag_that_is_put_arrives_once():
    def body(rank):
        flag = symm.empty((), torch.int64).zero_()
        symm.barrier()
        for step in range(1, 200):
            if rank == 0:
                symm.put(flag, torch.tensor(step), 1)
            symm.wait_until(flag, "ne", 0)
            assert flag == step
            flag.zero_()
            if rank == 1:
                if step % 20 == 0:
                    network.reset_connections()
                symm.put(flag, torch.tensor(step), 0)

    on_hosts(Loopback(1, 1), lambda rank: (good_call(), body(rank)), env={"RETRIES": 5})


@pytest.mark.timely
def test_other_threads_puts_precede_a_barrier_and_starve_no_call():
    hosts = namespaces(1, 1)

    def body(rank):
        x, done = symm.empty(1 << 19, torch.float32).zero_(), threading.Event()
        if rank == 0:
            hosts.shape(50e6)
        symm.barrier()
        thread = threading.Thread(target=symm.put, args=(x, torch.ones(1 << 19), 1 - rank, True))
        thread.start()
        thread.join()
        symm.barrier()
        assert x.eq(1).all()

        def stream():
            while not done.is_set():
                symm.put(x[: 1 << 16], torch.ones(1 << 16), 1 - rank, non_blocking=True)

        threading.Thread(target=stream, daemon=True).start()
        time.sleep(0.1)
        good_call()
        done.set()

    on_hosts(hosts, body, env={"TIMEOUT_S": 5})


def test_too_few_ports_are_named():
    def body(_rank):
        os.environ["UCX_TCP_PORT_RANGE"] = "2000-2000"
        with ranks.expect_path("serial", "every port of UCX_TCP_PORT_RANGE, 2000-2000, is in use"):
            good_call()

    with namespaces(1, 1) as hosts:
        ranks.run(2, body, enter=hosts.enter)


@pytest.mark.timely
def test_a_stopped_rank_is_waited_for_and_is_no_dead_one():
    stop = SharedEvent()

    def body(rank):
        good_call()
        if rank == 1:
            stop.send(signal.SIGSTOP)
        else:
            stopped = stop.wait()
            time.sleep(0.1)
            # Even reconnecting must wait for it.
            assert network.reset_connections() > 0
            signal.signal(signal.SIGALRM, lambda *_: os.kill(stopped, signal.SIGCONT))
            signal.setitimer(signal.ITIMER_REAL, 2)
        good_call()
        assert stop.age_s() > 2

    on_hosts(Loopback(1, 1), body, env={"RETRY_INTERVAL_S": 0.1})


@pytest.mark.timely
def test_a_rank_that_leaves_or_gives_up_tells_the_other_hosts():
    def body(rank):
        first, second = dist.new_group(), dist.new_group()
        words = symm.empty(1, torch.int64, second)
        good_call(first)
        if rank == 1:
            dist.destroy_process_group(first)
            with pytest.raises(RuntimeError, match="timed out"):
                good_call(second)
            return
        with raises_soon("rank 1 destroyed the group"):
            good_call(first)
        with raises_soon("rank 1 gave up: timed out", within_s=5):
            symm.wait_until(words, "eq", 1)

    on_hosts(Loopback(1, 1), body, env=lambda rank: {"TIMEOUT_S": [60, 2][rank]})


def test_bad_retry_settings_are_named():
    def body(_rank):
        for name, value in [("RETRIES", "-1"), ("RETRY_INTERVAL_S", "soon")]:
            os.environ[f"SHMEM_OPS_{name}"] = value
            with pytest.raises(RuntimeError, match=f'SHMEM_OPS_{name} is "{value}", but must be'):
                good_call()
            del os.environ[f"SHMEM_OPS_{name}"]
        good_call()

    on_hosts(Loopback(1, 1), body)


@pytest.mark.timely
@pytest.mark.parametrize(
    ("sizes", "topic"),
    [((2,), "outcome"), ((1, 1), "outcome"), ((1, 1), "contact"), ((1, 1), "links")],
)
def test_a_rank_that_times_out_while_connecting_gave_up_and_is_not_dead(sizes, topic, monkeypatch):
    gave_up, publish = SharedEvent(), shmem_ops._runtime.store.GroupStore.set

    def publish_late(store, key, value):
        if key.startswith(topic):
            gave_up.wait()
        publish(store, key, value)

    def body(rank):
        dist.barrier()
        if rank == 0:
            monkeypatch.setattr(shmem_ops._runtime.store.GroupStore, "set", publish_late)
        with pytest.raises(RuntimeError, match=["rank 1 gave up: timed out", "timed out"][rank]):
            good_call()
        if rank == 1:
            gave_up.mark()
        dist.barrier()

    with namespaces(*sizes) if len(sizes) > 1 else Loopback(*sizes) as hosts:
        ranks.run(2, body, enter=hosts.enter, env=lambda rank: {"TIMEOUT_S": [30, 1.5][rank]})


@pytest.mark.timely
def test_with_no_retries_both_ends_learn_of_one_reset_connection():
    def body(rank):
        good_call()
        dist.barrier()
        if rank == 1:
            first = iter([True])
            assert network.reset_connections(lambda: next(first, False)) == 1
        dist.barrier()
        with raises_soon(f"rank {1 - rank} died, or the link to it is down"):
            while True:
                good_call()

    on_hosts(Loopback(1, 1), body, env={"RETRIES": 0})
