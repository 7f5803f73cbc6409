"""What the operators' process-group forms share: chunks, their products, and sums over ranks.

A chunk's work is a generator, which yields while its collective is under way.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from shmem_ops._ops._quantised import QuantisedWeight, is_quantised
from shmem_ops._ops._rules import Call
from shmem_ops._runtime.collectives import Arrivals, Collectives

Steps = Iterator[None]
_Optional = TypeVar("_Optional", Tensor, Tensor | None)

ALL = slice(None)
_MOST_CHUNKS = 16
# The fewest bytes that repay a collective's latency, and what one more matmul costs in passing over
# its other factor again, as a number of rows or columns. The first pair is measured on one CPU. The
# second is an estimate.
_CPU_CHUNK, _DEVICE_CHUNK = (64 << 10, 20), (2 << 20, 128)
# How many later chunks are started before a chunk's collective is waited for.
_LAG = 2
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_COMBINE: dict[str, Any] = {
    "sum": torch.add,
    "avg": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


def chunks(
    call: Call,
    collectives: Collectives,
    length: int,
    lines: int,
    sent_bytes: int,
    multiplies_first: bool = False,
) -> list[slice]:
    """Cuts a dimension of this ``length``, which stands for ``lines`` rows or columns in all."""
    least_bytes, extra_lines = _CPU_CHUNK if call.a.is_cpu else _DEVICE_CHUNK
    # Each chunk adds its extra lines, and about one chunk is not hidden. This balances the two.
    best = min(_MOST_CHUNKS, sent_bytes // least_bytes, math.isqrt(lines // extra_lines))
    turns = getattr(call, "comm_turn", 0)
    count = min(length, turns or best)
    if count <= 1 or not collectives.begin_pipeline(count, call.a.device, turns > 0):
        return [ALL]
    # Nothing hides the last chunk's second stage, or a first chunk's matmul, so those are short.
    weights = [2] * count
    if length >= 2 * count:
        weights[-1], weights[0] = 1, 1 if multiplies_first else 2
    # Matmul kernels work on blocks of 16.
    step, total = 16 if length >= 64 * count else 1, sum(weights)
    ends = [end * length // total // step * step for end in itertools.accumulate(weights[:-1])]
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends, length])))


def run(all_steps: Iterable[Steps]) -> None:
    """Starts each chunk in turn, and after each takes one step of those before it."""
    running: list[Steps] = []
    for steps in all_steps:
        running = [one for one in (steps, *running) if next(one, True) is None]
    while running:
        running = [one for one in running if next(one, True) is None]


def in_flight() -> Steps:
    """The pause between a collective's start and the wait for it."""
    return itertools.repeat(None, _LAG)


def by_rank(x: Tensor, dim: int, ranks: int) -> Tensor:
    """``x`` split among the ranks on ``dim``, as ``[ranks, few rows, many rows, last]``."""
    dim %= x.dim()
    outer, inner = math.prod(x.shape[:dim]), math.prod(x.shape[dim:-1]) // ranks
    blocks = x.reshape(outer, ranks, inner, x.shape[-1])
    return blocks.permute(1, 2, 0, 3) if outer > inner else blocks.transpose(0, 1)


def shards(x: Tensor, dim: int, ranks: int) -> Tensor:
    """A view of ``x`` split among the ranks on ``dim``, as ``[ranks, *shard]``."""
    dim %= x.dim()
    split = x.view(*x.shape[:dim], ranks, x.shape[dim] // ranks, *x.shape[dim + 1 :])
    return split.movedim(dim, 0) if dim else split


def matrix(x: Tensor) -> Tensor:
    """``x`` as a matrix. Like `part`, it makes no needless view, which would slow a small call."""
    return x if x.dim() == 2 else x.flatten(0, -2)


def scale(x: Tensor | None, *shape: int) -> Tensor | None:
    """One scale for each row or column, in ``shape``, though the caller gave one for all."""
    return x if x is None else x.flatten().expand(math.prod(shape)).reshape(shape)


def part(x: _Optional, *index: Any) -> _Optional:
    return x if x is None or index.count(ALL) == len(index) else x[index]


def factor(x: Tensor, dtype: torch.dtype) -> Tensor:
    """``x`` as `multiply` needs it for a result of ``dtype``, to convert it once for all chunks."""
    return x if x.dtype == dtype else x.float()


def right_factor(call: Call, dtype: torch.dtype) -> Tensor | QuantisedWeight:
    """The same for ``call.b``, which stays as it is if it is quantised."""
    if is_quantised(call.a, call.b):
        return QuantisedWeight(call.b, call.b_scale)
    return factor(call.b, dtype)


def multiply(
    out: Tensor,
    a: Tensor,
    b: Tensor | QuantisedWeight,
    bias: Tensor | None,
    scales: Sequence[Tensor | None] = (),
) -> Tensor:
    """Fills ``out`` with ``a @ b``, scaled, plus ``bias``. ``scales`` is empty unless for int8."""
    if isinstance(b, QuantisedWeight):
        total = b.product(matrix(a)).view(out.shape)
        return out.copy_(total if bias is None else total.add_(bias))
    a, b, shape = factor(matrix(a), out.dtype), factor(b, out.dtype), out.shape
    if scales:
        # Not every device multiplies integers, but float32 sums of this many products are exact.
        pieces = zip(a.split(1024, -1), b.split(1024), strict=True)
        total = functools.reduce(torch.add, ((x @ y).int() for x, y in pieces)).float().view(shape)
        total = math.prod((x for x in scales if x is not None), start=total)
        return out.copy_(total if bias is None else total.add_(bias))
    is_direct = a.dtype == out.dtype and out.is_contiguous()
    rows = matrix(out) if is_direct else a.new_empty(a.shape[0], shape[-1])
    if bias is None:
        torch.mm(a, b, out=rows)
    else:
        # So that the product is not rounded before the bias is added.
        torch.addmm(bias.to(a.dtype), a, b, out=rows)
    return out if is_direct else out.copy_(rows.view(shape))


def multiply_and_reduce(call: Call, collectives: Collectives, out: Tensor) -> None:
    """The process-group form of a matmul that feeds a reduce-scatter or an all-reduce."""
    is_scattered, shape, n = hasattr(call, "scatter_dim"), call.a.shape[:-1], out.shape[-1]
    dim, ranks = (call.scatter_dim % (len(shape) + 1), collectives.size) if is_scattered else (0, 1)
    a_scale, b = scale(call.a_scale, *shape, 1), right_factor(call, out.dtype)
    b_scale = scale(call.b_scale, n) if is_int8(call) else None
    m = math.prod(shape)
    sent_bytes = m * n * out.itemsize
    # If the weight is the larger factor, each chunk should read only its own columns of it.
    cuts_rows = call.comm_turn or m > n
    many_rows = max(math.prod(shape[:dim]), math.prod(shape[dim:]) // ranks)
    length, lines = (many_rows, m) if cuts_rows else (n, n)
    pieces = chunks(call, collectives, length, lines, sent_bytes, True)

    def steps(product: Tensor, out: Tensor, bias: Tensor | None, dim: int = 0) -> Steps:
        if is_scattered:
            terms = collectives.all_to_all(shards(product, dim, ranks))
            return reduce(terms, out, call.reduce_op, bias)
        return reduce_everywhere(collectives, product, out, call.reduce_op, bias)

    if pieces == [ALL]:
        scales = [a_scale, b_scale] if is_int8(call) else []
        whole = multiply(out.new_empty(*shape, n), call.a, b, None, scales)
        return run([steps(whole, out, call.bias, dim)])

    cuts = [(piece, ALL) if cuts_rows else (ALL, piece) for piece in pieces]
    a, out = by_rank(call.a, dim, ranks), by_rank(out, dim, 1)
    a_scale = a_scale if a_scale is None else by_rank(a_scale, dim, ranks)
    if not cuts_rows:
        a = factor(a.flatten(0, -2), out.dtype).unflatten(0, a.shape[:-1])

    def product(targets: slice, rows: slice, cols: slice) -> Tensor:
        scales = [part(a_scale, targets, ALL, rows), part(b_scale, cols)] if is_int8(call) else []
        left, width = part(a, targets, ALL, rows), len(range(n)[cols])
        right = b.columns(cols) if isinstance(b, QuantisedWeight) else part(b, ALL, cols)
        return multiply(out.new_empty(*left.shape[:-1], width), left, right, None, scales)

    if collectives.size != 2:
        return run(
            steps(product(ALL, rows, cols), out[..., rows, cols], part(call.bias, cols))
            for rows, cols in cuts
        )
    # One exchange will do, so nothing is waited for until all that the peer needs is on its way.
    rank = collectives.rank
    theirs = slice(1 - rank, 2 - rank) if is_scattered else ALL
    sent = [collectives.gather(product(theirs, *cut)) for cut in cuts]
    own = product(slice(rank, rank + 1), ALL, ALL) if is_scattered else None
    for (rows, cols), arrivals in zip(cuts, sent, strict=True):
        terms = list(arrivals())
        if own is not None:
            terms[rank] = own[..., rows, cols]
        _combine(terms, out[..., rows, cols], call.reduce_op, part(call.bias, cols))


def is_int8(call: Call) -> bool:
    return not call.a.is_floating_point()


def reduce(arrivals: Arrivals, out: Tensor, reduce_op: str, bias: Tensor | None = None) -> Steps:
    yield from in_flight()
    _combine(arrivals(), out, reduce_op, bias)


def _combine(terms: Sequence[Tensor], out: Tensor, reduce_op: str, bias: Tensor | None) -> None:
    """Reduces the ranks' terms in rank order, 16-bit floats in fp32, and then adds ``bias``."""
    if signed := _SIGNED.get(out.dtype):
        # torch has no arithmetic for these. Sums wrap alike, and a flipped top bit keeps the order.
        flip = 0 if reduce_op == "sum" else torch.iinfo(signed).min
        _combine([term.view(signed) ^ flip for term in terms], out.view(signed), reduce_op, None)
        out.view(signed).bitwise_xor_(flip)
        return
    (first, *others), combine = terms, _COMBINE[reduce_op]
    if len(others) == 1 and bias is None and reduce_op != "avg":
        # torch rounds a single sum only once, too.
        combine(first, others[0], out=out)
        return
    is_narrow = first.is_floating_point() and first.itemsize < 4
    total = first.to(torch.float32 if is_narrow else first.dtype, copy=True)
    for term in others:
        combine(total, term, out=total)
    if reduce_op == "avg":
        total /= 1 + len(others)
    out.copy_(total if bias is None else total.add_(bias))


def reduce_everywhere(
    collectives: Collectives, x: Tensor, out: Tensor, reduce_op: str, bias: Tensor | None = None
) -> Steps:
    """An all-reduce, as a reduce-scatter and an all-gather. ``out`` may be ``x``."""
    ranks, elems = collectives.size, x.numel()
    if ranks <= 2:
        # One exchange then moves no more than two would.
        yield from reduce(collectives.gather(x), out, reduce_op, bias)
        return
    share, flat = x.new_empty(-(-elems // ranks)), x.flatten()
    if elems % ranks:
        flat = torch.cat([flat, flat.new_zeros(-elems % ranks)])
    yield from reduce(collectives.all_to_all(flat.reshape(ranks, len(share))), share, reduce_op)
    is_direct = out.is_contiguous() and elems % ranks == 0
    total = out.view(-1) if is_direct else x.new_empty(len(flat))
    arrivals = collectives.gather(share, total.view(ranks, len(share)))
    yield from in_flight()
    arrivals()
    if not is_direct:
        out.copy_(total[:elems].view(out.shape))
    # Last, so that a rank's result never depends on another rank's bias.
    if bias is not None:
        out.add_(bias)
