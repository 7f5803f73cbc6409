"""A forked child has no part in its parent's groups, and nobody else can get at a heap."""

import contextlib
import os
import signal
import stat
import threading
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import shmem_ops
from support import ranks
from support.faults import SharedEvent, good_call, open_handles, raises_soon

FORKED = "shmem.matmul_reduce_scatter: the group belongs to the process that this one was forked"


def in_a_child(body):
    child = os.fork()
    if child == 0:
        try:
            signal.alarm(20)
            body()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def assert_shut_out(*groups):
    assert open_handles() == []
    for group in groups:
        with raises_soon(FORKED):
            good_call(group)


@pytest.mark.timely
@pytest.mark.parametrize("world", [1, 2])
def test_a_child_is_refused_every_inherited_group(world):
    def body(_rank):
        unused = dist.new_group()
        good_call()
        assert open_handles() != []
        in_a_child(lambda: in_a_child(lambda: assert_shut_out(None, unused)))
        in_a_child(lambda: assert_shut_out(None, unused))
        good_call()
        good_call(unused)
        ranks.assert_all_fused()

    ranks.run(world, body)


@pytest.mark.timely
@pytest.mark.parametrize("connected", [False, True])
def test_even_while_another_thread_is_in_a_call(connected):
    forked = SharedEvent()

    def body(rank):
        if connected:
            good_call()
        if rank == 1:
            forked.wait()
            return good_call()
        caller = threading.Thread(target=good_call)
        caller.start()
        for _ in range(10):
            time.sleep(0.02)
            in_a_child(lambda: assert_shut_out(None))
        forked.mark()
        caller.join()
        assert ranks.calls("fused") == 1 + connected

    ranks.run(2, body)


def test_a_child_may_make_a_group_of_its_own():
    def child():
        dist.destroy_process_group()
        ranks.init_group("children")
        assert shmem_ops.all_reduce(torch.full((3,), 5.0)).tolist() == [10] * 3
        dist.barrier()
        dist.destroy_process_group()

    def body(_rank):
        good_call()
        in_a_child(child)
        good_call()
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_data_loader_workers_come_and_go():
    def body(_rank):
        good_call()
        for _ in range(2):
            for batch in DataLoader(torch.arange(8.0), batch_size=2, num_workers=2):
                assert torch.equal(shmem_ops.all_reduce(batch), 2 * batch)
        with pytest.raises(RuntimeError, match="forked"):
            next(iter(DataLoader([0], num_workers=1, collate_fn=lambda _: good_call())))
        good_call()

    ranks.run(2, body)


@pytest.mark.timely
@pytest.mark.parametrize("init", [ranks.init_group, ranks.init_tcp_group])
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("connected", [False, True])
def test_a_child_does_not_keep_a_dead_rank_looking_alive(connected, victim, init):
    born, death = SharedEvent(), SharedEvent()

    def body(rank):
        init(timeout_s=3600)
        if connected:
            good_call()
        if rank == victim:
            if os.fork() == 0:
                born.mark()
                time.sleep(10)
                os._exit(0)
            time.sleep(0.5)
            death.die()
        child = born.wait()
        with death.raises(f"rank {victim} died"):
            good_call()
        os.kill(child, signal.SIGKILL)

    ranks.run(2, body, init=False, killed={victim}, deadline_s=30)


def test_the_heap_has_no_name_and_no_permissions_and_is_not_passed_to_programs():
    def body(_rank):
        good_call()
        heaps = []
        for link in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "memfd:shmem-ops" in os.readlink(link):
                    heaps.append(int(link.name))
        (heap,) = heaps
        status = os.fstat(heap)
        assert (status.st_nlink, stat.S_IMODE(status.st_mode)) == (0, 0)
        assert not os.get_inheritable(heap)
        with pytest.raises(PermissionError):
            os.ftruncate(heap, 0)

    ranks.run(2, body)
