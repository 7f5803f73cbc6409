"""Calls on int8 operands, checked bit for bit."""

import itertools

import torch

import shmem_ops
from support import reference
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
    calls = [
        {"a": int8(*rows, k), "b": int8(k, n), **options}
        | {"a_scale": random_scale(a_form), "b_scale": random_scale(b_form)}
        for _ in range(world)
    ]
    dtype = options.get("out_dtype", torch.bfloat16)

    def product(left, right):
        a, a_scale, b, b_scale = left["a"], left["a_scale"], right["b"], right["b_scale"]
        scales = [a_scale.reshape(*rows, 1) if forms[0] < 3 else a_scale, b_scale]
        result = (a.double() @ b.double()).float()
        # The gathered factor's scale goes on first.
        for scale in scales[:: -1 if fused and options.get("gather_index") else 1]:
            result = result if scale is None else result * scale
        return result

    fused = shmem_ops.stats()["all_reduce"]["serial"] == 0
    # Partial results cross in the output type, but a float32 one hides the difference.
    assert operator == "allgather_matmul" or dtype == torch.float32
    expected, *others = getattr(reference, operator)(calls, rank, product)
    bias = torch.randn(expected.shape[-1])

    a, b, *scales = (calls[rank][name] for name in ("a", "b", "a_scale", "b_scale"))
    scales = [x if x is None or x.dim() == 0 else stepped(x) for x in scales]
    got = getattr(shmem_ops, operator)(a, layout(b), None, bias, *scales, **options)
    if operator == "allgather_matmul":
        got, gathered = got
        assert_same(gathered, others[0], "the gathered factor")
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
