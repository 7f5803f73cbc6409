"""Every operator against float64, element by element."""

import itertools

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops import _native
from support import ranks
from support.cases import EMPTY_SHAPES, SHAPES, Case, every_operator, grid, non_finite_cases
from support.ranks import on_both_paths
from support.reference import DENSE
from support.tensors import FLOATS, assert_same, contiguous, padded, stepped, transposed


def check_all(world, cases, path="fused", env=None, **settings):
    """Checks the cases one after another, on one group, and that they ran on `path`."""
    cases = list(cases)
    env = {**(env or {}), "BACKEND": "serial" if path == "serial" else "auto"}

    def body(_rank):
        with ranks.expect_path(path):
            for case in cases:
                case.check()
        assert ranks.calls(path) == len(cases)

    ranks.run(world, body, env=env, **settings)


@pytest.mark.parametrize("world", [1, 2, 3, 4, 8])
def test_ranks(world):
    check_all(world, grid(world, SHAPES + EMPTY_SHAPES if world < 8 else SHAPES[:3]))


@pytest.mark.parametrize("world", [16, 64])
def test_large_groups(world):
    cases = every_operator(world, 1, 8, 4)
    check_all(world, cases, env={"WORKSPACE_MB": 1}, deadline_s=240)


@pytest.mark.parametrize("world", [1, 3])
def test_serial_path(world):
    check_all(world, grid(world, SHAPES[:2] + EMPTY_SHAPES), "serial")


@pytest.mark.parametrize(("world", "threads", "comm"), [(1, 2, 0), (2, 2, 0), (3, 3, 0), (2, 3, 1)])
def test_threads(world, threads, comm):
    cases = grid(world, [(2, 900, 700), (290, 300, 310)], [torch.bfloat16, torch.float32])
    check_all(world, cases, env={"COMM_THREADS": comm}, threads=threads)


@pytest.mark.parametrize("engine", [*_native.engines(), "torch"])
def test_engines(engine):
    mixed = {"out_dtype": torch.float32}
    special = [Case(op, (6, 40), 24, torch.bfloat16, True, mixed) for op in DENSE]
    special += [Case("allgather_matmul", (5, 3, 40), 24, options={"gather_dim": 1})]
    cases = [*grid(2, SHAPES + EMPTY_SHAPES), *special, *non_finite_cases()]
    check_all(2, cases, env={"ISA": engine})


@pytest.mark.parametrize(("world", "threads"), [(2, 1), (3, 2), (8, 1)])
def test_smallest_workspace(world, threads):
    shapes = [(2100 // world, 520, 260), (2, 64, 40_000), (1, 140_000, 3)]
    cases = grid(world, shapes, [torch.float32], [transposed])
    check_all(world, cases, env={"WORKSPACE_MB": 1}, threads=threads)


def test_rows_longer_than_the_workspace():
    options = [{}, {"gather_output": False}, {"gather_index": 1}]
    cases = (Case("allgather_matmul", (3, 600_000), 5, torch.bfloat16, True, o) for o in options)
    check_all(2, cases, env={"WORKSPACE_MB": 1})


@on_both_paths
def test_strided_operands(path):
    layouts = [contiguous, transposed, stepped, padded]
    cases = (
        case
        for a, b, m in itertools.product(layouts, layouts, [2, 70])
        for case in every_operator(2, m, 37, 29, dtype=torch.bfloat16, a_layout=a, b_layout=b)
    )
    check_all(2, cases, path)


def test_expanded_operands():
    def tamper(_rank, a, b):
        a[:] = a[:1].clone()
        if b is not None:
            b[:] = b[:, :1].clone()

    layouts = {
        "a_layout": lambda a: a[:1].expand(a.shape),
        "b_layout": lambda b: b[:, :1].expand(b.shape),
    }
    check_all(2, every_operator(2, 5, 8, 6, tamper=tamper, **layouts))


@on_both_paths
@pytest.mark.parametrize("layout", [contiguous, transposed, stepped])
def test_any_dimension(path, layout):
    def cases():
        for shape in [(3, 6, 9, 8), (3, 90, 6, 20), (3, 0, 6, 8)]:
            for dim in [0, 1, 2, -2, -4]:
                yield Case(DENSE[0], shape, 5, options={"gather_dim": dim}, a_layout=layout)
                yield Case(DENSE[1], shape, 5, options={"scatter_dim": dim}, a_layout=layout)
            yield Case(DENSE[2], shape, 5, a_layout=layout)
        for shape in [(6,), (3, 6, 9), (3, 6, 1200)]:
            for dim in range(-1, len(shape)):
                yield Case("all_gather", shape, options={"gather_dim": dim}, a_layout=layout)
                yield Case("reduce_scatter", shape, options={"scatter_dim": dim}, a_layout=layout)
            yield Case("all_reduce", shape, a_layout=layout)
        yield Case("all_reduce", ())

    check_all(3, cases(), path)


@on_both_paths
@pytest.mark.parametrize("world", [1, 2, 3])
def test_options(world, path):
    def cases():
        for m, turns in itertools.product([2, 150], [0, 1, 4, 1000]):
            for index, output in itertools.product([0, 1], [True, False]):
                options = {"gather_index": index, "gather_output": output, "comm_turn": turns}
                for layout in (transposed, contiguous):
                    yield Case(
                        DENSE[0], (m, 3, 24), 140, bias=True, options=options, b_layout=layout
                    )
            for operator in DENSE[1:]:
                options = {"reduce_op": "avg", "comm_turn": turns}
                yield Case(operator, (world * m, 24), 140, bias=True, options=options)
        for operator in ("reduce_scatter", "all_reduce"):
            yield Case(operator, (world * 50, 300), options={"reduce_op": "avg"})
        for operator, dtype, out in itertools.product(DENSE, FLOATS, FLOATS):
            yield Case(operator, (world * 7, 24), 20, dtype, True, {"out_dtype": out})

    check_all(world, cases(), path)


@on_both_paths
def test_all_gather_moves_any_type(path):
    names = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float64 complex64 complex128"
    names += " float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"

    def body(rank):
        with ranks.expect_path(path):
            for dtype in (getattr(torch, name) for name in names.split()):
                raw = [(torch.arange(96).view(3, 32) * (r + 1) % 251).byte() for r in range(2)]
                raw = [bits % 2 if dtype == torch.bool else bits for bits in raw]
                got = shmem_ops.all_gather(raw[rank].view(dtype), gather_dim=1)
                assert got.dtype == dtype
                assert torch.equal(got.view(torch.uint8), torch.cat(raw, 1)), dtype

    ranks.run(2, body, env={"BACKEND": "serial" if path == "serial" else "auto"})


@pytest.mark.parametrize(("world", "m"), [(2, 300), (3, 2), (3, 300)])
def test_the_same_bits_every_time_and_on_every_rank(world, m):
    def body(_rank):
        for case in every_operator(world, m, 200, 310):
            first = case.check(seed=1)
            assert_same(case.check(seed=1), first, case)
            if case.operator in ("matmul_allreduce", "all_reduce"):
                everyone = [torch.empty_like(first) for _ in range(world)]
                dist.all_gather(everyone, first)
                assert all(torch.equal(theirs, first) for theirs in everyone), case
        ranks.assert_all_fused()

    ranks.run(world, body, threads=2)


def test_sums_are_taken_in_fp32_in_rank_order():
    def body(rank):
        for size in (1, 100_000):
            # In bfloat16, 256 + 1 is 256.
            x = torch.full((size,), [256.0, 1.0, 1.0][rank], dtype=torch.bfloat16)
            assert shmem_ops.all_reduce(x).eq(258).all()
            # In any other order, the 1 would survive.
            x = torch.full((3 * size,), [1.0, 2.0**30, -(2.0**30)][rank])
            assert shmem_ops.all_reduce(x).eq(0).all()
            assert shmem_ops.reduce_scatter(x).eq(0).all()
        ranks.assert_all_fused()

    ranks.run(3, body)


@on_both_paths
def test_a_bias_is_added_before_the_product_is_rounded(path):
    def body(_rank):
        a, b, bias = torch.tensor([[256.0, 1.0]]), torch.ones(2, 1), torch.tensor([-256.0])
        with ranks.expect_path(path):
            y, _ = shmem_ops.allgather_matmul(a.bfloat16(), b.bfloat16(), bias=bias.bfloat16())
        assert y.tolist() == [[1.0], [1.0]]

    ranks.run(2, body, env={"BACKEND": "serial" if path == "serial" else "auto"})


def test_results_outlive_later_calls():
    def body(rank):
        kept = []
        for step, m in enumerate([64, 1, 33, 64, 2, 4096, 6] * 2):
            a = torch.full((m, 8), float(step + rank))
            kept.append((step, m, *torch.ops.shmem.allgather_matmul(a, torch.ones(8, 8))))
        for step, m, y, gathered in kept:
            expected = torch.arange(step, step + 2.0).repeat_interleave(m)[:, None].expand(-1, 8)
            assert torch.equal(gathered, expected)
            assert torch.equal(y, 8 * expected)
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_back_to_back_calls_with_a_jittered_rank():
    def body(rank):
        b = torch.ones(8, 64)
        for step in range(10_000):
            if rank == 1 and step % 7 == 0:
                sum(range(step % 3000))
            y = torch.ops.shmem.matmul_allreduce(torch.full((1, 8), float(step)), b)
            assert y.eq(16 * step).all()
        ranks.assert_all_fused()

    ranks.run(2, body)
