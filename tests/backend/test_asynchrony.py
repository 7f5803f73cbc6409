"""Asynchronous calls return at once, go on by themselves, and keep their order."""

import os
import subprocess
import sys
import threading
import time
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import shmem_ops
from support import network, ranks
from support.faults import SharedEvent


@pytest.mark.parametrize("hosts", [network.Loopback(2), network.Loopback(1, 1)], ids=["1", "2"])
def test_calls_return_before_the_peer_arrives_and_end_without_a_wait(hosts):
    started = [SharedEvent(), SharedEvent()]

    def body(rank):
        # The first call also connects.
        for event in started:
            if rank == 1:
                event.wait()
            work = dist.all_reduce(x := torch.ones(1 << 20), async_op=True)
            future = work.get_future().then(lambda done: done.value()[0].sum())
            if rank == 0:
                with pytest.raises(RuntimeError, match="timed out"):
                    work.wait(timedelta(milliseconds=20))
                assert not work.is_completed() and not future.done()
                event.mark()
            # Python that never lets go of the interpreter by itself.
            while not future.done():
                pass
            assert future.value() == 2 << 20 and work.is_success() and work.result()[0] is x
        ranks.assert_all_fused()

    ranks.run(2, body, backend="shmem", enter=hosts.enter)


def test_calls_keep_their_order_with_operators_and_sends_among_them():
    def body(rank):
        x, gathered = torch.ones(4, 8), torch.empty(2, 4, 8)
        for step in range(20):
            time.sleep(0.005 * (step % 2 == rank))
            x.fill_(1)
            dist.all_reduce(x, async_op=True)
            dist.all_reduce(x, async_op=True)
            assert torch.equal(shmem_ops.matmul_allreduce(x, torch.eye(8)), torch.full((4, 8), 8.0))
            dist.all_reduce(x, async_op=True)
            dist.all_gather(list(gathered), x)
            assert (gathered == 8).all()
            work = dist.all_reduce(x, async_op=True)
            dist.send(x, 1) if rank == 0 else dist.recv(gathered[0], 0)
            assert rank == 0 or (gathered[0] == 16).all()
            work.wait()
        # A send of another tensor does not wait for the collective that its peer has yet to start.
        if rank == 1:
            dist.recv(gathered, 0)
        work = dist.all_reduce(x, async_op=True)
        if rank == 0:
            dist.send(gathered, 1)
        work.wait()

    ranks.run(2, body, backend="shmem")


def test_groups_do_not_wait_for_each_other_and_callbacks_may_make_calls():
    def body(rank):
        groups, x = [dist.group.WORLD, dist.new_group()], torch.ones(2, 1)
        works = [dist.all_reduce(x[i], group=groups[i], async_op=True) for i in (rank, 1 - rank)]
        assert all(work.wait() for work in works) and x.tolist() == [[2], [2]]

        def again(done):
            return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

        time.sleep(0.05 * rank)
        assert dist.all_reduce(x, async_op=True).get_future().then(again).wait().sum() == 16

    ranks.run(2, body, backend="shmem")


def test_blocking_calls_start_no_thread():
    def body(_rank):
        def ours():
            names = [task.read_text() for task in Path("/proc/self/task").glob("*/comm")]
            return [name for name in names if name.startswith("shmem-ops-q")]

        dist.barrier()
        dist.all_reduce(torch.ones(1))
        assert not ours() and threading.active_count() == 1
        dist.barrier(async_op=True).wait()
        while not ours():
            time.sleep(0.01)
        dist.destroy_process_group()
        while ours():
            time.sleep(0.01)

    ranks.run(2, body, backend="shmem", deadline_s=30)


def test_a_queued_call_waits_for_a_functional_result_and_keeps_its_memory():
    def body(rank):
        other = dist.new_group()
        for group in (None, other):
            dist.all_reduce(torch.ones(1), group=group)
        time.sleep(0.2 * rank)
        pending = functional.all_reduce(torch.ones(3), "sum", dist.group.WORLD)
        dist.all_reduce(pending, group=other, async_op=True).wait()
        assert pending.tolist() == [4] * 3

        if rank == 1:
            replaced.wait()
        work = dist.all_reduce(x := torch.ones(1 << 20), async_op=True)
        if rank == 0:
            storage, x.data = weakref.ref(x.untyped_storage()), torch.zeros(1)
            assert storage() is not None
            replaced.mark()
        work.wait()
        assert x[0] == 2 * rank
        ranks.assert_all_fused()

    replaced = SharedEvent()
    ranks.run(2, body, backend="shmem")


def test_a_queued_call_on_gloo_fills_inference_tensors():
    @torch.inference_mode()
    def body(rank):
        out = torch.empty(2, 3)
        dist.all_gather(list(out), torch.full([3], float(rank)), async_op=True).wait()
        assert out.tolist() == [[0] * 3, [1] * 3] and ranks.used("serial") == {"all_gather": 1}

    ranks.run(2, body, backend="shmem", env={"BACKEND": "serial"})


def test_a_program_that_ends_finishes_its_queued_calls(tmp_path):
    program = """if True:
    import sys, time, torch, torch.distributed as dist, shmem_ops
    rank = int(sys.argv[1])
    dist.init_process_group("shmem", init_method=sys.argv[2], rank=rank, world_size=2)
    dist.all_reduce(torch.ones(1))
    time.sleep(1.5 * rank)
    work = dist.broadcast(x := torch.full([1 << 22], 7.0 - rank), 0, async_op=True)
    assert rank == 0 or (work.wait() and x.eq(7).all())
    """
    store, env = (tmp_path / "store").as_uri(), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    programs = [subprocess.Popen([sys.executable, "-c", program, r, store], env=env) for r in "01"]
    try:
        assert [own.wait(120) for own in programs] == [0, 0]
    finally:
        for own in programs:
            own.kill()
