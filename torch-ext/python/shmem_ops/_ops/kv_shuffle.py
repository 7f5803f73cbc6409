"""Moves blocks of a KV cache between pairs of ranks. It writes to its arguments."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops import _torch_compat
from shmem_ops._ops import _cases, local
from shmem_ops._ops._cases import Case, Shape
from shmem_ops._ops._operator import Operator
from shmem_ops._ops._rules import Call, by_name, library, refuse, refuse_tangents, shapes, shmem
from shmem_ops._runtime.collectives import Collectives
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
    shmem.kv_shuffle.default(
        k_cache, v_cache, shuffle_table, src_blocks, dst_blocks, name_of("kv_shuffle", group)
    )


def _in_place(*args: Any) -> None:
    """Tells autograd that the caches change, so that it never uses what they held before."""
    caches = args[:2]
    refuse_tangents("kv_shuffle", args)
    if torch.is_grad_enabled() and any(cache.requires_grad for cache in caches):
        reason = "a cache requires a gradient, but a shuffle has none: pass cache.detach()"
        refuse("kv_shuffle", args, reason)
    torch.autograd.graph.increment_version(caches)
    with _torch_compat.below_version_counting():
        shmem.kv_shuffle.default(*args)


def _refuse_lazy_view(*args: Any) -> None:
    """torch would copy one such cache whole, there and back, and fails on two."""
    for name, x in by_name("kv_shuffle", args, {}).items():
        if isinstance(x, Tensor) and (x.is_conj() or x.is_neg()):
            kind, remedy = ("conjugate", "conj") if x.is_conj() else ("negative", "neg")
            rule = f"must hold its values as they are: use {name}.resolve_{remedy}() in its place"
            refuse("kv_shuffle", args, f"{name} is a {kind} view, but {rule}")


library.impl("kv_shuffle", _in_place, "ADInplaceOrView")
library.impl("kv_shuffle", _refuse_lazy_view, "Conjugate")
library.impl("kv_shuffle", _refuse_lazy_view, "Negative")

# A copy of the table, made in turn with the collectives, and once `after` is ready.
library.define("_in_turn(Tensor table, Tensor? after) -> Tensor")
library.impl("_in_turn", lambda table, _after: table.clone(), "CompositeExplicitAutograd")
shapes("_in_turn")(lambda call: torch.empty_like(call.table))
_torch_compat.register_ordered_effect(library, "_in_turn")


def _traced(mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> None:
    """torch cannot order an operator that writes, so it is tied between two that torch can."""
    k_cache, v_cache, table, *others = args
    with mode:
        table = shmem._in_turn.default(table, None)
    mode.__torch_dispatch__(operator, types, (k_cache, v_cache, table, *others), kwargs)
    with mode:
        shmem._in_turn.default(table, k_cache)


torch.library.register_torch_dispatch(
    "shmem::kv_shuffle", _torch_compat.FunctionalTensorMode, _traced, lib=library
)


def _on_process_group(call: Call, collectives: Collectives) -> None:
    partner, role = call.shuffle_table[collectives.rank].tolist()
    src, dst = call.src_blocks, call.dst_blocks
    blocks_by_peer = [len(src) * (peer == partner) for peer in range(collectives.size)]
    sent, received = ([n * (role == own) for n in blocks_by_peer] for own in range(2))
    for cache in (call.k_cache, call.v_cache):
        # torch cannot index every type, so the rest go as bytes, in a dimension of their own.
        raw = cache if cache.dtype in local.FLOATS else cache.unsqueeze(-1).view(torch.uint8)
        blocks = raw.index_select(0, src[: sum(sent)].to(raw.device))
        if len(arrivals := collectives.all_to_all_v(blocks, sent, received)):
            raw.index_copy_(0, dst.to(raw.device, torch.int64), arrivals)


def _stock(k_cache: Tensor, v_cache: Tensor, table: Tensor, src: Tensor, dst: Tensor) -> None:
    partner, receives = table[dist.get_rank()].tolist()
    for cache in (k_cache, v_cache) if partner >= 0 else ():
        if receives:
            arrivals = cache.new_empty(len(dst), *cache.shape[1:])
            dist.recv(arrivals, partner)
            cache.index_copy_(0, dst.to(cache.device), arrivals)
        else:
            dist.send(cache.index_select(0, src.to(cache.device)), partner)


def _case(shape: Shape, like: Tensor) -> Case:
    """Each even rank sends all its blocks, in random order, to the next."""
    if len(shape) == 1:
        # The size is that of both caches, in blocks of 32 KiB.
        block_elems = min((32 << 10) // like.itemsize, -(-shape[0] // 2))
        shape = (max(1, shape[0] // 2 // block_elems), block_elems)
    ranks, generator = dist.get_world_size(), torch.Generator().manual_seed(0)
    caches = {name: _cases.random(like, *shape) for name in ("k_cache", "v_cache")}
    table = torch.tensor([[r ^ 1 if r ^ 1 < ranks else -1, r % 2] for r in range(ranks)])
    src, dst = (torch.randperm(shape[0], generator=generator) for _ in range(2))
    lists = {"shuffle_table": table, "src_blocks": src, "dst_blocks": dst}
    size_bytes = 2 * caches["k_cache"].nbytes
    return Case({"bytes": size_bytes}, caches | lists, _stock, size_bytes * (ranks > 1))


Operator(kv_shuffle, _on_process_group, _case).register()
