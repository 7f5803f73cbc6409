"""torch's own two fused operators, against the plain forms that torch keeps for them."""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch.distributed import _symmetric_memory as stock
from torch.testing import assert_close

import shmem_ops
from support import on_twin, ranks
from support.tensors import integers

symm_mem = torch.ops.symm_mem


@pytest.mark.parametrize("run", [ranks.run, on_twin.run], ids=["cpu", "twin"])
def test_results_and_strides(run):
    def body(rank):
        torch.manual_seed(rank)
        group, half = dist.group.WORLD.group_name, {"dtype": torch.float16}
        for dim, rows, keep in itertools.product([0, 1, 2], [2, 40], [True, False]):
            a, k = integers(rows, 4, 6, **half), 12 if dim == 2 else 6
            arguments = a, [integers(k, n, **half) for n in (8, 5, 2)], dim, group
            got = symm_mem.fused_all_gather_matmul(*arguments, return_A=keep)
            expected = stock._fused_all_gather_matmul_fallback(*arguments, return_A=keep)
            assert_close(got, expected, check_stride=True)
            arguments = a, integers(6, 8, **half), "sum" if keep else "avg", dim, group
            got = symm_mem.fused_matmul_reduce_scatter(*arguments)
            expected = stock._fused_matmul_reduce_scatter_fallback(*arguments)
            assert_close(got, expected, check_stride=True)
        pairs = dict.fromkeys(["allgather_matmul", "matmul_reduce_scatter"], 8)
        assert ranks.used() == pairs | {"all_gather": 4, "reduce_scatter": 4}
        ranks.assert_all_fused()

    run(2, body)


def test_gradients():
    def body(rank):
        torch.manual_seed(rank)
        group, leaves = dist.group.WORLD.group_name, [integers(4, 6), integers(6, 6)]
        x, weight = (leaf.requires_grad_() for leaf in leaves)
        (hidden,) = symm_mem.fused_all_gather_matmul(x, [weight], 0, group)[1]
        got = symm_mem.fused_matmul_reduce_scatter(hidden, weight, "sum", 0, group)
        expected = shmem_ops.reduce_scatter(shmem_ops.all_gather(x) @ weight @ weight)
        assert_close(*(torch.autograd.grad(out.sum(), leaves) for out in (got, expected)))

    ranks.run(2, body)


@pytest.mark.usefixtures("compiler_cache")
@pytest.mark.skipif(
    not dist.is_nccl_available() or torch.__version__ >= "2.16",
    reason="torch's pass needs a build with NCCL, and from 2.16 an accelerator",
)
def test_torchs_own_pass_reaches_them():
    def program(x, weight):
        return (
            collectives.all_gather_tensor(x, 1, dist.group.WORLD) @ weight,
            collectives.reduce_scatter_tensor(x[0] @ weight, "sum", 0, dist.group.WORLD),
        )

    def body(rank):
        torch.manual_seed(rank)
        warnings.simplefilter("ignore", FutureWarning)
        stock.enable_symm_mem_for_group(dist.group.WORLD.group_name)
        torch._inductor.config._micro_pipeline_tp = True
        inputs = integers(3, 4, 8), integers(8, 6)
        assert_close(torch.compile(program, fullgraph=True)(*inputs), program(*inputs))
        assert ranks.used() == {"allgather_matmul": 1, "matmul_reduce_scatter": 1}

    ranks.run(2, body, deadline_s=300)
