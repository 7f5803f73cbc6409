"""Calls of `matmul_allreduce_rms_norm`, and their check against float64."""

import torch
import torch.distributed as dist

import shmem_ops
from support import reference
from support.tensors import assert_same, contiguous, mapped


def calls(world, rows, k, n, dtype, wide=(), bias=True):
    """Every rank's arguments. Their sums are exact in any type. Those in `wide` are float32."""
    generator = torch.Generator().manual_seed(n)

    def small(name, *shape):
        values = torch.randint(-1, 2, shape, generator=generator)
        return values.to(torch.float32 if name in wide else dtype)

    gamma = torch.randn(n, generator=generator).to(small("gamma").dtype)
    shared = {"residual": small("residual", *rows, n) / 4, "gamma": gamma, "eps": 0.01}
    shared["bias"] = small("bias", n) if bias else None
    return [{"a": small("a", *rows, k), "b": small("b", k, n), **shared} for _ in range(world)]


def check(rows, k, n, dtype, layout=contiguous, group=None, **options):
    rank = dist.get_rank(group)
    given = calls(dist.get_world_size(group), rows, k, n, dtype, **options)
    got = shmem_ops.matmul_allreduce_rms_norm(**mapped(layout, given[rank]), group=group)
    exact = [mapped(torch.Tensor.double, call) for call in given]
    normed, hidden = reference.matmul_allreduce_rms_norm(exact, rank)
    context, dtype = (rows, k, n, dtype, options), given[rank]["residual"].dtype
    assert_same(got[1], hidden.to(dtype), context)
    assert got[0].dtype == dtype
    assert_rounded_once(got[0], normed)
    return got


def assert_rounded_once(got, exact):
    """Half a unit in the last place, and a little for the sums in fp32."""
    types = torch.finfo(got.dtype)
    tolerances = {"rtol": types.eps / 2 + 4e-6, "atol": types.smallest_normal * types.eps}
    torch.testing.assert_close(got.double(), exact, **tolerances, equal_nan=True)
