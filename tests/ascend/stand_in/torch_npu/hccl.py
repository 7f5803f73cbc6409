"""The `hccl` back end: Gloo, on copies of device tensors.

As HCCL does, it takes only contiguous tensors on the device, and an asynchronous call's results
are there only after its `wait`.
"""

import types
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

_OPERATORS = """allreduce_ allreduce_coalesced_ allgather_ _allgather_base_ alltoall_ alltoall_base_
    allgather_into_tensor_coalesced_ reduce_scatter_ _reduce_scatter_base_ broadcast_ barrier
    reduce_scatter_tensor_coalesced_ scatter_ send recv_""".split()  # noqa: SIM905

_library = torch.library.Library("c10d", "IMPL")
# torch holds only the C++ half of these.
_backends, _works = [], []


class _Backend(dist.ProcessGroupGloo):
    options = None

    def get_hccl_comm_name(self, rank, init_comm=True):
        return f"hccl-{_backends.index(self)}"


class _Work(dist.Work):
    def __init__(self, on_host, copies):
        super().__init__()
        # Gloo's work is kept for good. Its thread would free it under a lock and wait for the GIL,
        # which `call_boxed` holds while it waits for that lock.
        self._on_host, self._copies = on_host, copies
        _works.append(self)

    def wait(self, timeout=None):
        if self._on_host is not None:
            self._on_host.wait()
        with torch.inference_mode():
            for result, copy in self._copies:
                result.copy_(copy)
        self._copies = []
        return True


def _create(common, options):
    backend = _Backend(common.store, common.group_rank, common.group_size, common.timeout)
    config = getattr(options, "hccl_config", {})
    backend.options = types.SimpleNamespace(hccl_config=config, _timeout=common.timeout)
    _backends.append(backend)
    return backend


def _kernel(operator):
    gloo = torch.library.get_kernel(operator, "PrivateUse1")
    names = [argument.name for argument in operator._schema.arguments]
    writes = operator.__name__.split(".")[0] not in ("send", "barrier")

    def to_host(x):
        if x.device.type != "npu" or not x.is_contiguous():
            raise RuntimeError(f"{operator}: HCCL's tensors must be contiguous, and on the NPU")
        return x.detach().cpu()

    def kernel(keys, *arguments):
        copies = tree_map_only(torch.Tensor, to_host, arguments)
        returned = gloo.call_boxed(keys, *copies)
        on_host = dist.Work.unbox(returned[-1] if isinstance(returned, tuple) else returned)
        pairs = zip(tree_leaves(arguments[0]), tree_leaves(copies[0]), strict=True)
        work = _Work(on_host, list(pairs) if writes else [])
        if not dict(zip(names, arguments, strict=False)).get("async_op", True):
            work.wait()
        return (arguments[0], work.boxed()) if isinstance(returned, tuple) else work.boxed()

    return kernel


def register():
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _OPERATORS:
            kernel = _kernel(getattr(torch.ops.c10d, name).default)
            _library.impl(name, kernel, "PrivateUse1", with_keyset=True, allow_override=True)


def group_of(comm_name):
    backend = _backends[int(comm_name.removeprefix("hccl-"))]
    groups = dist.distributed_c10d._world.pg_names
    return next(group for group in groups if group._get_backend(torch.device("npu")) is backend)
