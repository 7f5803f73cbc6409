"""Kernels for torch's own two fused operators, on the devices for which torch has none."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from shmem_ops._layers.linear import gather_for_several
from shmem_ops._ops import local
from shmem_ops._ops._linear_backward import is_differentiated
from shmem_ops._ops._rules import shmem
from shmem_ops._runtime.imports import when_imported
from shmem_ops._torch_compat import below_version_counting, has_kernel, is_forward_ad_active

_library = torch.library.Library("symm_mem", "IMPL")


def _fused_all_gather_matmul(
    A: Tensor, Bs: list[Tensor], gather_dim: int, group_name: str, *, return_A: bool = True
) -> tuple[Tensor | None, list[Tensor]]:
    if gather_dim in (-1, A.dim() - 1) or A.dtype not in local.FLOATS or not Bs:
        dim = gather_dim if gather_dim in (-1, A.dim() - 1) else 0
        whole = shmem.all_gather(A.movedim(gather_dim, dim), group_name, gather_dim=dim)
        outs = [whole @ B for B in Bs]
    else:
        # Compiled code relies on torch's strides, in which the gathered dimension is outermost.
        dim, weights = 0, [B.t() for B in Bs]
        whole, outs = gather_for_several(
            A.movedim(gather_dim, 0), weights, [None] * len(Bs), group_name, 0
        )
    gathered = whole.movedim(dim, gather_dim) if return_A else None
    return gathered, [out.movedim(dim, gather_dim) for out in outs]


def _fused_matmul_reduce_scatter(
    A: Tensor, B: Tensor, reduce_op: str, scatter_dim: int, group_name: str
) -> Tensor:
    options = {"scatter_dim": scatter_dim, "reduce_op": reduce_op}
    if scatter_dim in (-1, A.dim() - 1) or A.dtype not in local.FLOATS:
        out: Tensor = shmem.reduce_scatter(A @ B, group_name, **options)
    else:
        out = shmem.matmul_reduce_scatter(A, B, group_name, **options)
    return out


def _above_autograd(operator: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """torch has no derivatives for these, and `torch.func.jvp` would take them to be zero."""

    def run(a: Tensor, b: Tensor | list[Tensor], *args: Any, **kwargs: Any) -> Any:
        factors = [a, *b] if isinstance(b, list) else [a, b]
        if is_forward_ad_active() or any(map(is_differentiated, factors)):
            return kernel(a, b, *args, **kwargs)
        with below_version_counting():
            return operator(a, b, *args, **kwargs)

    return run


def _register(_defining_module: ModuleType) -> None:
    for kernel in (_fused_all_gather_matmul, _fused_matmul_reduce_scatter):
        name = kernel.__name__.removeprefix("_")
        differentiable = _above_autograd(getattr(torch.ops.symm_mem, name).default, kernel)
        # A kernel for a particular device, be it torch's or torch_npu's, comes before the first.
        for key, function in [
            ("CompositeExplicitAutograd", kernel),
            ("AutogradCPU", differentiable),
            ("AutogradPrivateUse1", differentiable),
        ]:
            if not has_kernel(f"symm_mem::{name}", key):
                _library.impl(name, function, key)


when_imported("torch.distributed._symmetric_memory", _register)
