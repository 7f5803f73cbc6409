"""What users write without us, and the check of our results against it."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops import _torch_compat
from shmem_ops._ops.allgather_matmul import stock as allgather_matmul
from shmem_ops._ops.matmul_reduce_scatter import stock as matmul_reduce_scatter
from shmem_ops._runtime import npu
from shmem_ops._runtime.groups import resolve

__all__ = ["allgather_matmul", "check", "matmul_reduce_scatter", "vendor"]


def vendor(operator: str, a: Tensor, b: Tensor) -> Callable[[], object] | None:
    """torch_npu's own fused operator on these operands, if it accepts them on every rank."""
    torch_npu, ranks = npu.torch_npu(), dist.get_world_size()
    calls = {
        "allgather_matmul": ("npu_all_gather_base_mm", ranks),
        "matmul_reduce_scatter": ("npu_mm_reduce_scatter_base", ranks),
        "matmul_allreduce": ("npu_mm_all_reduce_base",),
    }
    if operator not in calls:
        return None
    name, *sizes = calls[operator]
    call = functools.partial(getattr(torch_npu, str(name)), a, b, _hccl_name(a.device), *sizes)
    refusals = torch.zeros(1)
    try:
        call()
        # Its checks may run on the task queue's thread.
        torch_npu.npu.synchronize()
    except RuntimeError:
        refusals += 1
    dist.all_reduce(refusals)
    return None if refusals else call


def _hccl_name(device: torch.device) -> str:
    backend = _torch_compat.backend(resolve("").process_group, device)
    return str(backend.get_hccl_comm_name(dist.get_rank()))


def check(name: str, fused: Tensor, serial: Tensor, roundings: int = 1) -> float:
    """Raises unless each element agrees to within rounding. Returns the largest difference."""
    difference = (fused.float() - serial.float()).abs()
    eps = max(torch.finfo(fused.dtype).eps, 1e-5) if fused.is_floating_point() else 0
    rounding = roundings * eps * (2 + dist.get_world_size())
    # Partial sums are rounded at their own size, however small their total.
    scale = serial.float().abs() + serial.float().square().mean().sqrt()
    if not bool((difference <= rounding * scale).all()):
        raise RuntimeError(f"{name} differs from the serial result by {difference.max():.3g}")
    return difference.max().item() if difference.numel() else 0.0
