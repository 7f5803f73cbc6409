"""Reads and edits the FX graphs of the compiler pass, whose every node holds a fake value."""

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from shmem_ops._torch_compat.compiler import V

_aten = torch.ops.aten
RESHAPES = (_aten.reshape.default, _aten.view.default, _aten._unsafe_view.default)


def value(node: Node) -> Any:
    return node.meta["val"]


def size(graph: Graph, x: Node, dim: int) -> int | Node:
    """A size of ``x``, or a new node for it if it is dynamic."""
    known = value(x).shape[dim]
    return known if isinstance(known, int) else add(graph, _aten.sym_size.int, x, dim)


def add(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = evaluate(node)
    return node


def evaluate(node: Any) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), value)
    with V.fake_mode:
        return node.target(*args, **kwargs)


def erase_unused(graph: Graph, node: Node) -> None:
    """Erases a node and what only fed it, which dead-code elimination will not for a collective."""
    if node.op == "call_function" and not node.users and not node._erased:
        inputs = node.all_input_nodes
        graph.erase_node(node)
        for x in inputs:
            erase_unused(graph, x)
