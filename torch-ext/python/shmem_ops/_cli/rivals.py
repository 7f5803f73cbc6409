"""What users write without us: the process group's collective, and torch's matmul."""

import torch
import torch.distributed as dist
from torch import Tensor

# torch is renaming these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def allgather_matmul(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    gathered = a.new_empty(dist.get_world_size() * len(a), a.shape[1])
    _all_gather(gathered, a)
    return torch.matmul(gathered, b), gathered


def matmul_reduce_scatter(a: Tensor, b: Tensor) -> Tensor:
    shard = a.new_empty(len(a) // dist.get_world_size(), b.shape[1])
    _reduce_scatter(shard, torch.matmul(a, b))
    return shard


def matmul_allreduce(a: Tensor, b: Tensor) -> Tensor:
    product = torch.matmul(a, b)
    dist.all_reduce(product)
    return product


def check(name: str, fused: Tensor, serial: Tensor) -> float:
    """Raises unless each element agrees to within rounding. Returns the largest difference."""
    difference = (fused.float() - serial.float()).abs()
    rounding = max(torch.finfo(fused.dtype).eps, 1e-5) * (2 + dist.get_world_size())
    # Partial sums are rounded at their own size, however small their total.
    scale = serial.float().abs() + serial.float().square().mean().sqrt()
    if not bool((difference <= rounding * scale).all()):
        raise RuntimeError(f"{name} differs from the serial result by {difference.max():.3g}")
    return difference.max().item()
