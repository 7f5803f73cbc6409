"""The compiler pass's second step: a fused all-reduce takes in the residual and norm after it."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from shmem_ops._layers import attempts
from shmem_ops._layers.graphs import RESHAPES, add, erase_unused, size, value
from shmem_ops._ops import local
from shmem_ops._torch_compat import compiler

_aten = torch.ops.aten
_CONVERT = torch.ops.prims.convert_element_type.default


class _Norm(NamedTuple):
    result: Node
    gamma: Node
    eps: float


def fuse(graph: Graph) -> None:
    """Rewrites: fused all-reduce, reshapes, residual, norm.

    An intermediate of the norm that the backward pass keeps is computed from the second result.
    """
    for reduction in graph.find_nodes(op="call_function", target=attempts.matmul_reduce):
        a, b, bias, reduce_op, dim, group = reduction.args
        total = reduction
        while len(total.users) == 1 and (user := next(iter(total.users))).target in RESHAPES:
            total = user
        if (reduce_op, dim, len(total.users)) != ("sum", None, 1):
            continue
        for hidden, residual in _uses(total, _aten.add.Tensor):
            norm = next(_norms(hidden), None)
            if norm is None or not _fits(reduction, total, residual, hidden, norm):
                continue
            with graph.inserting_before(reduction):
                rows = _reshaped(graph, a, residual)
                arguments = rows, b, bias, residual, norm.gamma, norm.eps, group
                fused = add(graph, attempts.matmul_allreduce_rms_norm, *arguments)
                for index, old in enumerate([norm.result, hidden]):
                    old.replace_all_uses_with(add(graph, operator.getitem, fused, index))
            erase_unused(graph, norm.result)
            erase_unused(graph, hidden)
            compiler.stable_topological_sort(graph)


def _reshaped(graph: Graph, a: Any, like: Node) -> Any:
    """``a`` with the leading dimensions of ``like``."""
    sizes = [size(graph, like, dim) for dim in range(value(like).ndim - 1)]
    return add(graph, _aten.reshape.default, a, [*sizes, size(graph, a, value(a).ndim - 1)])


def _norms(hidden: Node) -> Iterator[_Norm]:
    """``x * rsqrt(mean(x^2) + eps) * gamma``, with the casts of torch's and of transformers'."""
    for x in _with_casts(hidden):
        if value(x).dtype != torch.float32:
            continue
        squares = [node for node, power in _uses(x, _aten.pow.Tensor_Scalar) if power == 2]
        means = [user for square in squares for user in square.users if _is_row_mean(user)]
        for mean in means:
            for shifted, eps in _uses(mean, _aten.add.Tensor, _aten.add.Scalar):
                if isinstance(eps, float) and 0 <= eps < 1:
                    yield from _scaled(hidden, shifted, eps)


def _scaled(hidden: Node, shifted: Node, eps: float) -> Iterator[_Norm]:
    scales = [user for user in shifted.users if user.target is _aten.rsqrt.default]
    for unit, x in (use for scale in scales for use in _uses(scale, _aten.mul.Tensor)):
        if x not in _with_casts(hidden):
            continue
        for cast in _with_casts(unit, value(hidden).dtype):
            for product, gamma in _uses(cast, _aten.mul.Tensor):
                for result in _with_casts(product, value(hidden).dtype):
                    if isinstance(gamma, Node) and value(result).dtype == value(hidden).dtype:
                        yield _Norm(result, gamma, eps)


def _fits(reduction: Node, total: Node, residual: Any, hidden: Node, norm: _Norm) -> bool:
    if not (isinstance(residual, Node) and isinstance(value(residual), Tensor)):
        return False
    shape, gamma = value(hidden).shape, value(norm.gamma)
    return (
        isinstance(gamma, Tensor)
        and gamma.dtype in local.FLOATS
        and len(shape) >= 2
        and _is_same(gamma.shape, shape[-1:])
        and _is_same(value(reduction).shape[-1:], shape[-1:])
        and all(_is_same(value(x).shape, shape) for x in (total, residual))
        and value(residual).dtype in (value(total).dtype, torch.float32)
        and not any(_is_too_late(x, reduction) for x in (residual, norm.gamma))
    )


def _is_too_late(node: Node, reduction: Node) -> bool:
    """Whether it needs ``reduction`` or a later collective, which must keep their order."""
    pending, seen = [node], {node}
    while pending:
        if (node := pending.pop()) < reduction or node.op != "call_function":
            continue
        if getattr(node.target, "namespace", "aten") not in ("aten", "prims"):
            return True
        pending += [x for x in node.all_input_nodes if x not in seen]
        seen.update(pending)
    return False


def _uses(x: Node, *targets: Any) -> list[tuple[Node, Any]]:
    """The plain binary operations of these kinds on ``x``, each with its other operand."""
    users = [user for user in x.users if user.target in targets and not user.kwargs]
    return [(user, user.args[user.args[0] is x]) for user in users if len(user.args) == 2]


def _with_casts(x: Node, dtype: torch.dtype = torch.float32) -> list[Node]:
    return [x, *(user for user, to in _uses(x, _CONVERT) if to == dtype)]


def _is_row_mean(node: Any) -> bool:
    if node.target is not _aten.mean.dim or node.kwargs or node.args[2:] != (True,):
        return False
    return list(node.args[1] or []) in ([-1], [value(node).ndim - 1])


def _is_same(shape: torch.Size, other: torch.Size) -> bool:
    return statically_known_true(sym_eq(tuple(shape), tuple(other)))
