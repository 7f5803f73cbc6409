"""A group as the extension needs it: a store that its ranks rendezvous in, a rank and a size."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

import torch.distributed as dist

if TYPE_CHECKING:
    from shmem_ops._torch_compat import Store


@dataclass
class Membership:
    """One rank's place in a group. Fused calls need no more, and so no process group."""

    name: str
    rank: int
    size: int
    shared_store: Callable[[], "Store"]
    timeout: Callable[[], timedelta]
    # Whether the other ranks do not exist.
    is_simulated: bool = False
    # How many groups of this name this rank has had in the store. Counted on first use.
    generation: int | None = None

    def store(self) -> "GroupStore":
        return GroupStore(self)


class GroupStore:
    """Fresh keys for one rendezvous, in a store that may serve later groups of the same name.

    Keys that start with ``/`` outlast the rendezvous. Their values carry the group's generation,
    so that an earlier group's are not taken for them.
    """

    _COUNTER = "shmem_ops/rendezvous"

    def __init__(self, group: Membership) -> None:
        self._group = group
        self._store: Store = group.shared_store()
        self._number: int | None = None

    def set(self, key: str, value: bytes) -> None:
        with self._naming_the_host():
            key, mark = self._place(key)
            self._store.set(key, (mark + value).decode())

    def get(self, key: str) -> bytes | None:
        with self._naming_the_host():
            key, mark = self._place(key)
            value = self._store.get(key) if self._store.check([key]) else None
        return value.removeprefix(mark) if value and value.startswith(mark) else None

    def close(self) -> None:
        """Gives the next rendezvous fresh keys, unless another rank has done so already."""
        # The extension drops this object late, and a store tidies up only when it is dropped.
        store = vars(self).pop("_store")
        if self._number is not None:
            store.compare_set(self._COUNTER, str(self._number), str(self._number + 1))

    def _place(self, key: str) -> tuple[str, bytes]:
        if key.startswith("/"):
            if self._group.generation is None:
                self._group.generation = self._store.add(
                    f"shmem_ops/generations/{self._group.rank}", 1
                )
            return f"shmem_ops{key}", f"{self._group.generation} ".encode()
        if self._number is None:
            self._number = self._store.add(self._COUNTER, 0)
        return f"shmem_ops/{self._number}/{key}", b""

    @contextlib.contextmanager
    def _naming_the_host(self) -> Iterator[None]:
        try:
            yield
        except dist.DistNetworkError as error:
            launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            host = "the launcher" if launcher else "rank 0 of the default group"
            cause = str(error).partition("\n")[0]
            raise RuntimeError(f"{host}, which serves it, has probably died ({cause})") from None
