"""What the ``"shmem"`` back end needs of torch's private interfaces. All."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as core
from torch._subclasses.fake_tensor import is_fake

# What a process group's methods were called before 2.13.
FORMER_METHOD_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}


def collective(group: dist.ProcessGroup, name: str) -> Any:
    """The group's method, by its present name."""
    return getattr(group, name, None) or getattr(group, FORMER_METHOD_NAMES[name])


def gloo_beside(
    group: dist.ProcessGroup, given: Any, on_timeout: Callable[[timedelta], None]
) -> dist.ProcessGroup:
    """A stock group on Gloo, made from what torch has ``given`` to the factory of ``group``.

    The two share the back end, in which torch keeps a group's name and timeout.
    """
    place = given.store, given.group_rank, given.group_size
    backend, stock = _Gloo(*place, given.timeout), dist.ProcessGroup(*place)
    backend.on_timeout = on_timeout
    backend.options.global_ranks_in_group = given.global_ranks_in_group
    backend.options.group_name = given.group_id
    for owner in (group, stock):
        owner._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        owner._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    stock._set_group_name(given.group_id)
    # Its Python half must live as long as the group.
    vars(group)["_gloo_backend"] = backend
    return stock


def restore_default_backend(group: dist.ProcessGroup) -> None:
    """Up to 2.13, a group made with ``"cpu:gloo,..."`` has none once any plug-in is registered."""
    cpu = torch.device("cpu")
    is_affected = type(group) is dist.ProcessGroup and group.name() == "undefined"
    if is_affected and cpu in group._device_types and group._get_backend(cpu).name() == "gloo":
        group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)


class _Gloo(core.ProcessGroupGloo):
    on_timeout: Callable[[timedelta], None]

    def _set_default_timeout(self, timeout: timedelta) -> None:
        """What `_set_pg_timeout` calls."""
        super()._set_default_timeout(timeout)
        self.on_timeout(timeout)


def is_plain(x: Tensor) -> bool:
    """For the extension: whether it is a dense CPU tensor whose memory holds its values."""
    if type(x).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl:
        return False
    is_dense = x.layout == torch.strided and not (x.is_nested or x.is_quantized)
    return is_dense and x.is_cpu and not (x.is_conj() or x.is_neg()) and torch._C._has_storage(x)


def is_traced(tensors: list[Any]) -> bool:
    """Whether a call on them involves no peer. One meta tensor among real ones is a mistake."""
    is_meta = [isinstance(x, Tensor) and x.is_meta for x in tensors]
    return any(map(is_fake, tensors)) or (any(is_meta) and all(is_meta))


def awaited(x: Any) -> Any:
    """The values of a functional collective's result. Only the thread that made it can wait."""
    return x.trigger_wait() if type(x).__name__ == "AsyncCollectiveTensor" else x


def resolved(x: Any) -> Any:
    """The same, or the values of a lazily conjugated or negated view."""
    x = awaited(x)
    return x.resolve_conj().resolve_neg() if type(x) is Tensor else x


def storage_id(x: Tensor) -> int | None:
    """What all views of one storage have in common."""
    return x.untyped_storage()._cdata if torch._C._has_storage(x) else None


def register_work(outputs: list[Tensor], work: dist.Work) -> None:
    """Lets a compiled graph wait for an eager collective, where the program has asked for that."""
    if core._allow_inflight_collective_as_graph_input():
        for output in outputs:
            core._register_work(output, work)
