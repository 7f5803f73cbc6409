"""One call of each collective of `torch.distributed`, on small whole numbers.

Each takes a maker of tensors, a size, a group and `async_op`, and returns its results and its work.
"""

import torch
import torch.distributed as dist

from shmem_ops._torch_compat import all_gather_single, reduce_scatter_single

CALLS = {}


def values(rank, seed, dtype=torch.float32):
    """A maker of tensors whose sums are exact."""
    generator = torch.Generator().manual_seed(seed * 64 + rank)
    return lambda *shape: torch.randint(0, 4, shape, generator=generator).to(dtype)


def _counted_as(name):
    def register(call):
        call.counted_as = name
        return CALLS.setdefault(call.__name__, call)

    return register


def _each(make, size, group):
    return [make(size) for _ in range(group.size())]


def _last(group):
    """The rank that is the root, and whether this is it."""
    return dist.get_global_rank(group, group.size() - 1), group.rank() == group.size() - 1


@_counted_as("all_reduce")
def all_reduce(make, size, group, is_async):
    return (x := make(size)), dist.all_reduce(x, group=group, async_op=is_async)


@_counted_as("all_reduce")
def all_reduce_coalesced(make, size, group, is_async):
    xs = [make(3), make(size), make(0), make(2, size // 3)]
    return xs, dist.all_reduce_coalesced(xs, group=group, async_op=is_async)


@_counted_as("reduce")
def reduce(make, size, group, is_async):
    x, (root, is_root) = make(size), _last(group)
    return x if is_root else [], dist.reduce(x, root, dist.ReduceOp.MAX, group, is_async)


@_counted_as("broadcast")
def broadcast(make, size, group, is_async):
    return (x := make(size)), dist.broadcast(x, _last(group)[0], group, is_async)


@_counted_as("all_gather")
def all_gather(make, size, group, is_async):
    return (out := make(group.size() * size)), all_gather_single(out, make(size), group, is_async)


@_counted_as("all_gather")
def all_gather_list(make, size, group, is_async):
    return (out := _each(make, size, group)), dist.all_gather(out, make(size), group, is_async)


@_counted_as("all_gather")
def all_gather_coalesced(make, size, group, is_async):
    out = [[make(size), make(2)] for _ in range(group.size())]
    return out, dist.all_gather_coalesced(out, [make(size), make(2)], group, is_async)


@_counted_as("reduce_scatter")
def reduce_scatter(make, size, group, is_async):
    out, x = make(size), make(group.size() * size)
    return out, reduce_scatter_single(out, x, group=group, async_op=is_async)


@_counted_as("reduce_scatter")
def reduce_scatter_list(make, size, group, is_async):
    out, xs = make(size + group.rank()), [make(size + peer) for peer in range(group.size())]
    return out, dist.reduce_scatter(out, xs, group=group, async_op=is_async)


@_counted_as("reduce_scatter")
def reduce_scatter_coalesced(make, size, group, is_async):
    outs = [make(5), make(size)]
    with dist._coalescing_manager(group, async_ops=is_async) as manager:
        for out in outs:
            reduce_scatter_single(out, make(group.size() * len(out)), group=group)
    return outs, manager


@_counted_as("gather")
def gather(make, size, group, is_async):
    root, is_root = _last(group)
    out = _each(make, size, group) if is_root else []
    return out, dist.gather(make(size), out, root, group, is_async)


@_counted_as("scatter")
def scatter(make, size, group, is_async):
    out, (root, is_root) = make(size), _last(group)
    return out, dist.scatter(out, _each(make, size, group) * is_root, root, group, is_async)


@_counted_as("all_to_all")
def all_to_all(make, size, group, is_async):
    out, x = make(group.size(), size), make(group.size(), size)
    return out, dist.all_to_all_single(out, x, group=group, async_op=is_async)


@_counted_as("all_to_all")
def all_to_all_uneven(make, size, group, is_async):
    def rows(source, target):
        return size * ((source + 2 * target) % 3) // 2

    sent = [rows(group.rank(), peer) for peer in range(group.size())]
    received = [rows(peer, group.rank()) for peer in range(group.size())]
    out, x = make(sum(received), 2), make(sum(sent), 2)
    return out, dist.all_to_all_single(out, x, received, sent, group, is_async)


@_counted_as("all_to_all")
def all_to_all_list(make, size, group, is_async):
    out = _each(make, size, group)
    return out, dist.all_to_all(out, _each(make, size, group), group, is_async)


@_counted_as("barrier")
def barrier(_make, _size, group, is_async):
    return [], dist.barrier(group, is_async)
