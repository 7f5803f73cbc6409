"""Styles for `parallelize_module` that stand in for torch's, and run the fused operators.

They take the same arguments and make the same DTensor parameters, so checkpoints are shared.
"""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_module
from torch.distributed.tensor import parallel as stock

from shmem_ops import all_reduce
from shmem_ops._layers import sharded
from shmem_ops._ops import local

__all__ = ["ColwiseParallel", "RowwiseParallel", "SequenceParallel"]


class _Fused:
    def _apply(self: Any, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        columnwise = isinstance(self, stock.ColwiseParallel)
        (given,), (wanted,) = self.input_layouts, self.output_layouts
        is_linear = sharded.is_plain_linear(module)
        splits_vocabulary = (
            sharded.is_plain_embedding(module)
            and not columnwise
            and given.is_replicate()
            and module.num_embeddings % device_mesh.size() == 0
        )
        if is_linear or splits_vocabulary:
            partition = self._partition_linear_fn if is_linear else self._partition_embedding_fn
            distribute_module(module, device_mesh, partition)
            sharded.install(module, device_mesh, columnwise, given, wanted, self.use_local_output)
            return module

        super()._apply(module, device_mesh)  # type: ignore[misc]
        if isinstance(module, nn.Linear):
            reason = f"{type(module).__name__} has a forward method of its own"
            sharded.count_as_serial(module, device_mesh, columnwise, wanted, reason)
        return module


class ColwiseParallel(_Fused, stock.ColwiseParallel):
    """`torch.distributed.tensor.parallel.ColwiseParallel`, with the input's gather fused in."""


class RowwiseParallel(_Fused, stock.RowwiseParallel):
    """`torch.distributed.tensor.parallel.RowwiseParallel`, with the output's sum fused in."""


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


def _summed(grad: Tensor) -> Tensor:
    if not (
        isinstance(grad, DTensor) and grad.placements == (Partial(),) and grad.dtype in local.FLOATS
    ):
        return grad
    total = all_reduce(grad.to_local(), grad.device_mesh)
    return DTensor.from_local(total, grad.device_mesh, [Replicate()], run_check=False)
