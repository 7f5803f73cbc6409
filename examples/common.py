"""What the examples share: joining torchrun's ranks on any device, and showing progress."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

import shmem_ops


@contextlib.contextmanager
def joined(device_type: str | None = None) -> Iterator[torch.device]:
    """Starts the default process group, and gives this rank's device."""
    if "RANK" not in os.environ:
        sys.exit(f"Start the ranks with: torchrun --nproc-per-node RANKS {' '.join(sys.argv)}")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device(device_type or accelerator or "cpu")
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device.index)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    yield device
    dist.barrier()
    dist.destroy_process_group()


def report(result: str) -> None:
    """Prints the result once, and how the operators ran."""
    if dist.get_rank() == 0:
        print(result)
        for operator, counts in shmem_ops.stats().items():
            if any(counts.values()):
                print(f"{operator}: {counts['fused']} fused, {counts['serial']} serial")


class Progress:
    """A bar on rank 0's standard error."""

    def __init__(self, total: int, unit: str) -> None:
        self.total, self.unit, self.done, self.start = total, unit, 0, time.perf_counter()

    def advance(self, note: str = "") -> None:
        self.done += 1
        each_ms = (time.perf_counter() - self.start) / self.done * 1e3
        bar = "#" * (30 * self.done // self.total)
        self._show(f"\r[{bar:<30}] {self.done}/{self.total}  {each_ms:.0f} ms/{self.unit}  {note} ")

    def close(self) -> None:
        self._show("\n")

    def _show(self, text: str) -> None:
        if dist.get_rank() == 0:
            print(text, end="", file=sys.stderr, flush=True)
