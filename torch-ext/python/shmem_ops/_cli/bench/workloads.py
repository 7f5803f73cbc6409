"""What `bench` races: an operator's case, and the other calls that do the same work."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shmem_ops._cli import rivals
from shmem_ops._ops import OPERATORS, _cases
from shmem_ops._ops._cases import Case
from shmem_ops._ops._rules import written

Shape = tuple[int, int, int]
Contender = Callable[[], Any]

DENSE = [name for name, operator in OPERATORS.items() if operator.is_dense]
PLAIN = [name for name, operator in OPERATORS.items() if not operator.flops]

_FEW_ROWS = 16


@dataclass
class Workload:
    """The three calls return the same result, which other libraries make from `operands`."""

    sizes: dict[str, Any]
    fused: Contender
    pipelined: Contender
    serial: Contender
    sent_bytes: float
    operands: tuple[Tensor, ...] = ()
    yardsticks: dict[str, Contender] = field(default_factory=dict)
    # The two halves of the fused call on their own: our matmul, and our plain collective.
    halves: dict[str, Contender] = field(default_factory=dict)
    flops: int = 0
    # Set where rows are so few that reading it is most of the work.
    weight: Tensor | None = None


def of(
    name: str, dtype: torch.dtype, sizes: list[Any], device: str, pipelined_group: str
) -> list[Callable[[], Workload]]:
    """What makes each of the operator's workloads, for shapes or a plain collective's bytes."""
    operator, is_int8 = OPERATORS[name], dtype == torch.int8
    like = torch.empty(0, dtype=torch.bfloat16 if is_int8 else dtype, device=device)

    def build(variant: Any, size: Any) -> Workload:
        rows, *others = [-(-size // dtype.itemsize)] if name in PLAIN else size
        case = operator.case((_cases.even(rows), *others), like, **variant)
        return (_int8 if is_int8 else _floats)(
            name, case, partial(_ours(name), group=pipelined_group)
        )

    return [partial(build, *pair) for pair in itertools.product(operator.variants, sizes)]


def _floats(operator: str, case: Case, pipelined: Callable[..., Any]) -> Workload:
    operands = tuple(case.arguments.values())
    calls = (_ours(operator), pipelined, case.stock)
    fused, pipelined, serial = (_contender(operator, call, case) for call in calls)
    workload = Workload(case.sizes, fused, pipelined, serial, case.sent_bytes)
    workload.operands = operands if len(operands) <= 2 else ()
    if case.halves:
        (whole, collective, message), b = case.halves, case.arguments["b"]
        workload.halves = {
            "compute": partial(_ours("_matmul") if b.is_cpu else torch.mm, whole, b),
            "transfer": partial(_ours(collective), message),
        }
        workload.weight = b if len(whole) <= _FEW_ROWS and b.is_cpu else None
        workload.yardsticks = {"matmul": partial(torch.matmul, whole, b)}
        workload.flops = 2 * len(whole) * b.numel()
        if not b.is_cpu and (vendor := rivals.vendor(operator, *operands)):
            workload.yardsticks["vendor"] = vendor
    return workload


def _int8(operator: str, case: Case, pipelined: Callable[..., Any]) -> Workload:
    """Its rivals get the same values in bfloat16."""
    a, b = case.arguments.values()
    is_a_sent = case.halves is not None and case.halves[2] is a
    a, weight = (torch.randint_like(x, -128, 128, dtype=torch.int8) for x in (a, b.t()))
    # Powers of two, so that bfloat16 holds the scaled values exactly.
    a_scale, b_scale = (2.0 ** torch.randint(-9, -7, (len(x), 1)).to(x.device) for x in (a, weight))
    floats = (a * a_scale).bfloat16(), (weight * b_scale).bfloat16().t()
    return Workload(
        case.sizes,
        partial(_ours(operator), a, weight.t(), "", None, a_scale, b_scale.t()),
        partial(pipelined, a, weight.t(), a_scale=a_scale, b_scale=b_scale.t()),
        partial(case.stock, *floats),
        case.sent_bytes / 2 if is_a_sent else case.sent_bytes,
        yardsticks={"bf16": partial(_ours(operator), *floats)},
        flops=2 * case.sizes["m"] * b.numel(),
    )


def _ours(operator: str) -> Any:
    return getattr(torch.ops.shmem, operator).default


def _contender(operator: str, call: Callable[..., Any], case: Case) -> Contender:
    """The call on the case's arguments. Those that it writes are copies, and are its result."""
    if not (names := written(operator)):
        return partial(call, *case.arguments.values())
    own = torch.stack([case.arguments[name] for name in names])
    arguments = case.arguments | dict(zip(names, own, strict=True))
    return lambda: (own, call(*arguments.values()))
