"""What users write without us: the process group's collective, and torch's matmul."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops._runtime import npu

# torch is renaming these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def all_gather(x: Tensor) -> Tensor:
    gathered = x.new_empty(dist.get_world_size() * len(x), *x.shape[1:])
    _all_gather(gathered, x)
    return gathered


def reduce_scatter(x: Tensor) -> Tensor:
    shard = x.new_empty(len(x) // dist.get_world_size(), *x.shape[1:])
    _reduce_scatter(shard, x)
    return shard


def all_reduce(x: Tensor) -> Tensor:
    total = x.clone()
    dist.all_reduce(total)
    return total


def all_to_all(x: Tensor) -> Tensor:
    arrivals = torch.empty_like(x)
    dist.all_to_all_single(arrivals, x)
    return arrivals


def allgather_matmul(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    gathered = all_gather(a)
    return torch.matmul(gathered, b), gathered


def matmul_reduce_scatter(a: Tensor, b: Tensor) -> Tensor:
    return reduce_scatter(torch.matmul(a, b))


def matmul_allreduce(a: Tensor, b: Tensor) -> Tensor:
    product = torch.matmul(a, b)
    dist.all_reduce(product)
    return product


def alltoall_matmul(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    joined = torch.cat(all_to_all(a).chunk(dist.get_world_size()), 1)
    return torch.matmul(joined, b), joined


def matmul_alltoall(a: Tensor, b: Tensor) -> Tensor:
    return all_to_all(torch.cat(torch.matmul(a, b).chunk(dist.get_world_size(), 1)))


def kv_shuffle(k_cache: Tensor, v_cache: Tensor, table: Tensor, src: Tensor, dst: Tensor) -> None:
    partner, receives = table[dist.get_rank()].tolist()
    for cache in (k_cache, v_cache) if partner >= 0 else ():
        if receives:
            arrivals = cache.new_empty(len(dst), *cache.shape[1:])
            dist.recv(arrivals, partner)
            cache.index_copy_(0, dst.to(cache.device), arrivals)
        else:
            dist.send(cache.index_select(0, src.to(cache.device)), partner)


class Experts:
    """Both halves of an MoE layer, for counts of shape [ranks, experts].

    The permutations are worked out beforehand, and so cost the rival no time.
    """

    def __init__(self, sent: Tensor, received: Tensor, device: str) -> None:
        self._sent, self._received = sent.sum(1).tolist(), received.sum(1).tolist()
        self._by_expert = received.sum(0).tolist()
        experts = torch.arange(received.shape[1]).repeat(len(received))
        order = experts.repeat_interleave(received.flatten()).argsort(stable=True)
        self._order, self._order_back = order.to(device), order.argsort().to(device)

    def alltoallv_grouped_matmul(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        arrivals = self._exchange(a, self._sent, self._received).index_select(0, self._order)
        return self._multiply(arrivals, b), arrivals

    def grouped_matmul_alltoallv(self, a: Tensor, b: Tensor) -> Tensor:
        products = self._multiply(a, b).index_select(0, self._order_back)
        return self._exchange(products, self._received, self._sent)

    def _multiply(self, a: Tensor, b: Tensor) -> Tensor:
        out = a.new_empty(len(a), b.shape[2])
        runs = (x.split(self._by_expert) for x in (a, out))
        for weight, rows, products in zip(b, *runs, strict=True):
            if len(rows):
                torch.mm(rows, weight, out=products)
        return out

    @staticmethod
    def _exchange(x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrivals = x.new_empty(sum(received), x.shape[1])
        dist.all_to_all_single(arrivals, x, received, sent)
        return arrivals


def vendor(operator: str, a: Tensor, b: Tensor) -> Callable[[], object] | None:
    """torch_npu's own fused operator on these operands, if it accepts them on every rank."""
    torch_npu, ranks = npu.torch_npu(), dist.get_world_size()
    name, *sizes = {
        "allgather_matmul": ("npu_all_gather_base_mm", ranks),
        "matmul_reduce_scatter": ("npu_mm_reduce_scatter_base", ranks),
        "matmul_allreduce": ("npu_mm_all_reduce_base",),
    }[operator]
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
    backend: Any = dist.distributed_c10d._get_default_group()._get_backend(device)
    return str(backend.get_hccl_comm_name(dist.get_rank()))


def check(name: str, fused: Tensor, serial: Tensor) -> float:
    """Raises unless each element agrees to within rounding. Returns the largest difference."""
    difference = (fused.float() - serial.float()).abs()
    eps = max(torch.finfo(fused.dtype).eps, 1e-5) if fused.is_floating_point() else 0
    rounding = eps * (2 + dist.get_world_size())
    # Partial sums are rounded at their own size, however small their total.
    scale = serial.float().abs() + serial.float().square().mean().sqrt()
    if not bool((difference <= rounding * scale).all()):
        raise RuntimeError(f"{name} differs from the serial result by {difference.max():.3g}")
    return difference.max().item() if difference.numel() else 0.0
