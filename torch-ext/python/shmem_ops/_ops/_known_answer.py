"""The calls that an NPU's kernel must get right before a group relies on it."""

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops._ops import _fallback
from shmem_ops._runtime.groups import GroupHandle

# Long enough to reuse each stage of L1.
_DEPTH = 600


class KnownAnswerRun:
    """The tensors of a known-answer run, and the answers that the process group gives.

    The calls are ragged, and cover the three types and both layouts of the weight. Their sums are
    of small integers, and so are exact in any order.
    """

    def __init__(self, group: GroupHandle, device: str) -> None:
        self._group, self._device = group, device
        self._generator = torch.Generator().manual_seed(group.rank)
        self._calls = {
            "allgather_matmul": self._arguments(19, torch.bfloat16),
            "matmul_reduce_scatter": self._arguments(19 * group.size, torch.float16),
            "matmul_allreduce": self._arguments(19, torch.int8),
            # Large enough for SDMA.
            "all_gather": {"x": self._arguments(28, torch.float16)["a"]},
        }
        self._answers = [
            (operator, answer.cpu().float())
            for operator, arguments in self._calls.items()
            for answer in _fallback.answers(group, operator, arguments | _options(arguments))
        ]
        self._results: list[Tensor] = []

    def calls(self) -> list[tuple[str, list[tuple[object, ...]]]]:
        """Each operator, with its tensors' names, addresses, types, shapes and strides."""

        def describe(name: str, x: Tensor) -> tuple[object, ...]:
            return name, x.data_ptr(), str(x.dtype).removeprefix("torch."), x.shape, x.stride()

        return [
            (operator, list(map(describe, own, own.values())))
            for operator, own in self._calls.items()
        ]

    def allocate(self, shape: list[int], dtype: str) -> int:
        result = torch.full(shape, torch.nan, dtype=getattr(torch, dtype), device=self._device)
        self._results.append(result)
        return result.data_ptr()

    def verdict(self, flaw: str | None) -> str | None:
        """What went wrong, on every rank if it did on any."""
        for result, (operator, answer) in zip(self._results, self._answers, strict=False):
            if not torch.equal(result.cpu().float(), answer):
                flaw = flaw or f"{operator} gave a wrong result"
        failures = torch.tensor([float(flaw is not None)], device=self._device)
        dist.all_reduce(failures, group=self._group.process_group)
        if failures.item() == 0:
            return None
        return f"the NPU kernel failed its known-answer run: {flaw or 'another rank says how'}"

    def _arguments(self, rows: int, dtype: torch.dtype) -> dict[str, Tensor]:
        def integers(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            values = torch.randint(-1, 2, shape, generator=self._generator, device="cpu")
            return values.to(dtype).to(self._device)

        b = integers(40, _DEPTH).t() if dtype == torch.bfloat16 else integers(_DEPTH, 40)
        factors = {"a": integers(rows, _DEPTH), "b": b}
        if dtype != torch.int8:
            return factors | {"bias": integers(40)}
        sides = {"bias": 40, "a_scale": rows, "b_scale": 40}
        return factors | {name: 2 + integers(n, dtype=torch.float32) for name, n in sides.items()}


def _options(arguments: dict[str, Tensor]) -> dict[str, torch.dtype]:
    """Scaled sums are too large to be exact in 16 bits."""
    return {"out_dtype": torch.float32} if "a_scale" in arguments else {}
