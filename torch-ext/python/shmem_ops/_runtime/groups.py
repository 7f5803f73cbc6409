"""Process groups, as the extension sees them."""

import contextlib
import functools
import inspect
import os
import re
import time
import weakref
import zlib
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shmem_ops import _native, _torch_compat
from shmem_ops._runtime.store import Membership
from shmem_ops._torch_compat.process_group import restore_default_backend

GroupLike: TypeAlias = str | dist.ProcessGroup | DeviceMesh | None

_P = ParamSpec("_P")
_R = TypeVar("_R")

_WAIT_SLICE = timedelta(milliseconds=50)

# The process groups that came with a fork. Holding them also keeps their destructors, which wait
# for threads that only the parent has, from running.
_inherited: set[dist.ProcessGroup] = set()
os.register_at_fork(
    after_in_child=lambda: _inherited.update(_torch_compat.process_groups().values())
)


def name_of(operator: str, group: GroupLike) -> str:
    """The name that ``torch.ops.shmem`` knows ``group`` by."""
    if group is None:
        return ""
    if isinstance(group, str):
        return group
    if isinstance(group, dist.ProcessGroup):
        return group.group_name
    if isinstance(group, DeviceMesh):
        if group.ndim == 1:
            return group.get_group().group_name
        given = f"a {group.ndim}-D DeviceMesh (index it by a dimension's name)"
    elif isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        given = "one that this rank is not a member of"
    else:
        given = repr(group)
    raise RuntimeError(
        f"shmem.{operator}: group is {given}, but must be one of this rank's process groups, "
        "its name, a 1-D DeviceMesh or None"
    )


def in_step(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """If a call raises before it reaches the group, makes the peers raise in theirs too.

    Otherwise this rank's next call would pair with the one that its peers are waiting in.
    """
    operator = function.__name__
    position = list(inspect.signature(function).parameters).index("group")
    is_compiling, count_turns = torch.compiler.is_compiling, _native.turns

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if is_compiling():
            return function(*args, **kwargs)
        turns = count_turns()
        try:
            return function(*args, **kwargs)
        except Exception as error:
            is_traced = any(
                isinstance(x, _torch_compat.FakeTensor) for x in (*args, *kwargs.values())
            )
            if count_turns() != turns or is_traced:
                raise
            # Our message names the operator, so Python's or torch's need not.
            reason = re.sub(r"^\S+\(\) ", "", str(error).partition("\n")[0])
            if isinstance(error, NotImplementedError):
                reason = f"its tensors must be dense ones. {reason.partition('. ')[0]}"
            group: Any = args[position] if position < len(args) else kwargs.get("group")
            message = _native.refuse(operator, name_of(operator, group), reason)
            if type(error) not in (RuntimeError, TypeError, NotImplementedError):
                raise
            raise type(error)(message) from None

    return call


def finish(
    work: Any, x: torch.Tensor, group: dist.ProcessGroup, timeout: timedelta | None = None
) -> None:
    """Waits for an asynchronous collective on ``x``, unless a peer gives up on the group."""
    start_s = time.monotonic()
    # In slices, because the work's own wait ignores signals. On a device it only orders the stream.
    while x.is_cpu and not work.is_completed():
        try:
            work.wait(_WAIT_SLICE)
            return
        except RuntimeError:
            if _native.peer_gave_up(group.group_name):
                raise RuntimeError("a peer gave up") from None
            if timeout and time.monotonic() - start_s >= timeout.total_seconds():
                what = "waiting on the process group for every rank to start the call"
                raise RuntimeError(f"timed out after {timeout.total_seconds():g}s {what}") from None
    work.wait()


def resolve(name: str) -> "GroupHandle":
    """The group with this name, where ``""`` is the default group."""
    if not dist.is_initialized():
        raise RuntimeError(
            f"group is {name!r}, but there is no process group: "
            "call torch.distributed.init_process_group first"
        )
    groups = _torch_compat.process_groups()
    group = groups.get(name) if name else dist.group.WORLD
    if group is None:
        raise RuntimeError(
            f"group is {name!r}, but must be '' for the default group, or the group_name of a "
            f"live process group that this rank belongs to: one of {sorted(groups)}"
        )
    if group in _inherited:
        raise RuntimeError(
            "the group belongs to the process that this one was forked from: call operators in "
            "that process, or make a process group in this one"
        )
    return GroupHandle(group)


class GroupHandle(Membership):
    """The membership of a process group, which the fall-back can run on too."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        # A "shmem" group's own collectives are plans, and so nothing to fall back on.
        process_group = getattr(process_group, "gloo", process_group)
        super().__init__(
            process_group.group_name,
            process_group.rank(),
            process_group.size(),
            lambda: self.process_group.get_group_store(),
            lambda: _torch_compat.timeout(self.process_group),
            _torch_compat.is_fake(process_group),
        )
        # Weak, because the extension keeps this object past exit, and the destructor must run.
        self._process_group = weakref.ref(process_group)
        # How many hosts the group spans, once `Collectives` has asked.
        self.hosts: int | None = None
        # Finds a message's place in the buffers that `Header` keeps, once it has sent one.
        self.header_layout: Callable[..., Any] | None = None

    @functools.cached_property
    def cpu_backend(self) -> str | None:
        """The name of the back end for CPU tensors, if there is one."""
        cpu = torch.device("cpu")
        if cpu not in _torch_compat.device_types(self.process_group):
            return None
        return str(_torch_compat.backend(self.process_group, cpu).name())

    @property
    def process_group(self) -> dist.ProcessGroup:
        process_group = self._process_group()
        if process_group is None:
            raise RuntimeError("the group was destroyed during the call")
        return process_group


@functools.cache
def _source_checksum() -> int:
    """Of the package's Python, which ranks compare when they connect.

    It is read with the first group, as by the first call the files may not be those that run.
    """
    paths = sorted(Path(__file__).parents[1].rglob("[_a-z]*.py"))
    return zlib.crc32(b"".join(map(Path.read_bytes, paths)))


def _register(process_group: dist.ProcessGroup) -> None:
    # Making a group must never fail on our account. An operator called on it reports the error.
    with contextlib.suppress(Exception):
        restore_default_backend(process_group)
        if (handle := GroupHandle(process_group)).size > 1 and not handle.is_simulated:
            _native.register_group(handle, _source_checksum())


_torch_compat.watch_process_groups(_register, _native.release)
for _existing in _torch_compat.process_groups().values():
    _register(_existing)
    del _existing
