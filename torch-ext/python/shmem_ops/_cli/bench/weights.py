"""Weights as a model has them: in memory and not in a cache, and packed once where that helps."""

import contextlib
import importlib
import importlib.util
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops._cli import launch, rivals
from shmem_ops._ops._quantised import unpack_int4
from shmem_ops._torch_compat import matmuls

Contender = Callable[[], Any]

# With more rows than this, it matters little where the weight comes from or how it is packed.
MOST_ROWS = 256
# More than a last-level cache holds, unless the weight is so small that no model has it.
_CYCLE_BYTES, _MOST_COPIES = 128 << 20, 128
# All contenders count together, so that none meets the copy that another has just read.
_TURNS = itertools.count()


def copies(weight: Tensor, rows: int) -> list[Tensor]:
    if not weight.is_cpu or rows > MOST_ROWS:
        return [weight]
    count = min(_MOST_COPIES, -(-_CYCLE_BYTES // weight.nbytes))
    return [weight, *(weight.clone() for _ in range(count - 1))]


def in_turn(calls: Sequence[Contender]) -> Contender:
    """Makes one of the calls, each of which has its own copy of the weight."""
    return calls[0] if len(calls) == 1 else lambda: calls[next(_TURNS) % len(calls)]()


def reader(weights: Sequence[Tensor]) -> Contender:
    """Reads a weight's memory as fast as torch can, and does next to nothing else."""
    words = (torch.empty(0, dtype=torch.int64).set_(x.untyped_storage()) for x in weights)
    return in_turn([x.sum for x in words])


def packed_peers(a: Tensor, weights: Sequence[Tensor]) -> dict[str, Contender]:
    """The libraries that can multiply ``a`` by a weight that they have packed once."""

    def onednn(weight: Tensor) -> Contender:
        pack, linear = matmuls.onednn_linear()
        return partial(linear, a, pack(weight.t(), len(a)), None, "none", [], "")

    def zentorch(weight: Tensor) -> Contender:
        with launch.stdout_to_stderr():
            importlib.import_module("zentorch")
        packed = torch.ops.zentorch.zentorch_weight_prepack_for_linear(weight.t())
        return partial(
            torch.ops.zentorch.zentorch_linear_unary, a, packed, is_weight_prepacked=True
        )

    peers = [onednn, *[zentorch] * bool(importlib.util.find_spec("zentorch"))]
    if len(a) > MOST_ROWS or not a.is_cpu:
        return {}
    expected = a.float() @ weights[0].float()
    found: dict[str, Contender] = {}
    for peer in peers:
        found |= _checked(peer.__name__, peer, weights, expected)
    return found


def quantised_peer(
    a: Tensor, weights: Sequence[Tensor], scale: Tensor, floats: Tensor
) -> dict[str, Contender]:
    """torch's own kernel for these quantised weights, which stand for ``floats``."""

    def torch_quantised(weight: Tensor) -> Contender:
        stored = weight.t()
        if not a.is_floating_point():
            return partial(matmuls.int_mm, a, weight)
        if weight.dtype == torch.int8:
            return partial(matmuls.int8_weight_mm, a, stored, scale)
        if not packed:
            packed.append(matmuls.pack_int4_weight(unpack_int4(stored).int(), 1))
        group_rows = a.shape[1] // len(scale)
        return partial(matmuls.int4_weight_mm, a, packed[0].clone(), group_rows, scale.clone())

    packed: list[Tensor] = []
    if len(a) > MOST_ROWS or not a.is_cpu:
        return {}
    return _checked("torch_quantised", torch_quantised, weights, a.float() @ floats.float())


def _checked(
    name: str, peer: Callable[[Tensor], Contender], weights: Sequence[Tensor], expected: Tensor
) -> dict[str, Contender]:
    """The peer by its name, if it takes this type and shape on every rank's CPU."""
    calls = []
    with contextlib.suppress(AttributeError, ImportError, OSError, RuntimeError):
        peer(weights[0])()
        calls = [peer(weight) for weight in weights]
    refusals = torch.tensor([not calls], dtype=torch.int32)
    dist.all_reduce(refusals)
    if refusals:
        return {}
    out = calls[0]()
    rivals.check(name, out if out.is_floating_point() else out.float(), expected)
    return {name: in_turn(calls)}
