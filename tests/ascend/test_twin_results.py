"""The Ascend executor, C interface and kernel against float64, on the twin."""

import ctypes
import itertools

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops._cli.explain import explain
from shmem_ops._runtime import npu
from support import exchanges, int8, on_twin, ranks
from support.cases import EMPTY_SHAPES, SHAPES, Case, every_operator, grid, non_finite_cases
from support.on_twin import check_all
from support.reference import DENSE, PLAIN
from support.tensors import FLOATS, assert_same, contiguous, padded, stepped, transposed

HALVES = [torch.bfloat16, torch.float16]
BF16 = {"dtype": torch.bfloat16}
SMALLEST = {"WORKSPACE_MB": 1}


@pytest.mark.parametrize(("world", "blocks"), [(1, 2), (2, 2), (3, 5), (8, 3)])
def test_ranks(world, blocks):
    shapes = SHAPES + EMPTY_SHAPES if world < 8 else SHAPES[:3]
    check_all(world, grid(world, shapes, HALVES), blocks=blocks, seed=world)


@pytest.mark.parametrize(("world", "shape"), [(2, (700, 300, 1400)), (8, (130, 70, 520))])
def test_a_full_a2(world, shape):
    check_all(world, every_operator(world, *shape, **BF16, bias=True), blocks=20)


def test_plans_that_the_cost_model_has_tuned():
    """Large enough to be tuned, which each rank does for itself."""
    cases = [Case(op, (768, 32), 512, **BF16) for op in DENSE[1:]]
    check_all(3, [Case(DENSE[0], (640, 256), 16, **BF16), *cases], blocks=5)


def test_short_shards_are_stacked_into_whole_tiles():
    flags = {"m": 160, "k": 4100, "n": 300, "ranks": 4, "blocks": 6, "target": "a2"}
    for options in ({}, {"bias": True}, {"dtype": "int8", "k": 8200, "n": 70}):
        found = explain("allgather_matmul", **flags | options)
        assert found["correctness"]["verdict"] == "passed"
        assert found["schedule"]["largest_tile"][0] == 128

    def body(rank):
        for bias in (False, True):
            Case("allgather_matmul", (40, 4100), 300, **BF16, bias=bias).check()
        int8.check("allgather_matmul", rank, 4, (40,), 8200, 70, (0, 0), transposed)
        ranks.assert_all_fused()

    on_twin.run(4, body, blocks=6)


def test_ragged_shards_share_their_tiles_in_a_reduce_scatter():
    flags = {"m": 132, "k": 4100, "n": 600, "ranks": 4, "blocks": 4, "target": "a2"}
    assert explain("matmul_reduce_scatter", **flags)["schedule"]["largest_tile"][0] == 128
    check_all(4, [Case("matmul_reduce_scatter", (132, 4100), 600, **BF16)], blocks=4)


def test_an_a3_group_larger_than_an_a2_server():
    cases = every_operator(9, 5, 40, 24, **BF16)
    check_all(9, cases, soc="Ascend910_9391", blocks=4, env=SMALLEST)


@pytest.mark.parametrize("world", [2, 3, 8])
def test_stages_are_reused_in_the_smallest_workspace(world):
    shapes = [(2100 // world, 130, 260), (2, 16, 20_000)]
    check_all(world, grid(world, shapes, HALVES[:1], [transposed]), env=SMALLEST, seed=1)


@pytest.mark.parametrize("seed", range(3))
def test_more_jobs_than_a_flag_can_count(seed):
    options = {"comm_turn": 40}
    cases = (Case(op, (240, 24), 40, **BF16, bias=True, options=options) for op in DENSE)
    check_all(3, cases, blocks=2, seed=seed)


def test_rows_longer_than_the_workspace_add_up_in_fp32():
    options = [{}, {"gather_index": 1}]
    cases = (Case("allgather_matmul", (3, 70_000), 5, torch.bfloat16, True, o) for o in options)
    check_all(2, cases, env=SMALLEST)


def test_strides_past_65535():
    def spread(x):
        return x.new_full([len(x), 70_001], torch.nan)[:, : x.shape[1]].copy_(x)

    layouts = [{"a_layout": spread, "b_layout": b} for b in (spread, lambda b: spread(b.t()).t())]
    cases = [case for layout in layouts for case in every_operator(2, 19, 37, 29, **BF16, **layout)]
    check_all(2, [*cases, Case("allgather_matmul", (2, 8), 66_000, **BF16, b_layout=contiguous)])


def test_any_strides_and_dimensions():
    layouts = [contiguous, transposed, stepped, padded]

    def cases():
        for a, b in itertools.product(layouts, layouts):
            yield from every_operator(2, 9, 37, 29, **BF16, a_layout=a, b_layout=b)
        for dim, layout in itertools.product([0, 1, -2], layouts):
            for name, option in [("gather", "gather_dim"), ("scatter", "scatter_dim")]:
                fields = {**BF16, "options": {option: dim}, "a_layout": layout}
                for operator in (op for op in DENSE + PLAIN if name in op):
                    yield Case(operator, (4, 6, 2, 8), 5 if operator in DENSE else None, **fields)
        yield Case("all_reduce", ())

    check_all(2, cases())


def test_options():
    def cases():
        for index, output, layout in itertools.product([0, 1], [True, False], [transposed, padded]):
            options = {"gather_index": index, "gather_output": output}
            yield Case(DENSE[0], (50, 3, 24), 140, torch.float16, True, options, b_layout=layout)
        for operator in DENSE[1:]:
            yield Case(operator, (150, 24), 140, torch.bfloat16, True, {"reduce_op": "avg"})
        for operator, dtype in itertools.product(PLAIN[1:], FLOATS):
            yield Case(operator, (150, 1300), dtype=dtype, options={"reduce_op": "avg"})
        for operator, dtype, out, bias in itertools.product(DENSE, HALVES, FLOATS, [False, True]):
            yield Case(operator, (21, 24), 20, dtype, bias, {"out_dtype": out})

    check_all(3, cases())


@pytest.mark.parametrize("world", [2, 3])
def test_all_to_all_operators(world):
    def body(_rank):
        torch.manual_seed(0)
        for rows, layout in itertools.product([(3,), (70, 2)], [contiguous, transposed]):
            for reference, calls in exchanges.dense_calls(world, rows, 19, 150, torch.float16):
                exchanges.check(reference, calls, layout)
        ranks.assert_all_fused()

    on_twin.run(world, body, env=SMALLEST)


def test_infinities_and_nans():
    check_all(2, (case for case in non_finite_cases() if case.dtype in HALVES))


@pytest.mark.parametrize("reduce_op", ["sum", "max", "min"])
def test_reductions_in_place_and_with_nans(reduce_op):
    def body(rank):
        torch.manual_seed(0)
        for dtype, size in itertools.product(FLOATS, [7, 150_000]):
            parts = torch.randint(-9, 9, (3, size)).to(dtype)
            parts[0, 0] = parts[1, 1] = parts[2, 2] = torch.nan
            expected = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[reduce_op](parts, 0)
            shmem_ops.all_reduce(parts[rank], reduce_op=reduce_op, out=parts[rank])
            assert_same(parts[rank], expected, dtype)
        ranks.assert_all_fused()

    on_twin.run(3, body)


def test_all_gather_moves_any_type():
    def body(rank):
        raw = [(torch.arange(3 * 80).view(3, 80) * (r + 1) % 251).byte() for r in range(2)]
        for dtype in [torch.uint8, torch.int16, torch.int32, torch.float64, torch.complex128]:
            got = shmem_ops.all_gather(raw[rank].view(dtype))
            assert torch.equal(got.view(torch.uint8), torch.cat(raw)), dtype
        ranks.assert_all_fused()

    on_twin.run(2, body)


def test_sums_are_taken_in_fp32_in_rank_order_and_are_the_same_everywhere():
    def body(rank):
        # In bfloat16, 256 + 1 is 256.
        x = torch.full((9,), [256.0, 1.0, 1.0][rank], dtype=torch.bfloat16)
        assert shmem_ops.all_reduce(x).eq(258).all()
        # In any other order, the 1 would survive.
        assert shmem_ops.all_reduce(torch.tensor([1.0, 2.0**30, -(2.0**30)][rank])) == 0
        case = Case("matmul_allreduce", (300, 40), 310, **BF16)
        first = case.check(seed=1)
        assert_same(case.check(seed=1), first, case)
        ranks.assert_all_fused()
        return first.view(torch.int16).tolist()

    first, *others = on_twin.run(3, body)
    assert others == [first, first]


@pytest.mark.parametrize("world", [2, 3, 8])
def test_back_to_back_calls_through_an_epoch_wrap_around(world):
    """Tags wrap every 256 calls. A signal that rests for just that long must not look fresh."""
    rare = Case("matmul_allreduce", (1100, 8), 256, **BF16, options={"comm_turn": 4})

    def body(_rank):
        b = torch.ones(8, 16, dtype=torch.float16)
        for step in range(2 * 256 + 1 if world < 8 else 256 + 1):
            if step % 256 == 0:
                rare.check()
                continue
            a = torch.full((world, 8), step % 100 / 8, dtype=torch.float16)
            y = getattr(shmem_ops, DENSE[step % 3])(a, b)
            assert (y[0] * world if step % 3 == 0 else y).eq(world * (step % 100)).all()
        ranks.assert_all_fused()

    on_twin.run(world, body, blocks=2)


def test_a_graph_replays_with_new_data():
    def body(rank):
        acl, graph = ctypes.CDLL(npu.library(is_twin=True)), ctypes.c_void_p()
        a, b = torch.zeros(4, 8, **BF16), torch.ones(8, 16, **BF16)
        shmem_ops.all_reduce(a)
        assert acl.aclmdlRICaptureBegin(None, 0) == 0
        y = shmem_ops.matmul_allreduce(a, b)
        assert acl.aclmdlRICaptureEnd(None, ctypes.byref(graph)) == 0
        for step in range(1, 6):
            a.fill_(step + rank)
            assert acl.aclmdlRIExecuteAsync(graph, None) == 0
            assert acl.aclrtSynchronizeDevice() == 0
            assert y.eq(8 * (2 * step + 1)).all()
            if step % 2:
                Case("all_gather", (3, 5)).check()
        ranks.assert_all_fused()

    on_twin.run(2, body)


def test_groups_overlap_and_are_released():
    def body(rank):
        for _ in range(3):
            pairs = [dist.new_group(members) for members in ([0, 1], [1, 2])]
            mine = [pair for index, pair in enumerate(pairs) if rank - index in (0, 1)]
            for group in [*mine, None, *mine]:
                Case("matmul_allreduce", (5, 9), 7, **BF16).check(group, seed=1)
            for pair in mine:
                dist.destroy_process_group(pair)
        with open("/proc/self/maps") as maps:
            assert sum("twin-heaps" in line for line in maps) == 1
        ranks.assert_all_fused()

    on_twin.run(3, body)
