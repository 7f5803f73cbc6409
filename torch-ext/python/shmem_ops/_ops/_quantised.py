"""Weights of 8-bit or 4-bit integers in torch's own operators, a few columns at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shmem_ops._ops import local

# The weights that are held as floats at once: what fits a CPU's cache, or keeps a device busy.
_CPU_BLOCK_ELEMS, _DEVICE_BLOCK_ELEMS = 1 << 19, 1 << 22
# Narrower blocks would spend their time on passing over the other factor.
_LEAST_BLOCK_COLS = 64


def is_quantised(a: Tensor, b: Tensor) -> bool:
    return a.is_floating_point() and not b.is_floating_point()


def depth(b: Tensor) -> int:
    """The K of a weight, whose bytes may hold two rows each."""
    return b.shape[-2] * (2 if b.dtype == torch.uint8 else 1)


def pack_int4(nibbles: Tensor) -> Tensor:
    """``[N, K]`` values from 0 to 15 as ``[N, K / 2]`` bytes, the earlier in the low half."""
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def unpack_int4(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1)


class QuantisedWeight(NamedTuple):
    """``b`` and ``b_scale``, as the dense operators take them."""

    values: Tensor
    scale: Tensor

    def columns(self, cols: slice) -> "QuantisedWeight":
        return QuantisedWeight(self.values[:, cols], torch.atleast_2d(self.scale)[:, cols])

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Runs of columns, each with its ``[K, columns]`` weights in float32."""
        block_elems = _CPU_BLOCK_ELEMS if self.values.is_cpu else _DEVICE_BLOCK_ELEMS
        step = max(_LEAST_BLOCK_COLS, block_elems // max(1, depth(self.values)))
        for start in range(0, self.values.shape[1], step):
            cols = slice(start, start + step)
            yield cols, self.columns(cols)._dequantised()

    def product(self, a: Tensor) -> Tensor:
        """``a @ weight`` in float32, for a two-dimensional ``a``."""
        a = a.float()
        out = a.new_empty(len(a), self.values.shape[1])
        for cols, block in self.blocks():
            out[:, cols] = a @ block
        return out

    def input_gradient(self, grad: Tensor) -> Tensor:
        """``grad @ weight.t()``, summed in float32."""
        total = grad.new_zeros(*grad.shape[:-1], depth(self.values), dtype=torch.float32)
        for cols, block in self.blocks():
            total += local.matmul(grad[..., cols].float(), block.t())
        return total.to(grad.dtype)

    def _dequantised(self) -> Tensor:
        q, scale = self.values.t(), self.scale.transpose(0, 1).float()
        if q.dtype == torch.uint8:
            q = unpack_int4(q).to(torch.int8) - 8
        groups = scale.shape[1]
        q = torch.unflatten(q, 1, (groups, q.shape[1] // max(1, groups))).float()
        if scale.dim() == 2:
            return q.mul_(scale[..., None]).flatten(1).t()
        return q.mul_(scale[..., :1]).add_(scale[..., 1:]).flatten(1).t()
