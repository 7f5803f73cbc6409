"""Styles for `parallelize_module` that stand in for torch's, and run the fused operators.

They take the same arguments and make the same DTensor parameters, so checkpoints are shared. The
rest of `torch.distributed.tensor.parallel` is here as it is, so one import serves a whole plan.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor import parallel as stock
from torch.distributed.tensor.parallel import (
    ParallelStyle,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    loss_parallel,
    parallelize_module,
)
from torch.utils.hooks import unserializable_hook

from shmem_ops import all_reduce
from shmem_ops._layers import hooks, linear, sharded
from shmem_ops._ops import local

__all__ = [
    "ColwiseParallel",
    "ParallelStyle",
    "PrepareModuleInput",
    "PrepareModuleInputOutput",
    "PrepareModuleOutput",
    "RowwiseParallel",
    "SequenceParallel",
    "loss_parallel",
    "parallelize_module",
]


class _Fused:
    def _apply(self: Any, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        super()._apply(module, device_mesh)  # type: ignore[misc]
        columnwise = isinstance(self, stock.ColwiseParallel)
        if device_mesh.get_coordinate() is None or (
            columnwise and isinstance(module, nn.Embedding)
        ):
            return module
        place = linear.Place.of("parallel", device_mesh)
        layouts = self.input_layouts[0], self.output_layouts[0]
        layout = sharded.Layout(columnwise, *layouts, self.use_local_output, device_mesh, place)
        base = stock.ColwiseParallel if columnwise else stock.RowwiseParallel
        reason = f"{type(self).__name__} prepares a layer's input or output in its own way"
        hooks.install_on_layer(module, layout, reason if _prepares_otherwise(self, base) else None)
        return module


class ColwiseParallel(_Fused, stock.ColwiseParallel):
    """`torch.distributed.tensor.parallel.ColwiseParallel`, with the input's gather fused in."""


class RowwiseParallel(_Fused, stock.RowwiseParallel):
    """`torch.distributed.tensor.parallel.RowwiseParallel`, with the output's sum fused in."""


class PrepareModuleInput(stock.PrepareModuleInput):
    """`torch.distributed.tensor.parallel.PrepareModuleInput`, with its gather fused in.

    The gather is fused with the matmuls of all the column layers that are the module's children.
    So is the one reduce-scatter that takes their input's gradient back.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        given: dict[Any, Any] = dict(enumerate(self.input_layouts or ()))
        wanted: dict[Any, Any] = dict(enumerate(self.desired_input_layouts or ()))
        given |= self.input_kwarg_layouts
        wanted |= self.desired_input_kwarg_layouts
        keys = [
            key for key in given if type(given[key]) is Shard and wanted.get(key) == Replicate()
        ]
        # Of several gathered inputs, nothing says which a layer reads.
        if (
            len(keys) != 1
            or self.use_local_output
            or device_mesh.get_coordinate() is None
            or _prepares_otherwise(self, stock.PrepareModuleInput)
        ):
            return super()._apply(module, device_mesh)
        hooks.install_on_block(module, device_mesh, self, keys[0])
        return module


class SequenceParallel(stock.SequenceParallel):
    """`torch.distributed.tensor.parallel.SequenceParallel`, with our all-reduce for its gradients.

    torch's leaves them partial, for the optimizer to sum through the process group.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module = super()._apply(module, device_mesh)
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.register_hook(_summed)
        return module


def _prepares_otherwise(style: Any, base: type) -> bool:
    names = [name for name in dir(base) if name.startswith("_prepare")]
    return any(getattr(type(style), name) is not getattr(base, name) for name in names)


@unserializable_hook  # type: ignore[untyped-decorator]
def _summed(grad: Tensor) -> Tensor:
    if torch.is_grad_enabled() or not (
        isinstance(grad, DTensor) and grad.placements == (Partial(),) and grad.dtype in local.FLOATS
    ):
        return grad
    total = all_reduce(grad.to_local(), grad.device_mesh)
    return DTensor.from_local(total, grad.device_mesh, [Replicate()], run_check=False)
