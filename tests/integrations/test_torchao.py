"""torchao's weight-only layers run fused, and give what torchao's own products do."""

import copy
import gc
import itertools
import weakref

import pytest
import torch
import torch.distributed.tensor.parallel as stock
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import shmem_ops.parallel
from shmem_ops._layers import quantised
from support import ranks
from support.pretrained import load_split, save_llama

ao = pytest.importorskip("torchao.quantization")
int4 = pytest.importorskip("torchao.prototype.quantization.int4")
from transformers import TorchAoConfig  # noqa: E402

QUIET = {"set_inductor_config": False}
ASYMMETRIC = {"mapping_type": ao.MappingType.ASYMMETRIC}
CONFIGS = {
    "int8": ao.Int8WeightOnlyConfig(**QUIET),
    "int8 groups": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32), **QUIET),
    "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    "int4 with zeros": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), **ASYMMETRIC),
    "int6 with zeros": ao.IntxWeightOnlyConfig(torch.int6, ao.PerAxis(0), **ASYMMETRIC),
}
PACKED = int4.PrototypeInt4WeightOnlyConfig(32, **QUIET)


def split_and_quantised(styles, config, between):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64))
    plan = {
        "0": styles.ColwiseParallel(input_layouts=between),
        "2": styles.RowwiseParallel(output_layouts=between),
    }
    stock.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    ao.quantize_(model, config)
    return model


def step(model, x):
    out = model(x := x.clone().requires_grad_())
    grads = torch.autograd.grad(out.sin().sum(), [x, model[0].bias, model[2].bias])
    return out + 0, grads[0] + 0, *(grad.full_tensor() for grad in grads[1:])


def test_a_split_model_that_is_then_quantised():
    def body(rank):
        for config, between in itertools.product(CONFIGS.values(), [Replicate(), Shard(0)]):
            models = [split_and_quantised(s, config, between) for s in (shmem_ops.parallel, stock)]
            x = torch.randn(6, 64) + rank * between.is_shard()
            assert_close(*(step(model, x) for model in models), rtol=1e-4, atol=1e-4)
        count = len(CONFIGS)
        pairs = ["allgather_matmul", "matmul_reduce_scatter", "matmul_allreduce"]
        assert dict.fromkeys(pairs, count).items() <= ranks.used().items()
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_a_weight_that_changes_is_converted_again_and_its_copy_is_freed_with_it():
    def body(_rank):
        both = [shmem_ops.parallel, stock]
        models = [split_and_quantised(s, CONFIGS["int4"], Replicate()) for s in both]
        x, changes = torch.randn(2, 64), [lambda w: None, lambda w: w.qdata.clamp_(-3, 3)]
        changes += [lambda w: w.scale.mul_(2), lambda w: setattr(w, "scale", w.scale * 3)]
        for change in changes:
            with torch.no_grad():
                for model in models:
                    change(model[2].weight)
                assert_close(*(model(x) + 0 for model in models), rtol=1e-4, atol=1e-4)
        with torch.no_grad():
            other = split_and_quantised(stock, CONFIGS["int4"], Replicate())
            models[0].load_state_dict(other.state_dict())
            assert_close(models[0](x) + 0, other(x) + 0, rtol=1e-4, atol=1e-4)
        ranks.assert_all_fused()
        packed = weakref.ref(quantised.operands(models[0][2].weight).scale)
        del models, model
        gc.collect()
        assert packed() is None

    ranks.run(2, body)


@pytest.mark.parametrize("rows", [16, 64, 176])
def test_torchs_packed_int4_is_read_as_its_kernel_reads_it(rows):
    def body(_rank):
        ao.quantize_(layer := nn.Linear(96, rows, False), PACKED)
        x = torch.eye(96)
        assert quantised.obstacle(x, layer.weight, None) is None
        values, scale = quantised.operands(layer.weight)
        assert values.dtype == torch.uint8
        assert_close(shmem_ops.matmul_allreduce(x, values, b_scale=scale), layer(x))

    ranks.run(1, body)


def test_a_model_that_is_quantised_as_it_loads(tmp_path):
    dynamic = ao.Int8DynamicActivationInt8WeightConfig(**QUIET)
    configs = [CONFIGS["int8"], CONFIGS["int4 with zeros"], PACKED, dynamic]

    @torch.no_grad()
    def logits(config, patches):
        options = {"quantization_config": TorchAoConfig(copy.deepcopy(config))}
        return load_split(tmp_path, patches, **options)(torch.arange(6)[None]).logits

    def body(_rank):
        save_llama(tmp_path, hidden_size=64, intermediate_size=128)
        *weight_only, expected = [logits(config, 0) for config in configs]
        assert_close([logits(config, 1) for config in configs[:-1]], weight_only)
        assert (ranks.used()["matmul_allreduce"], ranks.calls("serial")) == (6, 0)
        with pytest.warns(RuntimeWarning, match="quantises its input"):
            assert_close(logits(dynamic, 1), expected)
        assert ranks.calls("serial") == 7

    ranks.run(2, body)
