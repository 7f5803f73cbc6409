"""Results in the caller's tensor."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import shmem_ops
from support import ranks, reference
from support.paths import on_every_executor, on_executor
from support.tensors import contiguous, integers, padded, stepped, transposed

OPERATORS = [*reference.DENSE, *reference.PLAIN, "all_to_all"]


def calls_of(operator, world):
    shapes = {"a": (6, 8), "b": (8, 5), "bias": (5,)} if "matmul" in operator else {"x": (6, 5)}
    return [
        {name: integers(*shape, dtype=torch.float16) for name, shape in shapes.items()}
        for _ in range(world)
    ]


@on_every_executor
def test_the_first_result_goes_into_out_whatever_its_strides(executor):
    def body(rank):
        for operator in OPERATORS:
            for layout in (contiguous, transposed, stepped, padded):
                calls = calls_of(operator, 3)
                expected = getattr(reference, operator)(calls, rank)
                out = layout(torch.full_like(expected[0], torch.nan))
                version = out._version
                results = getattr(shmem_ops, operator)(**calls[rank], out=out)
                results = results if isinstance(results, tuple) else (results,)
                assert results[0] is out
                assert out._version > version
                torch.testing.assert_close(list(results), expected, rtol=0, atol=0)

    on_executor(executor, 3, body)


@on_every_executor
@pytest.mark.parametrize("world", [2, 3])
def test_all_reduce_in_place(executor, world):
    def body(rank):
        for shape, layout in [((), contiguous), ((7, 5), transposed), ((300, 1100), padded)]:
            calls = [{"x": integers(*shape), "reduce_op": "sum"} for _ in range(world)]
            x = layout(calls[rank]["x"].clone())
            # Ranks need not agree on whether they work in place.
            got = shmem_ops.all_reduce(x, out=x if rank != 1 else None)
            assert (got is x) == (rank != 1)
            assert torch.equal(got, *reference.all_reduce(calls, rank))

    on_executor(executor, world, body, threads=2)


def test_views_of_one_buffer_that_share_no_element_are_accepted():
    def body(_rank):
        for split in (
            lambda x: x.chunk(2, 0),
            lambda x: x.chunk(2, 1),
            lambda x: (x[:, ::2], x[:, 1::2]),
        ):
            x, out = split(torch.ones(6, 8))
            assert shmem_ops.all_reduce(x, out=out).eq(2).all()
            assert x.eq(1).all()

    ranks.on_ranks(2, body)


@ranks.on_both_paths
def test_a_bad_out_is_refused_on_every_rank(path):
    def body(rank):
        buffer, good = torch.ones(5, 4), torch.empty(4, 4)
        x, b = buffer[:4], torch.ones(4, 4)
        freed = torch.empty(4, 4)
        freed.untyped_storage().resize_(0)
        refusals = [
            ("all_reduce", [x], torch.empty(4, 5), r"out is float32\[4, 5\], but must be .*4, 4"),
            ("all_reduce", [x], good.half(), "out is float16.* must be float32"),
            (
                "all_reduce",
                [x],
                buffer[1:],
                "out shares memory with x.* unless it is the very same",
            ),
            ("all_reduce", [x], x.t(), "out shares memory with x"),
            ("all_to_all", [x], x, "out shares memory with x, but must not$"),
            ("matmul_allreduce", [x, b], b, "out shares memory with b"),
            ("all_reduce", [x], torch.empty(4).expand(4, 4), "out has strides .* must not share"),
            ("all_reduce", [x], freed, "out is .* storage of 0 bytes"),
            ("all_reduce", [x], torch._neg_view(good), "out is a conjugate or negative view"),
            ("all_reduce", [x.clone().requires_grad_()], good, "out .* needs a gradient"),
            ("all_reduce", [x], good.clone().requires_grad_(), "out .* needs a gradient"),
            ("all_reduce", [x], [good], "out is .*, but must be a tensor|out is \\[tensor"),
        ]
        for operator, inputs, out, message in refusals:
            with pytest.raises((RuntimeError, TypeError), match=f"shmem.{operator}: .*{message}"):
                getattr(shmem_ops, operator)(*inputs, out=out if rank == 1 else None)
            assert shmem_ops.all_reduce(x).eq(2).all()

    ranks.on_ranks(2, body, path)


def test_a_lazy_clone_is_written_without_its_source():
    def body(rank):
        snapshot = torch.full([2, 4], rank + 1.0)
        x, keys, values = (torch._lazy_clone(snapshot) for _ in range(3))
        assert shmem_ops.all_reduce(x, out=x).eq(3).all()
        blocks = torch.tensor([0, 1])
        shmem_ops.kv_shuffle(keys, values, torch.tensor([[1, 0], [0, 1]]), blocks, blocks)
        assert keys.eq(1).all() and values.eq(1).all()
        assert snapshot.eq(rank + 1).all()

    ranks.on_ranks(2, body)


def test_out_is_seen_by_the_compiler_and_by_modes():
    def step(a, b, out):
        shmem_ops.matmul_allreduce(a, b, out=out)
        return shmem_ops.all_reduce(out, out=out)

    def body(_rank):
        a, b, out = torch.ones(4, 8), torch.ones(8, 6), torch.zeros(4, 6)
        assert torch.compile(step, fullgraph=True, backend="aot_eager")(a, b, out) is out
        assert out.eq(32).all()
        with FlopCounterMode(display=False) as counter:
            assert step(a, 2 * b, out).eq(64).all()
            with pytest.raises(RuntimeError, match=r"out is .*6, 4.*, but must be .*4, 6"):
                shmem_ops.all_reduce(out, out=torch.empty(6, 4))
        assert counter.get_total_flops() == 2 * 4 * 8 * 6

    ranks.on_ranks(2, body)
