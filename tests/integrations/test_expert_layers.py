"""Expert-parallel models of transformers and Megatron-core, before and after their patches."""

import os
import types
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn import functional
from torch.testing import assert_close
from transformers.distributed import DistributedConfig

import megatron_gpt
import shmem_ops
from megatron_gpt import GPTModel, TransformerConfig, get_gpt_layer_local_spec, parallel_state
from support import ranks

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_experts_per_tok": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}


def train(model, loss_of, steps=3):
    """Each step's loss, and the last one's gradients."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        optimizer.step()
        losses.append(loss.detach())
    grads = [getattr(own.grad, "_local_tensor", own.grad) for own in model.parameters()]
    return losses, grads


@pytest.mark.skipif(
    not hasattr(DistributedConfig, "ep_implementation"), reason="its experts are not fused"
)
def test_transformers_trains_and_generates_as_without_the_patch(tmp_path):
    configs = {
        "qwen": transformers.Qwen3MoeConfig(num_experts=6, moe_intermediate_size=8, **SIZES),
        "mixtral": transformers.MixtralConfig(num_local_experts=4, intermediate_size=12, **SIZES),
        "tanh": transformers.MixtralConfig(intermediate_size=4, hidden_act="tanh", **SIZES),
    }
    # Found here, so that the ranks need not each import them.
    classes = {
        name: transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(own)] for name, own in configs.items()
    }

    def run(name, tokens):
        split = DistributedConfig(tp_size=2, ep_size=2, tp_plan={})
        model = classes[name].from_pretrained(tmp_path / name, distributed_config=split)
        with torch.no_grad():
            options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
            logits = model.generate(tokens, max_new_tokens=2, min_new_tokens=2, **options).logits
        return logits, train(model.train(), lambda model: model(tokens, labels=tokens).loss)

    def body(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        torch.manual_seed(0)
        tokens = torch.randint(3, 32, (1, 7))
        for name, config in configs.items():
            classes[name](config).save_pretrained(tmp_path / name)
        dist.barrier()
        expected = {name: run(name, tokens) for name in configs}
        shmem_ops.transformers.patch()
        shmem_ops.transformers.patch()
        for name in ("qwen", "mixtral"):
            assert_close(run(name, tokens), expected[name], rtol=1e-4, atol=1e-5)
        # Two layers, for two tokens and three steps.
        assert shmem_ops.stats()["moe_ffn"] == {"fused": 20, "serial": 0}
        with pytest.warns(RuntimeWarning, match="has the activation Tanh") as caught:
            assert_close(run("tanh", tokens), expected["tanh"])
        assert sum("shmem-ops" in str(own.message) for own in caught) == 1
        assert shmem_ops.stats()["moe_ffn"] == {"fused": 20, "serial": 10}

    ranks.run(2, body)


def test_megatron_trains_to_the_stock_losses():
    gated = {
        "gated_linear_unit": True,
        "activation_func": functional.silu,
        "add_bias_linear": False,
    }
    variants = [
        (gated | {"moe_shared_expert_intermediate_size": 8, "moe_aux_loss_coeff": 0.1}, "moe_ffn"),
        (gated | {"moe_expert_capacity_factor": 0.6}, "moe_ffn"),
        (gated | {"recompute_granularity": "selective", "recompute_modules": ["moe"]}, "moe_ffn"),
        (gated | {"hooked_rank": 1}, "moe_dispatch"),
        ({"add_bias_linear": False}, "moe_dispatch"),
        (gated | {"moe_expert_capacity_factor": 1, "moe_pad_expert_input_to_capacity": True}, None),
    ]

    def run(hooked_rank=None, is_grouped=False, **options):
        torch.manual_seed(0)
        config = TransformerConfig(
            **{
                "num_layers": 1,
                "hidden_size": 16,
                "num_attention_heads": 2,
                "init_method_std": 0.2,
            },
            **{"num_moe_experts": 4, "expert_model_parallel_size": 2, "moe_ffn_hidden_size": 12},
            **{"use_cpu_initialization": True, "hidden_dropout": 0, "attention_dropout": 0},
            moe_token_dispatcher_type="alltoall",
            **options,
        )
        grouped = {"moe_grouped_gemm": True, "moe_use_legacy_grouped_gemm": True}
        spec = get_gpt_layer_local_spec(num_experts=4, **grouped if is_grouped else {})
        model = GPTModel(config, spec, 32, 6)
        if is_grouped:
            assert type(model.decoder.layers[0].mlp.experts).__name__ == "GroupedMLP"
            # It asserts this for its CUDA kernel's sake. The weights stay in float32.
            config.bf16 = True
        if dist.get_rank() == hooked_rank:
            model.decoder.layers[0].mlp.experts.register_forward_hook(lambda *_: None)
        torch.manual_seed(dist.get_rank())
        for name, own in model.named_parameters():
            if ".experts." in name:
                torch.nn.init.normal_(own, std=0.2)
        tokens, future = torch.randint(32, (2, 6)), torch.ones(1, 1, 6, 6).triu(1).bool()
        positions = torch.arange(6).expand(2, -1)
        routings = []
        model.decoder.layers[0].mlp.router.register_forward_hook(lambda *_: routings.append(1))
        trained = train(model, lambda model: model(tokens, positions, future, labels=tokens).mean())
        return trained, len(routings)

    def body(_rank):
        megatron_gpt.allow_cpus()
        allow_experts_on_cpus()
        if allow_grouped_experts_on_cpus():
            variants.append((gated | {"is_grouped": True}, "moe_ffn"))
        parallel_state.initialize_model_parallel(expert_model_parallel_size=2)
        expected = [run(**options) for options, _ in variants]
        shmem_ops.megatron.patch()
        for (options, operator), stock in zip(variants, expected, strict=True):
            before = shmem_ops.stats()[operator or "moe_ffn"]
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "shmem-ops.*moe_pad_expert_input_to_capacity")
                assert_close(run(**options), stock, rtol=1e-4, atol=1e-5)
            path = "fused" if operator else "serial"
            assert shmem_ops.stats()[operator or "moe_ffn"][path] >= before[path] + 3
        assert ranks.used("serial") == {"moe_ffn": 3}

    ranks.run(2, body)


def allow_grouped_experts_on_cpus():
    """Gives `GroupedMLP` a grouped matmul in torch, if this release has the class."""
    from megatron.core.transformer.moe import experts

    def gmm(rows, weights, counts, trans_b):
        assert not trans_b
        return torch.cat([*map(torch.matmul, rows.split(counts.tolist()), weights)])

    if not hasattr(experts, "GroupedMLP"):
        return False
    experts.gg.grouped_gemm, experts.gg.ops = True, types.SimpleNamespace(gmm=gmm)
    experts.jit_fuser = lambda function: function
    return True


def allow_experts_on_cpus():
    """Megatron's dispatcher copies its counts to the host on a CUDA stream."""
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

    def to_host(self, _point, counts):
        for name in ("input_splits", "output_splits"):
            if isinstance(own := getattr(self, name, None), torch.Tensor):
                setattr(self, name, own.tolist())
        return counts

    # Its router needs the name even without Transformer Engine.
    moe_utils.te_general_gemm = None
    torch.cuda.Stream = lambda: None
    # Its checkpoints save the device's random state.
    random._get_cuda_rng_state = random._set_cuda_rng_state = lambda *_, **__: None
    MoEAlltoAllTokenDispatcher._maybe_dtoh_and_synchronize = to_host
    torch._dynamo.config.disable = True
