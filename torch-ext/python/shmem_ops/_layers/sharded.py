"""The forward pass of a layer whose parameters are DTensors on a 1-D mesh."""

import types
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shmem_ops import all_reduce, reduce_scatter
from shmem_ops._layers import linear, unfused
from shmem_ops._ops import local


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


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether all that the module does is `torch.nn.functional.linear`."""
    return getattr(module.forward, "__func__", None) is nn.Linear.forward


def is_plain_embedding(module: nn.Module) -> TypeGuard[nn.Embedding]:
    """Whether all that the module does is look rows up."""
    return getattr(module.forward, "__func__", None) is nn.Embedding.forward and not (
        module.max_norm or module.scale_grad_by_freq or module.sparse
    )


def install(
    module: nn.Module,
    mesh: DeviceMesh,
    columnwise: bool,
    input: Placement,
    output: Placement,
    local_output: bool,
) -> None:
    place = linear.Place.of("parallel", mesh)
    vars(module)["_shmem_layout"] = Layout(columnwise, input, output, local_output, mesh, place)
    # A bound method follows the module into a deep copy, where a closure would not.
    forward = _look_up if isinstance(module, nn.Embedding) else _forward
    vars(module)["forward"] = types.MethodType(forward, module)


def count_as_serial(
    module: nn.Module, mesh: DeviceMesh, columnwise: bool, output: Placement, reason: str
) -> None:
    """For a layer that keeps its framework's own forward pass."""
    group, operator = linear.Place.of("parallel", mesh).group, _operator(columnwise, output)
    module.register_forward_hook(
        lambda _module, _inputs, out: unfused.note(_to_local(out), group, operator, reason)
    )


def _operator(columnwise: bool, output: Placement) -> str:
    reduction = "matmul_allreduce" if output.is_replicate() else "matmul_reduce_scatter"
    return "allgather_matmul" if columnwise else reduction


def _forward(module: nn.Linear, input: Tensor) -> Tensor:
    layout: Layout = module._shmem_layout  # type: ignore[assignment]
    place, dims = layout.place, input.dim()
    given = input.placements[0] if isinstance(input, DTensor) else layout.input
    if reason := _obstacle(module, layout, input, given):
        out = _serially(module, layout, input)
        operator = _operator(layout.columnwise, layout.output)
        unfused.note(_to_local(out), place.group, operator, reason)
        return out

    x, weight = _to_local(input), _to_local(module.weight)
    bias = None if module.bias is None else _to_local(module.bias)
    if layout.columnwise:
        out = linear.column(x, weight, bias, place, _sharded_dim(given, dims))
        if layout.output.is_replicate():
            out = linear.gather_features(out, place)
    else:
        if given.is_replicate():
            x = linear.split_features(x, place)
        out = linear.row(x, weight, bias, place, _sharded_dim(layout.output, dims))
    return _as_output(out, layout)


def _look_up(module: nn.Embedding, input: Tensor) -> Tensor:
    """The sum of the ranks' lookups, each of which is zero outside its share of the vocabulary."""
    layout: Layout = module._shmem_layout  # type: ignore[assignment]
    place, weight = layout.place, _to_local(module.weight)
    first, count = place.rank * len(weight), len(weight)
    padding = -1 if module.padding_idx is None else module.padding_idx - first
    indices = (input.full_tensor() if isinstance(input, DTensor) else input) - first
    part = nn.functional.embedding(
        indices.clamp(0, count - 1), weight, padding if 0 <= padding < count else None
    ).masked_fill(((indices < 0) | (indices >= count))[..., None], 0)

    dim, can_sum = _sharded_dim(layout.output, part.dim()), part.dtype in local.FLOATS
    if can_sum and layout.output.is_replicate():
        out = all_reduce(part, place.group)
    elif can_sum and dim is not None and part.shape[dim] % place.ranks == 0:
        out = reduce_scatter(part, place.group, scatter_dim=dim)
    else:
        out = DTensor.from_local(part, layout.mesh, [Partial()], run_check=False)
        out = out.redistribute(placements=[layout.output])
        return out.to_local() if layout.local_output else out
    return _as_output(out, layout)


def _as_output(out: Tensor, layout: Layout) -> Tensor:
    if layout.local_output:
        return out
    return DTensor.from_local(out, layout.mesh, [layout.output], run_check=False)


def _obstacle(module: nn.Linear, layout: Layout, input: Tensor, given: Placement) -> str | None:
    """Why the call cannot be fused. It reads only what is the same on every rank."""
    ranks, last = layout.place.ranks, input.dim() - 1
    if module.weight.dtype not in local.FLOATS:
        return f"a layer's weight is {module.weight.dtype}"
    if (module.out_features if layout.columnwise else module.in_features) % ranks:
        return "a layer's features do not divide evenly among the ranks"
    rows, features = (given, layout.output) if layout.columnwise else (layout.output, given)
    rows_dim = _sharded_dim(rows, input.dim())
    if not (rows.is_replicate() or rows_dim not in (None, last)) or not (
        features.is_replicate() or _sharded_dim(features, input.dim()) == last
    ):
        kind = "column" if layout.columnwise else "row"
        return f"no fused {kind} layer has the layouts that one was given"
    # A column layer's local input is a shard already.
    is_whole = isinstance(input, DTensor) or not layout.columnwise
    if rows_dim is not None and is_whole and input.shape[rows_dim] % ranks:
        return "a sequence does not divide evenly among the ranks"
    return None


def _serially(module: nn.Linear, layout: Layout, x: Tensor) -> Tensor:
    if not isinstance(x, DTensor):
        whole: dict[str, Any] = {}
        if _sharded_dim(layout.input, x.dim()) == x.dim() - 1:
            # Left to itself, DTensor would take every rank's features to be as many as ours.
            like = torch.empty(*x.shape[:-1], module.in_features, device="meta")
            whole = {"shape": like.shape, "stride": like.stride()}
        x = DTensor.from_local(x, layout.mesh, [layout.input], run_check=False, **whole)
    x = x.redistribute(placements=[Replicate() if layout.columnwise else Shard(x.dim() - 1)])
    out: DTensor = nn.functional.linear(x, module.weight, module.bias)  # type: ignore[assignment]
    out = out.redistribute(placements=[layout.output])
    return out.to_local() if layout.local_output else out


def _sharded_dim(placement: Placement, dims: int) -> int | None:
    return placement.dim % dims if type(placement) is Shard else None


def _to_local(x: Tensor) -> Tensor:
    return x.to_local() if isinstance(x, DTensor) else x
