"""Calls for `selftest` and `bench`, and the collectives that users call without us."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops import _torch_compat

Shape = tuple[int, ...]


class Case(NamedTuple):
    """A call on the default group."""

    # What `bench` calls it by.
    sizes: dict[str, Any]
    # The leading arguments, in the schema's order.
    arguments: dict[str, Any]
    # Does the same work on those arguments, with the process group and torch's matmul.
    stock: Callable[..., Any]
    # What a rank sends, as NCCL's and HCCL's tests count it.
    sent_bytes: float
    # The call's halves: the matmul's first factor, then the plain collective and its input.
    halves: tuple[Tensor, str, Tensor] | None = None


def plain(x: Tensor, stock: Callable[..., Any], size_bytes: int, passes: int = 1) -> Case:
    return Case({"bytes": size_bytes}, {"x": x}, stock, passes * to_peers(size_bytes))


def product(
    a: Tensor, n: int, stock: Callable[..., Any], halves: tuple[Tensor, str, Tensor], sent: float
) -> Case:
    m, k = halves[0].shape
    return Case({"m": m, "k": k, "n": n}, {"a": a, "b": weight(a, k, n)}, stock, sent, halves)


def product_then(
    collective: str, shape: Shape, like: Tensor, stock: Callable[..., Any], passes: int = 1
) -> Case:
    """A matmul whose whole result feeds ``collective``."""
    m, k, n = shape
    a, terms = random(like, m, k), like.new_ones(m * n)
    return product(a, n, stock, (a, collective, terms), passes * to_peers(terms.nbytes))


def random(like: Tensor, *shape: int) -> Tensor:
    return torch.randn(shape).to(like)


def weight(like: Tensor, *shape: int) -> Tensor:
    """``[..., K, N]``, stored as ``[..., N, K]``."""
    *experts, k, n = shape
    return torch.empty(*experts, n, k, dtype=like.dtype).uniform_(-1, 1).div_(k**0.5).to(like).mT


def even(count: int) -> int:
    """The next number that the ranks can share equally."""
    return count + -count % dist.get_world_size()


def to_peers(size_bytes: int) -> float:
    """The part of an evenly shared tensor that is not this rank's."""
    return size_bytes * (1 - 1 / dist.get_world_size())


def all_gather(x: Tensor) -> Tensor:
    gathered = x.new_empty(dist.get_world_size() * len(x), *x.shape[1:])
    _torch_compat.all_gather_single(gathered, x)
    return gathered


def reduce_scatter(x: Tensor) -> Tensor:
    shard = x.new_empty(len(x) // dist.get_world_size(), *x.shape[1:])
    _torch_compat.reduce_scatter_single(shard, x)
    return shard


def all_reduce_in_place(x: Tensor) -> Tensor:
    dist.all_reduce(x)
    return x


def all_to_all(x: Tensor) -> Tensor:
    arrivals = torch.empty_like(x)
    dist.all_to_all_single(arrivals, x)
    return arrivals
