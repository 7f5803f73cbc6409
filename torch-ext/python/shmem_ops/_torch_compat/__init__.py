"""Every use of torch's private interfaces, each with the releases that need it.

"All" is every release from 2.10 to 2.16: none has a public way. What takes seconds to import has
a submodule of its own, which is imported on first use.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

# All, for these six.
from torch._library.autograd import Info, make_autograd_impl
from torch._library.effects import EffectType
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.distributed import distributed_c10d as c10d

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store as Store

# torch never frees kernels written in Python, and through them its table of process groups would
# outlive the interpreter, so that no store tidied up. At exit Python empties the modules that are
# still alive, so we keep that table's module alive. All.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(c10d))

AUTOCAST_KEYS = ["AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastPrivateUse1"]
_AUTOCAST = functools.reduce(
    lambda keys, key: keys | key,
    (torch.DispatchKeySet(getattr(torch.DispatchKey, key)) for key in AUTOCAST_KEYS),
)

# Context managers that skip parts of the dispatcher. All.
without_autocast = functools.partial(torch._C._ExcludeDispatchKeyGuard, _AUTOCAST)
below_version_counting = torch._C._AutoDispatchBelowADInplaceOrView

# A named range for the profiler. The public one costs ten microseconds even when that is off. All.
profiled = torch._C._profiler._RecordFunctionFast

# 2.13 renamed these two, and warns about the old names.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@functools.cache
def schema(operator: str) -> Any:
    """The `torch.FunctionSchema` of one of our operators. All."""
    return getattr(torch.ops.shmem, operator).default._schema


def register_ordered_effect(library: torch.library.Library, operator: str) -> None:
    """Makes `torch.compile` keep every call, used or not, and in the program's order. All."""
    library._register_effectful_op(f"shmem::{operator}", EffectType.ORDERED)


def has_kernel(qualified_name: str, key: str) -> bool:
    """Whether an operator has a kernel for the dispatch key. All."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(qualified_name, key)


def autograd_kernel(
    operator: str,
    backward: Callable[..., Any],
    setup: Callable[..., Any],
    check_tangents: Callable[[tuple[Any, ...]], None],
) -> Callable[..., Any]:
    """`torch.library.register_autograd`'s kernel, which by itself drops tangents. All."""
    overload, core = getattr(torch.ops.shmem, operator).default, torch._C
    differentiate = make_autograd_impl(overload, Info(backward, setup))
    forward_ad, later_keys = torch.autograd.forward_ad, core._after_autograd_keyset

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if forward_ad._current_level >= 0:
            check_tangents(args)
        if core.is_grad_enabled() and core._any_requires_grad(*args):
            return differentiate(keys, *args, **kwargs)
        # `differentiate` would do the same, through frames that the smallest call would notice.
        with core._AutoDispatchBelowAutograd():
            return overload.redispatch(keys & later_keys, *args, **kwargs)

    return kernel


def is_forward_ad_active() -> bool:
    """Whether any tensor can have a tangent, at far less cost than asking each. All."""
    return torch.autograd.forward_ad._current_level >= 0


def is_intercepted(x: torch.Tensor) -> bool:
    """Whether a mode, a subclass or a fake-tensor rule would see a call on ``x``. All."""
    is_plain = type(x).__torch_dispatch__ is torch._C._disabled_torch_dispatch_impl
    return not is_plain or x.is_meta or torch._C._len_torch_dispatch_stack() > 0


def is_traced(x: torch.Tensor) -> bool:
    """Whether it is a fake tensor, or a compiler's wrapper of one. All."""
    return bool(fake_tensor.is_fake(x))


def outgrows_storage(x: torch.Tensor) -> bool:
    """Whether its storage was freed or shrunk, as a sharded parameter's is. All."""
    if torch.compiler.is_compiling() or is_intercepted(x) or torch._is_functional_tensor(x):
        return False
    if x.is_nested or not torch._C._has_storage(x):
        return False
    elems = torch._prims_common.compute_required_storage_length(
        x.shape, x.stride(), int(x.storage_offset())
    )
    return elems * x.itemsize > x.untyped_storage().nbytes()


def is_in_operator_call() -> bool:
    """For the extension: whether the running operator was called by Python, and not by C++. All."""
    return bool(sys._getframe(1).f_globals["__name__"] == "torch._ops")


def process_groups() -> dict[str, dist.ProcessGroup]:
    """This rank's live process groups, by name. All."""
    return {name: group for group, name in list(c10d._world.pg_names.items())}


def device_types(group: dist.ProcessGroup) -> list[torch.device]:
    """The devices that the group has a back end for. All."""
    return group._device_types


def backend(group: dist.ProcessGroup, device: torch.device) -> Any:
    """The group's back end for the device. All."""
    return group._get_backend(device)


def is_fake(group: dist.ProcessGroup) -> bool:
    """Whether it has the ``"fake"`` back end, even before c10d has recorded the group. All."""
    return any(backend(group, device).name() == "fake" for device in device_types(group))


def timeout(group: dist.ProcessGroup) -> timedelta:
    """The timeout that the group was made with. All."""
    for device in device_types(group):
        found = getattr(getattr(backend(group, device), "options", None), "_timeout", None)
        if isinstance(found, timedelta):
            return found
    return dist.constants.default_pg_timeout


def watch_process_groups(
    created: Callable[[dist.ProcessGroup], None], destroying: Callable[[str | None], None]
) -> None:
    """Reports each new group, and the name of each that is about to go, or ``None`` for all. All.

    torch has no hooks for that, but every way to make or destroy a group goes through the three
    functions wrapped here. Their arguments are passed on as they come, and are recognised by type,
    so that a change of signature breaks nobody's `init_process_group`.
    """

    def wrap(name: str, wrapper: Callable[..., Any]) -> None:
        if original := getattr(c10d, name, None):
            setattr(c10d, name, functools.wraps(original)(functools.partial(wrapper, original)))

    def register(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, dist.ProcessGroup):
                created(argument)
        return result

    def unregister(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        names = (
            getattr(argument, "group_name", argument) for argument in (*args, *kwargs.values())
        )
        if name := next((name for name in names if isinstance(name, str)), None):
            destroying(name)
        return original(*args, **kwargs)

    def unregister_all(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        destroying(None)
        return original(*args, **kwargs)

    wrap("_register_process_group", register)
    wrap("_unregister_process_group", unregister)
    wrap("_unregister_all_process_groups", unregister_all)
