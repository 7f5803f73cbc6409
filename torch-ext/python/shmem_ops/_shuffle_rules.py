"""Tells torch about `kv_shuffle`, the one operator that writes to its arguments."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from shmem_ops import _native
from shmem_ops._rules import by_name, keep_in_order, library, shapes

shapes("kv_shuffle")(lambda _call: None)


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
