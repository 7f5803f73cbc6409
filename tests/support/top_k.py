"""Top-k routings that every rank makes alike, and a dense reference for them in one process."""

from dataclasses import dataclass
from itertools import compress

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

import shmem_ops


@dataclass
class Layer:
    """`tokens` is repeated over the ranks. `routing` is "even", "holes", "one" or "none"."""

    tokens: tuple = (5, 9, 0)
    experts: int = 3
    k: int = 2
    width: int = 24
    inner: int = 20
    routing: str = "even"
    dtype: torch.dtype = torch.float32
    activation: str = "silu"
    max_tokens: int = 0
    is_transposed: bool = False

    def draw(self):
        """Every rank's tokens, ids and weights, and all experts."""
        world, self.rank = dist.get_world_size(), dist.get_rank()
        self.lengths = [self.tokens[rank % len(self.tokens)] for rank in range(world)]
        total, count = world * self.experts, sum(self.lengths)
        self.ids = torch.rand(count, max(total, self.k)).argsort(1)[:, : self.k]
        self.ids[self.ids >= total] = -1
        if self.routing == "holes":
            self.ids[torch.rand(self.ids.shape) < 0.4] = -1
        if self.routing in ("one", "none"):
            self.ids.fill_(-1)[:, -1:] = total - 1 if self.routing == "one" else -1
        self.x, self.weights = self.random(count, self.width), torch.rand(count, self.k)
        self.gate_up = self.random(total, self.width, 2 * self.inner, over=self.width)
        self.down = self.random(total, self.inner, self.width, over=self.inner)
        return self

    def random(self, *shape, over=1):
        return (torch.randn(shape) / max(over, 1) ** 0.5).to(self.dtype)

    def own(self, x):
        return x.split(self.lengths)[self.rank]

    def own_experts(self, x):
        own = x.split(self.experts)[self.rank]
        return own.mT.contiguous().mT if self.is_transposed else own

    def arguments(self):
        """`moe_ffn`'s on this rank. Odd ranks' ids have the other type and layout."""
        x, ids, weights = map(self.own, (self.x, self.ids, self.weights))
        if self.rank % 2:
            ids = ids.int().t().contiguous().t()
        return [x, ids, weights, *map(self.own_experts, (self.gate_up, self.down))]

    def dense(self, x, weights, gate_up, down):
        out = 0 * (x + weights.sum() + gate_up.sum() + down.sum())
        for expert in self.ids[self.ids >= 0].unique().tolist():
            tokens, slots = (self.ids == expert).nonzero().unbind(1)
            gate, up = (x[tokens] @ gate_up[expert]).tensor_split(2, 1)
            y = (getattr(functional, self.activation)(gate) * up) @ down[expert]
            out = out.index_add(0, tokens, y * weights[tokens, slots, None])
        return out

    def ffn(self, *arguments):
        return shmem_ops.moe_ffn(*arguments, activation=self.activation, max_tokens=self.max_tokens)

    def in_parts(self, x, ids, weights, gate_up, down):
        """The layer on `moe_dispatch` and `moe_combine`, with no shape that depends on counts."""
        total = len(self.gate_up)
        rows, counts, handle = shmem_ops.moe_dispatch(x, ids, total, max_tokens=self.max_tokens)
        index = torch.arange(rows.shape[0], device=x.device)[:, None]
        experts = (index >= counts.cumsum(0)[:-1]).sum(1)
        rows = rows.where(index < counts.sum(), 0)
        gate, up = (rows[:, :, None] * gate_up[experts]).sum(1).tensor_split(2, 1)
        hidden = getattr(functional, self.activation)(gate) * up
        return shmem_ops.moe_combine((hidden[:, :, None] * down[experts]).sum(1), weights, handle)

    def close(self, got, expected):
        eps = max(torch.finfo(self.dtype).eps, 4e-6)
        scale = expected.abs().max().item() if expected.numel() else 0
        assert got.shape == expected.shape, self
        torch.testing.assert_close(got.cpu().double(), expected, rtol=2 * eps, atol=2 * eps * scale)

    def check(self, layer=None, gradients=False, device="cpu"):
        """Draws a routing, and compares the layer with the dense one, element by element."""
        self.draw()
        whole = [
            own.double().requires_grad_() for own in (self.x, self.weights, self.gate_up, self.down)
        ]
        x, ids, *others = (own if own is None else own.to(device) for own in self.arguments())
        floats = [own.is_floating_point() for own in (x, *others[:3])]
        leaves = [own.requires_grad_(gradients) for own in compress((x, *others), floats)]
        got, expected = (layer or self.ffn)(x, ids, *others), self.dense(*whole)
        assert got.dtype == self.dtype
        self.close(got, self.own(expected))
        grad = self.random(*self.x.shape)
        if gradients:
            ours = torch.autograd.grad(got, leaves, self.own(grad).to(device))
            theirs = torch.autograd.grad(expected, whole, grad.double())
            shares = [self.own, self.own, self.own_experts, self.own_experts]
            wanted = compress(zip(theirs, shares, strict=True), floats)
            for own, (whole_grad, share) in zip(ours, wanted, strict=True):
                self.close(own, share(whole_grad))

    def check_exchanges(self):
        """`moe_dispatch` and `moe_combine` must give these very bits."""
        x, ids, weights = self.draw().arguments()[:3]
        total, world = len(self.gate_up), len(self.lengths)
        rows, counts, handle = shmem_ops.moe_dispatch(x, ids, total, max_tokens=self.max_tokens)
        own = range(self.rank * self.experts, (self.rank + 1) * self.experts)
        tokens = [(self.ids == expert).nonzero()[:, 0] for expert in own]
        assert counts.dtype == torch.int64
        assert counts.tolist() == list(map(len, tokens))
        count = int(counts.sum())
        assert len(rows) == (world * self.max_tokens * min(self.k, self.experts) or count)
        assert torch.equal(rows[:count], self.x[torch.cat(tokens)])

        y = torch.full((len(rows), self.width + 3), torch.nan, dtype=self.dtype)
        marks = torch.tensor(own).repeat_interleave(counts)[:, None].to(self.dtype)
        y[:count] = torch.cat([rows[:count], marks.expand(-1, 3)], 1)
        if self.rank % 2:
            weights = weights.to(self.dtype)
        expected = torch.zeros(len(x), self.width + 3)
        for j in range(self.k):
            row = torch.cat([x, ids[:, j, None].to(self.dtype).expand(-1, 3)], 1).float()
            expected += (weights[:, j, None].float() * row).where(ids[:, j, None] >= 0, 0)
        got = shmem_ops.moe_combine(y, weights.masked_fill(ids < 0, torch.nan), handle)
        assert torch.equal(got, expected.to(self.dtype)), self


def varied(dtype, **settings):
    """Routings and sizes at each edge, with and without `max_tokens`."""
    cases = [
        {},
        {"routing": "holes", "k": 4, "activation": "gelu", "is_transposed": True, "max_tokens": 9},
        {"routing": "one", "activation": "relu", "tokens": (40, 3)},
        {"routing": "one", "k": 1, "experts": 1, "tokens": (17,), "max_tokens": 17},
        {"routing": "none", "max_tokens": 20},
        {"tokens": (0,)},
        {"tokens": (1,), "k": 8, "experts": 8, "max_tokens": 1, "width": 7, "inner": 3},
    ]
    return [Layer(dtype=dtype, **case | settings) for case in cases]


def check_bad_ids(dtype, max_tokens, errors):
    """The last rank's ids are wrong in the three ways of `errors`. All go on afterwards."""
    layer = Layer(tokens=(4, 6), dtype=dtype, max_tokens=max_tokens)
    last = dist.get_world_size() - 1
    for bad, error in zip([(0, 3 * last + 3), (-2, 0), (1, 1)], errors, strict=True):
        x, ids, *others = layer.draw().arguments()
        if layer.rank == last:
            ids[3] = torch.tensor(bad)
        with pytest.raises(RuntimeError, match=f"rank {last} refused.*{error}"):
            layer.ffn(x, ids, *others)
        with pytest.raises(RuntimeError, match=f"rank {last} refused.*{error}"):
            shmem_ops.moe_dispatch(x, ids, len(layer.down), max_tokens=max_tokens)
        layer.check()
