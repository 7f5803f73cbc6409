"""Matmuls that involve no other rank. On a CPU they use our tile engines, which are faster."""

import functools

import torch
from torch import Tensor

from shmem_ops._ops._rules import empty_results, shapes

FLOATS = (torch.float16, torch.bfloat16, torch.float32)

shapes("_matmul")(functools.partial(empty_results, "_matmul"))


def matmul(
    a: Tensor, b: Tensor, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """``a @ b + bias``, for ``a`` of shape ``[..., K]`` with two or more dimensions."""
    if a.is_cpu and a.dtype in FLOATS:
        result: Tensor = torch.ops.shmem._matmul.default(a, b, bias, out_dtype=out_dtype)
        return result
    if out_dtype == torch.float32:
        # Rounding to the factors' type first would defeat the purpose.
        a, b, bias = a.float(), b.float(), None if bias is None else bias.float()
    return torch.nn.functional.linear(a, b.t(), bias).to(out_dtype or a.dtype)


def outer(left: Tensor, right: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    """The sum of the outer products of all rows, which is what a weight's gradient is."""
    return matmul(rows(left).t(), rows(right), out_dtype=out_dtype)


def rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)
