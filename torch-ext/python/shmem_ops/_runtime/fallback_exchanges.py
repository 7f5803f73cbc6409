"""The serial path of the operators in which a rank sends each peer something different."""

import math
import zlib
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops._runtime.groups import Disagreement, finish

Group = dist.ProcessGroup

# How many things pass between two ranks, and the numbers that both must agree on.
PairCount = tuple[int, Sequence[int]]


def _exchange(x: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    """Sends each rank its number of rows, as bytes, because a back end knows only some types."""
    row_bytes = math.prod(x.shape[1:]) * x.element_size()
    mine = x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    arrivals = mine.new_empty(sum(received) * row_bytes)
    sizes = ([rows * row_bytes for rows in counts] for counts in (received, sent))
    work = dist.all_to_all_single(arrivals, mine, *sizes, group=group, async_op=True)  # type: ignore[misc, arg-type]
    finish(work, mine, group)
    return arrivals.view(x.dtype).view(sum(received), *x.shape[1:])


def _all_to_all(x: Tensor, group: Group) -> Tensor:
    rows = [len(x) // group.size()] * group.size()
    return _exchange(x, rows, rows, group)


def _settle(
    counts: list[list[PairCount]], unit: str, names: list[str], device: torch.device, group: Group
) -> None:
    """Raises on all ranks unless what each sends (``counts[0]``) is what its peer expects."""
    words = [[(n, zlib.crc32(str(details).encode())) for n, details in side] for side in counts]
    mine = torch.tensor(words, device=device)
    everyone = [torch.empty_like(mine) for _ in range(group.size())]
    finish(dist.all_gather(everyone, mine, group, async_op=True), mine, group)
    sent, expected = torch.stack(everyone).cpu().unbind(1)
    for source, target in (sent != expected.transpose(0, 1)).any(2).nonzero().tolist():
        n, due = int(sent[source, target, 0]), int(expected[target, source, 0])
        raise Disagreement(
            f"ranks disagree: rank {source} sends {n} {unit} to rank {target} by its {names[0]}, "
            f"but rank {target} expects {due} from it by its {names[1]}"
            + (", whose entries differ" if n == due else "")
        )


def _route(x: Tensor, send_counts: list[int], recv_counts: list[int], group: Group) -> Tensor:
    lists = [torch.tensor(c).view(group.size(), -1).tolist() for c in (send_counts, recv_counts)]
    counts: list[list[PairCount]] = [[(sum(c), c) for c in by_rank] for by_rank in lists]
    _settle(counts, "rows", ["send_counts", "recv_counts"], x.device, group)
    sent, received = ([rows for rows, _ in side] for side in counts)
    return _exchange(x, sent, received, group)


def _regroup(x: Tensor, counts: Tensor) -> Tensor:
    """Reorders runs of rows that follow the matrix ``counts`` row by row to follow its columns."""
    runs, step = x.split(counts.flatten().tolist()), counts.shape[1]
    return torch.cat([run for first in range(step) for run in runs[first::step]])


def _experts(x: Tensor, b: Tensor, counts: Tensor) -> Tensor:
    runs = x.split(counts.sum(0).tolist())
    return torch.cat([rows @ weight for rows, weight in zip(runs, b, strict=True)])


def _alltoall_matmul(
    group: Group, _: object, *, a: Tensor, b: Tensor, bias: Tensor | None, exchange_output: bool
) -> list[Tensor]:
    joined = torch.cat(_all_to_all(a, group).tensor_split(group.size()), -1)
    out = torch.nn.functional.linear(joined, b.t(), bias)
    return [out, joined] if exchange_output else [out]


def _matmul_alltoall(
    group: Group, _: object, *, a: Tensor, b: Tensor, bias: Tensor | None
) -> list[Tensor]:
    blocks = torch.nn.functional.linear(a, b.t(), bias).tensor_split(group.size(), -1)
    return [_all_to_all(torch.cat(blocks), group)]


def _alltoallv_grouped_matmul(
    group: Group,
    _: object,
    *,
    a: Tensor,
    b: Tensor,
    send_counts: list[int],
    recv_counts: list[int],
    exchange_output: bool,
) -> list[Tensor]:
    counts = torch.tensor(recv_counts).view(-1, len(b))
    arrivals = _regroup(_route(a, send_counts, recv_counts, group), counts)
    out = _experts(arrivals, b, counts)
    return [out, arrivals] if exchange_output else [out]


def _grouped_matmul_alltoallv(
    group: Group, _: object, *, a: Tensor, b: Tensor, send_counts: list[int], recv_counts: list[int]
) -> list[Tensor]:
    counts = torch.tensor(send_counts).view(-1, len(b))
    products = _regroup(_experts(a, b, counts), counts.t())
    return [_route(products, send_counts, recv_counts, group)]


def _kv_shuffle(
    group: Group,
    _: object,
    *,
    k_cache: Tensor,
    v_cache: Tensor,
    shuffle_table: Tensor,
    src_blocks: Tensor,
    dst_blocks: Tensor,
) -> list[Tensor]:
    partner, role = shuffle_table[group.rank()].tolist()
    counts: list[list[PairCount]] = [[(0, [])] * group.size() for _ in range(2)]
    if partner >= 0:
        counts[role][partner] = (len(src_blocks), src_blocks.tolist() + dst_blocks.tolist())
    _settle(counts, "blocks", ["src_blocks and dst_blocks"] * 2, k_cache.device, group)
    sent, received = ([blocks for blocks, _ in side] for side in counts)
    for cache in (k_cache, v_cache):
        # torch cannot index every type, so elements go as bytes, in a dimension of their own.
        raw = cache.detach().unsqueeze(-1).view(torch.uint8)
        arrivals = _exchange(raw[src_blocks[: sum(sent)]], sent, received, group)
        if len(arrivals):
            raw[dst_blocks] = arrivals
    return []


OPERATORS: dict[str, Callable[..., list[Tensor]]] = {
    "alltoall_matmul": _alltoall_matmul,
    "matmul_alltoall": _matmul_alltoall,
    "all_to_all": lambda group, _, x: [_all_to_all(x, group)],
    "alltoallv_grouped_matmul": _alltoallv_grouped_matmul,
    "grouped_matmul_alltoallv": _grouped_matmul_alltoallv,
    "kv_shuffle": _kv_shuffle,
}
