"""`kv_shuffle` writes the blocks that it names and no others, or nothing at all."""

from pathlib import Path

import pytest
import torch

import shmem_ops
from support.faults import status_bytes
from support.kv_shuffle import check_blocks, check_scattered
from support.ranks import on_both_paths, on_ranks
from support.tensors import assert_same


@on_both_paths
def test_blocks_land_where_they_are_named(path):
    on_ranks(5, check_blocks, path, env={"WORKSPACE_MB": 1})


def test_runs_of_adjacent_blocks_may_differ_between_the_partners():
    def body(rank):
        src, dst = torch.tensor([[5, 4, 3, 0, 1, 1, 2, 6], [2, 1, 0, 3, 4, 6, 7, 8]])
        # A message holds less than three blocks.
        start = torch.arange(9 * 6000.0).view(9, -1)
        caches, expected = [start + rank, start + rank], start + rank
        if rank == 1:
            expected[dst] = start[src]
        shmem_ops.kv_shuffle(*caches, torch.tensor([[1, 0], [0, 1]]), src, dst)
        assert_same(caches, [expected] * 2, rank)

    on_ranks(2, body, env={"WORKSPACE_MB": 1})


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_scattered_blocks(hosts):
    on_ranks(2, check_scattered, env=lambda rank: {"WORKSPACE_MB": 1, "HOST": hosts[rank]})


def test_scattered_blocks_take_little_memory():
    def body(rank):
        caches, blocks = (
            torch.full((2, 200_000, 32), float(rank)),
            torch.randperm(200_000)[:100_000],
        )
        shmem_ops.all_reduce(caches[0, 0])
        Path("/proc/self/clear_refs").write_text("5")
        before_bytes = status_bytes("VmRSS")
        shmem_ops.kv_shuffle(*caches, torch.tensor([[1, 0], [0, 1]]), blocks.flip(0), blocks)
        assert status_bytes("VmHWM") - before_bytes < 32 << 20
        assert caches.sum() == rank * 100_000 * 64

    on_ranks(2, body)


def test_more_than_two_to_the_23_blocks():
    def body(rank):
        blocks = torch.arange((1 << 23) + 1)
        caches = ((blocks + rank) % 251).byte().repeat(2, 1)
        shmem_ops.kv_shuffle(*caches, torch.tensor([[1, 0], [0, 1]]), blocks.flip(0), blocks)
        assert (caches == (blocks.flip(0) if rank else blocks) % 251).all()

    on_ranks(2, body)


# The rank that errs, what it passes, and what all ranks' errors must say.
MISTAKES = [
    (0, {"src_blocks": [0, 4]}, r"src_blocks\[1\] is 4, but must be one of this rank's 4 blocks"),
    (1, {"dst_blocks": [2, -1]}, r"dst_blocks\[1\] is -1"),
    (1, {"dst_blocks": [2, 2]}, "dst_blocks has block 2 twice"),
    (1, {"dst_blocks": [2]}, "must be lists of one length"),
    (1, {"dst_blocks": [2.0, 3.0]}, "dst_blocks has dtype float32, but must be int64"),
    (1, {"dst_blocks": [3, 2]}, "rank 0 sends 2 blocks to rank 1 .*entries differ"),
    (0, {"src_blocks": [0], "dst_blocks": [2]}, "sends 1 blocks .*expects 2"),
    (2, {"shuffle_table": [[1, 0], [0, 1]]}, r"shape \[2, 2\], but must be \[3, 2\]"),
    (2, {"shuffle_table": [[3, 0], [0, 1], [-1, 0]]}, "has partner 3"),
    (2, {"shuffle_table": [[0, 0], [-1, 1], [-1, 0]]}, "has partner 0"),
    (2, {"shuffle_table": [[1, 2], [0, 1], [-1, 0]]}, "has role 2"),
    (2, {"shuffle_table": [[1, 0], [0, 0], [-1, 0]]}, r"\[1\] is \[0, 0\], but must be \[0, 1\]"),
    (2, {"shuffle_table": [[1, 1], [0, 0], [-1, 0]]}, "ranks disagree"),
    (0, {"v_cache": torch.ones(4, 9)}, r"ranks disagree.*float32\[9\]"),
    (0, {"v_cache": torch.ones(5, 8)}, "v_cache has 5 blocks"),
    (1, {"k_cache": torch.ones(8).expand(4, 8)}, "must not share memory"),
    (1, {"k_cache": torch.ones(11).unfold(0, 8, 1)}, "must not share memory"),
    (0, {"k_cache": torch.zeros(4, 8, requires_grad=True)}, "a cache requires a gradient"),
    (1, {"v_cache": torch.ones(4, 8).cfloat().conj()}, r"v_cache is a conjugate .*resolve_conj"),
    (0, {"k_cache": torch.ones(4, 8).cfloat().conj().imag}, r"k_cache is a negative .*resolve_neg"),
]


@on_both_paths
def test_a_mistake_on_any_rank_writes_nothing(path):
    def body(rank):
        caches = {name: torch.full((4, 8), float(rank)) for name in ("k_cache", "v_cache")}
        good = {
            "shuffle_table": [[1, 0], [0, 1], [-1, 0]],
            "src_blocks": [0, 1],
            "dst_blocks": [2, 3],
        }

        def shuffle(changes):
            arguments = caches | good | changes
            shmem_ops.kv_shuffle(**{name: torch.as_tensor(x) for name, x in arguments.items()})

        for culprit, changes, text in MISTAKES:
            with pytest.raises(RuntimeError, match=text):
                shuffle(changes if rank == culprit else {})
            assert all(cache.eq(rank).all() for cache in caches.values())
        shuffle({})
        assert caches["v_cache"][:, 0].tolist() == ([1, 1, 0, 0] if rank == 1 else [rank] * 4)

    on_ranks(3, body, path)
