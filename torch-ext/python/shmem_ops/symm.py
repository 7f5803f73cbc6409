"""Symmetric tensors on CPUs or NPUs, and one-sided operations on them, for building new operators.

`empty` gives every rank of a group a tensor of the same shape. A view of it, with a rank ``pe`` of
that group, names the same elements on that rank. Only `empty` and `barrier` are collective.
"""

import contextlib
import ctypes
import functools
import math
import numbers
import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor

from shmem_ops import _native, _torch_compat
from shmem_ops._runtime import npu, npu_symm, remote
from shmem_ops._runtime.groups import GroupLike, name_of, resolve
from shmem_ops._runtime.npu_symm import DeviceAllocation

__all__ = [
    "atomic",
    "barrier",
    "compare_swap",
    "empty",
    "fence",
    "get",
    "put",
    "put_signal",
    "quiet",
    "signal",
    "wait_until",
]

_P = ParamSpec("_P")
_R = TypeVar("_R")

# Whether a signal that is below, at or above the value ends the wait.
_COMPARISONS = {
    cmp: [getattr(operator, cmp)(sign, 0) for sign in (-1, 0, 1)]
    for cmp in ("eq", "ne", "gt", "ge", "lt", "le")
}
_QUANTISED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


class _Allocation:
    """Lives as long as the storage of this rank's tensor."""

    def __init__(self, group: str, fingerprint: str, len_bytes: int) -> None:
        self.segment = _native.Segment(group, fingerprint, len_bytes)
        self.len_bytes, members = len_bytes, resolve(group)
        self.group, self.rank, self.ranks = members.name, members.rank, members.size
        self.parts = [self.part(pe, self.segment) for pe in range(members.size)]

    def part(self, pe: int, owner: object) -> torch.UntypedStorage | None:
        """The bytes of ``pe`` if it is on this host, as a storage that keeps ``owner`` alive."""
        address = self.segment.address(pe)
        if address is None:
            return None
        buffer: Any = (ctypes.c_byte * self.len_bytes).from_address(address)
        buffer.owner = owner
        return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


# By the address of this rank's part.
_allocations = weakref.WeakValueDictionary[int, _Allocation | DeviceAllocation]()


def _profiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Shows the function's calls in torch's profiler, as the dispatcher shows an operator's."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with _torch_compat.profiled(f"shmem::symm.{function.__name__}"):
            return function(*args, **kwargs)

    return call


@_profiled
def empty(
    shape: int | Sequence[int],
    dtype: torch.dtype,
    group: GroupLike = None,
    device: torch.device | str = "cpu",
) -> Tensor:
    """Returns a new symmetric tensor on the CPU or this rank's NPU, which is freed like any other.

    Every rank of the group must call it, with the same shape and type, or all of them raise.
    """
    name = name_of("symm.empty", group)
    try:
        if dtype in _QUANTISED:
            raise TypeError
        form = torch.empty(shape, dtype=dtype, device="meta")
    except (RuntimeError, TypeError, ValueError):
        reason = f"shape and dtype are {shape!r} and {dtype!r}, but must be those of a plain tensor"
        raise RuntimeError(_native.refuse("symm.empty", name, reason)) from None
    fingerprint = f"symm.empty({list(form.shape)}, {form.dtype})"
    len_bytes, device = max(1, math.prod(form.shape)) * form.itemsize, _device(name, device)
    allocation: _Allocation | DeviceAllocation
    if npu_symm.uses_kernel(device):
        allocation = DeviceAllocation(name, device, fingerprint, len_bytes)
        storage: torch.UntypedStorage | None = allocation.own_storage()
    else:
        allocation = _Allocation(name, fingerprint, len_bytes)
        storage = allocation.part(allocation.rank, allocation)
    npu_symm.note_allocation(name, device)
    assert storage is not None
    _allocations[storage.data_ptr()] = allocation
    return _laid_out_like(form, storage)


@_profiled
def put(dst: Tensor, src: Tensor, pe: int, non_blocking: bool = False) -> None:
    """Copies the local ``src`` to the symmetric ``dst`` on ``pe``.

    With ``non_blocking=True``, leave ``src`` alone until `quiet`.
    """
    _put("put", dst, src, pe, non_blocking)


@_profiled
def get(dst: Tensor, src: Tensor, pe: int, non_blocking: bool = False) -> None:
    """Copies the symmetric ``src`` on ``pe`` to the local ``dst``.

    With ``non_blocking=True``, leave ``dst`` alone until `quiet`.
    """
    _check_local("get", "dst", dst, src)
    allocation = _allocation_of("get", "src", src)
    _check_rank("get", allocation, pe)
    if isinstance(allocation, DeviceAllocation):
        return allocation.get(dst, src, pe)
    theirs = _view_on("get", allocation, src, pe)
    if theirs is None:
        remote.get(allocation.segment, dst, src, pe)
    else:
        dst.detach().copy_(theirs)


@_profiled
def put_signal(
    dst: Tensor, src: Tensor, signal: Tensor, value: int, pe: int, op: Literal["set", "add"] = "set"
) -> None:
    """A `put` and then a `signal`. Whoever sees the signal on ``pe`` sees the data."""
    _check_choice("put_signal", "op", op, ("set", "add"))
    allocation, word = _word("put_signal", "signal", signal, value=value)
    _check_rank("put_signal", allocation, pe)
    if _allocation_of("put_signal", "dst", dst).group != allocation.group:
        _refuse("put_signal", "signal", "of another group", "of dst's, so that pe is one process")
    if dst.device != signal.device:
        _refuse("put_signal", "signal", f"on device {signal.device}", f"on {dst.device}, as dst is")
    if isinstance(allocation, DeviceAllocation):
        allocation.check_update("put_signal", word, op)
    # The signal waits for the data.
    _put("put_signal", dst, src, pe, non_blocking=True)
    allocation.segment.update("put_signal", pe, word, op, [value])


@_profiled
def signal(signal: Tensor, value: int, pe: int, op: Literal["set", "add"] = "set") -> None:
    """Atomically sets, or adds to, one symmetric int32 or int64 on ``pe``."""
    _check_choice("signal", "op", op, ("set", "add"))
    _update("signal", "signal", signal, pe, op, value=value)


@_profiled
def wait_until(
    signal: Tensor, cmp: Literal["eq", "ne", "gt", "ge", "lt", "le"], value: int
) -> None:
    """Waits until this rank's ``signal`` compares so with ``value``.

    Raises if a rank of the group dies, or at the group's timeout.
    """
    _check_choice("wait_until", "cmp", cmp, _COMPARISONS)
    allocation, word = _word("wait_until", "signal", signal, value=value)
    allocation.segment.wait_until(word, _COMPARISONS[cmp], value, f"{cmp} {value}")


@_profiled
def atomic(target: Tensor, op: Literal["add", "max", "swap"], value: int, pe: int) -> int:
    """Atomically changes one symmetric int32 or int64 on ``pe``, and returns what it held."""
    _check_choice("atomic", "op", op, ("add", "max", "swap"))
    return _update("atomic", "target", target, pe, op, value=value)


@_profiled
def compare_swap(target: Tensor, expected: int, value: int, pe: int) -> int:
    """Atomically stores ``value`` if ``target`` on ``pe`` is ``expected``. Returns what it held."""
    return _update(
        "compare_swap", "target", target, pe, "compare_swap", expected=expected, value=value
    )


@_profiled
def fence(group: GroupLike = None) -> None:
    """Makes this thread's earlier puts to each rank arrive before its later ones."""
    _quiet("fence", group)


@_profiled
def quiet(group: GroupLike = None) -> None:
    """Returns once this thread's puts and gets are complete."""
    _quiet("quiet", group)


@_profiled
def barrier(group: GroupLike = None) -> None:
    """Returns once every rank has arrived, with all their earlier puts complete."""
    name = _complete_puts("barrier", group)
    for device in npu_symm.devices_of(name):
        npu_symm.barrier(name, device) if npu_symm.uses_kernel(device) else _native.barrier(name)


def _quiet(function: str, group: GroupLike) -> None:
    name = _complete_puts(function, group)
    # On an NPU, each operation is complete before the next one starts.
    if not all(map(npu_symm.uses_kernel, npu_symm.devices_of(name))):
        _native.quiet(function, name)


def _device(group: str, given: torch.device | str) -> torch.device:
    """With its index, if it is an NPU."""
    with contextlib.suppress(RuntimeError, TypeError):
        device = torch.device(given)
        if device.type == "cpu":
            return torch.device("cpu")
        if device.type == "npu" and npu_symm.uses_kernel(device):
            index = npu.torch_npu().npu.current_device() if device.index is None else device.index
            return torch.device("npu", index)
    reason = f"device is {given!r}, but must be the CPU, or an NPU in a build for NPUs"
    raise RuntimeError(_native.refuse("symm.empty", group, reason))


def _complete_puts(function: str, group: GroupLike) -> str:
    """Completes this thread's puts to other hosts, and returns the group's name."""
    name = name_of(f"symm.{function}", group)
    if remote.has_puts():
        remote.complete(function, resolve(name).name)
    return name


def _put(function: str, dst: Tensor, src: Tensor, pe: int, non_blocking: bool) -> None:
    _check_local(function, "src", src, dst)
    allocation = _allocation_of(function, "dst", dst)
    _check_rank(function, allocation, pe)
    if isinstance(allocation, DeviceAllocation):
        return allocation.put(function, dst, src, pe)
    theirs = _view_on(function, allocation, dst, pe)
    if theirs is not None:
        theirs.copy_(src.detach())
        allocation.segment.wake(function, pe)
    elif dst.numel() == 1 and dst.dtype in (torch.int32, torch.int64):
        # It may be a flag, and a plain copy can store twice: again after its reader has cleared it.
        _update(function, "dst", dst, pe, "swap", value=int(src))
    else:
        group = allocation.group if non_blocking else None
        remote.put(function, allocation.segment, dst, src, pe, group)


def _update(function: str, name: str, x: Tensor, pe: int, op: str, **values: int) -> int:
    allocation, word = _word(function, name, x, **values)
    _check_rank(function, allocation, pe)
    return allocation.segment.update(function, pe, word, op, list(values.values()))


def _view_on(function: str, allocation: _Allocation, x: Tensor, pe: int) -> Tensor | None:
    """The elements on ``pe`` that ``x`` names, unless they are on another host."""
    allocation.segment.wake(function, allocation.rank)
    # Our own stays in its storage, so that torch notices if it overlaps the other operand.
    if pe == allocation.rank or x.numel() == 0:
        return x.detach()
    part = allocation.parts[pe]
    return None if part is None else _laid_out_like(x, part)


def _laid_out_like(x: Tensor, storage: torch.UntypedStorage) -> Tensor:
    blank = torch.empty(0, dtype=x.dtype, device=storage.device)
    return blank.set_(storage, x.storage_offset(), x.shape, x.stride())


def _word(
    function: str, name: str, x: Tensor, **values: int
) -> tuple[_Allocation | DeviceAllocation, tuple[int, int]]:
    """The offset and size in bytes of an integer that can hold the values."""
    allocation = _allocation_of(function, name, x)
    if x.numel() != 1 or x.dtype not in (torch.int32, torch.int64):
        _refuse(function, name, _form(x), "one element of int32 or int64")
    limit = 1 << (8 * x.itemsize - 1)
    for label, value in values.items():
        if not isinstance(value, numbers.Integral) or not -limit <= int(value) < limit:
            _refuse(function, label, repr(value), f"an integer that fits in {x.dtype}")
    return allocation, (int(x.storage_offset()) * x.itemsize, x.itemsize)


def _allocation_of(function: str, name: str, x: Tensor) -> _Allocation | DeviceAllocation:
    _check_dense(function, name, x)
    allocation = _allocations.get(x.untyped_storage().data_ptr())
    if allocation is None or x.is_conj() or x.is_neg():
        _refuse(function, name, "an ordinary tensor", "a plain view of one made by symm.empty")
    return allocation


def _check_local(function: str, name: str, x: Tensor, other: Tensor) -> None:
    _check_dense(function, name, x)
    _check_dense(function, "dst" if name == "src" else "src", other)
    if x.device != other.device:
        _refuse(
            function, name, f"on device {x.device}", f"on {other.device} like the symmetric tensor"
        )
    if (x.dtype, x.shape) != (other.dtype, other.shape):
        _refuse(function, name, _form(x), f"{_form(other)} like the symmetric tensor")
    _check_storage(function, name, x)


def _check_storage(function: str, name: str, x: Tensor) -> None:
    """torch's own copy would crash on a tensor whose storage has been shrunk."""
    if hasattr(x, "__tensor_flatten__"):
        for inner in x.__tensor_flatten__()[0]:
            if isinstance(part := getattr(x, inner), Tensor):
                _check_storage(function, name, part)
        return
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    needed_bytes = (x.storage_offset() + last + 1) * x.itemsize if x.numel() else 0
    storage = x.untyped_storage()
    held_bytes = storage.nbytes() if storage.device.type in ("cpu", "npu") else 0
    if held_bytes < needed_bytes:
        _refuse(function, name, f"in a storage of {held_bytes} bytes", f"in one of {needed_bytes}")


def _check_dense(function: str, name: str, x: object) -> None:
    if not isinstance(x, Tensor) or x.layout != torch.strided:
        _refuse(function, name, f"a {getattr(x, 'layout', type(x).__name__)}", "a dense tensor")
    if x.device.type not in ("cpu", "npu"):
        _refuse(function, name, f"on device {x.device}", "on cpu or npu")


def _check_rank(function: str, allocation: _Allocation | DeviceAllocation, pe: int) -> None:
    ranks = allocation.ranks
    if not isinstance(pe, numbers.Integral) or not 0 <= int(pe) < ranks:
        _refuse(function, "pe", repr(pe), f"a rank of the tensor's group, in 0..={ranks - 1}")


def _check_choice(function: str, name: str, given: str, choices: Collection[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        _refuse(function, name, repr(given), f"one of {', '.join(map(repr, choices))}")


def _form(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"


def _refuse(function: str, name: str, given: str, wanted: str) -> NoReturn:
    raise RuntimeError(f"shmem.symm.{function}: {name} is {given}, but must be {wanted}")
