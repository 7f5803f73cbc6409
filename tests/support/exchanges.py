"""Calls of the all-to-all and MoE operators, on small integers, so that results are exact."""

import torch
import torch.distributed as dist

import shmem_ops
from support.reference import (
    all_to_all,
    alltoall_matmul,
    alltoallv_grouped_matmul,
    grouped_matmul_alltoallv,
    matmul_alltoall,
)
from support.tensors import assert_same, contiguous, integers, mapped


def dense_calls(world, rows, k, n, dtype=torch.float32, bias=True):
    """Each all-to-all operator with every rank's arguments. `rows` is a block's leading shape."""

    def call(a_shape, *b_shape):
        a, b = integers(*a_shape, k, dtype=dtype), integers(*b_shape, dtype=dtype)
        return {"a": a, "b": b, "bias": integers(b_shape[1], dtype=dtype) if bias else None}

    whole = (world * rows[0], *rows[1:])
    yield all_to_all, [{"x": integers(*whole, k, dtype=dtype)} for _ in range(world)]
    yield alltoall_matmul, [call(whole, world * k, n) for _ in range(world)]
    yield matmul_alltoall, [call(rows, k, world * n) for _ in range(world)]


def expert_calls(counts, k, n, dtype=torch.float32):
    """Both MoE operators, where rank `s` has `counts[s, r, e]` rows for expert `e` of rank `r`."""

    def call(sent, received):
        a = integers(int(sent.sum()), k, dtype=dtype)
        lists = {"send_counts": sent.flatten().tolist(), "recv_counts": received.flatten().tolist()}
        return {"a": a, "b": integers(counts.shape[2], k, n, dtype=dtype), **lists}

    yield alltoallv_grouped_matmul, [call(counts[r], counts[:, r]) for r in range(len(counts))]
    yield grouped_matmul_alltoallv, [call(counts[:, r], counts[r]) for r in range(len(counts))]


def run(reference, call, **options):
    """The results, as a list, of the operator that `reference` stands for."""
    results = getattr(shmem_ops, reference.__name__)(**call, **options)
    return list(results) if isinstance(results, tuple) else [results]


def check(reference, calls, layout=contiguous, **options):
    rank = dist.get_rank()
    mine = mapped(lambda x: layout(x.clone()), calls[rank])
    results = run(reference, mine, **options)
    expected = reference([mapped(torch.Tensor.double, call) for call in calls], rank)
    if not options.get("exchange_output", True):
        expected[1] = torch.empty(0)
    dtype = next(iter(mine.values())).dtype
    for got, wanted in zip(results, expected, strict=True):
        assert got.is_contiguous()
        assert_same(got, wanted.to(dtype), reference.__name__)
    for name, x in mine.items():
        if isinstance(x, torch.Tensor):
            assert_same(x, calls[rank][name], f"{name} was written")


def check_each(calls, layout=contiguous):
    for reference, arguments in calls:
        check(reference, arguments, layout)
        if reference.__name__.startswith("alltoall"):
            check(reference, arguments, layout, exchange_output=False)


def random_counts(world, experts, most):
    """About half of them are 0."""
    return torch.randint(-most, most + 1, (world, world, experts)).clamp(min=0)
