"""The forward pass of a layer whose parameters are DTensors on a 1-D mesh, and when it applies."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement

from shmem_ops import all_reduce, reduce_scatter
from shmem_ops._layers import linear, quantised, shared_gather, unfused
from shmem_ops._ops._linear_backward import is_differentiated
from shmem_ops._ops._quantised import QuantisedWeight
from shmem_ops._torch_compat import dtensor, modules

_LINEAR_FORWARD, _EMBEDDING_FORWARD = nn.Linear.forward, nn.Embedding.forward


@dataclass(frozen=True)
class Layout:
    """How a layer is sharded, and what its caller passes and wants."""

    columnwise: bool
    input: Placement
    output: Placement
    local_output: bool
    mesh: DeviceMesh
    place: linear.Place

    def __deepcopy__(self, _memo: object) -> "Layout":
        return self

    def operator(self, module: nn.Module) -> str:
        """The operator under which the layer's calls are counted if they cannot be fused."""
        if isinstance(module, nn.Embedding):
            return "all_reduce" if self.output.is_replicate() else "reduce_scatter"
        reduction = "matmul_allreduce" if self.output.is_replicate() else "matmul_reduce_scatter"
        return "allgather_matmul" if self.columnwise else reduction

    def given(self, input: Tensor) -> Placement:
        return input.placements[0] if isinstance(input, DTensor) else self.input


def layout_obstacle(module: Any, layout: Layout, input: Any) -> str | None:
    """Why no layer that is split this way can be fused. It is the same on every rank."""
    if not isinstance(input, Tensor) or input.is_nested:
        return "a layer's input is not a dense tensor"
    if isinstance(input, DTensor) and input.device_mesh != layout.mesh:
        return "a layer's input is on another mesh"
    ranks, given, dims = layout.place.ranks, layout.given(input), input.dim()
    if isinstance(module, nn.Embedding):
        rows, size, dims = layout.output, module.num_embeddings, dims + 1
        has_features = given.is_replicate()
    else:
        rows, features = (given, layout.output) if layout.columnwise else (layout.output, given)
        size = module.out_features if layout.columnwise else module.in_features
        has_features = dims > 0 and (
            features.is_replicate() or sharded_dim(features, dims) == dims - 1
        )
    if size % ranks:
        return "a layer's features do not divide evenly among the ranks"
    rows_dim = sharded_dim(rows, dims)
    if not has_features or not (rows.is_replicate() or rows_dim not in (None, dims - 1)):
        kind = "column" if layout.columnwise else "row"
        return f"no fused {kind} layer has the layouts that one was given"
    # A column layer's local input is a shard already.
    is_whole = isinstance(input, DTensor) or not layout.columnwise
    if rows_dim is not None and is_whole and input.shape[rows_dim] % ranks:
        return "a sequence does not divide evenly among the ranks"
    return None


def module_obstacle(module: Any, layout: Layout, input: Tensor) -> str | None:
    """Why this rank's module, as it is now, does more or other than our operators would."""
    kind, is_embedding = type(module), isinstance(module, nn.Embedding)
    if kind.forward is not (_EMBEDDING_FORWARD if is_embedding else _LINEAR_FORWARD):
        return f"{kind.__name__} has a forward method of its own"
    # Reading a parametrised weight would compute it once more.
    if hasattr(kind, "weight") or hasattr(kind, "bias"):
        return "a layer's parameters are computed on each use"
    if is_embedding and (module.max_norm or module.scale_grad_by_freq or module.sparse):
        return "an embedding is sparse, renormalised or scaled"
    weight, bias = module.weight, None if is_embedding else module.bias
    dim = 0 if layout.columnwise or is_embedding else 1
    is_quantised = quantised.is_torchao(weight) and not is_embedding
    if is_quantised and not isinstance(weight.qdata, DTensor):
        # transformers quantises each rank's shard by itself.
        whole_shape = [*weight.shape]
        whole_shape[dim] *= layout.place.ranks
        is_split = whole_shape == [module.out_features, module.in_features]
    else:
        is_split = _is_sharded(weight.qdata if is_quantised else weight, layout, dim)
        if is_split and dim == 0 and weight.shape[0] % layout.place.ranks:
            return "a layer's features do not divide evenly among the ranks"
    if not is_split or not (
        bias is None or _is_sharded(bias, layout, 0 if layout.columnwise else None)
    ):
        return "a layer's parameters are no longer split as its style split them"
    x = modules.local_of(input) if isinstance(input, DTensor) else input
    bias = None if bias is None else modules.local_of(bias)
    if is_quantised:
        return unfused.operand_obstacle(x, x, bias) or quantised.obstacle(x, weight, bias)
    return unfused.operand_obstacle(x, modules.local_of(weight), bias)


def attempt(module: Any, layout: Layout, input: Tensor, obstacle: str | None) -> Tensor | None:
    """The layer's output, or ``None`` if this rank or another has an obstacle of its own."""
    group, (in_forward, in_backward) = layout.place.group, _communicates(layout, input)
    if not obstacle:
        fused = functools.partial(_forward, module, layout, input)
        only_later = in_backward and not in_forward
        return unfused.unless_declined(input, group if only_later else None, fused)
    if in_forward or in_backward:
        unfused.decline(input, group)
    return None


def _communicates(layout: Layout, input: Tensor) -> tuple[bool, bool]:
    """Whether `_forward` makes a call on the group, and whether its backward pass may."""
    if not layout.columnwise or layout.output.is_replicate() or layout.given(input).is_shard():
        return True, True
    return False, is_differentiated(input) and not isinstance(input, DTensor)


def _forward(module: Any, layout: Layout, input: Tensor) -> Tensor:
    """For a call that has met no obstacle."""
    if isinstance(module, nn.Embedding):
        out = _look_up(module, layout, _to_local(input))
    elif layout.columnwise:
        out = _column(module, layout, input)
    else:
        x, place = _to_local(input), layout.place
        if layout.given(input).is_replicate():
            x = linear.split_features(x, place)
        weight, bias = _own_weight(module), _to_local(module.bias)
        out = linear.row(x, weight, bias, place, sharded_dim(layout.output, x.dim()))
    if not torch.compiler.is_compiling() and out.requires_grad and isinstance(module, nn.Linear):
        _refuse_later_writes(out, module.weight, input, layout)
    if layout.local_output:
        return out
    return DTensor.from_local(out, layout.mesh, [layout.output], run_check=False)


def sharded_dim(placement: Placement, dims: int) -> int | None:
    dim = dtensor.shard_dim(placement)
    return dim % dims if dim is not None and -dims <= dim < dims else None


def _column(module: Any, layout: Layout, input: Tensor) -> Tensor:
    dim = sharded_dim(layout.given(input), input.dim())
    if isinstance(input, DTensor) and dim is None and quantised.is_torchao(module.weight):
        x = input.to_local(grad_placements=[Partial()])
        out = linear.product(x, quantised.operands(module.weight), _to_local(module.bias))
    elif isinstance(input, DTensor) and dim is None:
        out = shared_gather.column(input, module.weight, module.bias)
    else:
        weight, bias = _own_weight(module), _to_local(module.bias)
        # torch's styles keep the gathered input, and we must send no more than they do.
        out = linear.column(_to_local(input), weight, bias, layout.place, dim, keep_gathered=True)
    return linear.gather_features(out, layout.place) if layout.output.is_replicate() else out


def _look_up(module: nn.Embedding, layout: Layout, input: Tensor) -> Tensor:
    """The sum of the ranks' lookups, each of which is zero outside its share of the vocabulary."""
    place, weight = layout.place, _to_local(module.weight)
    first, count = place.rank * len(weight), len(weight)
    padding = -1 if module.padding_idx is None else module.padding_idx - first
    indices = input - first
    part = nn.functional.embedding(
        indices.clamp(0, count - 1), weight, padding if 0 <= padding < count else None
    ).masked_fill(((indices < 0) | (indices >= count))[..., None], 0)
    if (dim := sharded_dim(layout.output, part.dim())) is None:
        return all_reduce(part, place.group)
    return reduce_scatter(part, place.group, scatter_dim=dim)


def _refuse_later_writes(out: Any, weight: Tensor, input: Tensor, layout: Layout) -> None:
    """Autograd checks the local tensors that we save, and so misses a write to a DTensor."""
    if modules.saved_tensors_hooks() or out.dtype != weight.dtype:
        return
    # torch cannot swap a parameter, as `Module.to` does, while there is a weak reference to it.
    saved: list[Callable[[], Any]] = [lambda: weight] if input.requires_grad else []
    is_copied = layout.columnwise and layout.given(input).is_shard()
    if weight.requires_grad and isinstance(input, DTensor) and not is_copied:
        saved.append(weakref.ref(input))
    versions = [(reference, modules.version(reference())) for reference in saved]

    def check(_grads: Any) -> None:
        for reference, version in versions:
            if (x := reference()) is not None and modules.version(x) != version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a layer's DTensor of shape {list(x.shape)}"
                )

    out.grad_fn.register_prehook(check)


def _is_sharded(parameter: Any, layout: Layout, dim: int | None) -> bool:
    if not isinstance(parameter, DTensor) or parameter.device_mesh != layout.mesh:
        return False
    (placement,) = parameter.placements
    return (
        placement.is_replicate() if dim is None else sharded_dim(placement, parameter.dim()) == dim
    )


def _own_weight(module: Any) -> Tensor | QuantisedWeight:
    weight = module.weight
    return quantised.operands(weight) if quantised.is_torchao(weight) else _to_local(weight)


def _to_local(x: Any) -> Any:
    return x.to_local() if isinstance(x, DTensor) else x
