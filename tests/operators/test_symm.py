"""Symmetric tensors and one-sided operations, between real processes."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops import symm
from support import ranks
from support.network import Loopback

anywhere = pytest.mark.parametrize("hosts", [Loopback(3), Loopback(2, 1)], ids=["near", "far"])


def mappings():
    return Path("/proc/self/maps").read_text().count("memfd:shmem-ops")


def zeros(shape, dtype=torch.int64, group=None):
    x = symm.empty(shape, dtype, group).zero_()
    symm.barrier(group)
    return x


@pytest.mark.parametrize("sizes", [(1,), (3,), (2, 1)], ids=str)
def test_put_and_get_touch_only_the_view(sizes):
    world = sum(sizes)

    def body(rank):
        right, left = (rank + 1) % world, (rank - 1) % world
        for dtype in (torch.bfloat16, torch.int8, torch.complex64):
            x = zeros((5, 8), dtype)
            values = torch.arange(12).view(4, 3).to(dtype)
            symm.put(x[1:4, ::2].t(), values + rank, right, non_blocking=True)
            symm.put(x[:0], torch.ones(0, 8, dtype=dtype), right)
            symm.fence()
            symm.quiet()
            symm.barrier()
            expected = torch.zeros(5, 8, dtype=dtype)
            expected[1:4, ::2] = (values + left).t()
            assert torch.equal(x, expected)

            got = torch.zeros(2, 4, dtype=dtype)
            symm.get(got[1], x[2, ::2], right)
            assert got.tolist() == [[0] * 4, (values[:, 1] + rank).tolist()]
        assert [symm.empty(shape, torch.int32).shape for shape in [(), 3, (0, 2)]] == [
            (),
            (3,),
            (0, 2),
        ]

    ranks.run(world, body, enter=Loopback(*sizes).enter)


@anywhere
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_ring_never_sees_a_signal_before_its_data(dtype, hosts):
    def body(rank):
        inbox, (ready, taken) = zeros(5000), zeros(2, dtype)
        for step in range(1, 200):
            symm.put_signal(inbox, torch.full((5000,), step), ready, step, (rank + 1) % 3)
            symm.wait_until(ready, "eq", step)
            assert inbox.eq(step).all()
            symm.signal(taken, 1, (rank - 1) % 3, op="add")
            symm.wait_until(taken, "ge", step)

    ranks.run(3, body, enter=hosts.enter)


@anywhere
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_atomics(dtype, hosts):
    def body(rank):
        words, total = zeros(4, dtype), zeros(1)
        tickets = [symm.atomic(words[0], "add", 1, 0) for _ in range(500)]
        symm.atomic(words[1], "max", [7, -9, 3][rank], 0)
        swapped = symm.atomic(words[2], "swap", -1 - rank, 0)
        for _ in range(30):
            while symm.compare_swap(words[3], 0, 1 + rank, 0) != 0:
                os.sched_yield()
            seen = torch.empty(1, dtype=torch.int64)
            symm.get(seen, total, 0)
            symm.put_signal(total, seen + 1, words[3], 0, 0)
        symm.barrier()
        return tickets, swapped, words.tolist(), int(total)

    tickets, swapped, words, totals = zip(*ranks.run(3, body, enter=hosts.enter), strict=True)
    assert sorted(ticket for own in tickets for ticket in own) == list(range(1500))
    assert sorted([*swapped, words[0][2]]) == [-3, -2, -1, 0]
    assert (words[0][:2], words[1], totals) == ([1500, 7], [0] * 4, (90, 0, 0))


def test_each_comparison_ends_or_times_out():
    def body(_rank):
        word = zeros(1).fill_(5)
        met = {"eq": [5], "ne": [4, 6], "gt": [4], "ge": [4, 5], "lt": [6], "le": [5, 6]}
        for cmp, values in met.items():
            for value in values:
                symm.wait_until(word, cmp, value)
            for value in {4, 5, 6} - set(values):
                with pytest.raises(RuntimeError, match=f"timed out .* be {cmp} {value}: it is 5"):
                    symm.wait_until(word, cmp, value)

    ranks.run(1, body, env={"TIMEOUT_S": 0.1})


def test_a_wait_holds_up_no_other_thread():
    def body(rank):
        word = zeros(1)
        waiter = threading.Thread(target=symm.wait_until, args=(word, "eq", 1))
        waiter.start()
        time.sleep(0.1)
        assert shmem_ops.all_reduce(torch.ones(1)) == 2
        assert waiter.is_alive()
        symm.barrier()
        symm.put(word, torch.tensor([1]), 1 - rank)
        waiter.join()

    ranks.run(2, body)


@pytest.mark.parametrize("sizes", [(2,), (1, 1)], ids=str)
def test_a_wait_ends_with_its_peer_or_an_interrupt(sizes):
    def body(rank):
        word = zeros(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            symm.wait_until(word, "eq", 1)
        symm.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match=r"symm\.wait_until: rank 1 died"):
            symm.wait_until(word, "eq", 1)

    ranks.run(2, body, killed=[1], enter=Loopback(*sizes).enter)


def test_an_empty_on_which_ranks_disagree_raises_on_all():
    def body(rank):
        mistakes = [
            ((5,), torch.int32, r"ranks disagree.*\[5\]"),
            ((4,), torch.float32, "ranks disagree.*float32"),
            ((-4,), torch.int32, r"shape and dtype are \(-4,\)"),
        ]
        for shape, dtype, text in mistakes:
            with pytest.raises(RuntimeError, match=text):
                symm.empty(*((shape, dtype) if rank == 2 else ((4,), torch.int32)))
        with pytest.raises(RuntimeError, match=r"symmetric tensors .* need \d+ MiB"):
            symm.empty(2**50, torch.int32)
        assert zeros(4).shape == (4,)

    ranks.run(3, body)


def test_bad_arguments_are_named_and_write_nothing():
    def body(rank):
        x, ones = zeros(4, torch.int32), torch.ones(4, dtype=torch.int32)
        elsewhere = symm.empty(1, torch.int32, dist.new_group())
        mistakes = [
            (symm.put, (ones, ones, 1), "put: dst is an ordinary tensor"),
            (symm.put, (x[2:], ones, 1), r"src is int32\[4\], but must be int32\[2\]"),
            (symm.put, (x, ones.float(), 1), r"src is float32\[4\]"),
            (symm.put, (x, ones.to("meta"), 1), "src is on device meta, but must be on cpu or npu"),
            (symm.put, (x, [1] * 4, 1), "src is a list"),
            (symm.put, (x, ones, 2), r"pe is 2, but must be .* 0\.\.=1"),
            (symm.get, (ones, x, -1), "get: pe is -1"),
            (symm.get, (x, x.clone(), 1), "src is an ordinary tensor"),
            (symm.put_signal, (x, ones, x, 1, 1), r"signal is int32\[4\], but must be one element"),
            (symm.put_signal, (x, ones, x[0], 2**31, 1), "value is 2147483648.*fits in"),
            (symm.put_signal, (x, ones, elsewhere, 1, 1), "signal is of another group"),
            (symm.signal, (x[0], 1, 1, "max"), "op is 'max', but must be one of 'set', 'add'"),
            (symm.atomic, (x.view(torch.float32)[0], "add", 1, 1), r"target is float32\[\]"),
            (symm.compare_swap, (x[0], 0.5, 1, 1), "expected is 0.5"),
            (symm.wait_until, (x[0], "==", 0), "cmp is '=='"),
            (symm.quiet, ("nameless",), "group is 'nameless'"),
        ]
        for function, arguments, text in mistakes:
            with pytest.raises(RuntimeError, match=text):
                function(*arguments)
        symm.barrier()
        assert not x.any()

    ranks.run(2, body)


def test_memory_goes_with_the_last_view_and_outlives_its_group():
    def body(rank):
        group = dist.new_group([1, 2])
        if rank == 0:
            return
        symm.barrier(group)
        before = mappings()
        view = zeros(1 << 20, group=group)[5:6]
        symm.signal(view, rank, 2 - rank)
        symm.barrier(group)
        assert mappings() == before + 1
        dist.destroy_process_group(group)
        with pytest.raises(RuntimeError, match="group has been destroyed"):
            symm.put(view, torch.tensor([0]), 0)
        assert view == 3 - rank
        del view
        assert mappings() == before - 1

    ranks.run(3, body)


def test_memory_stays_while_another_host_can_reach_it():
    def body(rank):
        symm.barrier()
        before, x = mappings(), zeros(1 << 16)
        if rank == 0:
            del x
        symm.barrier()
        if rank == 1:
            symm.put(x, torch.ones_like(x), 0)
            assert symm.atomic(x[7], "add", 1, 0) == 1
            del x
        end_s = time.monotonic() + 20
        while mappings() > before:
            assert time.monotonic() < end_s
            time.sleep(0.01)

    ranks.run(2, body, enter=Loopback(1, 1).enter)


def test_calls_show_in_torchs_profiler():
    def body(_rank):
        with torch.profiler.profile() as profile:
            word = zeros(1)
            symm.signal(word, 1, 0)
            symm.wait_until(word, "eq", 1)
        names = {event.name for event in profile.events()}
        assert {f"shmem::symm.{name}" for name in ("empty", "signal", "wait_until")} <= names

    ranks.run(1, body)
