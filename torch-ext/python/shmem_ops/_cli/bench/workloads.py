"""What `bench` races: each operator's arguments, and the calls that do the same work."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops._cli import rivals

Shape = tuple[int, int, int]
Contender = Callable[[], Any]

DENSE = ["allgather_matmul", "matmul_reduce_scatter", "matmul_allreduce"]
ALL_TO_ALL = ["alltoall_matmul", "matmul_alltoall"]
MOE = ["alltoallv_grouped_matmul", "grouped_matmul_alltoallv"]
PLAIN = ["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "kv_shuffle"]
OPERATORS = DENSE + ALL_TO_ALL + MOE + PLAIN

_EXPERTS, _TOP_K = 8, 2
# Expert i is chosen in proportion to 1 / (i + 1) to this power.
_ROUTINGS = {"even": 0.0, "skewed": 2.0}
_BLOCK_BYTES = 32 << 10
_FEW_ROWS = 16
_COLLECTIVES = {
    "allgather_matmul": "all_gather",
    "matmul_reduce_scatter": "reduce_scatter",
    "matmul_allreduce": "all_reduce",
    "alltoall_matmul": "all_to_all",
    "matmul_alltoall": "all_to_all",
}


@dataclass
class Workload:
    """`fused` and `serial` return the same result, which other libraries make from `operands`."""

    sizes: dict[str, Any]
    fused: Contender
    serial: Contender
    # What the ranks exchange: one rank's input or result, whichever is larger.
    exchanged_bytes: int
    operands: tuple[Tensor, ...] = ()
    yardsticks: dict[str, Contender] = field(default_factory=dict)
    # The two halves of the fused call on their own: our matmul, and our plain collective.
    halves: dict[str, Contender] = field(default_factory=dict)
    flops: int = 0
    # Set where rows are so few that reading it is most of the work.
    weight: Tensor | None = None


def of(
    operator: str, dtype: torch.dtype, sizes: list[Any], device: str
) -> list[Callable[[], Workload]]:
    """What makes each of the operator's workloads, for shapes or a plain collective's bytes."""
    if operator in PLAIN:
        build = _shuffle if operator == "kv_shuffle" else partial(_plain, operator)
        return [partial(build, device, dtype, size_bytes) for size_bytes in sizes]
    shapes = [(_even(m), k, n) for m, k, n in sizes]
    if operator in MOE:
        cases = itertools.product(_ROUTINGS, shapes)
        return [partial(_moe, operator, dtype, shape, how, device) for how, shape in cases]
    if dtype == torch.int8:
        return [partial(_int8, operator, shape, device) for shape in shapes]
    return [partial(_product, operator, dtype, shape, device) for shape in shapes]


def _plain(operator: str, device: str, dtype: torch.dtype, size_bytes: int) -> Workload:
    """The size is that of the input or the result, whichever is larger."""
    elems = _even(-(-size_bytes // dtype.itemsize))
    x = torch.randn(elems // dist.get_world_size() if operator == "all_gather" else elems)
    size_bytes = elems * dtype.itemsize
    return _pair({"bytes": size_bytes}, operator, size_bytes, x.to(device, dtype))


def _pair(sizes: dict[str, Any], operator: str, exchanged_bytes: int, *inputs: Tensor) -> Workload:
    serial = partial(getattr(rivals, operator), *inputs)
    return Workload(sizes, _ours(operator, *inputs), serial, exchanged_bytes, inputs)


def _ours(operator: str, *arguments: Any) -> Contender:
    return partial(getattr(torch.ops.shmem, operator).default, *arguments)


def _product(operator: str, dtype: torch.dtype, shape: Shape, device: str) -> Workload:
    (m, k, n), ranks = shape, dist.get_world_size()
    k = _even(k) if operator == "alltoall_matmul" else k
    n = _even(n) if operator == "matmul_alltoall" else n
    whole, b = torch.randn(m, k).to(device, dtype), _weight(dtype, n, k).mT.to(device).mT
    a = whole[: m // ranks] if operator == "allgather_matmul" else whole
    if operator == "alltoall_matmul":
        a = whole.view(ranks * m, k // ranks)
    exchanges_input = operator in ("allgather_matmul", "alltoall_matmul")
    message = a if exchanges_input else whole.new_ones(m * n)
    exchanged_bytes = whole.nbytes if exchanges_input else message.nbytes
    workload = _pair({"m": m, "k": k, "n": n}, operator, exchanged_bytes, a, b)
    workload.halves = {
        "compute": _ours("_matmul", whole, b) if device == "cpu" else partial(torch.mm, whole, b),
        "transfer": _ours(_COLLECTIVES[operator], message),
    }
    workload.weight = b if m <= _FEW_ROWS and device == "cpu" else None
    workload.yardsticks, workload.flops = {"matmul": partial(torch.matmul, whole, b)}, 2 * m * k * n
    if device == "npu" and operator in DENSE and (vendor := rivals.vendor(operator, a, b)):
        workload.yardsticks["vendor"] = vendor
    return workload


def _int8(operator: str, shape: Shape, device: str) -> Workload:
    """Its rivals get the same values in bfloat16."""
    m, k, n = shape
    rows = m // dist.get_world_size() if operator == "allgather_matmul" else m
    a, weight = (torch.randint(-128, 128, (height, k), dtype=torch.int8) for height in (rows, n))
    # Powers of two, so that bfloat16 holds the scaled values exactly.
    a_scale, b_scale = (2.0 ** torch.randint(-9, -7, (height, 1)) for height in (rows, n))
    a, weight, a_scale, b_scale = (x.to(device) for x in (a, weight, a_scale, b_scale))
    floats = (a * a_scale).bfloat16(), (weight * b_scale).bfloat16().t()
    return Workload(
        {"m": m, "k": k, "n": n},
        _ours(operator, a, weight.t(), "", None, a_scale, b_scale.t()),
        partial(getattr(rivals, operator), *floats),
        m * k if operator == "allgather_matmul" else m * n * torch.bfloat16.itemsize,
        yardsticks={"bf16": _ours(operator, *floats)},
        flops=2 * m * k * n,
    )


def _moe(operator: str, dtype: torch.dtype, shape: Shape, routing: str, device: str) -> Workload:
    (m, k, n), ranks = shape, dist.get_world_size()
    odds = torch.arange(1.0, ranks * _EXPERTS + 1) ** -_ROUTINGS[routing]
    sent = odds.expand(m // ranks, -1).multinomial(_TOP_K).flatten().bincount(minlength=len(odds))
    received = rivals.all_to_all(sent)
    rival = rivals.Experts(sent.view(ranks, -1), received.view(ranks, -1), device)
    counts = (sent, received) if operator == MOE[0] else (received, sent)
    a = torch.randn(int(counts[0].sum()), k).to(device, dtype)
    b = _weight(dtype, _EXPERTS, n, k).mT.to(device).mT
    return Workload(
        {"routing": routing, "m": m, "k": k, "n": n},
        _ours(operator, a, b, *(side.tolist() for side in counts)),
        partial(getattr(rival, operator), a, b),
        m // ranks * _TOP_K * (k if operator == MOE[0] else n) * dtype.itemsize,
    )


def _shuffle(device: str, dtype: torch.dtype, size_bytes: int) -> Workload:
    """Each even rank sends all its blocks, in random order, to the next."""
    ranks, block_bytes = dist.get_world_size(), min(_BLOCK_BYTES, -(-size_bytes // 2))
    shape = (max(1, size_bytes // 2 // block_bytes), -(-block_bytes // dtype.itemsize))
    table = torch.tensor([[r ^ 1 if r ^ 1 < ranks else -1, r % 2] for r in range(ranks)])
    generator = torch.Generator().manual_seed(0)
    lists = [torch.randperm(shape[0], generator=generator) for _ in range(2)]
    start = torch.randn(2, *shape).to(device, dtype)

    def contender(shuffle: Any) -> Contender:
        caches = start.clone()
        arguments = (*caches, table, *lists)
        return lambda: (caches, shuffle(*arguments))

    contenders = map(contender, (torch.ops.shmem.kv_shuffle.default, rivals.kv_shuffle))
    return Workload({"bytes": start.nbytes}, next(contenders), next(contenders), start.nbytes)


def _weight(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype).uniform_(-1, 1).div_(shape[-1] ** 0.5).mT


def _even(count: int) -> int:
    """The next number that the ranks can share equally."""
    return count + -count % dist.get_world_size()
