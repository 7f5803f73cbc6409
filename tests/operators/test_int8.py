"""int8 operands: exact sums, and scales that go with their rows and columns."""

import pytest
import torch

import shmem_ops
from shmem_ops import _native
from support.int8 import SHAPES, check_long_rows, check_shapes, int8
from support.ranks import on_both_paths, on_ranks


# Gloo does not sum in rank order, which makes no difference between two ranks.
@pytest.mark.parametrize(
    ("world", "path"), [(1, "fused"), (2, "fused"), (3, "fused"), (2, "serial")]
)
def test_results(world, path):
    on_ranks(world, lambda rank: check_shapes(rank, world, SHAPES), path)


@pytest.mark.parametrize("engine", [_native.engines()[-1], "torch"])
def test_engines_and_threads_in_the_smallest_workspace(engine):
    env = {"ISA": engine, "WORKSPACE_MB": 1}
    on_ranks(2, lambda rank: check_shapes(rank, 2, [(130, 1500, 40)]), env=env, threads=2)


def test_rows_longer_than_a_stage():
    on_ranks(2, check_long_rows, env={"WORKSPACE_MB": 1})


@on_both_paths
def test_ranks_may_give_their_scales_in_different_forms(path):
    def body(rank):
        a, b = torch.ones(2, 3, dtype=torch.int8), torch.ones(3, 2, dtype=torch.int8)
        a_scale, b_scale = (torch.tensor(x) for x in [(2.0, [1.0, 2.0]), ([1.0, 4.0], 1.0)][rank])
        scales = {"a_scale": a_scale, "b_scale": b_scale}
        gathered, _ = shmem_ops.allgather_matmul(a, b, **scales)
        assert gathered[:, 1].tolist() == [x * (2 - rank) for x in (6, 6, 3, 12)]
        assert shmem_ops.matmul_allreduce(a, b, **scales).tolist() == [[9, 15], [18, 24]]

    on_ranks(2, body, path)


REFUSALS = [
    ({"a_scale": torch.ones(3)}, r"a_scale has shape \[3\], but must be \[4\]"),
    ({"b_scale": torch.ones(6, 1)}, r"b_scale has shape \[6, 1\], but must be \[6\]"),
    ({"b_scale": torch.ones(6).half()}, "b_scale has dtype float16, but must be float32"),
    ({"a_scale": None}, r"ranks disagree.*a_scale=given"),
    ({"b": torch.ones(8, 6)}, "b has dtype float32, but must be int8"),
    ({"bias": int8(6)}, "bias has dtype int8, but must be bfloat16"),
    ({"out_dtype": torch.int32}, "out_dtype is int32"),
    ({"a": int8(4, 131_072), "b": int8(131_072, 1)}, "at most 131071.*fit in int32"),
]


@on_both_paths
def test_one_rank_s_mistake_raises_on_both(path):
    def body(rank):
        good = {"a": int8(4, 8), "b": int8(8, 6), "a_scale": torch.ones(4)}
        for changes, text in REFUSALS:
            with pytest.raises(RuntimeError, match=text):
                shmem_ops.allgather_matmul(**(good | changes if rank == 1 else good))
            assert shmem_ops.allgather_matmul(**good)[0].dtype == torch.bfloat16

    on_ranks(2, body, path)
