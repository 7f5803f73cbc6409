"""Runs a call that cannot be fused on the process group, pipelined or serially.

The extension has already checked the arguments and allocated the results.
"""

import threading
import warnings
from typing import Any

import torch
from torch import Tensor

from shmem_ops import _torch_compat
from shmem_ops._ops._operator import OPERATORS
from shmem_ops._ops._rules import Call, by_name, library
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import GroupHandle
from shmem_ops._runtime.header import Header

_lent = threading.local()
_reasons_given: set[str] = set()

library.define("_lend(Tensor tensor) -> ()")
library.impl("_lend", lambda tensor: setattr(_lent, "tensor", tensor), "CompositeExplicitAutograd")


def take_lent() -> Tensor:
    """The tensor that the extension has just passed to ``shmem::_lend`` on this thread."""
    tensor: Tensor = vars(_lent).pop("tensor")
    return tensor


def run(
    group: GroupHandle,
    operator: str,
    reason: str,
    results: list[Tensor],
    arguments: dict[str, Any],
    is_serial: bool,
    header: Header | None,
) -> None:
    """Fills ``results``, and warns the first time that ``reason`` is the cause.

    With a ``header``, the ranks have yet to check that they are making the same call.
    """
    # Results beyond the schema's are the fused path's temporaries.
    results = results[: len(_torch_compat.schema(operator).returns)]
    _fill(results, operator, Call(**arguments), Collectives(group, is_serial, header))
    # Last, because a warning can be set to raise, and the other ranks need our part.
    warn_once(reason)


def gather_counts(group: GroupHandle, header: Header, counts: bytes, device: str) -> bytes:
    """Checks the header, and joins every rank's pair counts, by way of ``device`` if need be."""
    own = torch.frombuffer(bytearray(counts), dtype=torch.uint8)
    arrivals = Collectives(group, True, header).gather(own if group.cpu_backend else own.to(device))
    return bytes(torch.cat(list(arrivals())).tolist())


def warn_once(reason: str) -> None:
    if reason not in _reasons_given:
        _reasons_given.add(reason)
        warnings.warn(f"shmem-ops is running calls serially: {reason}", RuntimeWarning, 4)


def answers(group: GroupHandle, operator: str, arguments: dict[str, Any]) -> list[Tensor]:
    """What a valid call should return, to check a fused one by. It may leave defaults out."""
    call = Call(**by_name(operator, (), arguments), ranks=group.size)
    made = OPERATORS[operator].empty_results(call)
    results = [made] if isinstance(made, Tensor) else list(made or ())
    _fill(results, operator, call, Collectives(group, is_serial=True))
    return results


def _fill(results: list[Tensor], operator: str, call: Call, collectives: Collectives) -> None:
    with torch.no_grad(), _torch_compat.without_autocast():
        contiguous = [x if x.is_contiguous() else x.new_empty(x.shape) for x in results]
        OPERATORS[operator].on_process_group(call, collectives, *contiguous)
        # A call may have had nothing to send.
        collectives.check_header()
        for result, values in zip(results, contiguous, strict=True):
            if result is not values:
                result.copy_(values)
