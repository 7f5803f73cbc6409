"""Maxima and minima, and sums of integers and float64."""

import itertools

import pytest
import torch

import shmem_ops
from support import on_twin, ranks, reference
from support.paths import on_every_executor, on_executor
from support.tensors import FLOATS, contiguous, integers, transposed

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
SUMS = ["all_reduce", "reduce_scatter"]


def check(operator, terms, reduce_op, rank, layout=contiguous):
    calls = [{"x": x, "reduce_op": reduce_op} for x in terms]
    got = getattr(shmem_ops, operator)(layout(terms[rank]), reduce_op=reduce_op)
    (expected,) = getattr(reference, operator)(calls, rank)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@on_every_executor
def test_max_and_min_of_floats_keep_nan(executor):
    def body(rank):
        for operator, dtype, reduce_op in itertools.product(SUMS, FLOATS, ["max", "min"]):
            terms = torch.randn(3, 6, 700).to(dtype)
            for owner, special in enumerate([torch.nan, torch.inf, -torch.inf]):
                terms[owner, :, owner] = special
                terms[owner, :, 10 + owner] = torch.nan
            check(operator, terms, reduce_op, rank)

    on_executor(executor, 3, body)


@pytest.mark.parametrize("executor", ["cpu", "hosts", "serial"])
def test_integers_wrap_and_float64_keeps_every_bit(executor):
    def body(rank):
        layouts = itertools.cycle(
            [contiguous, transposed, lambda x: torch.stack([x, x], -1)[..., 0]]
        )
        for operator, reduce_op in itertools.product(SUMS, ["sum", "max", "min"]):
            for dtype in INTEGERS:
                limits = torch.iinfo(dtype)
                terms = torch.randint(limits.min, limits.max, (3, 6, 1100), dtype=dtype)
                check(operator, terms, reduce_op, rank, next(layouts))
            check(operator, torch.randn(3, 30, 4100, dtype=torch.float64), reduce_op, rank)
        check("all_reduce", torch.randn(3, 5, dtype=torch.float64), "avg", rank)
        for dtype in (torch.uint16, torch.uint32, torch.uint64):
            top = torch.iinfo(dtype).max
            x = torch.tensor([top - rank, rank], dtype=dtype)
            assert shmem_ops.all_reduce(x).tolist() == [top - 5, 3]
            assert shmem_ops.all_reduce(x, reduce_op="max").tolist() == [top, 2]

    on_executor(executor, 3, body)


def test_an_npu_leaves_integers_to_the_process_group():
    def body(rank):
        with ranks.expect_path("serial", "the NPU kernel reduces only float16"):
            assert shmem_ops.all_reduce(torch.tensor([2**40 + rank])).item() == 2**41 + 1

    on_twin.run(2, body)


@pytest.mark.parametrize("operator", SUMS)
def test_ties_share_the_gradient_of_an_extreme(operator):
    def body(rank):
        for reduce_op in ("max", "min"):
            terms = integers(3, 6, 9, dtype=torch.float64).requires_grad_()
            calls = [{"x": x, "reduce_op": reduce_op} for x in terms]
            # An all-reduce's result is replicated, so its gradient counts once.
            owners = range(3) if operator == "reduce_scatter" else [rank]
            sum(getattr(reference, operator)(calls, r)[0].square().sum() for r in owners).backward()
            x = terms[rank].detach().requires_grad_()
            getattr(shmem_ops, operator)(x, reduce_op=reduce_op).square().sum().backward()
            torch.testing.assert_close(x.grad, terms.grad[rank])

    ranks.on_ranks(3, body)


def test_flushing_denormals_changes_no_result():
    def body(rank):
        x = torch.ones(2**21, dtype=torch.int32).view(torch.float32)
        # The pool's threads start in the usual mode, and only this one leaves it.
        shmem_ops.all_reduce(x)
        torch.set_flush_denormal(rank == 0)
        for _ in range(4):
            assert shmem_ops.all_reduce(x).view(torch.int32).eq(2).all()
        assert (x[:1] * 1).view(torch.int32).item() == rank

    ranks.on_ranks(2, body, threads=3)
