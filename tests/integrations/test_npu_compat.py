"""`shmem_ops.npu_compat`, against the formulas in torch_npu's manual. No NPU takes part."""

import inspect
import re
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shmem_ops
from shmem_ops import matmul_allreduce, npu_compat
from shmem_ops.npu_compat import (
    npu_all_gather_base_mm,
    npu_mm_all_reduce_base,
    npu_mm_reduce_scatter_base,
)
from support import ranks


def everyones(*shape):
    """Whole numbers for each of two ranks, along dimension 0."""
    generator = torch.Generator().manual_seed(hash(shape) % 2**32)
    return torch.randint(-2, 3, (2, *shape), generator=generator).float()


def test_the_formulas_and_their_gradients():
    def body(rank):
        hcom = dist.group.WORLD.group_name
        x1, x2, bias, x3 = everyones(4, 6), everyones(6, 5), everyones(5), everyones(4, 5)
        a, b, own_bias = (x[rank].clone().requires_grad_() for x in (x1, x2, bias))

        out, gathered = npu_all_gather_base_mm(a, b, hcom, 2, own_bias, comm_mode="aiv")
        assert_close((out, gathered), (x1.flatten(0, 1) @ b + own_bias, x1.flatten(0, 1)))
        total = (x1 @ x2 + bias[:, None]).sum(0)
        scattered = npu_mm_reduce_scatter_base(a, b, hcom, 2, bias=own_bias)
        assert_close(scattered, total.chunk(2)[rank])
        reduced = npu_mm_all_reduce_base(a, b, hcom, bias=own_bias, x3=x3[rank])
        assert_close(reduced, total + x3.sum(0))
        for out in (scattered, reduced):
            grad_a, grad_bias = torch.autograd.grad(out.sum(), [a, own_bias])
            assert_close((grad_a, grad_bias), (b.sum(1).expand(4, 6), torch.full((5,), 4.0)))

        scale, offset = everyones(2, 5), everyones(2, 5) + 1
        weights = (x2 + offset[:, [0, 0, 0, 0, 1, 1]]) * scale[:, [0, 0, 0, 0, 1, 1]]
        packing = {"antiquant_scale": scale[rank], "antiquant_offset": offset[rank]}
        out = npu_mm_all_reduce_base(a, x2[rank].char(), hcom, **packing, antiquant_group_size=4)
        assert_close(out, (x1 @ weights).sum(0))
        for own in (scale[:, 0], scale[:, :1, :1], scale[:, 0].clone().requires_grad_()):
            with mock.patch.object(npu_compat, "matmul_allreduce", wraps=matmul_allreduce) as spy:
                out = npu_mm_all_reduce_base(a, x2[rank].char(), hcom, antiquant_scale=own[rank])
            assert_close(out, (x1 @ (x2 * own.view(2, 1, -1))).sum(0))
            assert spy.call_args.args[1].is_floating_point() == own.requires_grad
        with pytest.raises(RuntimeError, match=r"antiquant_scale has shape \[2, 5\].*\[3, 5\]"):
            npu_mm_all_reduce_base(a, x2[rank].char(), hcom, **packing, antiquant_group_size=2)

        compiled = torch.compile(npu_mm_reduce_scatter_base, backend="aot_eager", fullgraph=True)
        assert_close(compiled(a, b, hcom, 2, bias=own_bias), scattered)
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_int8():
    def body(rank):
        x1, x2, bias = everyones(4, 6), everyones(6, 5), everyones(1, 5)
        rows, columns = 2 ** everyones(4, 1).sign(), 2 ** bias.sign()
        a, b = x1[rank].char(), x2[rank].char()
        scales = {"x1_scale": rows[rank], "x2_scale": columns[rank]}

        out, _ = npu_all_gather_base_mm(a, b, None, 2, **scales, output_dtype=torch.half)
        assert_close(out, ((x1 * rows).flatten(0, 1) @ x2[rank] * columns[rank]).half())
        out = npu_mm_reduce_scatter_base(a, b, None, 2, x2_scale=columns[rank])
        assert_close(out, (x1 @ x2 * columns).sum(0).chunk(2)[rank].bfloat16())
        scales = {"pertoken_scale": rows[rank, :, 0], "dequant_scale": columns[rank].bfloat16()}
        out = npu_mm_all_reduce_base(a.view(2, 2, 6), b, None, bias=bias[rank, 0].int(), **scales)
        assert_close(out, ((x1 @ x2 + bias) * rows * columns).sum(0).view(2, 2, 5).bfloat16())
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_a_communicators_name_finds_its_group():
    def body(rank):
        alone = [dist.new_group([r]) for r in range(2)][rank]
        stand_in = types.SimpleNamespace(
            name=lambda: "hccl", get_hccl_comm_name=lambda rank, init_comm: "hccl-7"
        )
        real = dist.ProcessGroup._get_backend
        dist.ProcessGroup._get_backend = lambda group, device: (
            stand_in if group is alone else real(group, device)
        )
        assert npu_mm_all_reduce_base(torch.ones(1, 3), torch.ones(3, 1), "hccl-7").item() == 3
        with pytest.raises(RuntimeError, match="group is 'hccl-8'"):
            npu_mm_all_reduce_base(torch.ones(1, 3), torch.ones(3, 1), "hccl-8")

    ranks.run(2, body)


def test_one_ranks_mistake_raises_on_every_rank():
    def body(rank):
        a, b = torch.ones(2, 3), torch.ones(3, 2)
        with pytest.raises(RuntimeError, match="world_size is 3, but must be the group's 2"):
            npu_all_gather_base_mm(a, b, None, 2 + rank)
        with pytest.raises(RuntimeError, match="before npu_trans_quant_param"):
            npu_mm_all_reduce_base(a, b, None, dequant_scale=torch.ones(2).long() if rank else None)
        assert shmem_ops.all_reduce(torch.ones(1)).item() == 2

    ranks.run(2, body)


def vendor_schema(name):
    """As the torch-npu wheel has it, which `make twin` unpacks."""
    table = Path(sys.prefix, "vendor/torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml")
    return torch._C.parse_schema(re.search(rf"func: ({name}\(.*)", table.read_text())[1])


@pytest.mark.parametrize("name", npu_compat.__all__)
def test_every_argument_of_torch_npus_schema_is_taken_in_its_place(name):
    ours = inspect.signature(getattr(npu_compat, name)).parameters
    names = list(ours)
    for index, argument in enumerate(vendor_schema(name).arguments):
        own = ours[names[0] if argument.name in ("self", "input") else argument.name]
        if not argument.kwarg_only:
            assert (names[index], own.kind) == (own.name, own.POSITIONAL_OR_KEYWORD)
        assert own.default == (
            argument.default_value if argument.has_default_value() else own.empty
        )


def test_the_first_argument_has_torch_npus_names_and_our_released_one():
    def body(_rank):
        a, rest = torch.ones(2, 3), {"x2": torch.ones(3, 2), "hcom": None, "world_size": 2}
        for name in ("self", "input", "x1"):
            assert npu_all_gather_base_mm(**{name: a}, **rest)[0].tolist() == [[3, 3]] * 4
        for name in ("self", "input"):
            assert npu_mm_reduce_scatter_base(**{name: a}, **rest).tolist() == [[6, 6]]
        with pytest.raises(TypeError, match="first argument more than once"):
            npu_all_gather_base_mm(a, input=a, **rest)
        assert npu_mm_all_reduce_base(a, rest["x2"], None, comm_mode="aiv").eq(6).all()

    ranks.run(2, body)


def test_the_all_to_all_formulas():
    def body(rank):
        x1, x2, bias = everyones(4, 3), everyones(6, 4), everyones(4)
        arrivals = torch.cat(list(x1[:, 2 * rank : 2 * rank + 2]), 1)
        got = npu_compat.npu_all_to_all_matmul(x1[rank], x2[rank], None, 2, bias[rank], [-2, -1])
        assert_close(got, (arrivals @ x2[rank] + bias[rank], arrivals))
        got = npu_compat.npu_all_to_all_matmul(x1[rank], x2[rank], None, 2, all2all_out_flag=False)
        assert_close(got, (arrivals @ x2[rank], None))
        got = npu_compat.npu_matmul_all_to_all(x1[rank], x2[rank, :3], None, 2, bias[rank])
        assert_close(got, (x1 @ x2[:, :3] + bias[:, None]).flatten(0, 1).chunk(2, 1)[rank])

        # Each rank has two experts, and sends its row i to expert i.
        experts, counts = everyones(2, 3, 5), [[1] * 4] * 2
        shared = {"mm_x": x2[rank], "mm_weight": x2[0], "trans_mm_weight": True}
        rows = x1[:, 2 * rank : 2 * rank + 2].transpose(0, 1)
        got = npu_compat.npu_alltoallv_gmm(
            x1[rank], experts[rank], None, 2, *counts, **shared, permute_out_flag=True
        )
        products = (rows @ experts[rank]).flatten(0, 1)
        assert_close(got, (products, x2[rank] @ x2[0].T, rows.flatten(0, 1)))
        got = npu_compat.npu_gmm_alltoallv(
            products, experts[rank], None, 2, *counts, trans_gmm_weight=True
        )
        each = experts.flatten(0, 1)
        assert_close(got, ((x1[rank, :, None] @ each @ each.mT)[:, 0], None))
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_what_cannot_be_honoured_is_refused_by_name_on_every_rank():
    a, b = torch.ones(2, 3), torch.ones(3, 2)
    moe = a, b[None], None, 2, [1, 1], [1, 1]
    calls = [
        ("npu_mm_all_reduce_base", (a, b, None), {"group_sizes": [1, 1, 32]}),
        ("npu_mm_all_reduce_base", (a, b, None), {"x1_dtype": 290}),
        ("npu_mm_all_reduce_base", (a, b, None), {"comm_quant_mode": 1}),
        ("npu_matmul_all_to_all", (a, b, None, 2), {"all2all_axes": [-2, -1]}),
        ("npu_alltoallv_gmm", moe, {"recv_counts_tensor": a}),
        ("npu_gmm_alltoallv", moe, {"mm_x": a}),
        ("npu_gmm_alltoallv", moe, {"mm_x": a, "mm_weight": a}),
    ]

    def body(rank):
        for name, arguments, options in calls:
            with pytest.raises(RuntimeError, match=next(iter(options))):
                getattr(npu_compat, name)(*arguments, **(options if rank else {}))

    ranks.run(2, body)
