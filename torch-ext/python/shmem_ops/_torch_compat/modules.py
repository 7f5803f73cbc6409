"""What the drop-ins must know of modules, hooks and tensors, and torch has no public way to say.

Each is needed by every release from 2.10 to 2.16.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.modules import module as every_module
from torch.utils._device import DeviceContext

Hook = Callable[..., Any]

_PLAIN = (Tensor, nn.Parameter, AsyncCollectiveTensor, FakeTensor, FunctionalTensor)


def is_plain_tensor(x: Tensor) -> bool:
    """Whether ``x`` is dense, and of no subclass that gives it a meaning of its own."""
    return type(x) in _PLAIN and x.layout == torch.strided and not x.is_nested


def local_of(x: Any) -> Tensor:
    """A DTensor's local tensor, without the cost of telling autograd."""
    local: Tensor = x._local_tensor
    return local


def take_newest_hooks(module: nn.Module) -> tuple[Hook, Hook]:
    """Removes the pre-hook and the forward hook that were registered last, and returns them."""
    return module._forward_pre_hooks.popitem()[1], module._forward_hooks.popitem()[1]


def hooks_after(module: nn.Module, pre_hook_id: int) -> list[Hook]:
    """The hooks that run after that pre-hook, in a call of the module or in its backward pass."""
    hooks: list[Hook] = []
    for key, hook in module._forward_pre_hooks.items():
        hooks = [] if key == pre_hook_id else [*hooks, hook]
    for others in (
        module._forward_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        every_module._global_forward_hooks,
        every_module._global_backward_hooks,
        every_module._global_backward_pre_hooks,
    ):
        hooks += others.values()
    return hooks


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def has_function_mode() -> bool:
    """Whether a `TorchFunctionMode` sees each call, other than the one for a default device."""
    return not torch.compiler.is_compiling() and any(
        type(torch._C._get_function_stack_at(index)) is not DeviceContext
        for index in range(torch._C._len_torch_function_stack())
    )


def has_dispatch_mode() -> bool:
    """Whether this thread's operators are traced, counted or intercepted."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def is_faking() -> bool:
    """Whether a `FakeTensorMode` is active."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def version(x: Tensor) -> int:
    """How often ``x`` has been written in place. A tensor made in inference mode does not count."""
    return 0 if x.is_inference() else x._version


def versions(tensors: list[Tensor]) -> list[int]:
    """The same for each, without the cost of a subclass's `__torch_function__`."""
    with torch._C.DisableTorchFunctionSubclass():
        return [version(x) for x in tensors]


def has_gradient_hooks(x: Tensor) -> bool:
    return bool(x._backward_hooks) or x.retains_grad


def saved_tensors_hooks() -> Any:
    """What tensors are now saved through, which tells one checkpointed region from another."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)
