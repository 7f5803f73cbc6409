"""Puts and gets of any tensor and any view, to another host."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce

from shmem_ops import symm
from shmem_ops._runtime import remote
from support import ranks
from support.faults import status_bytes
from support.network import Loopback


@pytest.mark.parametrize("sizes", [(2,), (1, 1)], ids=str)
def test_a_tensor_that_holds_no_plain_data_is_read_or_refused(sizes):
    def body(rank):
        box, peer = symm.empty(1000, torch.complex64), 1 - rank
        values = torch.arange(1000.0) * 1j
        for src in (all_reduce(values / 2, "sum", dist.group.WORLD), (-values).conj()):
            symm.put(box, src, peer)
            symm.barrier()
            assert torch.equal(box, values)
            symm.barrier()
            box.zero_()
            symm.barrier()
        word = symm.empty((), torch.int64)
        for target, held_bytes in [(box, 0), (box, 7999), (word, 0)]:
            shrunk = torch.ones_like(target)
            shrunk.untyped_storage().resize_(held_bytes)
            with pytest.raises(RuntimeError, match=f"src is in a storage of {held_bytes} bytes"):
                symm.put(target, shrunk, peer)
            with pytest.raises(RuntimeError, match=f"dst is in a storage of {held_bytes} bytes"):
                symm.get(shrunk, target, peer)

    ranks.run(2, body, enter=Loopback(*sizes).enter)


def test_views_of_many_pieces():
    views = [
        lambda x: x,
        lambda x: x.permute(2, 0, 1),
        lambda x: x[1:, ::3, 5:-7],
        lambda x: x[:, :, ::2].transpose(0, 2),
        lambda x: x[1, :, 3],
    ]

    def body(rank):
        box = symm.empty((3, 150, 700), torch.int32)
        for view in views:
            expected = torch.zeros_like(box.zero_())
            values = torch.arange(view(box).numel(), dtype=torch.int32).view(view(box).shape)
            view(expected).copy_(values + 1 - rank)
            symm.barrier()
            symm.put(view(box), values + rank, 1 - rank)
            symm.get(seen := torch.empty_like(values), view(box), 1 - rank)
            symm.barrier()
            assert torch.equal(box, expected) and torch.equal(seen, values + rank)
        repeated = box[1, :, 3].expand(400, 150)
        symm.get(seen := torch.empty(400, 150, dtype=torch.int32), repeated, 1 - rank)
        assert torch.equal(seen, (values + rank).expand(400, 150))

    # Pieces of a part of a fragment, and of several.
    for workspace_mb in (1, 64):
        ranks.run(2, body, enter=Loopback(1, 1).enter, env={"WORKSPACE_MB": workspace_mb})


def test_a_transposed_view_crosses_as_one_run():
    x = torch.empty(512, 512)
    [(theirs, _)] = remote._pieces(x.t(), x.t(), x.nbytes)
    assert remote._runs(theirs) == (0, x.nbytes, [])


def test_a_large_transfer_takes_less_extra_memory_than_the_workspace():
    def body(rank):
        box, local = symm.empty(32 << 20, torch.int32).zero_(), torch.ones(32 << 20).int()
        symm.put(box[:1000], local[:1000], 1 - rank)
        symm.barrier()
        Path("/proc/self/clear_refs").write_text("5")
        before_bytes = status_bytes("VmHWM")
        if rank == 0:
            symm.put(box, local, 1, non_blocking=True)
            symm.get(local.zero_(), box, 1)
        symm.barrier()
        assert status_bytes("VmHWM") - before_bytes < 16 << 20
        assert (local if rank == 0 else box).all()

    ranks.run(2, body, enter=Loopback(1, 1).enter, env={"WORKSPACE_MB": 16})
