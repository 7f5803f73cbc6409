"""MoE, `kv_shuffle` and int8 through the Ascend executor, on the twin."""

import pytest
import torch

import shmem_ops
from support import int8, on_twin, ranks
from support.exchanges import check_each, expert_calls, random_counts, run
from support.kv_shuffle import check_blocks, check_scattered
from support.tensors import contiguous, transposed

SMALLEST = {"WORKSPACE_MB": 1}


def fused_on_twin(world, body):
    def seeded(rank):
        torch.manual_seed(0)
        body(rank)
        ranks.assert_all_fused()

    on_twin.run(world, seeded, env=SMALLEST)


@pytest.mark.parametrize("world", [2, 3])
def test_moe(world):
    def body(_rank):
        uneven = random_counts(world, 3, 20)
        to_one = torch.zeros_like(uneven)
        to_one[1:, 0, 2] = 700
        for counts, k, n in [
            (uneven, 19, 150),
            (uneven, 0, 8),
            (to_one, 100, 90),
            (0 * uneven, 8, 8),
        ]:
            layout = transposed if counts is uneven else contiguous
            check_each(expert_calls(counts, k, n, torch.float16), layout)

    fused_on_twin(world, body)


def test_counts_on_which_two_ranks_disagree_raise_on_all_three():
    def body(rank):
        counts = torch.full((3, 3, 2), 4)
        for reference, calls in expert_calls(counts, 8, 8, torch.bfloat16):
            calls[1]["recv_counts"][0] = 5
            with pytest.raises(RuntimeError, match=r"rank 0 sends 8 rows to rank 1 .*expects 9"):
                run(reference, calls[rank])
        check_each(expert_calls(counts, 8, 8, torch.bfloat16))

    fused_on_twin(3, body)


def test_blocks_land_where_they_are_named():
    fused_on_twin(5, check_blocks)
    fused_on_twin(2, check_scattered)


def test_a_kv_shuffle_that_one_rank_refuses_writes_nothing():
    def body(rank):
        cache, table = torch.full((4, 8), float(rank)), torch.tensor([[1, 0], [0, 1], [-1, 0]])
        lists = torch.tensor([[0], [2]])
        with pytest.raises(RuntimeError, match=r"rank 2 refused|shuffle_table has shape"):
            shmem_ops.kv_shuffle(cache, cache.clone(), table[: 2 if rank == 2 else 3], *lists)
        assert cache.eq(rank).all()
        shmem_ops.kv_shuffle(cache, cache.clone(), table, *lists)
        assert cache[2, 0] == [0, 0, 2][rank]

    fused_on_twin(3, body)


@pytest.mark.parametrize(
    ("world", "shapes"), [(2, [*int8.SHAPES, (70, 40, 300)]), (3, int8.SHAPES[:2])]
)
def test_int8_is_exact(world, shapes):
    fused_on_twin(world, lambda rank: int8.check_shapes(rank, world, shapes))


def test_int8_sums_stay_exact_past_what_fp32_holds():
    def body(_rank):
        # The sum passes 2**24 and comes back to 1.
        a = torch.tensor([[127] * 3000 + [1] + [-127] * 3000], dtype=torch.int8)
        b = torch.tensor([[127] * 3000 + [1] + [127] * 3000], dtype=torch.int8).t()
        assert shmem_ops.matmul_allreduce(a, b, out_dtype=torch.float32).item() == 2

    fused_on_twin(2, body)


def test_int8_rows_longer_than_a_stage():
    fused_on_twin(2, int8.check_long_rows)
