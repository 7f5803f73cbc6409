"""`matmul_allreduce_rms_norm`, on every executor."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shmem_ops
from shmem_ops import matmul_allreduce_rms_norm as fused
from support import norm, ranks, reference
from support.tensors import FLOATS, assert_same, integers, mapped, padded, stepped, transposed

BF16 = torch.bfloat16


def on_backend(world, backend, body, **env):
    def checked(rank):
        with ranks.expect_path("fused" if backend in ("auto", "twin") else "serial"):
            return body(rank)

    threads = 2 if backend == "auto" else 1
    return ranks.run(world, checked, env={"BACKEND": backend, **env}, threads=threads)


@pytest.mark.parametrize(
    ("world", "backend"),
    [*itertools.product([1, 2, 3], ["auto", "twin"]), (2, "serial"), (3, "pipelined")],
)
def test_results_are_right_and_the_same_on_every_rank(world, backend):
    def body(_rank):
        for dtype in FLOATS[backend == "twin" :]:
            for shape in [((1,), 1, 1), ((2, 3), 9, 67), ((0,), 4, 5), ((3,), 0, 5), ((3,), 4, 0)]:
                norm.check(*shape, dtype)
            norm.check((5,), 8, 130, dtype, wide=["residual"], bias=False)
            norm.check((5,), 8, 130, dtype, wide=["gamma"])
        for layout in (transposed, stepped, padded):
            norm.check((3, 4), 8, 21, BF16, layout)
        # Many rounds, shared out by rows and by columns, and rows longer than an NPU's buffers.
        results = [norm.check((m,), 4, n, BF16) for m, n in [(900, 130), (11, 9001)]]
        return [x.view(torch.int16).numpy().tobytes() for pair in results for x in pair]

    first, *others = on_backend(world, backend, body, WORKSPACE_MB=1)
    assert all(other == first for other in others)


@pytest.mark.parametrize("backend", ["auto", "twin", "serial"])
def test_it_is_the_two_calls_and_the_norm_of_what_it_returns(backend):
    def body(rank):
        torch.manual_seed(rank)
        a, b, residual, gamma = (torch.randn(s) for s in [(9, 40), (40, 300), (9, 300), 300])
        residual[0], residual[1, 3], residual[2, 5], a[0] = 0, torch.nan, torch.inf, 0
        scales = {"a_scale": torch.rand(9), "b_scale": torch.rand(300) / 100}
        for dtype, factors, options in [
            (BF16, (a.to(BF16), b.to(BF16)), {"bias": gamma.to(BF16)}),
            (torch.float16, ((9 * a).char(), (9 * b).char()), scales),
        ]:
            normed, hidden = fused(*factors, residual.to(dtype), gamma, **options)
            total = shmem_ops.matmul_allreduce(*factors, **options, out_dtype=dtype)
            assert_same(hidden, total + residual.to(dtype), dtype)
            norm.assert_rounded_once(normed, reference.rms_norm(hidden.double(), gamma, 1e-6))

    on_backend(3, backend, body)


@pytest.mark.parametrize("backend", ["auto", "twin"])
def test_a_rows_bits_do_not_depend_on_its_batch(backend):
    def body(rank):
        torch.manual_seed(rank)
        # Exact products, so that only the residual and the norm are under test.
        a, b = integers(300, 7, dtype=BF16), integers(7, 333, dtype=BF16)
        residual, gamma, bias = torch.randn(300, 333), torch.randn(333), b[0]
        whole = fused(a, b, residual, gamma, bias=bias)
        for rows in [slice(0, 1), slice(7, 11), slice(100, 133)]:
            part = fused(a[rows], b, transposed(residual[rows]), gamma, bias=bias)
            for got, expected in zip(part, whole, strict=True):
                assert_same(got, expected[rows], rows)

    on_backend(3, backend, body)


@pytest.mark.parametrize("backend", ["auto", "serial"])
def test_gradients(backend):
    names = ["a", "b", "residual", "gamma", "bias"]

    def body(rank):
        given = norm.calls(2, (2, 3), 5, 7, torch.float32)
        for used in [(0,), (1,), (0, 1)]:
            own = mapped(lambda x: x.clone().requires_grad_(), given[rank])
            exact = [mapped(lambda x: x.double().requires_grad_(), call) for call in given]

            def gradients(results, call, used=used):
                loss = sum(results[index].sin().sum() for index in used)
                inputs = [call[name] for name in names]
                return torch.autograd.grad(loss, inputs, materialize_grads=True)

            expected = gradients(reference.matmul_allreduce_rms_norm(exact, rank), exact[rank])
            assert_close(gradients(fused(**own), own), [x.float() for x in expected])

        def curvature(normed, call):
            (slope,) = torch.autograd.grad(normed.sin().sum(), call["residual"], create_graph=True)
            return torch.autograd.grad(slope.square().sum(), [call[name] for name in names])

        expected = curvature(reference.matmul_allreduce_rms_norm(exact, rank)[0], exact[rank])
        assert_close(
            curvature(fused(**own)[0], own), [x.float() for x in expected], atol=1e-4, rtol=1e-4
        )
        with torch.autocast("cpu", BF16):
            normed, hidden = fused(**own)
        assert normed.dtype == hidden.dtype == torch.float32
        normed.sum().backward()
        assert all(own[name].grad.dtype == torch.float32 for name in names)

    on_backend(2, backend, body)


def test_bad_arguments_are_named_on_every_rank():
    def body(rank):
        good = norm.calls(2, (3,), 4, 5, BF16)[rank]
        for name, value, message in [
            (
                "residual",
                good["residual"][:1],
                r"residual has shape \[1, 5\], but must be \[3, 5\]",
            ),
            ("residual", good["residual"].half(), "residual has dtype float16, but must be bfl"),
            ("gamma", good["gamma"][None], r"gamma has shape \[1, 5\], but must be \[5\]"),
            ("gamma", good["gamma"].long(), "gamma has dtype int64"),
            ("eps", -1.0, "eps is -1, but"),
            ("eps", torch.nan, "eps is NaN, but"),
            ("eps", 0.5, "eps=0.5"),
        ]:
            with pytest.raises(RuntimeError, match=message):
                fused(**good | ({name: value} if rank else {}))
            dist.barrier()
        norm.check((3,), 4, 5, BF16)

    on_backend(2, "auto", body)
