"""`shmem_ops.nn` and `shmem_ops.parallel`, against the same model in one piece."""

import copy
import itertools
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed.tensor.parallel as stock
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import shmem_ops
from shmem_ops.nn import ColumnParallelLinear, RowParallelLinear
from support import ranks
from support.ranks import used

IS_OLD_TORCH = torch.__version__ < "2.11"


def mlp(inner=12):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, inner), nn.Tanh(), nn.Linear(inner, 7))


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def sharded(model, mesh, first=None, second=None, styles=shmem_ops.parallel):
    plan = {"0": styles.ColwiseParallel(**first or {}), "2": styles.RowwiseParallel(**second or {})}
    return stock.parallelize_module(copy.deepcopy(model), mesh, plan)


def assert_same_gradients(model, reference, **tolerances):
    for (name, got), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (got.grad is None) == (expected.grad is None), name
        if got.grad is not None:
            assert_close(whole(got.grad), expected.grad, **tolerances)
    model.zero_grad()
    reference.zero_grad()


def assert_same_step(model, reference, mesh, shape, placement, local=False):
    """With DTensors in and out. With `local`, a replicated input is a plain tensor."""
    x = torch.randn(shape, requires_grad=True)
    spread = distribute_tensor(x.detach(), mesh, [placement]).requires_grad_()
    if local and placement.is_replicate():
        spread = x.detach().requires_grad_()
    got, expected = whole(model(spread)), reference(x)
    assert_close(got, expected)
    for out in (got, expected):
        out.square().sum().backward()
    assert_close(whole(spread.grad), x.grad)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("world", [1, 3])
def test_plain_layers(world):
    def body(rank):
        def mine(x, dim):
            return x if dim is None else x.chunk(world, dim)[rank]

        for dim, in_full, frozen in itertools.product([None, 0, -2], [False, True], [False, True]):
            reference = mlp()
            reference[0].weight.requires_grad_(not frozen)
            both = {"sequence_parallel": dim is not None, "sequence_dim": dim or 0}
            first = ColumnParallelLinear.from_linear(reference[0], gather_output=in_full, **both)
            second = RowParallelLinear.from_linear(
                reference[2], input_is_parallel=not in_full, **both
            )
            model = copy.deepcopy(nn.Sequential(first, nn.Tanh(), second))
            x = torch.randn(3, 6, 5, requires_grad=True)
            own = mine(x.detach(), dim).requires_grad_()
            got, expected = model(own), reference(x)
            assert_close(got, mine(expected, dim))
            for out in (got, expected):
                out.square().sum().backward()
            assert_close(own.grad, mine(x.grad, dim))
            pairs = zip(model.parameters(), reference.parameters(), [0, 0, 1, None], strict=True)
            for shard, full, shard_dim in pairs:
                assert_close(shard.grad, mine(full.grad, shard_dim) if full.requires_grad else None)
            if dim is None:
                assert_close(model(x[0, 0]), expected[0, 0])
                with torch.autocast("cpu", torch.bfloat16):
                    got = model(own)
                got.sum().backward()
                assert_close(got, expected.bfloat16(), rtol=0.02, atol=0.02)
        ranks.assert_all_fused()

    ranks.run(world, body)


def test_new_layers_differ_between_ranks_and_bad_sizes_are_named():
    def body(_rank):
        torch.manual_seed(0)
        weights = shmem_ops.all_gather(RowParallelLinear(64, 8).weight.detach()[None])
        assert not weights[0].equal(weights[1])
        assert 0.9 / 8 < weights.abs().max() <= 1 / 8
        with pytest.raises(ValueError, match=r"out_features is 7, but must be divisible.* 2 ranks"):
            ColumnParallelLinear(4, 7)
        return torch.rand(1).item()

    assert len(set(ranks.run(2, body))) == 1


@pytest.mark.parametrize("between", [Replicate(), Shard(0), Shard(1)])
def test_styles_match_torchs(between):
    def body(_rank):
        mesh, reference, models = init_device_mesh("cpu", (2,)), mlp(), []
        for inner, local in itertools.product([Shard(-1), Replicate()], [True, False]):
            first = {"input_layouts": between, "output_layouts": inner, "use_local_output": local}
            second = {"input_layouts": inner, "output_layouts": between, "use_local_output": False}
            model, theirs = (
                sharded(reference, mesh, first, second, s) for s in (shmem_ops.parallel, stock)
            )
            for ours, expected in zip(model.parameters(), theirs.parameters(), strict=True):
                assert ours.placements == expected.placements
                assert_close(ours.to_local(), expected.to_local())
            assert_same_step(copy.deepcopy(model), reference, mesh, (2, 4, 5), between, local=True)
            models.append(model)
        fused = {"allgather_matmul": 8, "matmul_reduce_scatter": 8}
        assert (fused if between.is_shard() else {"matmul_allreduce": 8}).items() <= used().items()
        # The gradient of a replicated DTensor stays partial, so it would change those counts.
        for model in models if between.is_replicate() else ():
            assert_same_step(model, reference, mesh, (2, 4, 5), between)
        assert not used("serial")

    ranks.run(2, body)


def test_an_embedding_and_a_norm():
    def body(_rank):
        mesh = init_device_mesh("cpu", (2,))
        for between, length, padding in [
            (Shard(1), 4, 5),
            (Replicate(), 4, 0),
            (Shard(1), 3, None),
        ]:
            torch.manual_seed(0)
            reference = nn.Sequential(nn.Embedding(8, 5, padding), nn.LayerNorm(5), nn.Linear(5, 2))
            layouts = {"input_layouts": Replicate(), "output_layouts": between}
            plan = {
                "0": shmem_ops.parallel.RowwiseParallel(**layouts, use_local_output=False),
                "1": shmem_ops.parallel.SequenceParallel(),
                "2": stock.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
            }
            model = stock.parallelize_module(copy.deepcopy(reference), mesh, plan)
            # torch 2.10 can multiply an uneven sequence only in a batch of one.
            batch = 1 if length % 2 and IS_OLD_TORCH else 4
            tokens = torch.arange(batch * length).view(batch, length) % 8
            if length % 2:
                warnings.filterwarnings("ignore", "shmem-ops.*sequence does not divide")
            for _ in range(2):
                outs = model(tokens), reference(tokens)
                assert_close(*outs)
                for out in outs:
                    out.square().sum().backward()
            assert model[1].weight.grad.placements == (Replicate(),)
            assert_same_gradients(model, reference, rtol=1e-4, atol=1e-4)
        assert used() == {"reduce_scatter": 2, "all_gather": 2, "all_reduce": 14}
        assert used("serial") == {"reduce_scatter": 2}

    ranks.run(2, body)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("obstacle", ["features", "sequence", "layouts", "float64", "forward"])
def test_what_cannot_be_fused_runs_serially_and_is_right(obstacle):
    def body(_rank):
        mesh, reference = init_device_mesh("cpu", (2,)), mlp(11 if obstacle == "features" else 12)
        given, wanted = (Shard(2), Partial()) if obstacle == "layouts" else (Shard(1), Shard(1))
        if obstacle == "float64":
            torch.set_default_dtype(torch.float64)
            reference.double()
        if obstacle == "forward":
            reference[0].__class__ = reference[2].__class__ = Doubling
        second = {"output_layouts": wanted, "use_local_output": False}
        model = sharded(reference, mesh, {"input_layouts": given}, second)
        shape = (1 if IS_OLD_TORCH else 2, 3, 5) if obstacle == "sequence" else (2, 4, 5)
        with pytest.warns(RuntimeWarning, match=f"shmem-ops is running calls serially.*{obstacle}"):
            assert_same_step(model, reference, mesh, shape, given)
        assert used("serial") == {"allgather_matmul": 1, "matmul_reduce_scatter": 1}

    ranks.run(2, body)


@pytest.mark.parametrize("wrapper", ["fsdp2", "ddp"])
def test_styles_under_data_parallelism(wrapper):
    def body(_rank):
        mesh, reference = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), mlp()
        model = sharded(
            reference, mesh["tp"], {"input_layouts": Shard(1)}, {"output_layouts": Shard(1)}
        )
        if wrapper == "fsdp2":
            fully_shard(model, mesh=mesh["dp"])
        else:
            model = nn.parallel.DistributedDataParallel(model, device_mesh=mesh["dp"])

        def mine(x):
            return x.chunk(2)[mesh["dp"].get_local_rank()].chunk(2, 1)[mesh["tp"].get_local_rank()]

        batches = torch.randn(3, 4, 6, 5)
        optimizers = [torch.optim.SGD(m.parameters(), 0.01) for m in (model, reference)]
        for x in batches:
            got, expected = model(mine(x)), reference(x)
            assert_close(got, mine(expected))
            got.square().sum().backward()
            (expected.square().sum() / 2).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert (used()["allgather_matmul"], used()["matmul_reduce_scatter"]) == (6, 3)
        assert not used("serial")

    ranks.run(4, body)


@pytest.mark.usefixtures("compiler_cache")
@pytest.mark.filterwarnings("ignore:shmem-ops")
def test_layers_compile_into_one_graph():
    def compiled(model):
        torch.compiler.reset()
        return torch.compile(model, backend="aot_eager", fullgraph=True)

    def body(_rank):
        mesh = init_device_mesh("cpu", (2,))
        for between in (Shard(1), Replicate()):
            reference, second = mlp(), {"output_layouts": between, "use_local_output": False}
            model = sharded(reference, mesh, {"input_layouts": between}, second)
            assert_same_step(compiled(model), reference, mesh, (2, 4, 5), between)
        first = ColumnParallelLinear.from_linear(reference[0], gather_output=True)
        second = RowParallelLinear.from_linear(reference[2], input_is_parallel=False)
        x = torch.randn(3, 5, requires_grad=True)
        outs = compiled(nn.Sequential(first, nn.Tanh(), second))(x), reference(x)
        assert_close(*outs)
        assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in outs))
        table, tokens = nn.Embedding(8, 5), torch.arange(8).view(2, 4)
        style = shmem_ops.parallel.RowwiseParallel(input_layouts=Replicate())
        split = stock.parallelize_module(copy.deepcopy(table), mesh, style)
        assert_close(compiled(split)(tokens), table(tokens))
        ranks.assert_all_fused()

        reference = mlp(11)
        with pytest.warns(RuntimeWarning, match="features do not divide"):
            assert_same_step(
                compiled(sharded(reference, mesh)), reference, mesh, (4, 5), Replicate()
            )
        assert used("serial") == {"allgather_matmul": 1, "matmul_allreduce": 1}

    ranks.run(2, body)


def test_importing_the_package_loads_no_drop_in():
    heavy = [
        "torch._dynamo",
        "torch._inductor.lowering",
        "torch.distributed.tensor",
        "transformers",
    ]
    script = f"""
import sys, torch
before = set(sys.modules)
import shmem_ops
assert not (set(sys.modules) - before) & set({heavy})
for name in ["nn", "parallel", "megatron", "transformers", "inductor", "npu_compat"]:
    assert getattr(shmem_ops, name).__all__
assert not {{"megatron", "transformers"}} & set(sys.modules)
assert not hasattr(shmem_ops, "nothing")
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
