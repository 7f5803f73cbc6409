"""Calls on int8 operands, checked bit for bit."""

import itertools

import torch

import shmem_ops
from support.reference import DENSE
from support.tensors import assert_same, contiguous, stepped, transposed

SHAPES = [(1, 8, 8), (3, 130, 67), (150, 1101, 33), (0, 8, 8), (4, 0, 8), (4, 8, 0)]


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


def check_long_rows(rank):
    a = torch.full((3, 131_071), rank + 1, dtype=torch.int8)
    b = torch.full((131_071, 2), -1, dtype=torch.int8)
    scale = 2.0 ** torch.arange(3 * rank, 3 * rank + 3)
    got, _ = shmem_ops.allgather_matmul(a, b, a_scale=scale, out_dtype=torch.float32)
    assert got.t().tolist() == [[-131_071 * x for x in (1, 2, 4, 16, 32, 64)]] * 2
