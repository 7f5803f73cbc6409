"""Particular things that programs do to a model, which the styles must take as torch's do."""

import contextlib
import copy
import functools
import gc
import itertools
import threading
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory
import torch.distributed.tensor.parallel as stock
import torch.nn.functional as F
from torch import nn
from torch.autograd.forward_ad import dual_level, make_dual
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import shmem_ops
import shmem_ops.parallel as ours
from shmem_ops.nn import ColumnParallelLinear, RowParallelLinear
from support import ranks
from support.manipulations import Block, Subject, train, whole
from support.network import Loopback

GATHERED = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))


def split(model, first=None, second=None):
    plan = {"0": ours.ColwiseParallel(**first or {}), "2": ours.RowwiseParallel(**second or {})}
    return ours.parallelize_module(copy.deepcopy(model), mesh(), plan)


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def split_block(prepare=ours.PrepareModuleInput, styles=ours):
    torch.manual_seed(0)
    plan = {
        "gate": styles.ColwiseParallel(),
        "up": styles.ColwiseParallel(),
        "down": styles.RowwiseParallel(output_layouts=Shard(1)),
    }
    block = ours.parallelize_module(Block(), mesh(), plan)
    return ours.parallelize_module(block, mesh(), prepare(**GATHERED))


class Calls(TorchDispatchMode):
    """The collectives that go to the process group."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "_c10d_functional" and func.__name__.startswith(("all", "reduce")):
            self.names.append(func.__name__.partition(".")[0])
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["styles", "DTensors", "layers", "whole layers", "operator"])
def test_a_gradient_penalty_with_replicated_activations(kind):
    def body(rank):
        reference = nn.Sequential(*mlp(), nn.Tanh())
        if kind == "styles":
            model = split(reference)
        elif kind == "DTensors":
            model = split(reference, {"use_local_output": False})
            ours.parallelize_module(
                model, mesh(), ours.PrepareModuleInput(**GATHERED | {"input_layouts": Replicate()})
            )
        else:
            model, is_whole = copy.deepcopy(reference), kind == "whole layers"
            model[0] = ColumnParallelLinear.from_linear(model[0], gather_output=is_whole)
            model[2] = row = RowParallelLinear.from_linear(model[2], input_is_parallel=not is_whole)
            if kind == "operator":
                row.forward = lambda x: shmem_ops.all_reduce(F.linear(x, row.weight)) + row.bias
        x = torch.randn(4, 8, requires_grad=True)
        for one in (model, reference):
            (slope,) = torch.autograd.grad(one(x).square().sum(), x, create_graph=True)
            slope.square().sum().backward()
        for got, expected in zip(model.parameters(), reference.parameters(), strict=True):
            grad = expected.grad
            if got.shape != grad.shape:
                grad = grad.chunk(2, int(got.shape[0] == grad.shape[0]))[rank]
            assert_close(whole(got.grad), grad)
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_an_encoder_layer_keeps_off_its_fast_path():
    def body(_rank):
        torch.manual_seed(0)
        reference = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval()
        plan = {"linear1": ours.ColwiseParallel(), "linear2": ours.RowwiseParallel()}
        model, x = (
            ours.parallelize_module(copy.deepcopy(reference), mesh(), plan),
            torch.randn(2, 4, 8),
        )
        with torch.no_grad():
            assert_close(model(x), reference(x))
        assert ranks.used() == {"matmul_allreduce": 1}

    ranks.run(2, body)


def test_one_process_on_the_fake_back_end():
    def body(_rank):
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
        x, counts = torch.ones(2, 3, 8, requires_grad=True), [1, 2, 0, 3]
        layers = nn.Sequential(
            ColumnParallelLinear(8, 12, sequence_parallel=True), RowParallelLinear(12, 8)
        )
        with ranks.expect_path("serial", "fake"):
            for model, shape in [(split_block(), (2, 3, 8)), (layers, (8, 3, 8))]:
                out = model(x)
                assert out.shape == shape
                out.sum().backward()
            experts = torch.ones(6, 8), torch.ones(1, 8, 5), counts, [2] * 4
            assert shmem_ops.alltoallv_grouped_matmul(*experts)[0].shape == (8, 5)
        dist.destroy_process_group()

    ranks.run(1, body, init=False, deadline_s=60)


def test_selective_checkpointing_with_the_manuals_line_repeats_nothing():
    def policy(_context, op, *_args, **_kwargs):
        saves = op is torch.ops.aten.mm.default or op.namespace == "shmem"
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    def body(rank):
        block, grads = split_block(), []
        x = torch.randn(32, 2, 8).add(rank).requires_grad_()
        contexts = {"context_fn": lambda: create_selective_checkpoint_contexts(policy)}
        for run in (
            lambda f, x: checkpoint(f, x, use_reentrant=False, **contexts),
            lambda f, x: f(x),
        ):
            loss = run(lambda x: block(x).sin(), x).sum()
            grads.append(list(map(whole, torch.autograd.grad(loss, [x, *block.parameters()]))))
        assert_close(*grads)
        assert ranks.used() == {"allgather_matmul": 4, "matmul_reduce_scatter": 4, "all_reduce": 2}

    ranks.run(2, body)


@pytest.mark.parametrize("habit", ["plain", "reuses"])
def test_a_blocks_column_layers_share_one_gather_and_one_reduce_scatter(habit):
    def step(block):
        block.habit, x = habit, torch.ones(2, 2, 8, requires_grad=True)
        with Calls() as calls:
            block(x).sum().backward()
        return calls.names

    def body(_rank):
        assert step(split_block()) == []
        last = "matmul_reduce_scatter" if habit == "plain" else "reduce_scatter"
        expected = {"allgather_matmul": 2, "matmul_reduce_scatter": 1, "all_reduce": 1}
        assert ranks.used() == expected | {last: expected.get(last, 0) + 1}

        names = step(split_block(stock.PrepareModuleInput))
        assert names == ["all_gather_into_tensor", "reduce_scatter_tensor"]
        assert "matmul_allreduce" not in ranks.used()
        ranks.assert_all_fused()

    ranks.run(2, body)


@pytest.mark.parametrize("mode", ["autocast", "inference", "keyword"])
def test_a_shared_gather_in_other_modes(mode):
    def body(rank):
        results = []
        for styles in (stock, ours):
            block = split_block(styles.PrepareModuleInput, styles)
            x = torch.randn(32, 2, 8).add(rank).requires_grad_(mode != "inference")
            if mode == "inference":
                block.habit = "overwrites"
                with torch.inference_mode(styles is ours), torch.no_grad():
                    results.append(whole(block(x)))
                continue
            if mode == "keyword":
                block._forward_pre_hooks.clear()
                layouts = {"x": Shard(1)}, {"x": Replicate()}
                style = styles.PrepareModuleInput(
                    input_kwarg_layouts=layouts[0], desired_input_kwarg_layouts=layouts[1]
                )
                ours.parallelize_module(block, mesh(), style)
            with torch.autocast("cpu", enabled=mode == "autocast"):
                out = block(x=x) if mode == "keyword" else block(x)
            grads = torch.autograd.grad(out.sum(), [x, *block.parameters()])
            results.append(list(map(whole, [out, *grads])))
        assert_close(*results, **{"rtol": 0.05, "atol": 0.3} if mode == "autocast" else {})
        assert ranks.used()["matmul_reduce_scatter"] == (1 if mode == "inference" else 2)
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_a_tangent_is_an_error_with_every_kind_of_layer():
    def body(rank):
        column = mlp()[0]
        whole_column = ColumnParallelLinear.from_linear(column, gather_output=True)
        group, sharded = dist.group.WORLD.group_name, {"sequence_parallel": True}
        symm_mem, weight = torch.ops.symm_mem, torch.ones(8, 8)
        layers = [
            ColumnParallelLinear.from_linear(column, **sharded),
            RowParallelLinear(16, 8),
            RowParallelLinear(16, 8, **sharded),
            RowParallelLinear(8, 8, input_is_parallel=False),
            split(mlp(), {"input_layouts": Shard(0)}),
            lambda x: symm_mem.fused_all_gather_matmul(x, [weight], 0, group)[1][0],
            lambda x: symm_mem.fused_matmul_reduce_scatter(x, weight, "sum", 0, group),
        ]
        x, ours_error = torch.ones(2, 4, 8), "has a tangent, but forward-mode"
        for layer, is_training in itertools.product(layers, [False, True]):
            with torch.set_grad_enabled(is_training), dual_level():
                given = x.clone().requires_grad_(is_training)
                with pytest.raises(RuntimeError, match=ours_error):
                    layer(make_dual(given, x) if rank else given)
        # Some of these meet DTensor first, which raises as it does with torch's styles.
        for layer in [*layers, whole_column, split(mlp()), split_block()]:
            for mode in (torch.no_grad, torch.enable_grad):
                with mode(), pytest.raises(RuntimeError, match=f"{ours_error}|jvp|functorch"):
                    torch.func.jvp(layer, (x,), (x,))
                with mode(), pytest.raises(RuntimeError, match=f"{ours_error}|jvp"), dual_level():
                    layer(make_dual(x, x))
        assert_close(whole_column(x), column(x))

    ranks.run(2, body)


def test_flops_are_this_ranks():
    def body(_rank):
        model, x = split(mlp()), torch.ones(4, 8, requires_grad=True)
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        # Two layers, each with three products.
        assert counter.get_total_flops() == 6 * 2 * 4 * 8 * 6
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_a_layer_that_is_its_own_fsdp_unit_stays_fused():
    def body(_rank):
        grid, reference = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp")), mlp()
        plan = {"0": ours.ColwiseParallel(), "2": ours.RowwiseParallel()}
        model, x = ours.parallelize_module(mlp(), grid["tp"], plan), torch.randn(4, 8)
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=grid["dp"])
        for one in (model, reference):
            one(x).square().sum().backward()
        assert_close(whole(model[0].weight.grad), reference[0].weight.grad)
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_a_model_and_its_activations_are_freed_without_the_collector():
    def body(_rank):
        def after_a_step():
            block, x = split_block(), torch.ones(32, 2, 8, requires_grad=True)
            block.habit = "skips"
            block(x).sum().backward()
            return [weakref.ref(one) for one in (block, block.gate, block.gate.weight, x)]

        # The first call imports modules, whose frames outlast it.
        after_a_step()
        gc.disable()
        assert [reference() for reference in after_a_step()] == [None] * 4

    ranks.run(2, body)


@pytest.mark.parametrize("backend", ["auto", "serial"])
def test_a_hook_on_one_rank_takes_every_rank_down_torchs_path(backend):
    def body(rank):
        warnings.simplefilter("ignore")
        for form in ("replicated", "sequence", "shared"):
            subject, expected = Subject(ours, mesh(), 0, form), None
            for name in ["", "table", "block", "block.gate", "block.down", "head"]:
                hook = None
                if rank == 1:
                    hook = subject.model.get_submodule(name).register_forward_hook(lambda *_: None)
                torch.manual_seed(0)
                subject.seen = []
                train(subject)
                assert_close(subject.seen, expected := expected or subject.seen)
                if hook:
                    hook.remove()
        return ranks.used("serial"), ranks.used()

    first, second = ranks.run(2, body, env={"BACKEND": backend}, timeout_s=20)
    assert first[0] and first[1] == second[1]


def test_between_hosts_the_weights_gradient_is_computed_on_another_thread():
    def body(rank):
        grads = []
        for styles in (stock, ours):
            block = split_block(styles.PrepareModuleInput, styles)
            x = torch.randn(1024, 2, 8).add(rank).requires_grad_()
            loss = block(x).square().mean()
            grads.append(list(map(whole, torch.autograd.grad(loss, [x, *block.parameters()]))))
        assert_close(*grads)
        ranks.assert_all_fused()
        return any("weight gradient" in thread.name for thread in threading.enumerate())

    assert ranks.run(2, body, enter=Loopback(1, 1).enter) == [True, True]
    assert ranks.run(2, body) == [False, False]


def test_a_model_changes_type_while_its_last_loss_is_alive():
    def body(_rank):
        model, x = split(mlp()), torch.ones(4, 8, requires_grad=True)
        (loss := model(x).sum()).backward()
        assert_close(model.bfloat16()(x.bfloat16()).sum().float(), loss, rtol=0.05, atol=0.1)
        ranks.assert_all_fused()

    ranks.run(2, body)


@pytest.mark.parametrize("habit", ["counts FLOPs", "retains a gradient", "removes a hook"])
def test_what_one_rank_does_around_a_shared_gather(habit):
    def gradients(styles, is_odd):
        block, x = split_block(styles.PrepareModuleInput, styles), torch.ones(32, 2, 8)
        with contextlib.ExitStack() as during_forward:
            if is_odd and habit == "counts FLOPs":
                during_forward.enter_context(FlopCounterMode(display=False))
            elif is_odd and habit == "retains a gradient":
                stock_forward = block.forward
                block.forward = lambda x: (x.retain_grad(), stock_forward(x))[1]
            elif is_odd:
                during_forward.enter_context(block.down.register_forward_hook(lambda *_: None))
            run = functools.partial(checkpoint, block, use_reentrant=False)
            loss = (run if habit == "removes a hook" else block)(x.requires_grad_()).sin().sum()
        loss.backward()
        return [whole(own.grad) for own in (x, *block.parameters())]

    def body(rank):
        warnings.simplefilter("ignore")
        # A weight's gradient sums 128 equal terms, whose roundings all go one way.
        assert_close(
            gradients(ours, rank == 0), gradients(stock, False), rtol=128 * 2**-24, atol=1e-5
        )
        assert ranks.calls("fused")

    ranks.run(2, body, timeout_s=20)


def test_flops_behind_a_shared_gather_count_once():
    def body(_rank):
        block, x = split_block(), torch.ones(32, 2, 8, requires_grad=True)
        with pytest.warns(RuntimeWarning), FlopCounterMode(display=False) as counter:
            block(x)
        weights = [layer.weight.to_local() for layer in (block.gate, block.up, block.down)]
        assert counter.get_total_flops() == 2 * 32 * 4 * sum(own.numel() for own in weights)

    ranks.run(2, body)


def test_column_layers_of_two_types_behind_one_gather():
    def body(_rank):
        block, x = split_block(), torch.ones(2, 2, 8)
        block.up.bfloat16()
        block.forward = lambda x: (block.gate(x), block.up(x.bfloat16()).float())
        with pytest.warns(RuntimeWarning, match="differ in type"):
            got = block(x)
        reference = split_block(stock.PrepareModuleInput, stock)
        reference.forward = lambda x: (reference.gate(x), reference.up(x))
        assert_close(got, reference(x), rtol=0.05, atol=0.05)

    ranks.run(2, body)
