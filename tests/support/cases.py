"""Calls of the tensor-parallel operators, checked against float64 to within their rounding.

Inputs come from seeds, so each rank can make every rank's without communicating.
"""

import itertools
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops._ops import OPERATORS
from support import reference
from support.reference import DENSE, PLAIN
from support.tensors import FLOATS, assert_same, contiguous, mapped, transposed

_seeds = itertools.count()


@dataclass
class Case:
    """A call, with new data each time that it is checked. `n` is None for a plain collective."""

    operator: str
    shape: tuple
    n: int | None = None
    dtype: torch.dtype = torch.float32
    bias: bool = False
    options: dict = field(default_factory=dict)
    a_layout: object = contiguous
    b_layout: object = transposed
    # Changes a rank's `a` and `b` in place.
    tamper: object = None

    def check(self, group=None, seed=None):
        """Makes the call, checks every element, and returns the first result."""
        world, rank = dist.get_world_size(group), dist.get_rank(group)
        seed = next(_seeds) if seed is None else seed
        calls = [self._call(seed * 64 + r, r, world) for r in range(world)]
        a, b, bias = (
            calls[rank].get(name) for name in ("a" if self.n is not None else "x", "b", "bias")
        )
        arguments = [self.a_layout(a.clone())]
        if b is not None:
            arguments += [self.b_layout(b.clone())]
        extras = {} if bias is None else {"bias": bias}
        got = getattr(shmem_ops, self.operator)(*arguments, group, **extras, **self.options)

        for passed, original in zip(arguments, (a, b), strict=False):
            assert_same(passed, original, "an input was written")
        doubles = [mapped(torch.Tensor.double, call) for call in calls]
        exact, *others = getattr(reference, self.operator)(doubles, rank)
        if self.operator == "allgather_matmul":
            got, gathered = got
            assert_same(gathered, others[0].to(self.dtype), self)
        assert got.dtype == self.options.get("out_dtype", self.dtype), self
        assert got.is_contiguous(), self
        self._compare(got, exact, doubles, rank)
        return got

    def _call(self, seed, rank, world):
        generator = torch.Generator().manual_seed(seed)

        def random(*shape):
            return torch.randn(shape, generator=generator).to(self.dtype)

        a, b, bias = random(*self.shape), None, None
        if self.n is not None:
            b = random(self.shape[-1], self.n) / max(1, self.shape[-1]) ** 0.5
        if self.bias:
            bias = random(self.n * (world if self.options.get("gather_index") else 1))
        if self.tamper:
            self.tamper(rank, a, b)
        return ({"x": a} if b is None else {"a": a, "b": b, "bias": bias}) | self.options

    def _compare(self, got, exact, calls, rank):
        assert got.shape == exact.shape, self
        if self.operator == "all_gather":
            return assert_same(got.double(), exact, self)
        # Each rank's term, their sum and the biased sum may be rounded to the result's type, by
        # half an eps. Accumulating in fp32 adds errors that grow like a random walk.
        operator, info = getattr(reference, self.operator), torch.finfo(got.dtype)
        addends = terms = operator([mapped(torch.abs, call) for call in calls], rank)[0]
        if self.n is not None:
            biased = [call | mapped(torch.abs, {"bias": call["bias"]}) for call in calls]
            terms = operator(biased, rank, lambda *pair: reference.product(*pair).abs())[0]
        steps = len(calls) + (self.shape[-1] if self.n is not None else 0)
        bound = 1.5 * info.eps * (terms + len(calls) * info.tiny) + 2**-23 * steps**0.5 * addends
        finite = exact.isfinite()
        assert_same(got.double()[~finite], exact[~finite], self)
        wrong = ~((got.double() - exact).abs() <= bound) & finite
        assert not wrong.any(), f"{self}: {wrong.sum()} wrong, from {wrong.nonzero()[0].tolist()}"


def sample_of(name, like=None):
    """A small call of any operator, as `selftest` and `bench` make it."""
    operator = OPERATORS[name]
    shape = (8, 32, 64) if operator.flops else (8, 32)
    like = torch.empty(0) if like is None else like
    return operator.case(shape, like, **operator.variants[0])


def every_operator(world, m, k, n, **fields):
    """Each operator, with `m` rows for each rank."""
    rows = {"allgather_matmul": m, "all_gather": m}
    for operator in DENSE:
        yield Case(operator, (rows.get(operator, world * m), k), n, **fields)
    fields.pop("bias", None)
    for operator in PLAIN:
        yield Case(operator, (rows.get(operator, world * m), k), **fields)


# Rows for each rank, K and N: one row, a few, ragged, and several chunks.
SHAPES = [(1, 8, 8), (3, 130, 67), (33, 17, 129), (301, 70, 45)]
EMPTY_SHAPES = [(0, 8, 8), (4, 0, 8), (4, 8, 0), (0, 0, 0)]


def grid(world, shapes, dtypes=FLOATS, layouts=(transposed, contiguous)):
    for shape, dtype, layout in itertools.product(shapes, dtypes, layouts):
        yield from every_operator(world, *shape, dtype=dtype, b_layout=layout, bias=shape[0] > 1)


def non_finite_cases():
    def tamper(rank, a, b):
        a[0, 1] = [torch.inf, -torch.inf][rank]
        a[1, -1] = torch.inf
        a[-1, 2 + rank] = torch.nan
        if b is not None:
            b[1, 0] = 0
            b[-1, -1] = -torch.inf

    for m, dtype in itertools.product([3, 70], FLOATS):
        yield from every_operator(2, m, 37, 19, dtype=dtype, tamper=tamper)
