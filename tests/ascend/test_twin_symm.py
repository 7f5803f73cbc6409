"""`shmem_ops.symm` through the Ascend kernel: for CPU tensors on the twin, and on the stand-in."""

import os

import pytest
import torch

from shmem_ops import symm
from support import on_stand_in, on_twin

on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("npu", marks=pytest.mark.npu)])


def run(device, world, body, **settings):
    (on_twin if device == "cpu" else on_stand_in).run(world, body, **settings)


@on_both
def test_a_ring_of_puts_signals_and_waits(device):
    def body(rank):
        inbox = symm.empty(150_001, torch.float32, device=device)
        ready = symm.empty(3, torch.int64, device=device).zero_()
        count = symm.empty((), torch.int32, device=device).zero_()
        assert inbox.device.type == device
        symm.barrier()
        for turn in (1, 2):
            data = torch.arange(150_001.0, device=device) + rank * turn
            # Neighbouring words share a cache line, and must not overwrite each other.
            symm.put_signal(inbox, data, ready[rank], -turn << 33, (rank + 1) % 3)
            symm.signal(ready[rank], -turn << 33, (rank + 2) % 3)
            for peer in {0, 1, 2} - {rank}:
                symm.signal(count, 5, peer, "add")
                symm.wait_until(ready[peer], "le", -turn << 33)
            symm.wait_until(count, "eq", 10 * turn)
            assert torch.equal(inbox.cpu(), torch.arange(150_001.0) + (rank - 1) % 3 * turn)
            symm.fence()
            symm.quiet()
            symm.barrier()

    run(device, 3, body)


@on_both
def test_any_view(device):
    views = [
        lambda x: x[1, 2, 3],
        lambda x: x[:, 1:3],
        lambda x: x[:, ::2, 1:4],
        lambda x: x.permute(2, 0, 1)[1:3],
        lambda x: x[:0],
    ]

    def body(rank):
        x = symm.empty((3, 4, 5), torch.int16, device=device)
        values = torch.arange(60, dtype=torch.int16).view(3, 4, 5)
        for view in views:
            x.zero_()
            symm.barrier()
            symm.put(view(x), view((values + rank).to(device)), 1 - rank)
            symm.barrier()
            expected, back = torch.zeros_like(values), torch.zeros_like(values, device=device)
            view(expected).copy_(view(values) + 1 - rank)
            assert torch.equal(x.cpu(), expected)
            symm.get(view(back), view(x), 1 - rank)
            assert torch.equal(view(back).cpu(), view(values) + rank)
            symm.barrier()

    run(device, 2, body)


@on_both
def test_a_wait_is_bounded_and_what_shmem_lacks_is_refused_by_name(device):
    def body(_rank):
        flag = symm.empty((), torch.int64, device=device).fill_(3)
        for function, arguments, message in [
            (symm.atomic, (flag, "max", 1, 0), "atomic: 'max' returns the old value"),
            (symm.compare_swap, (flag, 0, 1, 0), "'compare_swap' returns the old value"),
            (symm.signal, (flag, 1, 0, "add"), "must be int32 for op 'add'"),
            (symm.put_signal, (flag, flag * 0, flag, 1, 0, "add"), "must be int32 for op 'add'"),
        ]:
            with pytest.raises(RuntimeError, match=message):
                function(*arguments)
        os.environ["TWIN_CLOCK_SPEED"] = "100"
        with pytest.raises(RuntimeError, match=r"wait_until for 7 timed out .* the signal was 3"):
            symm.wait_until(flag, "ge", 7)
            # On a device, it is a later call that raises.
            flag.cpu()
            symm.wait_until(flag, "eq", 3)
        symm.wait_until(flag, "eq", 3)

    run(device, 1, body)


@on_both
def test_memory_is_freed_once_every_rank_has_dropped_it(device):
    def heaps():
        with open("/proc/self/maps") as maps:
            return sum("twin-heaps" in line for line in maps)

    def body(rank):
        view = symm.empty(8, torch.int32, device=device).fill_(7)[2:]
        if rank == 0:
            del view
        for _ in range(3):
            symm.empty(8, torch.int32, device=device)
            # The group's, the first and the latest.
            assert heaps() == 3
        if rank == 1:
            assert view.tolist() == [7] * 6
            del view
        symm.empty(8, torch.int32, device=device)
        assert heaps() == 2
        with pytest.raises(RuntimeError, match="ranks disagree"):
            symm.empty(8 + rank, torch.int32, device=device)

    run(device, 2, body)


def test_a_group_across_servers_is_refused():
    def body(_rank):
        with pytest.raises(RuntimeError, match="spans servers"):
            symm.empty(8, torch.int32)

    on_twin.run(2, body, env=lambda rank: {"HOST": rank})
