"""Too little of anything is an error on every rank, and very large tensors work."""

import contextlib
import os
import resource

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from support import ranks
from support.faults import good_call, open_handles, raises_soon, status_bytes


@contextlib.contextmanager
def limit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def spare_descriptors(count):
    with limit(resource.RLIMIT_NOFILE, 256):
        hoard = []
        with contextlib.suppress(OSError):
            while True:
                hoard.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(hoard.pop())
        try:
            yield
        finally:
            for descriptor in hoard:
                os.close(descriptor)


def test_a_workspace_larger_than_the_memory(monkeypatch):
    def body(_rank):
        with raises_soon(r"need \d+ MiB of memory, but only \d+ MiB is available"):
            good_call()
        monkeypatch.setenv("SHMEM_OPS_WORKSPACE_MB", "1")
        good_call()
        ranks.assert_all_fused()

    ranks.run(3, body, env={"WORKSPACE_MB": 1 << 40})


@pytest.mark.parametrize(
    ("kind", "short"),
    [(resource.RLIMIT_AS, 0), (resource.RLIMIT_AS, 2), (resource.RLIMIT_FSIZE, 0)],
)
def test_a_rank_that_cannot_have_the_heap(kind, short):
    def body(rank):
        room_bytes = (status_bytes("VmSize") if kind == resource.RLIMIT_AS else 0) + (150 << 20)
        with (
            limit(kind, room_bytes) if rank == short else contextlib.nullcontext(),
            raises_soon(f"rank {short} could not connect: cannot set up its shared memory", 5),
        ):
            good_call()
        assert not [held for held in open_handles() if "memfd" in held]
        good_call()
        ranks.assert_all_fused()

    ranks.run(3, body)


@pytest.mark.parametrize("init", [ranks.init_group, ranks.init_tcp_group])
@pytest.mark.parametrize("short", [0, 1])
def test_too_few_descriptors_at_each_point_of_connecting(short, init):
    def body(rank):
        init()
        outcomes = []
        for spare in range(5):
            group = dist.new_group()
            dist.barrier()
            try:
                with spare_descriptors(spare) if rank == short else contextlib.nullcontext():
                    good_call(group)
                outcomes.append("connected")
            except RuntimeError as error:
                assert "Too many open files" in str(error)
                assert rank == short or f"rank {short} " in str(error)
                outcomes.append("refused")
            dist.barrier()
            dist.destroy_process_group(group)
        good_call()
        ranks.assert_all_fused()
        return outcomes

    first, *others = ranks.run(3, body, init=False, deadline_s=30)
    assert others == [first] * 2
    assert (first[0], first[-1]) == ("refused", "connected")


def test_a_connected_group_needs_no_more_descriptors():
    def body(_rank):
        good_call()
        with spare_descriptors(0):
            good_call()

    ranks.run(2, body)


def test_planning_is_bounded_under_a_cap_on_memory():
    def gather(rows, depth, cols, held=1):
        a, b = torch.ones(1, held).expand(rows, depth), torch.ones(held, 1).expand(depth, cols)
        return shmem_ops.allgather_matmul(a, b, gather_output=False)[0]

    def body(_rank):
        good_call()
        with limit(resource.RLIMIT_AS, status_bytes("VmSize") + (1536 << 20)):
            for shape in [(1, 1 << 40, 1), (1 << 20, 1 << 20, 1), (16, 1 << 22, 1 << 20)]:
                with pytest.raises(RuntimeError, match=r"too large: .* at most 262144: split it"):
                    gather(*shape)
            counts, a, b = [1] * (1 << 20), torch.ones(1 << 20, 1), torch.ones(1 << 19, 1, 1)
            with pytest.raises(RuntimeError, match="too large"):
                shmem_ops.alltoallv_grouped_matmul(a, b, counts, counts)
            table = torch.tensor([[1, 0], [0, 1]])
            for count, reason in [
                (1 << 23, "twice"),
                (1 << 26, "twice|not enough memory"),
                ((1 << 26) + 1, "at most 67108864"),
            ]:
                blocks = torch.zeros(1, dtype=torch.int64).expand(count)
                with pytest.raises(RuntimeError, match=reason):
                    shmem_ops.kv_shuffle(a, a.clone(), table, blocks, blocks)
            # Over a thousand messages.
            assert gather(1 << 12, 1 << 14, 1, held=1 << 14).eq(1 << 14).all()
        ranks.assert_all_fused()

    ranks.run(2, body, env={"WORKSPACE_MB": 1}, deadline_s=60)


def test_a_result_past_two_to_the_31_elements():
    def body(rank):
        # Distinct rows of one byte each, so that only the results take memory.
        rows = (torch.arange(1 << 10) % 101 + rank).to(torch.uint8)
        got = shmem_ops.all_gather(rows[:, None].expand(-1, (1 << 20) + 64))
        assert got.numel() > 1 << 31
        expected = torch.cat([rows - rank, rows - rank + 1])
        assert torch.equal(got.amin(1), expected)
        assert torch.equal(got.amax(1), expected)
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_a_flat_tensor_past_two_to_the_30_elements():
    def body(rank):
        x = torch.full([(1 << 30) + 4096], rank + 1, dtype=torch.uint8)
        assert torch.stack(shmem_ops.all_reduce(x, out=x).aminmax()).tolist() == [3, 3]
        ranks.assert_all_fused()

    ranks.run(2, body)


@pytest.mark.parametrize("operator", ["allgather_matmul", "matmul_reduce_scatter"])
def test_an_operand_that_reaches_past_two_to_the_32_elements(operator):
    def body(_rank):
        # Only the pages that are touched exist.
        a = torch.empty(6, 1 << 30, dtype=torch.bfloat16)[:, :8]
        a.copy_(torch.arange(6)[:, None])
        got = getattr(shmem_ops, operator)(a, torch.ones(8, 4, dtype=torch.bfloat16))
        if operator == "allgather_matmul":
            assert got[0][:, 0].tolist() == [0, 8, 16, 24, 32, 40] * 2
        else:
            assert got[:, 0].tolist() == [[0, 16, 32], [48, 64, 80]][dist.get_rank()]
        ranks.assert_all_fused()

    ranks.run(2, body)
