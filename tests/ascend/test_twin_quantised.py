"""int8 and int4 weights through the Ascend kernel, on the twin, against float64."""

import ctypes
import mmap

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops._runtime import npu
from shmem_ops.npu_compat import npu_mm_all_reduce_base
from support import norm, on_stand_in, on_twin, ranks, reference
from support.quantised import QuantisedLayer, check, check_shapes, weight
from support.tensors import assert_same, contiguous, integers, transposed

HALVES = [torch.bfloat16, torch.float16]
# As `check_shapes` takes them. Groups end within a lane's share of K, and within a piece.
SHAPES = [(1, 256, 40, 2), (3, 132, 67, 22), (70, 1100, 19, 1), (2, 600, 270, 3)]
EMPTY = [(0, 8, 8, 2), (4, 0, 8, 1), (4, 8, 0, 2)]


@pytest.mark.parametrize(
    ("world", "servers", "blocks", "shapes"),
    [(1, 1, 7, SHAPES), (2, 1, 2, SHAPES[:2] + EMPTY), (3, 2, 4, SHAPES[1:3])],
)
def test_results(world, servers, blocks, shapes):
    def body(rank):
        check_shapes(rank, world, shapes, HALVES, is_rounded=True)

    on_twin.run_fused(world, body, lambda rank: {"HOST": rank % servers}, blocks=blocks)


@pytest.mark.parametrize("layout", [transposed, contiguous])
def test_whole_tiles_and_a_ring_that_is_used_again_and_again(layout):
    def body(rank):
        for bits, has_zeros in [(4, True), (4, False), (8, True), (8, False)]:
            for a_shape, n, groups in [((2, 100), 1400, 2), ((1, 4000), 50, 8)]:
                how = (n, (bits, groups, has_zeros), torch.bfloat16, layout)
                check("matmul_allreduce", rank, 2, a_shape, *how, is_rounded=True)

    on_twin.run_fused(2, body, blocks=4)


def test_bfloat16_rows_meet_a_transposed_weight_with_float32_scales():
    def body(_rank):
        for bits, has_zeros in [(4, True), (8, False)]:
            a, (b, b_scale, floats) = integers(3, 132), weight(bits, 132, 67, 6, has_zeros)
            assert b_scale.dtype == torch.float32
            options = {"b_scale": b_scale, "out_dtype": torch.float32}
            got = shmem_ops.matmul_allreduce(a.bfloat16(), transposed(b), **options)
            assert_same(got.double(), 2 * a.double() @ floats.bfloat16().double(), bits)

    on_twin.run_fused(2, body)


def test_rows_longer_than_a_stage_are_cut_within_groups():
    def body(rank):
        how = (3, (4, 3, True), torch.float16)
        check("allgather_matmul", rank, 16, (16, 4086), *how, is_rounded=True)

    on_twin.run_fused(16, body, blocks=2, soc="Ascend910_9391")


def test_the_norm_and_torch_npu_s_arguments():
    def body(rank):
        a = integers(2, 5, 64, dtype=torch.float16)
        weights, residual = [weight(4, 64, 40, 2, True) for _ in range(2)], integers(5, 40)
        shared = {"residual": residual, "gamma": torch.randn(40), "eps": 0.01}
        b, b_scale, _ = weights[rank]
        got = shmem_ops.matmul_allreduce_rms_norm(a[rank], b, b_scale=b_scale, **shared)
        hidden = sum(own.double() @ w[2] for own, w in zip(a, weights, strict=True)) + residual
        assert_same(got[1], hidden.float(), "the sum")
        norm.assert_rounded_once(got[0], reference.rms_norm(hidden, shared["gamma"].double(), 0.01))

        x2, (scale, offset) = integers(2, 64, 40), integers(2, 2, 3, 40, dtype=torch.float16)
        packing = {"antiquant_scale": scale[rank], "antiquant_offset": offset[rank]}
        hcom, groups = dist.group.WORLD.group_name, torch.arange(64) // 24
        got = npu_mm_all_reduce_base(
            a[rank], x2[rank].char(), hcom, **packing, antiquant_group_size=24
        )
        floats = (x2.double() + offset[:, groups]) * scale[:, groups]
        assert_same(got.double(), (a.double() @ floats).sum(0), "antiquant")

    on_twin.run_fused(2, body)


@pytest.mark.parametrize(
    ("k", "groups", "dtype", "reason"),
    [
        (8, 1, torch.float32, "only float16 and bfloat16 by quantised weights"),
        (10, 2, torch.float16, "groups of an even number of rows"),
        (4098, 1, torch.float16, "no room to unpack"),
    ],
)
def test_what_the_kernel_leaves_to_the_process_group(k, groups, dtype, reason):
    def body(rank):
        torch.manual_seed(0)
        with ranks.expect_path("serial", reason):
            check("matmul_allreduce", rank, 2, (2, k), 3, (4, groups, True), dtype)

    on_twin.run(2, body, env={"WORKSPACE_MB": 1})


@pytest.mark.parametrize(("world", "servers", "blocks"), [(2, 1, 2), (3, 2, 5)])
def test_experts(world, servers, blocks):
    int4, int8 = (4, 2, True), (8, None, False)
    cases = [
        {"max_tokens": 9},
        {"forms": (int8, int4), "routing": "holes", "k": 4, "is_transposed": True},
        {"forms": (None, (4, 5, False)), "routing": "one", "tokens": (140, 3)},
        {"forms": ((8, 3, True), None), "experts": 1, "is_transposed": True},
        {"routing": "none", "max_tokens": 20},
        {"width": 0},
    ]

    def body(_rank):
        for index, case in enumerate(cases):
            QuantisedLayer(dtype=HALVES[index % 2], **case).check()

    on_twin.run_fused(world, body, lambda rank: {"HOST": rank % servers}, blocks=blocks)


def test_experts_in_several_phases_and_strips_with_a_layout_for_each_weight():
    def body(rank):
        sizes = {"experts": 2, "k": 4, "width": 1100, "inner": 12, "max_tokens": 256}
        layer = QuantisedLayer(tokens=(140, 7), dtype=torch.bfloat16, **sizes)

        def mixed(*arguments):
            arguments = list(arguments)
            arguments[3 + rank] = arguments[3 + rank].mT.contiguous().mT
            return layer.ffn(*arguments)

        layer.check(mixed)

    on_twin.run_fused(2, body, blocks=5)


def test_an_expert_without_rows_is_not_read():
    def guarded(weight):
        pages = torch.frombuffer(mmap.mmap(-1, weight.nbytes), dtype=weight.dtype)
        pages = pages.view_as(weight).copy_(weight)
        start, size = ctypes.c_void_p(pages.data_ptr()), ctypes.c_size_t(weight[0].nbytes)
        assert ctypes.CDLL(None).mprotect(start, size, 0) == 0
        return pages

    def body(_rank):
        layer = QuantisedLayer(experts=2, width=64, inner=64, routing="one", dtype=torch.float16)
        layer.check(lambda *own: layer.ffn(*own[:3], *map(guarded, own[3:5]), *own[5:]))

    on_twin.run_fused(2, body)


def test_experts_that_the_kernel_leaves_to_the_process_group():
    def body(_rank):
        torch.manual_seed(0)
        for reason, case in [
            ("even number of rows", {"forms": (None, (4, 4, False))}),
            ("no room to unpack", {"width": 4096, "inner": 2}),
        ]:
            with ranks.expect_path("serial", reason):
                QuantisedLayer(dtype=torch.bfloat16, **case).check()
        x, experts = torch.ones(1, 1, dtype=torch.bfloat16), 70_000
        weights = [torch.ones(experts, 1, cols, dtype=torch.int8) for cols in (2, 1)]
        scales = [own[:, 0].float() for own in weights]
        with ranks.expect_path("serial", "too many steps"):
            out = shmem_ops.moe_ffn(x, x.long(), x, *weights, None, *scales, activation="relu")
        assert torch.equal(out, x)

    on_twin.run(1, body, env={"WORKSPACE_MB": 1})


@pytest.mark.npu
def test_a_weight_is_read_in_place_unless_it_is_fractal():
    def body(_rank):
        copies, copy = [], npu.contiguous_copy
        npu.contiguous_copy = lambda *arguments: copies.append(1) or copy(*arguments)
        torch.manual_seed(0)
        a, (b, b_scale, floats) = integers(3, 64).half(), weight(8, 64, 32, 2)
        fractal = npu.torch_npu().npu_format_cast(b.npu(), 29)
        for own, copied in [(b.npu(), 0), (b.t().contiguous().npu().t(), 0), (fractal, 1)]:
            copies.clear()
            options = {"b_scale": b_scale.npu(), "out_dtype": torch.float32}
            got = shmem_ops.matmul_allreduce(a.npu(), own, **options)
            assert_same(got.cpu().double(), 2 * a.double() @ floats, own.stride())
            assert len(copies) == copied
        ranks.assert_all_fused()
        dist.destroy_process_group()

    on_stand_in.run(2, body)
