"""Quantised weights, and calls on them that are checked against float64."""

import itertools
from dataclasses import dataclass

import torch

import shmem_ops
from support import reference
from support.reference import DENSE
from support.tensors import FLOATS, assert_same, contiguous, integers, transposed
from support.top_k import Layer

# M for each rank, K, N and the number of groups.
SHAPES = [
    (1, 256, 40, 2),
    (3, 130, 67, 26),
    (9, 192, 33, 6),
    (70, 1102, 19, 1),
    (0, 8, 8, 2),
    (4, 0, 8, 1),
    (4, 8, 0, 2),
]


def weight(bits, k, n, groups=None, has_zeros=False, dtype=torch.float32):
    """`b`, `b_scale`, and the float64 weight that they stand for, whose sums are exact in fp32."""
    q = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (k, n))
    scale = 2.0 ** torch.randint(-2, 1, (groups or 1, n)) * integers(groups or 1, n).sign()
    zero = integers(*scale.shape) / 4 * has_zeros
    rows = k // (groups or 1)
    floats = q.double() * scale.repeat_interleave(rows, 0) + zero.repeat_interleave(rows, 0)
    b = q.char() if bits == 8 else (q[0::2] + 8 | q[1::2] + 8 << 4).byte()
    b_scale = torch.stack([scale, zero], -1) if has_zeros else scale if groups else scale[0]
    return b, b_scale.to(dtype), floats


def check(
    operator, rank, world, a_shape, n, form, dtype, layout=transposed, is_rounded=False, **options
):
    """Compares element by element. `form` is the bits, the groups and whether there are zeros.
    Weights are exact unless `is_rounded`, to `dtype`."""
    bits, groups, has_zeros = form
    weights = [weight(bits, a_shape[-1], n, groups, has_zeros) for _ in range(world)]
    bias = integers(n)
    floats = [w[2].to(dtype).double() if is_rounded else w[2] for w in weights]
    calls = [{"a": integers(*a_shape).double(), "b": b, "bias": bias, **options} for b in floats]
    # Partial results cross in the output type, but a float32 one hides the difference.
    out_dtype = dtype if operator == "allgather_matmul" else torch.float32
    expected = getattr(reference, operator)(calls, rank)[0].to(out_dtype)

    (b, b_scale, _), a = weights[rank], calls[rank]["a"].to(dtype)
    b_scale = transposed(b_scale) if layout is contiguous else b_scale.to(dtype)
    got = getattr(shmem_ops, operator)(
        a, layout(b), None, bias.to(dtype), None, b_scale, out_dtype=out_dtype, **options
    )
    got = got[0] if operator == "allgather_matmul" else got
    assert_same(got, expected, (operator, a_shape, n, form, dtype, layout, options))


def check_shapes(rank, world, shapes, dtypes=FLOATS, **settings):
    dtypes = itertools.cycle(dtypes)
    layouts = itertools.cycle([transposed, contiguous, transposed, transposed, contiguous])
    for m, k, n, groups in shapes:
        calls = [(operator, (world * m, k), {}) for operator in DENSE]
        calls += [("allgather_matmul", (2, m, k), {"gather_dim": 1, "comm_turn": 2})]
        calls += [("matmul_reduce_scatter", (m, world, k), {"scatter_dim": 1})]
        forms = itertools.cycle([(None, False), (groups, True), (groups, False)])
        for (operator, a_shape, options), bits in itertools.product(calls, [8, 4]):
            how = (n, (bits, *next(forms)), next(dtypes), next(layouts))
            check(operator, rank, world, a_shape, *how, **options, **settings)


@dataclass
class QuantisedLayer(Layer):
    """`forms` has one for `gate_up` and one for `down`, as in `check`, or `None` for floats."""

    forms: tuple = ((4, 2, True), (8, 2, False))

    def draw(self):
        super().draw()
        self.given, self.scales = [self.gate_up, self.down], [None, None]
        for index, (name, form) in enumerate(zip(["gate_up", "down"], self.forms, strict=True)):
            if form:
                (total, k, n), (bits, *grouping) = self.given[index].shape, form
                experts = [weight(bits, k, n, *grouping) for _ in range(total)]
                values, scale, floats = map(torch.stack, zip(*experts, strict=True))
                # A power of two, which keeps the scales exact and the sums near 1.
                unit = 2.0 ** -(bits - 3 + k.bit_length() // 2)
                dtype = self.dtype if index else torch.float32
                self.given[index], self.scales[index] = values, (scale * unit).to(dtype)
                setattr(self, name, floats * unit)
        return self

    def arguments(self):
        scales = (own if own is None else self.own_experts(own) for own in self.scales)
        return [*super().arguments()[:3], *map(self.own_experts, self.given), *scales]

    def ffn(self, *arguments):
        return super().ffn(*arguments[:5], None, *arguments[5:])
