"""Calls of `kv_shuffle` on five ranks, checked block by block."""

import torch

import shmem_ops
from support.tensors import assert_same, contiguous, integers, stepped, transposed

# Rank 2 sends to rank 0, rank 1 is idle, and rank 3 sends to rank 4.
TABLE = [[2, 1], [-1, 0], [0, 0], [4, 0], [3, 1]]


def check_blocks(rank):
    cases = [
        ((2, 3), (2, 5), torch.bfloat16, contiguous, 4),
        ((), (0,), torch.float32, stepped, 3),
        ((4, 2), (4, 2), torch.int8, transposed, 0),
        ((4, 2), (4, 2), torch.float8_e4m3fn, transposed, 6),
        ((3, 50_000), (9000,), torch.float32, contiguous, 5),
    ]
    for k_block, v_block, dtype, layout, count in cases:
        # Each rank has its own number of blocks, and each pair its own lists.
        before = [[integers(8 + r, *b, dtype=dtype) for b in (k_block, v_block)] for r in range(5)]
        lists = [(torch.randint(8, (n,)), torch.randperm(8)[:n]) for n in (count, count + 1)]
        src, dst = lists[rank > 2]
        caches = [layout(cache.clone()) for cache in before[rank]]
        shmem_ops.kv_shuffle(*caches, torch.tensor(TABLE), src, dst.int())

        partner, receives = TABLE[rank]
        for index, cache in enumerate(caches):
            expected = before[rank][index].float()
            if receives:
                expected[dst] = before[partner][index].float()[src]
            assert_same(cache.float(), expected, (rank, k_block))


def check_scattered(rank, count=700, width=330):
    """Too many runs for a step each: on both of two ranks, on the sender, and on the receiver."""
    spread, adjacent = torch.randperm(3 * count)[:count], torch.arange(count)
    start = torch.arange(3.0 * count * width).view(-1, width)
    for src, dst in [(spread.flip(0), spread), (spread, adjacent), (adjacent, 2 * adjacent)]:
        caches, expected = [start + rank, (start + rank)[:, :7]], start + rank
        if rank == 1:
            expected[dst] = start[src]
        shmem_ops.kv_shuffle(*caches, torch.tensor([[1, 0], [0, 1]]), src, dst)
        assert_same(caches, [expected, expected[:, :7]], rank)
