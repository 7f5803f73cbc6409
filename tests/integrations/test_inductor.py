"""`shmem_ops.inductor`, on programs that know nothing of us."""

import importlib
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.distributed.tensor.parallel as stock
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import shmem_ops.inductor
from support import ranks
from support.ranks import used

pytestmark = pytest.mark.usefixtures("compiler_cache")


def numbers(*shape):
    return torch.randint(-3, 4, shape).float()


def gather(x, dim):
    return collectives.all_gather_tensor(x, dim, dist.group.WORLD)


def scatter(x, reduce_op, dim):
    return collectives.reduce_scatter_tensor(x, reduce_op, dim, dist.group.WORLD)


def reduce(x, reduce_op="sum"):
    return collectives.all_reduce(x, reduce_op, dist.group.WORLD)


def compile_and_check(program, *calls, **options):
    shmem_ops.inductor.enable()
    compiled = torch.compile(program, fullgraph=True, **options)
    for inputs in calls:
        assert_close(compiled(*inputs), program(*inputs))


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_pair_is_fused(dynamic):
    def program(x, weight, bias):
        shared = gather(x, 1)
        in_place = F.linear(x, weight[:3])
        dist.all_reduce(in_place)
        return (
            F.linear(gather(x[0], 0), weight, bias),
            F.linear(shared, weight),
            F.linear(shared, weight[:5]),
            scatter(F.linear(x[1], weight), "sum", 0),
            scatter(F.linear(x, weight[:4], bias[:4]), "avg", 1),
            reduce(F.linear(x, weight, bias)),
            in_place,
        )

    def body(rank):
        torch.manual_seed(rank)
        lengths = [4, 12] if dynamic else [4]
        calls = [(numbers(3, length, 9), numbers(7, 9), numbers(7)) for length in lengths]
        compile_and_check(program, *calls, dynamic=dynamic)
        pairs = ["allgather_matmul", "matmul_reduce_scatter", "matmul_allreduce", "all_reduce"]
        assert used() == dict.fromkeys(pairs, 2 * len(calls))

    ranks.run(2, body, deadline_s=300)


def test_what_only_looks_like_a_pair_is_left_alone():
    def program(x, weight):
        product, gathered = x @ weight[:, :5], gather(x, 0)
        return (
            reduce(x @ weight, "max"),
            (reduce(product), product),
            scatter(x @ weight[:, :4], "sum", 1),
            gather(x[:, :4].contiguous(), 1) @ weight,
            gathered @ gathered.t(),
            reduce(torch.addmm(weight[0, :3], x, weight[:, :3], beta=2)),
            reduce(x.double() @ weight.double()),
        )

    def body(rank):
        torch.manual_seed(rank)
        seen = []
        torch._inductor.config.post_grad_custom_pre_pass = seen.append
        shmem_ops.inductor.enable()
        compile_and_check(program, (numbers(4, 8), numbers(8, 6)))
        assert not used()
        assert len(seen) == 1

    ranks.run(2, body, deadline_s=300)


def test_weights_that_differ_in_shape_between_ranks_run_serially():
    def program(x, up, down):
        hidden = gather(x, 0) @ up
        return scatter(hidden @ down, "sum", 0), reduce(hidden @ down[:, :3])

    def body(rank):
        torch.manual_seed(rank)
        with pytest.warns(RuntimeWarning, match="shape differs between ranks"):
            compile_and_check(program, (numbers(4, 8), numbers(8, 6 - rank), numbers(6 - rank, 8)))
        assert len(used("serial")) == 3

    ranks.run(2, body, deadline_s=300)


def test_ranks_whose_graphs_differ_before_a_reduction():
    def body(rank):
        def program(x, weight, bias):
            product = x @ weight[:4].t()
            return (
                reduce(F.linear(x, weight, bias if rank == 0 else None)),
                scatter(F.linear(x, weight[:5], bias[:5] if rank == 1 else None), "avg", 0),
                reduce(product + x[:, :4] if rank == 0 else product),
            )

        torch.manual_seed(rank)
        warnings.filterwarnings("ignore", "shmem-ops.*has no such pair")
        compile_and_check(program, (numbers(4, 8), numbers(6, 8), numbers(6)))
        assert used() == {"matmul_allreduce": 1, "matmul_reduce_scatter": 1, "all_reduce": 2}
        assert ranks.calls("serial") == rank

    ranks.run(2, body, deadline_s=300, timeout_s=200)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it has neither")
def test_beside_an_inference_aware_pass_and_compiled_on_one_rank():
    def body(rank):
        class Other(torch._inductor.custom_graph_pass.CustomInferenceAwareGraphPass):
            def __call__(self, _graph, is_inference):
                seen.append(is_inference)

            def uuid(self):
                return None

        def program(x, weight):
            hidden = collectives.all_gather_tensor(x, 0, mesh) @ weight
            return collectives.all_reduce(hidden @ weight.t(), "sum", mesh)

        torch.manual_seed(rank)
        mesh, seen = init_device_mesh("cpu", (2,)), []
        torch._inductor.config.post_grad_custom_pre_pass = Other()
        importlib.import_module("torch.distributed.config").compile_on_one_rank = True
        compile_and_check(program, (numbers(4, 8), numbers(8, 6)))
        assert seen == [True]
        assert used() == {"allgather_matmul": 1, "matmul_allreduce": 1}

    ranks.run(2, body, deadline_s=300)


@pytest.mark.parametrize("between", [Shard(1), Replicate()])
def test_training_a_model_that_has_torchs_styles(between):
    def body(rank):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 8))
        plan = {
            "0": stock.ColwiseParallel(input_layouts=between),
            "1": stock.RowwiseParallel(output_layouts=between),
        }
        stock.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
        torch.manual_seed(rank if between.is_shard() else 0)
        x = torch.randn(3, 2, 8, requires_grad=True)
        shmem_ops.inductor.enable()

        def step(forward):
            out = forward(x)
            dx, *others = torch.autograd.grad(out.square().sum(), [x, *model.parameters()])
            return out, dx, *(grad.full_tensor() for grad in others)

        assert_close(step(torch.compile(model, fullgraph=True)), step(model))
        pairs = (
            ["allgather_matmul", "matmul_reduce_scatter"]
            if between.is_shard()
            else ["matmul_allreduce"]
        )
        assert dict.fromkeys(pairs, 2).items() <= used().items()
        ranks.assert_all_fused()

    ranks.run(2, body, deadline_s=300)
