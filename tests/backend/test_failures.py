"""The back end has the operators' errors and deadlines, be a call blocking or not."""

import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import shmem_ops
from shmem_ops._torch_compat import all_gather_single
from support import ranks
from support.faults import INTERRUPT_S, SharedEvent, raises_soon

pytestmark = pytest.mark.timely


def good_call():
    dist.all_reduce(x := torch.ones(3))
    assert x.tolist() == [dist.get_world_size()] * 3


def test_mismatched_calls_are_named_and_the_group_goes_on():
    def body(rank):
        x, large = torch.ones(4), torch.ones(2, 50_000 + rank)
        cases = {
            r"rank 0 called all_reduce\(float32\[4\].* rank 1 called all_reduce\(float32\[5\]": (
                lambda **how: dist.all_reduce(torch.ones(4 + rank), **how)
            ),
            "op=sum.*op=max": lambda **how: dist.all_reduce(
                x, [ReduceOp.SUM, ReduceOp.MAX][rank], **how
            ),
            "root=0.*root=1": lambda **how: dist.broadcast(x, rank, **how),
            "called barrier.*called all_reduce": lambda **how: (
                dist.all_reduce(x, **how) if rank else dist.barrier(**how)
            ),
            "50000.*50001": lambda **how: dist.all_to_all_single(large.clone(), large, **how),
            "rank 0 sends 3 elements to rank 1.* expects 2": lambda **how: dist.all_to_all_single(
                x.clone(), x, [[1, 3], [2, 2]][rank], [[1, 3], [2, 2]][rank], **how
            ),
            "only Gloo can take": lambda **how: dist.all_reduce(
                x.to_sparse() if rank else x, **how
            ),
        }
        for message, call in cases.items():
            with raises_soon(message):
                call()
            work = call(async_op=True)
            future = work.get_future()
            for wait in (future.wait, work.wait):
                with raises_soon(message):
                    wait()
            assert work.is_completed() and not work.is_success()
            good_call()
        with raises_soon("ranks disagree"):
            shmem_ops.all_reduce(x) if rank else dist.all_reduce(x)
        good_call()

    ranks.run(2, body, backend="shmem")


def test_bad_arguments_fail_on_every_rank():
    def body(rank):
        x, freed = torch.ones(4), torch.ones(4)
        freed.untyped_storage().resize_(0)
        cases = {
            "must divide equally": lambda **how: all_gather_single(torch.ones(7), x, **how),
            "must have as many in both": lambda **how: all_gather_single(x.clone(), x, **how),
            "all tensors must be": lambda **how: all_gather_single(torch.ones(8).int(), x, **how),
            "list has 3 tensors": lambda **how: dist.all_gather([x] * 3, x, **how),
            "BAND with dtype float32": lambda **how: dist.all_reduce(x, ReduceOp.BAND, **how),
            "split sizes are": lambda **how: dist.all_to_all_single(x, x, [5, -1], [2, 2], **how),
            "root is 2": lambda **how: dist.broadcast(x, group_src=2, **how),
            "storage of 0 bytes": lambda **how: dist.all_reduce(freed, **how),
        }
        for message, call in cases.items():
            for is_async in (False, True):
                with raises_soon(f"rank 0 refused.*{message}" if rank else message):
                    dist.all_reduce(x) if rank else call(async_op=is_async)
                good_call()

    ranks.run(2, body, backend="shmem")


def test_a_death_reaches_every_queued_call():
    death = SharedEvent()

    def body(rank):
        good_call()
        if rank == 1:
            death.die(0.2)
            time.sleep(60)
        x = torch.ones(3, 50_000)
        works = [dist.all_to_all_single(x.clone(), x, async_op=True) for _ in range(3)]
        for wait in (works[0].get_future().wait, works[2].wait, dist.barrier):
            with death.raises("rank 1 died"):
                wait()
        dist.destroy_process_group()

    ranks.run(3, body, backend="shmem", killed={1})


def test_timeouts_of_a_group_and_of_a_call():
    brief, done = timedelta(seconds=0.3), SharedEvent()

    def body(rank):
        groups = [dist.new_group() for _ in range(2)]
        for group in groups:
            dist.barrier(group)
        unconnected = dist.new_group()
        if rank == 1:
            return done.wait()
        dist.distributed_c10d._set_pg_timeout(brief, groups[0])
        calls = [
            lambda: dist.all_reduce(torch.ones(1), group=groups[0], async_op=True).wait(),
            lambda: groups[1].allreduce(torch.ones(1), timeout=brief).wait(),
            lambda: unconnected.barrier(timeout=brief).wait(),
        ]
        for call in calls:
            with raises_soon("timed out after 300ms waiting for rank 1"):
                call()
        done.mark()

    ranks.run(2, body, backend="shmem")


@pytest.mark.parametrize("is_async", [False, True])
def test_ctrl_c_ends_a_wait(is_async):
    interrupt, done = SharedEvent(), SharedEvent()

    def body(rank):
        good_call()
        if rank == 1:
            return done.wait()
        interrupt.send(signal.SIGINT, 0.2)
        with interrupt.raises(None, KeyboardInterrupt, INTERRUPT_S):
            dist.all_reduce(torch.ones(1), async_op=is_async).wait()
        done.mark()

    ranks.run(2, body, backend="shmem")


def test_ctrl_c_ends_planning_and_the_peer_hears_of_it():
    interrupt, done = SharedEvent(), SharedEvent()

    def body(rank):
        good_call()
        # Its pages are never touched.
        x = torch.empty(6 << 30, dtype=torch.uint8)
        if rank != 0:
            done.wait()
            with raises_soon("rank 0 gave up: the call was interrupted", 30):
                dist.all_reduce(x)
            return
        interrupt.send(signal.SIGINT, 0.05)
        with interrupt.raises(None, KeyboardInterrupt, INTERRUPT_S):
            dist.all_reduce(x)
        done.mark()

    ranks.run(3, body, backend="shmem", env={"WORKSPACE_MB": 1})


def test_a_call_with_too_many_messages_is_refused_and_the_group_goes_on():
    def body(_rank):
        # Its pages are never touched.
        with raises_soon("the call is too large", 30):
            dist.all_reduce(torch.empty(6 << 30, dtype=torch.uint8))
        dist.all_reduce(x := torch.ones(1))
        assert x == 4

    ranks.run(4, body, backend="shmem", env={"WORKSPACE_MB": 1})
