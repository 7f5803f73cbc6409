"""`shmem_ops.symm` on NPUs, and on the twin. That module checks the arguments.

Each operation is a launch on the current stream, and is complete when that ends.
"""

import ctypes
import itertools
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shmem_ops import _native
from shmem_ops._runtime import npu
from shmem_ops._runtime.groups import resolve

_CPU = torch.device("cpu")
# The most rows, and the longest row in bytes, of one launch.
_LIMIT = 1 << 30

# The devices on which each process group has allocated.
_devices = weakref.WeakKeyDictionary[Any, set[torch.device]]()


def uses_kernel(device: torch.device) -> bool:
    is_twin = os.environ.get("SHMEM_OPS_BACKEND", "").strip().lower() == "twin"
    return hasattr(_native, "npu") and (device.type == "npu" or is_twin)


def note_allocation(group: str, device: torch.device) -> None:
    _devices.setdefault(resolve(group).process_group, set()).add(device)


def devices_of(group: str) -> list[torch.device]:
    """The devices that the group's fences and barriers cover, in the same order on every rank."""
    # Most processes have no NPU, and should not pay to look their group up.
    if "torch_npu" not in sys.modules:
        return [_CPU]
    return sorted(_devices.get(resolve(group).process_group, [_CPU]), key=str)


def barrier(group: str, device: torch.device) -> None:
    _native.npu.barrier(group, device.index)


class DeviceAllocation:
    """Lives as long as the storage of this rank's tensor."""

    def __init__(self, group: str, device: torch.device, fingerprint: str, len_bytes: int) -> None:
        members = resolve(group)
        self.group, self.rank, self.ranks = members.name, members.rank, members.size
        self._native = _native.npu.DeviceSegment(self.group, device.index, fingerprint, len_bytes)
        self._device, self._len_bytes = device, len_bytes

    @property
    def segment(self) -> "DeviceAllocation":
        """Itself, so that `symm` can call `update` and `wait_until` as on a CPU allocation."""
        return self

    def own_storage(self) -> torch.UntypedStorage:
        """This rank's part, as a storage that keeps the allocation alive."""
        address = self._native.address()
        if self._device == _CPU:
            buffer: Any = (ctypes.c_byte * self._len_bytes).from_address(address)
            buffer.owner = self
            return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
        wrap = npu.torch_npu()._C._construct_storage_from_data_pointer
        storage: Any = wrap(address, self._device, self._len_bytes)
        storage.owner = self
        return storage  # type: ignore[no-any-return]

    def put(self, function: str, dst: Tensor, src: Tensor, pe: int) -> None:
        if not self._is_direct(src, dst):
            src = src.new_empty(src.shape).copy_(src.detach())
        self._copy(function, "put", dst, src, pe)

    def get(self, dst: Tensor, src: Tensor, pe: int) -> None:
        arrivals = dst if self._is_direct(dst, src) else src.new_empty(src.shape)
        self._copy("get", "get", src, arrivals, pe)
        if arrivals is not dst:
            dst.detach().copy_(arrivals)

    def check_update(self, function: str, word: tuple[int, int], op: str) -> None:
        """SHMEM has no atomic on an A2 or A3 that returns a value, and adds only to int32."""
        if function in ("atomic", "compare_swap"):
            reason = f"{op!r} returns the old value, but an NPU has no such atomic: use signal"
        elif op == "add" and word[1] != 4:
            reason = "signal is int64, but must be int32 for op 'add' on an NPU"
        else:
            return
        raise RuntimeError(f"shmem.symm.{function}: {reason}")

    def update(
        self, function: str, pe: int, word: tuple[int, int], op: str, values: list[int]
    ) -> int:
        self.check_update(function, word, op)
        self._native.queue(function, op, pe, (word[0], 1, 0, word[1]), values[0], 0)
        return 0

    def wait_until(self, word: tuple[int, int], accepted: list[bool], value: int, _: str) -> None:
        accepts = sum(is_accepted << bit for bit, is_accepted in enumerate(accepted))
        self._native.queue(
            "wait_until", "wait", self.rank, (word[0], 1, 0, word[1]), value, accepts
        )

    def _is_direct(self, local: Tensor, symmetric: Tensor) -> bool:
        """Whether the kernel can take ``local`` as it is: contiguous, and in another storage."""
        return (
            type(local) in (Tensor, torch.nn.Parameter)
            and local.is_contiguous()
            and not (local.is_conj() or local.is_neg())
            and local.untyped_storage().data_ptr() != symmetric.untyped_storage().data_ptr()
            and npu.memory_format(local, None) == "strided"
        )

    def _copy(self, function: str, kind: str, symmetric: Tensor, local: Tensor, pe: int) -> None:
        if kind == "put" and 0 in (
            step for size, step in zip(symmetric.shape, symmetric.stride(), strict=True) if size > 1
        ):
            raise RuntimeError(f"shmem.symm.{function}: dst repeats elements, but must not")
        address = local.data_ptr()
        for rows in _rows(symmetric):
            self._native.queue(function, kind, pe, rows, address, 0)
            address += rows[1] * rows[3]


def _rows(x: Tensor) -> Iterator[tuple[int, int, int, int]]:
    """Its elements in order, as evenly spaced rows: an offset, a count, a stride and a length."""
    if x.numel() == 0:
        return
    # Each is a count and a stride in bytes, from the innermost out. The first is a row's bytes.
    levels = [(x.itemsize, 1)]
    for size, step in zip(reversed(x.shape), reversed(x.stride()), strict=True):
        count, stride_bytes = levels[-1]
        if step * x.itemsize == count * stride_bytes:
            levels[-1] = count * size, stride_bytes
        elif size > 1:
            levels.append((size, step * x.itemsize))
    (row_bytes, _), (rows, stride_bytes), *outer = [*levels, (1, 0)]
    start = int(x.storage_offset()) * x.itemsize
    for steps in itertools.product(
        *([index * step for index in range(count)] for count, step in reversed(outer))
    ):
        rows_at_once = _LIMIT if row_bytes <= _LIMIT else 1
        for row, col in itertools.product(
            range(0, rows, rows_at_once), range(0, row_bytes, _LIMIT)
        ):
            offset = start + sum(steps) + row * stride_bytes + col
            yield offset, min(rows - row, rows_at_once), stride_bytes, min(row_bytes - col, _LIMIT)
