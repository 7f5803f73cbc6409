"""Process groups, as the extension sees them."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from shmem_ops import _native

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

GroupLike: TypeAlias = str | dist.ProcessGroup | DeviceMesh | None

_NOTE_BYTES = 1024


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


def resolve(name: str) -> "Group":
    """The group with this name, where ``""`` is the default group."""
    if not dist.is_initialized():
        raise RuntimeError(
            f"group is {name!r}, but there is no process group: "
            "call torch.distributed.init_process_group first"
        )
    groups: dict[str, dist.ProcessGroup] = {
        known: group for group, known in list(c10d._world.pg_names.items())
    }
    group = groups.get(name) if name else dist.group.WORLD
    if group is None:
        raise RuntimeError(
            f"group is {name!r}, but must be '' for the default group, or the group_name of a "
            f"live process group that this rank belongs to: one of {sorted(groups)}"
        )
    return Group(group)


class Group:
    """A process group, with what the extension asks of it."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self.process_group = process_group
        self.name = process_group.group_name
        self.rank = process_group.rank()
        self.size = process_group.size()
        self.timeout = _timeout_of(process_group)

    def rendezvous(self) -> "Rendezvous":
        return Rendezvous(c10d._get_process_group_store(self.process_group))

    def exchange(self, valid: bool, text: str) -> list[tuple[bool, str]]:
        """Every rank's verdict on its own call, with its fingerprint or its reason."""
        if torch.device("cpu") not in self.process_group._device_types:
            # Reading a device's answer would stall its stream on every call.
            return [(valid, text)] * self.size
        note = f"{valid} {text}".encode()
        mine = torch.frombuffer(bytearray(note.ljust(_NOTE_BYTES)[:_NOTE_BYTES]), dtype=torch.uint8)
        notes = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(notes, mine, self.process_group)
        parts = (bytes(note.tolist()).decode(errors="replace").partition(" ") for note in notes)
        return [(verdict == "True", text.rstrip()) for verdict, _, text in parts]


class Rendezvous:
    """An empty corner of a store, which may outlive a group and serve the next of its name."""

    _COUNTER = "shmem_ops/meetings"

    def __init__(self, store: "Store") -> None:
        self._store = store
        self._number = store.add(self._COUNTER, 0)

    def set(self, key: str, value: bytes) -> None:
        self._store.set(self._key(key), value.decode())

    def get(self, key: str) -> bytes | None:
        return self._store.get(self._key(key)) if self._store.check([self._key(key)]) else None

    def close(self) -> None:
        """Moves the next meeting elsewhere, unless another rank has done so already."""
        self._store.compare_set(self._COUNTER, str(self._number), str(self._number + 1))

    def _key(self, key: str) -> str:
        return f"shmem_ops/{self._number}/{key}"


def _timeout_of(group: dist.ProcessGroup) -> timedelta:
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        timeout = getattr(options, "_timeout", None)
        if isinstance(timeout, timedelta):
            return timeout
    return dist.constants.default_pg_timeout


def _release_with(unregister: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(unregister)
    def release_and_unregister(*name: str) -> Any:
        _native.release(name[0] if name else None)
        return unregister(*name)

    return release_and_unregister


# torch has no hook for a group's end, but every way to destroy one goes through these two.
for _function in ("_unregister_process_group", "_unregister_all_process_groups"):
    setattr(c10d, _function, _release_with(getattr(c10d, _function)))
