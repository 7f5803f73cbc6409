"""A `torch.compile` pass that turns a functional collective and its matmul into one operator."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from shmem_ops._layers import attempts, graphs, norm_fusion
from shmem_ops._layers.graphs import RESHAPES, add, erase_unused, evaluate
from shmem_ops._ops import local
from shmem_ops._torch_compat.compiler import (
    CustomGraphPass,
    InferenceAwarePass,
    config,
    functional_collectives,
    get_hash_for_files,
    stable_topological_sort,
)

__all__ = ["enable"]

_aten, _c10d = torch.ops.aten, functional_collectives


def enable() -> None:
    """Call it before compiling, on every rank. A custom pass that is set already still runs."""
    earlier = config.post_grad_custom_pre_pass
    passes = list(earlier) if isinstance(earlier, list | tuple) else [earlier] if earlier else []
    if not any(isinstance(known, _Pass) for known in passes):
        config.post_grad_custom_pre_pass = _Pass(passes)


class _Pass(InferenceAwarePass or CustomGraphPass):  # type: ignore[misc]
    def __init__(self, earlier: list[Any]) -> None:
        self.earlier = earlier

    def __call__(self, graph: Graph, is_inference: bool = False) -> None:
        for other in self.earlier:
            if isinstance(other, InferenceAwarePass):
                other(graph, is_inference=is_inference)
            else:
                other(graph)
        for wait in graph.find_nodes(op="call_function", target=_c10d.wait_tensor.default):
            collective: Any = wait.args[0]
            if (fuse := _FUSIONS.get(collective.target)) and _is_ours(collective):
                fuse(graph, collective, wait)
                stable_topological_sort(graph)
        norm_fusion.fuse(graph)

    def uuid(self) -> Any:
        others = [getattr(other, "uuid", lambda: None)() for other in self.earlier]
        files = __file__, attempts.__file__, graphs.__file__, norm_fusion.__file__
        return None if None in others else (get_hash_for_files(files), *others)


def _is_ours(collective: Node) -> bool:
    value = collective.meta["val"]
    return (
        len(collective.users) == 1
        and value.dtype in local.FLOATS
        and value.device.type in ("cpu", "npu")
    )


def _fuse_gather(graph: Graph, gather: Any, wait: Node) -> None:
    """Gather, [split and join on another dimension], reshapes, matmul."""
    shard, ranks, group = gather.args
    last = len(_shape(shard)) - 1
    joins = [cat for split in wait.users for piece in split.users for cat in piece.users]
    forms = [(wait, 0)] + [
        (cat, dims[1]) for cat in joins if (dims := _rejoined(cat, ranks)) and dims[0] == 0
    ]
    matches = (
        (whole, dim, matmul)
        for whole, dim in forms
        for matmul in _matmuls_of_rows(whole)
        if dim < last and not any(_depends(x, wait) for x in _operands(matmul)[1:] if x)
    )
    if not (match := next(matches, None)):
        return
    whole, dim, matmul = match
    _, b, bias = _operands(matmul)
    with graph.inserting_before(matmul):
        fused = add(graph, attempts.allgather_matmul, shard, b, bias, dim, True, group)
        out, gathered = (add(graph, operator.getitem, fused, index) for index in (0, 1))
        flat = add(graph, _aten.reshape.default, out, [-1, _sizes(graph, b)[1]])
        matmul.replace_all_uses_with(flat)
        whole.replace_all_uses_with(gathered)
        if whole is not wait:
            # The backward pass often keeps the shards as they arrived.
            wait.replace_all_uses_with(_stacked(graph, gathered, shard, dim, ranks))
    for node in (matmul, whole, wait):
        erase_unused(graph, node)
    if not gathered.users:
        fused.update_arg(4, False)
        fused.meta["val"] = evaluate(fused)


def _fuse_reduction(graph: Graph, reduction: Any, wait: Node) -> None:
    """Matmul, reshapes, [split on another dimension and join], reduce-scatter or all-reduce."""
    source, reduce_op, *ranks, group = reduction.args
    if reduce_op not in ("sum", "avg"):
        return
    dim, readers = 0, 1
    if ranks and len(source.users) == 1 and (dims := _rejoined(source, *ranks)) and dims[1] == 0:
        split = source.args[0][0].args[0]
        readers = max(len(piece.users) for piece in split.users)
        source, dim = split.args[0], dims[0]
    matmul = source
    while matmul.target in RESHAPES and len(matmul.users) == 1:
        matmul = matmul.args[0]
    if not (
        _is_matmul(matmul)
        and len(matmul.users) == readers == 1
        and dim < len(_shape(source)) - 1
        and _same_width(source, matmul)
    ):
        if _follows_a_matmul(source):
            with graph.inserting_before(reduction):
                alone = reduction.args[0], reduce_op, 0 if ranks else None, group
                wait.replace_all_uses_with(add(graph, attempts.reduce, *alone))
            erase_unused(graph, wait)
        return
    a, b, bias = _operands(matmul)
    with graph.inserting_before(reduction):
        if source is not matmul:
            a = add(graph, _aten.reshape.default, a, [*source.args[1][:-1], _sizes(graph, b)[0]])
        arguments = a, b, bias, reduce_op, dim if ranks else None, group
        wait.replace_all_uses_with(add(graph, attempts.matmul_reduce, *arguments))
    erase_unused(graph, wait)


_FUSIONS: dict[Any, Callable[[Graph, Any, Node], None]] = {
    _c10d.all_gather_into_tensor.default: _fuse_gather,
    _c10d.reduce_scatter_tensor.default: _fuse_reduction,
    _c10d.all_reduce.default: _fuse_reduction,
}


def _is_matmul(node: Any) -> bool:
    if node.target is _aten.addmm.default and not node.kwargs:
        return len(_shape(node.args[0])) == 1 and _same_width(node.args[0], node)
    return node.target is _aten.mm.default


def _follows_a_matmul(node: Node) -> bool:
    """Whether only reshapes and element-wise steps lie between, which another rank may not take."""
    pending, seen = [node], {node}
    while pending:
        target = (node := pending.pop()).target
        if target in (_aten.mm.default, _aten.addmm.default):
            return True
        if target in RESHAPES or torch.Tag.pointwise in getattr(target, "tags", ()):
            pending += [x for x in node.all_input_nodes if x not in seen]
            seen.update(pending)
    return False


def _operands(matmul: Any) -> tuple[Any, Any, Any]:
    *bias, a, b = matmul.args
    return a, b, bias[0] if bias else None


def _matmuls_of_rows(x: Node) -> Iterator[Node]:
    """The matmuls whose left factor is ``x``, after reshapes that keep its rows whole."""
    for user in x.users:
        if user.target in RESHAPES and _same_width(user, x):
            yield from _matmuls_of_rows(user)
        elif _is_matmul(user) and _operands(user)[0] is x:
            yield user


def _rejoined(cat: Any, ranks: int) -> tuple[int, int] | None:
    """If ``cat`` joins the ``ranks`` equal pieces of one split in order, the two dimensions."""
    if cat.target is not _aten.cat.default or len(pieces := cat.args[0]) != ranks:
        return None
    if any(piece.target is not operator.getitem for piece in pieces):
        return None
    split, dims = pieces[0].args[0], len(_shape(cat))
    if split.target is not _aten.split.Tensor:
        return None
    if [piece.args for piece in pieces] != [(split, index) for index in range(ranks)]:
        return None
    split_dim = (*split.args, 0)[2] % dims
    if not statically_known_true(
        _shape(pieces[0])[split_dim] * ranks == _shape(split.args[0])[split_dim]
    ):
        return None
    return split_dim, (*cat.args, 0)[1] % dims


def _stacked(graph: Graph, gathered: Node, shard: Node, dim: int, ranks: int) -> Node:
    """Shards that were joined on ``dim``, joined on dimension 0."""
    sizes = _sizes(graph, shard)
    order = [dim, *range(dim), *range(dim + 1, len(sizes) + 1)]
    x = add(graph, _aten.reshape.default, gathered, [*sizes[:dim], ranks, *sizes[dim:]])
    x = add(graph, _aten.permute.default, x, order)
    x = add(graph, _aten.clone.default, x, memory_format=torch.contiguous_format)
    return add(graph, _aten.reshape.default, x, [-1, *sizes[1:]])


def _depends(node: Node, on: Node) -> bool:
    pending, seen = [node], {node}
    while pending:
        # What comes before `on` in the graph cannot depend on it.
        later = [x for x in pending.pop().all_input_nodes if x not in seen and x >= on]
        pending += later
        seen.update(later)
    return on in seen


def _shape(node: Node) -> torch.Size:
    shape: torch.Size = node.meta["val"].shape
    return shape


def _same_width(x: Node, y: Node) -> bool:
    return bool(_shape(x) and _shape(y)) and statically_known_true(_shape(x)[-1] == _shape(y)[-1])


def _sizes(graph: Graph, x: Node) -> list[int | Node]:
    return [graphs.size(graph, x, dim) for dim in range(len(_shape(x)))]
