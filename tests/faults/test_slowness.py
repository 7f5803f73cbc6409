"""A late rank is waited for, up to the timeout, and the user can always end the wait."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from support import ranks
from support.faults import (
    INTERRUPT_S,
    SharedEvent,
    assert_broken,
    call_that_plans_long,
    good_call,
    long_call,
    raises_soon,
)


@pytest.mark.timely
@pytest.mark.parametrize("connected", [False, True])
def test_a_late_rank_is_waited_for_asleep(connected):
    def body(rank):
        if connected:
            good_call()
        if rank == 1:
            time.sleep(3)
        before_s = time.process_time()
        good_call()
        assert time.process_time() - before_s < 0.3
        ranks.assert_all_fused()

    ranks.run(2, body, env={"TIMEOUT_S": 10})


@pytest.mark.timely
@pytest.mark.parametrize(
    ("calls_before", "message"),
    [
        (0, "rank 1 to connect in epoch 1, .* no signal yet"),
        (3, "rank 1 to start the call in epoch 4: its first signal is at epoch 2, count 0"),
    ],
)
def test_a_timeout_says_what_was_awaited_and_the_late_rank_hears_of_it(calls_before, message):
    timed_out = SharedEvent()

    def body(rank):
        dist.barrier()
        for _ in range(calls_before):
            good_call()
        if rank == 1:
            timed_out.wait()
        start = time.monotonic()
        blame = "rank 0 gave up: " if rank == 1 else ""
        with raises_soon(f"matmul_reduce_scatter: {blame}timed out after 1s .*{message}", 3):
            good_call()
        timed_out.mark()
        assert rank == 1 or time.monotonic() - start >= 1
        assert_broken("timed out")

    ranks.run(2, body, env={"TIMEOUT_S": 1})


@pytest.mark.timely
def test_the_timeout_is_the_process_groups_by_default():
    def body(rank):
        good_call()
        if rank == 0:
            with raises_soon("timed out after 2s waiting for rank 1", within_s=4):
                good_call()

    ranks.run(2, body, timeout_s=2)


@pytest.mark.timely
@pytest.mark.parametrize("resumed", [True, False])
def test_a_rank_that_is_stopped_in_a_call(resumed):
    stopped = SharedEvent()

    def body(rank):
        good_call()
        x = torch.ones(1 << 20)
        if rank == 1:
            stopped.send(signal.SIGSTOP, after_s=0.3)
        else:
            peer = stopped.wait()
            time.sleep(0.1)
            threading.Timer(0.5 if resumed else 2.5, os.kill, [peer, signal.SIGCONT]).start()
        if resumed:
            assert shmem_ops.all_reduce(x).eq(2).all()
        else:
            state = r"rank 1 in epoch 2: its signal \d is at epoch \d, count \d+, and must reach"
            with raises_soon(f"shmem.all_reduce: .*timed out .*{state}", within_s=6):
                shmem_ops.all_reduce(x)

    ranks.run(2, body, env=lambda rank: {"TIMEOUT_S": [2, 30][rank], "WORKSPACE_MB": 1})


def test_a_call_may_take_longer_than_the_timeout():
    def body(_rank):
        a, b = torch.ones(1, 4096).expand(1 << 14, -1), torch.ones(4096, 256)
        assert shmem_ops.matmul_allreduce(a, b).eq(4096).all()

    ranks.run(1, body, threads=3, env={"TIMEOUT_S": 0.001})


@pytest.mark.timely
def test_a_timeout_on_the_serial_path():
    def body(rank):
        with ranks.expect_path("serial"):
            good_call()
            if rank == 0:
                with raises_soon("timed out after 1s", within_s=3):
                    good_call()
                assert_broken("timed out")

    ranks.run(2, body, env={"TIMEOUT_S": 1, "BACKEND": "serial"})


@pytest.mark.timely
@pytest.mark.parametrize("ending", ["Ctrl-C", "timeout"])
def test_a_stopped_store_does_not_hold_its_clients(ending):
    joined, stopped, pressed = SharedEvent(), SharedEvent(), SharedEvent()

    def body(rank):
        ranks.init_tcp_group()
        if rank == 0:
            joined.wait()
            return stopped.send(signal.SIGSTOP)
        joined.mark()
        host = stopped.wait()
        time.sleep(0.1)
        if ending == "Ctrl-C":
            pressed.send(signal.SIGINT, after_s=0.3)
            expected = pressed.raises(None, KeyboardInterrupt, INTERRUPT_S)
        else:
            expected = raises_soon("store failed: it timed out after 1s.*rank 0", within_s=3)
        with expected:
            good_call()
        os.kill(host, signal.SIGCONT)

    ranks.run(2, body, init=False, env={"TIMEOUT_S": 1}, deadline_s=30)


@pytest.mark.timely
@pytest.mark.parametrize("state", ["connecting", "connected", "threads", "serial"])
def test_ctrl_c_ends_a_wait_and_the_peer_hears_of_it(state):
    pressed, ended = SharedEvent(), SharedEvent()

    def body(rank):
        if state == "serial":
            with ranks.expect_path("serial"):
                good_call()
        elif state != "connecting":
            good_call()
        x = torch.ones(1 << 21)
        if rank == 1:
            ended.wait()
            if state != "serial":
                with raises_soon("rank 0 gave up: the call was interrupted"):
                    torch.ops.shmem.all_reduce(x)
            return
        pressed.send(signal.SIGINT, after_s=0.3)
        with pressed.raises(None, KeyboardInterrupt, INTERRUPT_S):
            torch.ops.shmem.all_reduce(x)
        ended.mark()
        assert_broken("interrupted")

    env = {"BACKEND": "serial" if state == "serial" else "auto"}
    ranks.run(2, body, env=env, threads=3 if state == "threads" else 1, deadline_s=30)


@pytest.mark.timely
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_call_that_never_waits(threads):
    pressed = SharedEvent()

    def body(_rank):
        pressed.send(signal.SIGINT, after_s=0.5)
        with pressed.raises(None, KeyboardInterrupt, INTERRUPT_S):
            long_call()
        good_call()

    ranks.run(1, body, threads=threads, deadline_s=30)


@pytest.mark.timely
def test_ctrl_c_ends_planning_here_and_on_the_peer():
    pressed = SharedEvent()

    def body(rank):
        good_call()
        if rank == 0:
            pressed.send(signal.SIGINT, after_s=0.1)
            expected = pressed.raises(None, KeyboardInterrupt, INTERRUPT_S)
        else:
            expected = pressed.raises("rank 0 gave up: the call was interrupted")
        with expected:
            call_that_plans_long(1 << 36)
        assert_broken("interrupted")

    ranks.run(2, body, threads=4, deadline_s=30)


@pytest.mark.timely
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_handlers_own_exception_reaches_the_caller(mode):
    sent = SharedEvent()

    def preempt(*_):
        raise TimeoutError("preempted")

    def body(rank):
        good_call()
        if rank == 0:
            signal.signal(signal.SIGTERM, preempt)
            sent.send(signal.SIGTERM, after_s=0.2)
            with sent.raises("^preempted$", TimeoutError, INTERRUPT_S), mode():
                shmem_ops.all_reduce(torch.ones(4, requires_grad=True))

    ranks.run(2, body, deadline_s=30)


@pytest.mark.timely
def test_a_handler_that_returns_leaves_the_call_alone():
    def body(rank):
        ticks = []
        signal.signal(signal.SIGALRM, lambda *_: ticks.append(None))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        for _ in range(2):
            time.sleep(0.5 * rank)
            good_call()
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert len(ticks) > 5

    ranks.run(2, body, deadline_s=30)


@pytest.mark.timely
def test_a_handler_that_calls_an_operator_does_not_deadlock():
    sent = SharedEvent()

    def body(rank):
        good_call()
        if rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: good_call())
            sent.send(signal.SIGTERM, after_s=0.2)
            with sent.raises("a signal handler made a call on the group during another"):
                good_call()

    ranks.run(2, body, deadline_s=30)


@pytest.mark.timely
def test_ctrl_c_ends_a_wait_for_another_threads_call():
    pressed = SharedEvent()

    def body(rank):
        good_call()
        if rank == 0:
            other = ThreadPoolExecutor(1).submit(good_call)
            time.sleep(0.3)
            pressed.send(signal.SIGINT, after_s=0.2)
            with pressed.raises(None, KeyboardInterrupt, INTERRUPT_S):
                good_call()
            assert "interrupted" in str(other.exception())

    ranks.run(2, body, deadline_s=30)


@pytest.mark.timely
@pytest.mark.parametrize("connected", [False, True])
def test_a_watchdog_thread_ends_a_wait_by_destroying_the_group(connected):
    def body(rank):
        group = dist.new_group()
        if connected:
            good_call(group)
        if rank == 0:
            threading.Timer(0.3, dist.destroy_process_group, [group]).start()
            with raises_soon("the group was destroyed during the call"):
                good_call(group)
        good_call()

    ranks.run(2, body, deadline_s=30)
