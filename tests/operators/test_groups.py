"""Groups connect when first used, are independent, and go when they are destroyed."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shmem_ops
from shmem_ops import _native, _torch_compat
from shmem_ops._runtime.store import Membership
from support import ranks
from support.cases import every_operator
from support.reference import DENSE, PLAIN


def heaps_mapped():
    return Path("/proc/self/maps").read_text().count("memfd:shmem-ops")


def members(group=None):
    return shmem_ops.all_gather(torch.tensor([dist.get_rank()]), group).tolist()


def test_every_way_to_name_a_group_shares_one_lazy_connection():
    def body(_rank):
        assert heaps_mapped() == 0
        world = dist.group.WORLD
        for group in [None, "", world, world.group_name]:
            assert members(group) == [0, 1]
        assert heaps_mapped() == 1
        assert members(init_device_mesh("cpu", (2,))) == [0, 1]
        assert not [name for name in os.listdir("/dev/shm") if "shmem-ops" in name]

    ranks.run(2, body)


def test_overlapping_subgroups():
    def body(rank):
        lists = [[0, 1], [2, 3], [1, 2, 3], [3]]
        groups = [(dist.new_group(members), members) for members in lists]
        for seed, (group, expected) in enumerate(groups * 2):
            if rank in expected:
                assert members(group) == expected
                for case in every_operator(len(expected), 5, 16, 8):
                    case.check(group, seed)
            assert members() == [0, 1, 2, 3]
        ranks.assert_all_fused()

    ranks.run(4, body)


def test_a_group_for_each_thread():
    def body(rank):
        groups = [dist.new_group() for _ in range(3)]

        def work(index):
            for step in range(200):
                a = torch.full((2 + index, 8), float(step * index + rank))
                y = shmem_ops.matmul_allreduce(a, torch.ones(8, 4), groups[index])
                assert y.eq(8 * (2 * step * index + 1)).all()

        with ThreadPoolExecutor(3) as pool:
            # In opposite orders, so that a lock shared by all groups would deadlock.
            list(pool.map(work, [[0, 1, 2], [2, 1, 0]][rank]))
        assert shmem_ops.stats()["matmul_allreduce"] == {"fused": 600, "serial": 0}

    ranks.run(2, body)


def test_destroying_a_subgroup_releases_it_alone():
    def body(_rank):
        group = dist.new_group()
        assert members(group) == members() == [0, 1]
        assert heaps_mapped() == 2
        dist.destroy_process_group(group)
        assert heaps_mapped() == 1
        with pytest.raises(RuntimeError, match="live process group"):
            members(group)
        assert members() == [0, 1]

    ranks.run(2, body)


def test_a_new_init_after_destroy_may_reorder_the_ranks():
    def body(rank):
        for cycle in range(4):
            os.environ["TEST_RANK"] = str((rank + cycle) % 3)
            ranks.init_group(f"store-{cycle}")
            held = dist.group.WORLD
            got = shmem_ops.all_gather(torch.tensor([rank]))
            assert got.tolist() == [(r - cycle) % 3 for r in range(3)]
            dist.barrier()
            dist.destroy_process_group()
            assert heaps_mapped() == 0, held
        ranks.assert_all_fused()

    ranks.run(3, body, init=False)


def test_a_store_that_outlives_its_groups():
    def body(_rank):
        for _ in range(5):
            assert members() == [0, 1]
            shmem_ops._native.release(None)
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_a_group_that_cannot_fuse_runs_serially_and_says_why():
    def body(_rank):
        with ranks.expect_path("serial", "SHMEM_OPS_BACKEND is serial on rank 1"):
            for case in every_operator(2, 3, 8, 4):
                case.check()
        assert all(shmem_ops.stats()[op] == {"fused": 0, "serial": 1} for op in DENSE + PLAIN)
        assert heaps_mapped() == 0

    ranks.run(2, body, env=lambda rank: {"BACKEND": ["auto", "serial"][rank]})


def test_our_wrappers_survive_new_signatures_of_c10ds_private_functions(monkeypatch):
    def body(_rank):
        group, seen = dist.new_group(), []
        c10d = dist.distributed_c10d
        monkeypatch.setattr(c10d, "_register_process_group", lambda *, pg, name, new: new)
        monkeypatch.setattr(c10d, "_unregister_process_group", lambda new, group=None: new)
        monkeypatch.setattr(c10d, "_unregister_all_process_groups", lambda new: new)
        _torch_compat.watch_process_groups(seen.append, seen.append)

        assert c10d._register_process_group(pg=group, name="a", new=1) == 1
        assert c10d._unregister_process_group(2, group="a") == 2
        assert c10d._unregister_process_group(3, group) == 3
        assert c10d._unregister_process_group(4) == 4
        assert c10d._unregister_all_process_groups(5) == 5
        assert seen == [group, "a", group.group_name, None]

        monkeypatch.delattr(c10d, "_register_process_group")
        _torch_compat.watch_process_groups(seen.append, seen.append)
        assert not hasattr(c10d, "_register_process_group")

    ranks.run(1, body)


def test_a_group_needs_only_a_store_a_rank_and_a_size(tmp_path):
    def body(rank):
        store = dist.FileStore(str(tmp_path / "store"), 2)
        member = Membership("bare", rank, 2, lambda: store, lambda: timedelta(seconds=60))
        _native.register_group(member, 0)
        assert shmem_ops.all_reduce(torch.tensor(rank + 1.0), "bare").item() == 3
        assert not dist.is_initialized()
        ranks.assert_all_fused()
        os.environ["SHMEM_OPS_BACKEND"] = "pipelined"
        _native.register_group(dataclasses.replace(member, name="unfused", generation=None), 0)
        with pytest.raises(RuntimeError, match="no process group to fall back on: SHMEM_OPS_BACK"):
            shmem_ops.all_reduce(torch.ones(1), "unfused")

    ranks.run(2, body, init=False)
