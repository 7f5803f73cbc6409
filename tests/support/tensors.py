"""Values and layouts for operands, and an exact comparison."""

import torch

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def contiguous(x):
    return x


def transposed(x):
    """The same values with the order of the dimensions reversed in memory."""
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def stepped(x):
    """The same values at every other place of a larger tensor, whose gaps hold NaN."""
    view = x.new_full([2 * n + 1 for n in x.shape], torch.nan)[(slice(1, None, 2),) * x.dim()]
    return view.copy_(x)


def padded(x):
    """The same values in rows that are longer than they need be."""
    return x.new_full([*x.shape[:-1], x.shape[-1] + 3], torch.nan)[..., 1:-2].copy_(x)


def integers(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


def mapped(function, call):
    return {name: function(x) if isinstance(x, torch.Tensor) else x for name, x in call.items()}


def assert_same(got, expected, context):
    torch.testing.assert_close(
        got, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{context}: {text}"
    )
