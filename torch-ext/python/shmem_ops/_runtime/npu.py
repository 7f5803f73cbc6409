"""What the Ascend back end asks of torch and torch_npu."""

import ctypes
import functools
import importlib
import os
import sys
import warnings
import weakref
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops import _native, _torch_compat

# NCHW, ND and NCDHW. In torch_npu's other formats, a tensor's strides do not describe its memory.
_PLAIN_FORMATS = (0, 2, 30)
_FRACTAL_NZ = 29
# HCCL's numbers for AIV, and for AIV only.
_AIV_MODES = (3, 4)
# at_npu::native::OpCommand::RunOpApiV2(const std::string&, const std::function<int()>&, bool)
_ENQUEUE = (
    "_ZN6at_npu6native9OpCommand10RunOpApiV2"
    "ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKSt8functionIFivEEb"
)


def torch_npu() -> ModuleType:
    return sys.modules.get("torch_npu") or importlib.import_module("torch_npu")


def library(is_twin: bool) -> Path:
    """Where the device library is. Raises if it was never built."""
    if is_twin:
        path, remedy = Path(sys.prefix, "lib", "libshmem_ops_twin.so"), "run `make twin`"
    else:
        path = Path(__file__).parents[1] / "_device" / "libshmem_ops_ascend.so"
        remedy = "install with ASCEND_HOME_PATH and SHMEM_HOME_PATH set"
    if not path.exists():
        raise RuntimeError(f"the device library {path.name} is missing ({remedy})")
    return path


def stream(index: int) -> tuple[int, int]:
    """The device's current stream, and the function that adds a launch to torch_npu's task queue.
    That serves only the current device: for another it is 0, and the queue has been emptied."""
    if torch_npu().npu.current_device() == index and (enqueue := _enqueue_address()):
        return torch_npu()._C._npu_getCurrentRawStreamNoWait(index), enqueue
    return _stream_with_all_work(index), 0


def _stream_with_all_work(index: int) -> int:
    """Reading this handle empties torch_npu's task queue, so it is never cached."""
    return int(torch_npu().npu.current_stream(index).npu_stream)


@functools.cache
def _enqueue_address() -> int:
    """The mangled name encodes the signature, so this is 0 in a release that changes it."""
    function = getattr(ctypes.CDLL(torch_npu()._C.__file__), _ENQUEUE, None)
    return ctypes.cast(function or 0, ctypes.c_void_p).value or 0


def hccl_backend(group: dist.ProcessGroup) -> Any:
    """The group's HCCL back end, or ``None``."""
    backends = (
        _torch_compat.backend(group, device) for device in _torch_compat.device_types(group)
    )
    return next((own for own in backends if hasattr(own, "get_hccl_comm_name")), None)


def check_cores_are_free() -> None:
    """Raises if HCCL is set to run on vector cores. The kernel needs every core at once, so it and
    a collective on another stream could each hold on one rank what the other needs."""
    setting = None
    if os.environ.get("HCCL_OP_EXPANSION_MODE", "").upper().startswith("AIV"):
        setting = "HCCL_OP_EXPANSION_MODE"
    for backend in filter(None, map(hccl_backend, _torch_compat.process_groups().values())):
        if backend.options.hccl_config.get("hccl_op_expansion_mode") in _AIV_MODES:
            setting = "a process group's hccl_op_expansion_mode"
    if setting:
        raise RuntimeError(
            f"the kernel could deadlock with HCCL on the vector cores, as {setting} is AIV"
        )


def connected(index: int | None, cautions: list[str]) -> None:
    for caution in cautions:
        warnings.warn(f"shmem-ops: {caution}", RuntimeWarning, stacklevel=2)
    if index is not None:
        _order_replays(index)


@functools.cache
def _order_replays(index: int) -> None:
    """Makes the device's graphs that hold our calls keep their order, as eager calls do. torch_npu
    has no hook for a replay, so this wraps the methods."""
    graph, ours = torch_npu().npu.NPUGraph, weakref.WeakSet[Any]()
    capture_end, replay = graph.capture_end, graph.replay
    captures = _native.npu.captures(index)

    @functools.wraps(capture_end)
    def noting_capture_end(self: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal captures
        # A launch counts as captured only once it has left the task queue.
        _stream_with_all_work(index)
        before, captures = captures, _native.npu.captures(index)
        if captures != before:
            ours.add(self)
        return capture_end(self, *args, **kwargs)

    @functools.wraps(replay)
    def ordered_replay(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self in ours:
            _native.npu.before_replay(index, _stream_with_all_work(index))
        return replay(self, *args, **kwargs)

    graph.capture_end, graph.replay = noting_capture_end, ordered_replay


def memory_format(tensor: Tensor, fractal_shape: list[int] | None) -> str:
    """``strided``, ``fractal`` if its memory is a FRACTAL_NZ matrix of that shape, or ``other``."""
    if tensor.device.type != "npu" or (own := torch_npu().get_npu_format(tensor)) in _PLAIN_FORMATS:
        return "strided"
    if own == _FRACTAL_NZ and tensor.storage_offset() == 0:
        # A view's shape need not be the one that was cast.
        whole = torch_npu()._C._tensor_construct_from_storage(tensor.untyped_storage())
        if list(whole.shape) == fractal_shape:
            return "fractal"
    return "other"


def contiguous_copy(
    tensor: Tensor, shape: list[int], strides: list[int], uses: tuple[bool, bool]
) -> tuple[Tensor, Tensor | None]:
    """A contiguous copy of a view of ``tensor``, with the view itself if it is written."""
    is_read, is_written = uses
    view = tensor.detach().as_strided(shape, strides)
    copy = view.new_empty(shape)
    return copy.copy_(view) if is_read else copy, view if is_written else None


def upload(data: bytes, device: str) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device, copy=True)
