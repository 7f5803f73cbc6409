"""Moves blocks of a KV cache between pairs of ranks. It writes to its arguments."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from shmem_ops import _native
from shmem_ops._ops._rules import by_name, keep_in_order, library, shapes
from shmem_ops._runtime.groups import GroupLike, in_step, name_of


@in_step
def kv_shuffle(
    k_cache: Tensor,
    v_cache: Tensor,
    shuffle_table: Tensor,
    src_blocks: Tensor,
    dst_blocks: Tensor,
    group: GroupLike = None,
) -> None:
    """Copies each sender's blocks ``src_blocks[i]`` to its partner's blocks ``dst_blocks[i]``.

    Every rank of the group makes the call. If any argument is wrong on any, nothing is written.

    Args:
        k_cache: ``[blocks, ...]``, of any type. A receiver's is written in place.
        v_cache: The same, with as many blocks.
        shuffle_table: ``[W, 2]``, the same on all ranks: each rank's partner (-1 for none), and 0
            to send or 1 to receive.
        src_blocks: The sender's blocks. Both partners pass the same list.
        dst_blocks: The receiver's blocks, each named once. Both partners pass the same list.
        group: A process group, its name, a 1-D mesh, or ``None`` for the default group.
    """
    torch.ops.shmem.kv_shuffle.default(
        k_cache, v_cache, shuffle_table, src_blocks, dst_blocks, name_of("kv_shuffle", group)
    )


def _refuse(args: tuple[Any, ...], reason: str) -> NoReturn:
    group = by_name("kv_shuffle", args, {})["group"]
    raise RuntimeError(_native.refuse("kv_shuffle", group, reason))


def _in_place(*args: Any) -> None:
    """Tells autograd that the caches change, so that it never uses what they held before."""
    caches = args[:2]
    if torch.is_grad_enabled() and any(cache.requires_grad for cache in caches):
        _refuse(args, "a cache requires a gradient, but a shuffle has none: pass cache.detach()")
    torch.autograd.graph.increment_version(caches)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        torch.ops.shmem.kv_shuffle.default(*args)


def _refuse_lazy_view(*args: Any) -> None:
    """torch would copy one such cache whole, there and back, and fails on two."""
    for name, x in by_name("kv_shuffle", args, {}).items():
        if isinstance(x, Tensor) and (x.is_conj() or x.is_neg()):
            kind, remedy = ("conjugate", "conj") if x.is_conj() else ("negative", "neg")
            rule = f"must hold its values as they are: use {name}.resolve_{remedy}() in its place"
            _refuse(args, f"{name} is a {kind} view, but {rule}")


library.impl("kv_shuffle", _in_place, "ADInplaceOrView")
library.impl("kv_shuffle", _refuse_lazy_view, "Conjugate")
library.impl("kv_shuffle", _refuse_lazy_view, "Negative")

# A copy of the table, made in turn with the collectives, and once `after` is ready.
library.define("_in_turn(Tensor table, Tensor? after) -> Tensor")
library.impl("_in_turn", lambda table, _after: table.clone(), "CompositeExplicitAutograd")
shapes("_in_turn")(lambda call: torch.empty_like(call.table))
keep_in_order("_in_turn")


def _traced(mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> None:
    """torch cannot order an operator that writes, so it is tied between two that torch can."""
    k_cache, v_cache, table, *others = args
    with mode:
        table = torch.ops.shmem._in_turn.default(table, None)
    mode.__torch_dispatch__(operator, types, (k_cache, v_cache, table, *others), kwargs)
    with mode:
        torch.ops.shmem._in_turn.default(table, k_cache)


torch.library.register_torch_dispatch(
    "shmem::kv_shuffle", FunctionalTensorMode, _traced, lib=library
)
