"""What `torch.compile` needs, beyond an ordered effect, to keep the ranks' calls in step, and
what our pass needs of Inductor. All releases need each of these, unless it says otherwise.

Imported when an operator is first traced, because Inductor takes seconds to load.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch import partitioners
from torch._inductor import config as config
from torch._inductor import custom_graph_pass, ir, lowering
from torch._inductor.custom_graph_pass import CustomGraphPass as CustomGraphPass
from torch._inductor.custom_graph_pass import get_hash_for_files as get_hash_for_files
from torch._inductor.pattern_matcher import stable_topological_sort as stable_topological_sort
from torch._inductor.virtualized import V as V
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from shmem_ops import _native
from shmem_ops._runtime import groups

_CACHE_TAG = f"|shmem-ops {_native.__version__} "
_traced_ranks: dict[str, int] = {}

functional_collectives = torch.ops._c10d_functional
# A pass of this class is also told whether its graph is for inference. 2.10 has none.
InferenceAwarePass: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", ())


def traced_ranks(group: str) -> int:
    """The group's size, which thereby becomes part of the key of the compiler's disk cache.

    A graph holds only the group's name, so a job with other ranks would otherwise load its code.
    """
    _traced_ranks[group] = groups.resolve(group).size
    own_tag = torch.compiler.config.cache_key_tag.partition(_CACHE_TAG)[0]
    torch.compiler.config.cache_key_tag = f"{own_tag}{_CACHE_TAG}{sorted(_traced_ranks.items())}"
    return _traced_ranks[group]


def group_name(group: Any) -> str:
    """Of a collective's group, which under `compile_on_one_rank` is an object. From 2.13."""
    name: str = group if isinstance(group, str) else getattr(group, "real_obj", group).group_name
    return name


def reduce_functionally(x: Tensor, reduce_op: str, scatter_dim: int | None, group: str) -> Tensor:
    """The collective that a compiled graph has for a reduce-scatter, or else an all-reduce. All."""
    c10d, ranks = functional_collectives, groups.resolve(group).size
    if scatter_dim is None:
        started = c10d.all_reduce(x.contiguous(), reduce_op, group)
    else:
        stacked = torch.cat(x.chunk(ranks, scatter_dim)) if scatter_dim else x.contiguous()
        started = c10d.reduce_scatter_tensor(stacked, reduce_op, ranks, group)
    out: Tensor = c10d.wait_tensor(started)
    return out


@functools.cache
def schedule_in_order(name: str) -> None:
    """Makes each call wait for the one before it: Inductor's scheduler may reorder effects."""
    operator = getattr(torch.ops.shmem, name).default
    fallback = lowering.fallback_handler(operator, add_to_fallback_set=False)

    def lower(*args: Any, **kwargs: Any) -> Any:
        graph, first_new = V.graph, len(V.graph.operations)
        results = fallback(*args, **kwargs)
        for kernel in graph.operations[first_new:]:
            if isinstance(kernel, ir.FallbackKernel) and kernel.op_overload is operator:
                vars(kernel)["has_side_effects"] = lambda: True
                if previous := vars(graph).get("last_shmem_call"):
                    graph.additional_buffer_deps[kernel.get_operation_name()].add(previous)
                vars(graph)["last_shmem_call"] = kernel.get_name()
        return results

    lowering.lowerings[operator] = lower


def _is_ours(node: Any) -> bool:
    is_effect = node.target is torch.ops.higher_order.with_effects
    return is_effect and getattr(node.args[1], "namespace", None) == "shmem"


def _saving_our_results(clean_up: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    @functools.wraps(clean_up)
    def save_and_clean_up(joint: GraphModule, **options: Any) -> GraphModule:
        for node in joint.graph.nodes:
            if _is_ours(node) and "recompute" in node.meta:
                del node.meta["recompute"]
                for result in node.users:
                    result.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return clean_up(joint, **options)

    return save_and_clean_up


# Before 2.16, torch fails on an effect in a checkpointed region, by trying to recompute it.
partitioners.cleanup_recompute_tags = _saving_our_results(partitioners.cleanup_recompute_tags)

# 2.10 keeps an effect in the forward graph unless it is tagged, and the backward pass of a traced
# `autograd.Function` loses its tags. Later releases go by the effect's token, which suffices.
if not hasattr(partitioners, "force_save_effectful_ops"):
    _is_effect = vars(partitioners)["is_with_effects"]
    vars(partitioners)["is_with_effects"] = lambda node: _is_effect(node) and not _is_ours(node)
