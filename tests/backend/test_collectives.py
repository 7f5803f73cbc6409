"""Every collective gives what Gloo gives, and runs as a plan."""

import ctypes
import itertools
import platform
import struct
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

import shmem_ops
from shmem_ops._torch_compat import all_gather_single, reduce_scatter_single
from support import network, ranks
from support.c10d import CALLS, values

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]


def compare_with_gloo(rank, sizes, dtypes=(torch.float32,)):
    gloo, expected = dist.new_group(backend="gloo"), Counter()
    cases = itertools.product(CALLS.values(), sizes, dtypes)
    for step, (call, size, dtype) in enumerate(cases):
        make = lambda: values(rank, step, dtype)  # noqa: B023, E731
        want, _ = call(make(), size, gloo, False)
        got, work = call(make(), size, dist.group.WORLD, step % 3 == 0)
        if work:
            work.wait()
        torch.testing.assert_close(got, want, rtol=0, atol=0, msg=f"{call.__name__} of {size}")
        expected[call.counted_as] += 1
    assert (ranks.used("fused"), ranks.used("serial")) == (expected, {})


@pytest.mark.parametrize(("world", "threads"), [(1, 1), (2, 2), (3, 1)])
def test_on_one_host(world, threads):
    def body(rank):
        compare_with_gloo(rank, [0, 1, 7, 150_001], [torch.float32, torch.uint8])

    ranks.run(world, body, backend="shmem", threads=threads, env={"WORKSPACE_MB": 2})


@pytest.mark.parametrize("sizes", [(1, 1), (2, 3)])
def test_across_hosts(sizes):
    def body(rank):
        compare_with_gloo(rank, [0, 5, 60_001])
        x = torch.full((100_000,), rank + 1.0)
        dist.all_reduce(x, ReduceOp.AVG)
        assert torch.equal(x, torch.full_like(x, (hosts.world + 1) / 2))

    hosts = network.Loopback(*sizes)
    ranks.run(hosts.world, body, backend="shmem", enter=hosts.enter, env={"WORKSPACE_MB": 2})


def forbid_reading_other_processes():
    """As a container's seccomp profile may."""
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program, libc = struct.pack("HP", len(steps), ctypes.addressof(code)), ctypes.CDLL(None)
    no_new_privileges, seccomp, zero = 38, 22, ctypes.c_ulong(0)
    assert libc.prctl(no_new_privileges, ctypes.c_ulong(1), zero, zero, zero) == 0
    assert libc.prctl(seccomp, ctypes.c_ulong(2), program) == 0


@pytest.mark.parametrize("is_allowed", [True, False])
def test_a_peers_tensor_is_copied_once_if_every_rank_may_read_it(is_allowed, tmp_path):
    def body(rank):
        if rank == 1 and not is_allowed:
            forbid_reading_other_processes()
        out = torch.empty(2, 50_000)
        dist.all_to_all_single(out, torch.arange(2.0).add(10 * rank).repeat(50_000, 1).t().clone())
        assert torch.equal(out, torch.tensor([[rank], [rank + 10.0]]).expand_as(out))

    ranks.run(2, body, backend="shmem", env={"TRACE": tmp_path})
    steps = "".join(file.read_text() for file in tmp_path.iterdir() if file.is_file())
    assert ('"lend"' in steps, '"put (' in steps) == (is_allowed, not is_allowed)


def test_every_reduction_and_type_of_gloos():
    def body(rank):
        gloo, compared = dist.new_group(backend="gloo"), 0
        dtypes = [*FLOATS, *INTEGERS, torch.int16, torch.bool, torch.complex64]
        names = [name for name in ReduceOp.RedOpType.__members__ if name != "PREMUL_SUM"]
        for dtype, name in itertools.product(dtypes, names):
            op, want = getattr(ReduceOp, name), values(rank, 0, dtype)(99)
            got = want.clone()
            try:
                dist.all_reduce(want, op, gloo)
            except (RuntimeError, ValueError):
                continue
            dist.all_reduce(got, op)
            exact = {} if name == "AVG" else {"rtol": 0, "atol": 0}
            torch.testing.assert_close(got, want, **exact, msg=f"{name} of {dtype}")
            compared += 1
        assert compared >= 44
        assert ranks.used() == {"all_reduce": compared}

    ranks.run(3, body, backend="shmem")


def test_any_layout_and_any_overlap():
    def body(rank):
        whole = torch.arange(24.0).view(4, 6)
        for view in (torch.t, lambda x: x[:, ::2], lambda x: x[1:3, 2:5], lambda x: x[2, 3]):
            x, want = whole * (rank + 1), whole * (rank + 1)
            view(want).copy_(view(whole) * 3)
            dist.all_reduce(view(x))
            assert torch.equal(x, want)

        for size in (3, 40_000):
            every = torch.arange(2.0 * size)
            x = torch.zeros_like(every)
            own = x.chunk(2)[rank].copy_(every.chunk(2)[rank])
            all_gather_single(x, own)
            assert torch.equal(x, every)
            reduce_scatter_single(own, x)
            assert torch.equal(own, 2 * every.chunk(2)[rank])
            # The output is the peer's share of the input.
            x = every.clone()
            reduce_scatter_single(x.chunk(2)[1 - rank], x)
            assert torch.equal(x.chunk(2)[1 - rank], 2 * every.chunk(2)[rank])
            x = every + rank
            dist.all_to_all_single(x, x)
            assert torch.equal(x, torch.cat([every.chunk(2)[rank] + peer for peer in (0, 1)]))
            x = torch.ones(size)
            dist.all_reduce_coalesced([x, x])
            assert torch.equal(x, torch.full_like(x, 2))

        x = torch.tensor([1 + 2j, 3 - 1j]) * (1 - rank)
        dist.group.WORLD.broadcast(x.conj() if rank else x, 0).wait()
        assert torch.equal(x, torch.tensor([1 - 2j, 3 + 1j] if rank else [1 + 2j, 3 - 1j]))
        x = torch.tensor([1 + 2j])
        dist.all_reduce(x.conj().imag if rank else x.imag)
        assert x == 1
        ranks.assert_all_fused()

    ranks.run(2, body, backend="shmem")


def test_functional_collectives_objects_and_short_forms():
    def body(rank):
        group, x = dist.group.WORLD, torch.arange(4.0) + rank
        total = 2 * torch.arange(4.0) + 1
        pending = functional.all_reduce(x, "sum", group)
        # Its memory is not its own, and only one rank passes it.
        dist.all_reduce(twice := pending if rank else total.clone())
        assert torch.equal(twice, 2 * total)
        mixed = functional.all_gather_into_tensor_coalesced([x, x.long()], group)
        assert [part.tolist() for part in mixed] == [[0, 1, 2, 3, 1, 2, 3, 4]] * 2
        share = functional.reduce_scatter_tensor(x, "avg", 0, group)
        assert torch.equal(share, total.chunk(2)[rank] / 2)
        dist.all_gather_object(objects := [None, None], {"rank": "r" * rank})
        assert objects == [{"rank": ""}, {"rank": "r"}]
        group.allreduce(most := x.clone(), op=ReduceOp.MAX).wait()
        group.reduce(at_root := x.clone(), 1).wait()
        assert torch.equal(most, x + 1 - rank) and torch.equal(at_root, total if rank else x)
        assert torch.equal(shmem_ops.all_reduce(x), total)
        assert (group.name(), dist.get_backend()) == ("shmem", "shmem")
        assert dist.new_group(backend="cpu:gloo").name() == "gloo"
        ranks.assert_all_fused()

    ranks.run(2, body, backend="shmem")


def test_what_goes_to_gloo_counts_as_serial():
    def body(rank):
        x = torch.full((3,), float(rank))
        dist.send(x, 1) if rank == 0 else dist.recv(x)
        assert x.tolist() == [0, 0, 0]
        sparse = torch.eye(2)[rank].to_sparse()
        dist.all_reduce(sparse, async_op=True).wait()
        assert sparse.to_dense().tolist() == [1, 1]
        assert ranks.used("serial") == {"recv" if rank else "send": 1, "all_reduce": 1}

    ranks.run(2, body, backend="shmem")


def test_a_group_without_plans_runs_on_gloo():
    def body(rank):
        works = [dist.all_reduce(x := torch.ones(3), async_op=True), dist.barrier(async_op=True)]
        with pytest.warns(RuntimeWarning, match="serially"):
            assert shmem_ops.all_reduce(x).tolist() == [4, 4, 4]
        assert all(work.is_completed() for work in works)
        assert (ranks.used("serial"), ranks.used()) == ({"all_reduce": 2, "barrier": 1}, {})

    ranks.run(2, body, backend="shmem", env={"BACKEND": "serial"})


def test_sub_groups_meshes_and_starting_again():
    def body(rank):
        for name in ("first", "second"):
            ranks.init_group(name)
            mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2))
            for group in (*mesh.get_all_groups(), dist.new_group([0, 1, 3])):
                if group != dist.GroupMember.NON_GROUP_MEMBER:
                    members = dist.get_process_group_ranks(group)
                    work = dist.all_reduce(x := torch.tensor(rank), group=group, async_op=True)
                    dist.broadcast(last := torch.tensor(rank), members[-1], group)
                    assert (x, last) == (sum(members), members[-1]) and work.is_completed()
            world = dist.group.WORLD
            dist.all_reduce(x := torch.ones(1), async_op=True)
            dist.destroy_process_group()
            assert x == 4
            with pytest.raises(RuntimeError, match="destroyed"):
                world.allreduce(x)
        ranks.assert_all_fused()

    ranks.run(4, body, backend="shmem", init=False, env={"WORKSPACE_MB": 1})
