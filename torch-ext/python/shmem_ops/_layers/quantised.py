"""torchao's weight-only tensors, as the ``b`` and ``b_scale`` that the operators take.

They are known by their class's name, so torchao is never imported. Their parts are DTensors if the
model was split before it was quantised, and plain if this rank's shard was quantised by itself.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakTensorKeyDictionary

from shmem_ops._ops import local
from shmem_ops._ops._quantised import QuantisedWeight, pack_int4, unpack_int4
from shmem_ops._torch_compat import modules

# torch's int4 layout depends on the CPU, but never mixes two runs of this many output features.
_INT4_BLOCK_ROWS = 64


class _Converted(NamedTuple):
    sources: list[Tensor]
    versions: list[int]
    # ``None`` where the weight's own bytes will do. A view of them would keep the entry alive.
    packed: Tensor | None
    scale: Tensor | None


# By a weight's `qdata`, as torch cannot swap a parameter to which there is a weak reference.
_converted = WeakTensorKeyDictionary()


def is_torchao(weight: Any) -> bool:
    kind = type(weight)
    return kind.__name__ in _CONVERSIONS and kind.__module__.startswith("torchao.")


def obstacle(x: Tensor, weight: Any, bias: Tensor | None) -> str | None:
    """Why the operators cannot multiply by this torchao tensor as torchao would."""
    options = ["act_quant_kwargs", "act_pre_scale", "act_mapping_type", "activation_quantization"]
    if any(getattr(weight, name, None) is not None for name in options):
        return "a quantised layer scales or quantises its input"
    if torch.compiler.is_compiling() or modules.is_faking():
        return "a quantised layer is traced"
    if torch.is_autocast_enabled(x.device.type):
        return "a quantised layer runs under autocast"
    if x.dtype not in local.FLOATS or x.device != weight.qdata.device:
        return f"a quantised layer's input is {x.dtype} on {x.device.type}"
    if bias is not None and bias.dtype != x.dtype:
        return "a quantised layer's bias and input differ in type"
    if _convert(weight).scale is None:
        return "a quantised layer's scales are in a form that we do not know"
    return None


def operands(weight: Any) -> QuantisedWeight:
    """For a weight that has just met no obstacle, and so is converted."""
    found: _Converted = _converted[weight.qdata]
    assert found.scale is not None
    values = _own(weight.qdata) if found.packed is None else found.packed
    return QuantisedWeight(values.t(), found.scale)


def _convert(weight: Any) -> _Converted:
    """Once, and again whenever a part has been replaced or written to."""
    values = weight.qdata
    names = ["scale", "zero_point", "scale_and_zero"]
    sources = [x for name in names if (x := getattr(weight, name, None)) is not None]
    parts = [weight, values, *sources]
    versions = modules.versions(parts + [_own(x) for x in parts if isinstance(x, DTensor)])
    known: _Converted | None = _converted.get(values)
    if not known or known.versions != versions or [*map(id, known.sources)] != [*map(id, sources)]:
        with torch.inference_mode(False), torch.no_grad():
            known = _Converted(sources, versions, *_CONVERSIONS[type(weight).__name__](weight))
        _converted[values] = known
    return known


def _own(x: Tensor) -> Tensor:
    return modules.local_of(x) if isinstance(x, DTensor) else x


def _affine(weight: Any) -> tuple[Tensor | None, Tensor | None]:
    """``(qdata - zero_point) * scale``, with a byte for each weight however few its bits."""
    values, scale = _own(weight.qdata), _per_group(weight.scale, weight.qdata)
    if scale is None or values.dtype != torch.int8:
        return None, None
    if weight.zero_point is not None and _own(weight.zero_point).any():
        zero_point = _per_group(weight.zero_point, weight.qdata)
        # `Int8Tensor`'s own product leaves out a zero point that is not by group.
        is_ignored = type(weight).__name__ == "Int8Tensor" and weight.scale.shape[-1] == 1
        if zero_point is None or is_ignored or weight.zero_point.is_floating_point():
            return None, None
        scale = torch.stack([scale, -zero_point * scale], -1)
    group_elems = values.shape[1] // len(scale)
    bits = str(getattr(weight, "target_dtype", "")).removeprefix("torch.int")
    fits_a_nibble = bits in ("1", "2", "3", "4") and group_elems % 2 == 0
    return pack_int4((values + 8).to(torch.uint8)) if fits_a_nibble else None, scale


def _per_group(x: Tensor, values: Tensor) -> Tensor | None:
    """``[G, N]`` in float32, of ``[N, G]`` or one entry, for this rank's part of ``values``."""
    if x.dim() != 2 or values.dim() != 2:
        return None
    if isinstance(values, DTensor):
        (split,) = values.placements
        is_shared = x.shape[getattr(split, "dim", 0)] == 1
        (given,) = x.placements if isinstance(x, DTensor) else (None,)
        if given is None or not (given.is_replicate() if is_shared else given == split):
            return None
    x, (n, k) = _own(x), _own(values).shape
    if len(x) not in (1, n) or not x.shape[1] or k % x.shape[1]:
        return None
    return x.float().expand(n, -1).t().clone(memory_format=torch.contiguous_format)


def _int4_for_cpu(weight: Any) -> tuple[Tensor | None, Tensor | None]:
    """The layout of `torch._convert_weight_to_int4pack_for_cpu`. Its scales are ours already."""
    values = weight.qdata
    if isinstance(values, DTensor) or not values.is_cpu or 2 * values.numel() != weight.numel():
        return None, None
    k = weight.shape[1]
    blocks = [
        pack_int4(unpack_int4(block).flatten()[_int4_places(len(block), k)].view(len(block), -1))
        for block in values.split(_INT4_BLOCK_ROWS)
    ]
    return torch.cat(blocks), weight.scale_and_zero.to(torch.float32, copy=True)


@functools.lru_cache(4)
def _int4_places(rows: int, k: int) -> Tensor:
    """Which nibble holds each weight, found by having torch pack their indices digit by digit."""
    indices = torch.arange(rows * k, dtype=torch.int32).view(rows, k)
    held = torch.zeros(rows * k, dtype=torch.int32)
    for shift in range(0, (rows * k).bit_length(), 4):
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(indices >> shift & 15, 1)
        held |= unpack_int4(packed).flatten().int() << shift
    return held.argsort()


_CONVERSIONS: dict[str, Callable[[Any], tuple[Tensor | None, Tensor | None]]] = {
    "Int8Tensor": _affine,
    "IntxUnpackedToInt8Tensor": _affine,
    "Int4OpaqueTensor": _int4_for_cpu,
}
