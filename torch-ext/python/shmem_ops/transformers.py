"""Makes Hugging Face models that are loaded with a tensor-parallel plan use the fused operators."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shmem_ops._layers import frameworks, sharded

__all__ = ["patch"]

_INSTALL = "self module mesh config mesh_manager"
_LAYOUTS = "input_layouts output_layouts use_local_output"
_SEAMS = {
    "ColwiseParallel": _LAYOUTS,
    "RowwiseParallel": _LAYOUTS,
    "ColwiseParallel.install_forward": _INSTALL,
    "RowwiseParallel.install_forward": _INSTALL,
}


def patch() -> None:
    """Call it before ``from_pretrained``. Calling it again changes nothing."""
    styles = frameworks.load(
        "transformers", "transformers", "5.27", "transformers.distributed.tensor_parallel", _SEAMS
    )
    for style, columnwise in ((styles.ColwiseParallel, True), (styles.RowwiseParallel, False)):
        if not hasattr(style.install_forward, "_shmem_ops"):
            style.install_forward = _fusing(style, columnwise)


def _fusing(stock: Any, columnwise: bool) -> Callable[..., nn.Module]:
    install_stock = stock.install_forward

    @functools.wraps(install_stock)
    def install_forward(style: Any, module: nn.Module, mesh: DeviceMesh, **options: Any) -> Any:
        mesh_1d, wanted = mesh if mesh.ndim == 1 else mesh["tp"], style.output_layouts
        if type(style) is not stock:
            reason = f"transformers' {type(style).__name__} style is not one that we fuse"
        elif not sharded.is_plain_linear(module) or hasattr(module, "_hf_quantized_needs_local_tp"):
            reason = f"{type(module).__name__} is not a plain linear layer"
        else:
            given, local = style.input_layouts, style.use_local_output
            sharded.install(module, mesh_1d, columnwise, given, wanted, local)
            return module
        sharded.count_as_serial(module, mesh_1d, columnwise, wanted, reason)
        return install_stock(style, module, mesh, **options)

    vars(install_forward)["_shmem_ops"] = True
    return install_forward
