"""What `bench` races: an operator's case, and the other calls that do the same work."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shmem_ops._cli import rivals
from shmem_ops._cli.bench import weights
from shmem_ops._cli.bench.weights import Contender, in_turn
from shmem_ops._ops import OPERATORS, _cases
from shmem_ops._ops._cases import Case
from shmem_ops._ops._quantised import pack_int4
from shmem_ops._ops._rules import written

PLAIN = [name for name, operator in OPERATORS.items() if not operator.flops]

# The types that only dense operators take. The last two are bfloat16 rows with a quantised weight.
QUANTISED = ["int8", "int8-weights", "int4-weights"]

_FEW_ROWS = 16
_INT4_GROUP_ROWS = 128


@dataclass
class Workload:
    """The three calls return the same result, which other libraries make from `operands`."""

    sizes: dict[str, Any]
    fused: Contender
    pipelined: Contender
    serial: Contender
    sent_bytes: float
    # With each copy of the weight.
    operands: list[tuple[Tensor, ...]] = field(default_factory=list)
    yardsticks: dict[str, Contender] = field(default_factory=dict)
    # The two halves of the fused call on their own: our matmul, and our plain collective.
    halves: dict[str, Contender] = field(default_factory=dict)
    flops: int = 0
    # Set where rows are so few that reading the weight is most of the work.
    read: Contender | None = None


def of(
    name: str, dtype: str, sizes: list[Any], device: str, pipelined_group: str
) -> list[Callable[[], Workload]]:
    """What makes each of the operator's workloads, for shapes or a plain collective's bytes."""
    operator, floats = OPERATORS[name], "bfloat16" if dtype in QUANTISED else dtype
    like = torch.empty(0, dtype=getattr(torch, floats), device=device)

    def build(variant: Any, size: Any) -> Workload:
        rows, *others = [-(-size // like.itemsize)] if name in PLAIN else size
        rows = 1 if rows == 1 and operator.takes_one_row else _cases.even(rows)
        case = operator.case((rows, *others), like, **variant)
        pipelined = partial(_ours(name), group=pipelined_group)
        if dtype in QUANTISED:
            return _quantised(name, case, pipelined, dtype)
        return _floats(name, case, pipelined)

    return [partial(build, *pair) for pair in itertools.product(operator.variants, sizes)]


def _floats(operator: str, case: Case, pipelined: Callable[..., Any]) -> Workload:
    operands = tuple(case.arguments.values())
    cases = [case]
    if case.halves:
        all_b = weights.copies(case.arguments["b"], len(case.halves[0]))
        cases = [case._replace(arguments=case.arguments | {"b": b}) for b in all_b]
    fused, pipelined, serial = (
        in_turn([_contender(operator, call, one) for one in cases])
        for call in (_ours(operator), pipelined, case.stock)
    )
    workload = Workload(case.sizes, fused, pipelined, serial, case.sent_bytes)
    workload.operands = [tuple(one.arguments.values()) for one in cases if len(operands) <= 2]
    if case.halves:
        (whole, collective, message), b = case.halves, case.arguments["b"]
        matmul = _ours("_matmul") if b.is_cpu else torch.mm
        workload.halves = {
            "compute": in_turn([partial(matmul, whole, b) for b in all_b]),
            "transfer": partial(_ours(collective), message),
        }
        workload.read = weights.reader(all_b) if len(whole) <= _FEW_ROWS and b.is_cpu else None
        workload.yardsticks = {"matmul": in_turn([partial(torch.matmul, whole, b) for b in all_b])}
        workload.yardsticks |= weights.packed_peers(whole, all_b)
        workload.flops = 2 * len(whole) * b.numel()
        if not b.is_cpu and (vendor := rivals.vendor(operator, *operands[:2])):
            workload.yardsticks["vendor"] = vendor
    return workload


def _quantised(operator: str, case: Case, pipelined: Callable[..., Any], dtype: str) -> Workload:
    """Its rivals get the same values in bfloat16, except for torch's quantised kernel."""
    assert case.halves
    (a, b, *_), (whole, _, message) = case.arguments.values(), case.halves
    (k, n), bits, is_a_sent = b.shape, 4 if dtype == "int4-weights" else 8, message is a
    if bits == 4 and k % 2:
        raise RuntimeError(f"K is {k}, but must be even for int4 weights")
    # Scales are powers of two, so that bfloat16 holds the scaled values exactly.
    groups = k // math.gcd(k, _INT4_GROUP_ROWS) if bits == 4 else 1
    scale = 2.0 ** torch.randint(-9, -7, (groups, n)).to(b)
    q = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (n, k), dtype=torch.int8).to(b.device)
    b = (q.view(n, groups, -1) * scale.t()[..., None]).reshape(n, k).t()
    factor, scales, peer_floats = a, {"b_scale": scale[0]}, b
    if bits == 4:
        q, scales["b_scale"] = pack_int4(q.add(8).byte()), torch.stack([scale, 0 * scale], -1)
    elif dtype == "int8":
        factor, whole = (torch.randint_like(x, -128, 128, dtype=torch.int8) for x in (a, whole))
        a_scale = 2.0 ** torch.randint(-9, -7, (len(a), 1)).to(a.device)
        a, peer_floats = (factor * a_scale).bfloat16(), q.t()
        scales = {"a_scale": a_scale, "b_scale": scale.float()}
    all_q, all_b = (weights.copies(x, len(whole)) for x in (q.t(), b))
    own = [(q, {name: x.clone() for name, x in scales.items()}) for q in all_q]
    peer = weights.quantised_peer(whole, all_q, scales["b_scale"], peer_floats)
    return Workload(
        case.sizes,
        in_turn([partial(_ours(operator), factor, q, **scales) for q, scales in own]),
        in_turn([partial(pipelined, factor, q, **scales) for q, scales in own]),
        in_turn([partial(case.stock, a, b) for b in all_b]),
        case.sent_bytes / 2 if is_a_sent and dtype == "int8" else case.sent_bytes,
        yardsticks={"bf16": in_turn([partial(_ours(operator), a, b) for b in all_b]), **peer},
        flops=2 * len(whole) * b.numel(),
        read=weights.reader(all_q) if len(whole) <= _FEW_ROWS and b.is_cpu else None,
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
