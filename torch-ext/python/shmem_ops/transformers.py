"""Makes Hugging Face models that are loaded with a tensor-parallel plan use the fused operators."""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shmem_ops._layers import frameworks, linear, sharded, transformers_experts, unfused

__all__ = ["patch"]

_LAYOUTS = ["input_layouts", "output_layouts", "use_local_output"]
_PARAMETERS = {
    "ColwiseParallel": _LAYOUTS,
    "RowwiseParallel": _LAYOUTS,
    "ColwiseParallel.install_forward": ["module", "mesh"],
    "RowwiseParallel.install_forward": ["module", "mesh"],
}


def patch() -> None:
    """Call it before ``from_pretrained``. Calling it again changes nothing."""
    module = "transformers.distributed.tensor_parallel"
    styles = frameworks.load("transformers", "transformers", "5.16 to 5.27", module, _PARAMETERS)
    for style, columnwise in ((styles.ColwiseParallel, True), (styles.RowwiseParallel, False)):
        if not hasattr(style.install_forward, "_shmem_ops"):
            style.install_forward = _fusing(style, columnwise)
    transformers_experts.patch()


@dataclass
class _Installed:
    layout: sharded.Layout
    # Why the layer can never be fused.
    obstacle: str | None
    install_stock: Callable[[nn.Module], Any]
    stock_forward: Callable[..., Any] | None

    def __deepcopy__(self, _memo: object) -> "_Installed":
        """transformers' `forward` is a closure over the module, so a copy needs its own."""
        return self if self.obstacle else replace(self, stock_forward=None)


def _fusing(stock: Any, columnwise: bool) -> Callable[..., nn.Module]:
    install_stock = stock.install_forward
    usual = vars(stock())

    @functools.wraps(install_stock)
    def install_forward(style: Any, module: nn.Module, mesh: DeviceMesh, **options: Any) -> Any:
        obstacle = None
        if type(style) is not stock:
            obstacle = f"transformers' {type(style).__name__} style is not one that we fuse"
        elif any(getattr(style, name) != usual[name] for name in usual.keys() - _LAYOUTS):
            obstacle = f"transformers' {stock.__name__} style has an option that we do not know"
        elif not isinstance(module, nn.Linear) or "forward" in vars(module):
            obstacle = f"{type(module).__name__} is not a plain linear layer"
        install = functools.partial(install_stock, style, mesh=mesh, **options)
        install(module)
        # Before 5.25, embeddings have these styles too.
        if isinstance(module, nn.Embedding):
            return module
        mesh_1d = mesh if mesh.ndim == 1 else mesh["tp"]
        layouts = style.input_layouts, style.output_layouts, style.use_local_output
        layout = sharded.Layout(columnwise, *layouts, mesh_1d, linear.Place.of("parallel", mesh_1d))
        vars(module)["_shmem_forward"] = _Installed(layout, obstacle, install, module.forward)
        # A bound method follows the module into a deep copy, where a closure would not.
        vars(module)["forward"] = types.MethodType(_forward, module)
        return module

    vars(install_forward)["_shmem_ops"] = True
    return install_forward


def _forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    installed: _Installed = module._shmem_forward
    if not args and list(kwargs) == ["input"]:
        args, kwargs = (kwargs["input"],), {}
    layout, reason = installed.layout, installed.obstacle
    if kwargs or len(args) != 1:
        reason = "a layer takes more than one argument"
    if not (reason := reason or sharded.layout_obstacle(module, layout, args[0])):
        # Unlike the layouts, these may differ between ranks.
        reason = sharded.module_obstacle(module, layout, args[0])
        if (out := sharded.attempt(module, layout, args[0], reason)) is not None:
            return out
    unfused.note(layout.operator(module), reason or unfused.DECLINED)
    if installed.stock_forward is None:
        ours = vars(module).pop("forward")
        installed.install_stock(module)
        installed.stock_forward, module.forward = module.forward, ours
    return installed.stock_forward(*args, **kwargs)
