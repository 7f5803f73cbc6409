"""Megatron-core's own layers, before and after `shmem_ops.megatron.patch()`."""

import contextlib
import functools
import itertools
import sys
import types
import warnings

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode
from torch.testing import assert_close

import megatron_gpt
import shmem_ops
from support import ranks

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # It lists each CUDA extension that it lacks.
    from megatron.core import parallel_state
    from megatron.core.model_parallel_config import ModelParallelConfig
    from megatron.core.tensor_parallel import layers


def start(world):
    # The stock layers allocate on the current CUDA device.
    torch.cuda.current_device = lambda: "cpu"
    warnings.filterwarnings("ignore", ".*(CUDA|sequence_parallel)")
    parallel_state.initialize_model_parallel(world)


def pair(*, in_full=False, skip_bias_add=False, is_expert=False, buffers=None, **settings):
    torch.manual_seed(0)
    world = torch.distributed.get_world_size()
    config = ModelParallelConfig(world, use_cpu_initialization=True, **settings)
    both = {"config": config, "init_method": torch.nn.init.normal_, "bias": True}
    both |= {"skip_bias_add": skip_bias_add, "is_expert": is_expert}
    first = layers.ColumnParallelLinear(6, 8, gather_output=in_full, **both, **buffers or {})
    second = layers.RowParallelLinear(8, 6, input_is_parallel=not in_full, **both)
    for layer in (first, second):
        torch.nn.init.normal_(layer.bias)
    return first, second


def step(first, second, seed=0):
    """The output, and every gradient."""
    torch.manual_seed(seed * 8 + torch.distributed.get_rank() * first.sequence_parallel)
    x = torch.randn(4, 3, 6).to(first.weight.dtype).requires_grad_()
    hidden, first_bias = first(x)
    out, second_bias = second(torch.tanh(hidden + (0 if first_bias is None else first_bias)))
    (out + (0 if second_bias is None else second_bias)).square().sum().backward()
    return [out, x.grad, *(p.grad for layer in (first, second) for p in layer.parameters())]


@pytest.mark.parametrize(("world", "sequence_parallel"), [(1, False), (2, False), (2, True)])
def test_patched_layers_match_the_stock_ones(world, sequence_parallel):
    def every_step():
        options = [{}, {"skip_bias_add": True}, {"skip_bias_add": True, "is_expert": True}]
        options += [] if sequence_parallel else [{"in_full": True}]
        for option, frozen in itertools.product(options, [False, True]):
            first, second = pair(sequence_parallel=sequence_parallel, **option)
            for layer in (first, second):
                layer.requires_grad_(not frozen)
            yield step(first, second)

    def body(_rank):
        start(world)
        expected = list(every_step())
        assert ranks.calls("fused") == 0
        for _ in range(2):
            shmem_ops.megatron.patch()
        assert_close(list(every_step()), expected, rtol=1e-5, atol=1e-4)
        assert ranks.calls("serial") == 0
        return {name: counts["fused"] for name, counts in shmem_ops.stats().items()}

    for fused in ranks.run(world, body):
        assert fused["allgather_matmul"] == fused["matmul_reduce_scatter"] == 8 * sequence_parallel
        assert fused["matmul_allreduce"] == (12 if world > 1 and not sequence_parallel else 0)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_main_grad_accumulates(sequence_parallel):
    def fusing(**settings):
        made = pair(
            sequence_parallel=sequence_parallel, gradient_accumulation_fusion=True, **settings
        )
        for layer in made:
            layer.weight.main_grad = torch.zeros(layer.weight.shape)
        return made

    def body(_rank):
        start(2)
        stock = pair(sequence_parallel=sequence_parallel)
        for seed in range(3):
            step(*stock, seed)
        shmem_ops.megatron.patch()
        first, second = fusing()
        second.weight.grad_added_to_main_grad, second.weight.zero_out_wgrad = False, True
        for seed in range(3):
            step(first, second, seed)
        for ours, theirs in zip((first, second), stock, strict=True):
            assert_close(ours.weight.main_grad, theirs.weight.grad, rtol=1e-5, atol=1e-3)
        assert first.weight.grad is None
        assert second.weight.grad_added_to_main_grad and not second.weight.grad.any()

        # A bf16 layer's gradient reaches an fp32 `main_grad` without being rounded on the way.
        first, second = fusing(params_dtype=torch.bfloat16)
        step(first, second)
        assert not first.weight.main_grad.equal(first.weight.main_grad.bfloat16().float())
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_a_deferred_weight_gradient_is_left_to_megatron():
    def body(_rank):
        start(2)
        shmem_ops.megatron.patch()
        buffers = {"embedding_activation_buffer": [], "grad_output_buffer": []}
        settings = {"pipeline_model_parallel_size": 2, "pipeline_dtype": torch.float32}
        settings |= {"defer_embedding_wgrad_compute": True, "wgrad_deferral_limit": 1}
        first, _ = pair(buffers=buffers, gradient_accumulation_fusion=True, **settings)
        first.weight.main_grad = torch.zeros(4, 6)
        for expected in (0, 2):
            first(torch.ones(2, 1, 6))[0].sum().backward()
            assert first.weight.main_grad.eq(expected).all()
            assert [x.shape for x in buffers["grad_output_buffer"]] == [(2, 1, 4)]

    ranks.run(2, body)


@pytest.mark.parametrize("value", [1, 3])
def test_an_option_that_we_do_not_know_must_be_at_its_default(value):
    def body(_rank):
        start(2)
        name = "reduce_from_tensor_model_parallel_region"
        stock = getattr(layers, name)

        def with_gain(input_, group=None, gain=1, ordered=False):
            return gain * stock(input_, **{"group": group} if group else {})

        setattr(layers, name, with_gain)
        expected = step(*pair())[0] - pair()[1].bias
        shmem_ops.megatron.patch()
        # As a later release's `forward` would call it.
        setattr(layers, name, functools.partial(getattr(layers, name), gain=value))
        warnings.filterwarnings("ignore", "shmem-ops.*sets gain")
        assert_close(step(*pair())[0] - pair()[1].bias, value * expected, rtol=1e-5, atol=1e-4)
        assert ranks.used("serial") == ({} if value == 1 else {"matmul_allreduce": 1})

    ranks.run(2, body)


def test_layers_that_cannot_be_fused_take_megatrons_path():
    def doubled():
        first, second = pair(params_dtype=torch.float64, gradient_accumulation_fusion=False)
        yield step(first, second)
        first, second = pair()
        if isinstance(inner := second._forward_impl, types.MethodType):
            second._forward_impl = lambda **arguments: 2 * inner(**arguments)
            yield step(first, second)

    def body(_rank):
        start(2)
        expected = list(doubled())
        shmem_ops.megatron.patch()
        warnings.filterwarnings("ignore", "shmem-ops.*_forward_impl of its own")
        with pytest.warns(RuntimeWarning, match="float64"):
            assert_close(list(doubled()), expected, rtol=1e-5, atol=1e-4)
        assert ranks.used("serial") == {"matmul_allreduce": 1 + len(expected)}

    ranks.run(2, body)


def test_the_gpt_example_trains_as_without_the_patch():
    def losses():
        model = megatron_gpt.build()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        return [megatron_gpt.train_step(model, optimizer, step) for step in range(4)]

    def body(_rank):
        start(2)
        megatron_gpt.allow_cpus()
        expected = losses()
        shmem_ops.megatron.patch()
        assert losses() == pytest.approx(expected, rel=1e-4)
        assert expected[-1] < 0.9 * expected[0]
        # Five column layers and four row layers, each with one operator forward and one backward.
        assert ranks.used()["allgather_matmul"] == ranks.used()["matmul_reduce_scatter"] == 36
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_a_megatron_that_has_moved_is_named(monkeypatch):
    monkeypatch.setattr(layers.RowParallelLinear, "forward", lambda self, input_, more: None)
    with pytest.raises(
        RuntimeError, match=r"supports megatron-core 0\.12 .*forward does not use _forward"
    ):
        shmem_ops.megatron.patch()
    assert not hasattr(layers, "_shmem_ops")
    monkeypatch.setitem(sys.modules, layers.__name__, None)
    with pytest.raises(ImportError, match=r"supports megatron-core 0\.12"):
        shmem_ops.megatron.patch()


def test_a_function_mode_on_one_rank_takes_every_rank_down_megatrons_path():
    options = [{}, {"sequence_parallel": True}, {"in_full": True}]

    def body(rank):
        start(2)
        expected = [step(*pair(**option)) for option in options]
        shmem_ops.megatron.patch()
        warnings.simplefilter("ignore")
        with BaseTorchFunctionMode() if rank == 0 else contextlib.nullcontext():
            assert_close([step(*pair(**option)) for option in options], expected)
        assert ranks.calls("serial") == 6

    ranks.run(2, body, timeout_s=20)
