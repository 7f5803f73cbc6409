"""int8 operands: exact sums, and scales that go with their rows and columns."""

import itertools

import pytest
import torch

import shmem_ops
from reference import DENSE, assert_same, contiguous, stepped, transposed
from shmem_ops import _native
from test_exchanges import on_both_paths, on_ranks


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def random_scale(shape):
    return None if shape is None else torch.rand(shape) / 64 + 0.001


def check(operator, rank, world, rows, k, n, forms=(0, 0), layout=transposed, **options):
    """Compares bit for bit. `forms` picks each scale's shape."""
    a_form = [rows, (*rows, 1), (torch.Size(rows).numel(),), (), (1,), None][forms[0]]
    b_form = [(n,), (1, n), (), None][forms[1]]
    everyone = [
        (int8(*rows, k), int8(k, n), *map(random_scale, (a_form, b_form))) for _ in range(world)
    ]
    dtype = options.get("out_dtype", torch.bfloat16)

    def product(a_rank, b_rank):
        (a, _, a_scale, _), (_, b, _, b_scale) = everyone[a_rank], everyone[b_rank]
        scales = [a_scale.reshape(*rows, 1) if forms[0] < 3 else a_scale, b_scale]
        result = (a.double() @ b.double()).float()
        # The gathered factor's scale goes on first.
        for scale in scales[:: -1 if fused and options.get("gather_index") else 1]:
            result = result if scale is None else result * scale
        return result

    fused = shmem_ops.stats()["all_reduce"]["serial"] == 0
    dim = options.get("gather_dim", options.get("scatter_dim", 0))
    if options.get("gather_index"):
        expected = torch.cat([product(rank, r) for r in range(world)], -1)
    elif operator == "allgather_matmul":
        expected = torch.cat([product(r, rank) for r in range(world)], dim)
    else:
        # Partial results cross in the output type, but a float32 one hides the difference.
        assert dtype == torch.float32
        expected = sum(product(r, r) for r in range(world))
        if operator == "matmul_reduce_scatter":
            expected = expected.tensor_split(world, dim)[rank]
    bias = torch.randn(expected.shape[-1])

    a, b, *scales = everyone[rank]
    scales = [x if x is None or x.dim() == 0 else stepped(x) for x in scales]
    got = getattr(shmem_ops, operator)(a, layout(b), None, bias, *scales, **options)
    if operator == "allgather_matmul":
        got, gathered = got
        index = options.get("gather_index", 0)
        shards = [factors[index] for factors in everyone]
        assert_same(gathered, torch.cat(shards, index or dim), "the gathered factor")
    assert_same(got, (expected + bias).to(dtype), (operator, rows, k, n, forms, options))


def check_shapes(rank, world, shapes):
    shmem_ops.all_reduce(torch.ones(1))
    forms = itertools.cycle(itertools.product(range(6), range(4)))
    layouts, wide = itertools.cycle([transposed, contiguous]), {"out_dtype": torch.float32}
    for m, k, n in shapes:
        calls = [(operator, (world * m,), wide) for operator in DENSE]
        calls += [("allgather_matmul", (2, m), {"gather_dim": 1})]
        calls += [("allgather_matmul", (m,), {"gather_index": 1, "out_dtype": torch.float16})]
        calls += [("allgather_matmul", (3 * m,), {"comm_turn": 3})]
        calls += [("matmul_reduce_scatter", (m, world), {"scatter_dim": 1, **wide})]
        for operator, rows, options in calls:
            for form in [(0, 0), next(forms)]:
                check(operator, rank, world, rows, k, n, form, next(layouts), **options)
            next(layouts)


SHAPES = [(1, 8, 8), (3, 130, 67), (150, 1101, 33), (0, 8, 8), (4, 0, 8), (4, 8, 0)]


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


def check_long_rows(rank):
    a = torch.full((3, 131_071), rank + 1, dtype=torch.int8)
    b = torch.full((131_071, 2), -1, dtype=torch.int8)
    scale = 2.0 ** torch.arange(3 * rank, 3 * rank + 3)
    got, _ = shmem_ops.allgather_matmul(a, b, a_scale=scale, out_dtype=torch.float32)
    assert got.t().tolist() == [[-131_071 * x for x in (1, 2, 4, 16, 32, 64)]] * 2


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
