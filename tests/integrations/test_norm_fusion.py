"""The Inductor pass finds a residual and a norm after an all-reduce."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import shmem_ops.inductor
from support import ranks

pytestmark = pytest.mark.usefixtures("compiler_cache")
NORM = "matmul_allreduce_rms_norm"


def reduced(x, weight, bias=None):
    return collectives.all_reduce(F.linear(x, weight, bias), "sum", dist.group.WORLD)


def test_a_llama_has_two_in_each_block():
    def body(_rank):
        from transformers import LlamaConfig, LlamaModel

        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
        config = LlamaConfig(**sizes, vocab_size=16, num_hidden_layers=1, use_cache=False)
        model, tokens = LlamaModel(config).bfloat16(), torch.randint(16, (2, 5))
        for name, weight in model.named_parameters():
            weight.data.normal_(*(1, 0.2) if "norm" in name else (0, 0.2))
        with torch.no_grad():
            expected = model(tokens).last_hidden_state
            plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
            plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
            plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
            parallelize_module(model.layers[0], init_device_mesh("cpu", (2,)), plan)
            shmem_ops.inductor.enable()
            got = torch.compile(model, fullgraph=True)(tokens).last_hidden_state
        assert_close(got, expected, atol=0.06, rtol=0.03)
        assert ranks.used() == {NORM: 2}

    ranks.run(2, body, deadline_s=600)


def test_training_ranks_that_differ_and_what_only_looks_like_it():
    def program(x, weight, residual, gamma, bias, own_bias):
        def norm(hidden):
            return F.rms_norm(hidden, gamma.shape, gamma, 1e-3)

        total = reduced(x, weight[:, :4].repeat(1, 2))
        return (
            norm(residual + reduced(x, weight)),
            norm(residual + reduced(x, weight, bias)),
            norm(residual + reduced(x, 2 * weight, own_bias)),
            norm(residual[0] + reduced(x, 3 * weight)),
            norm(total + total.relu()),
        )

    def body(rank):
        warnings.simplefilter("ignore")
        torch.manual_seed(rank)
        x, weight, residual, bias = (torch.randn(s) for s in [(2, 3, 8), (6, 8), (2, 3, 6), 6])
        gamma = torch.randn(6, requires_grad=True)
        inputs = x, weight, residual, gamma, bias, bias + 1 if rank else None
        shmem_ops.inductor.enable()
        compiled, expected = torch.compile(program, fullgraph=True), program(*inputs)
        with torch.no_grad():
            assert_close(compiled(*inputs), expected)
        assert (ranks.used()[NORM], ranks.used()["matmul_allreduce"]) == (2, 3)
        # This backward pass keeps the sums from before the residual, so those have to be made.
        assert_close(got := compiled(*inputs), expected)
        assert_close(*(torch.autograd.grad(sum(all).sum(), gamma) for all in (got, expected)))
        assert (ranks.used()[NORM], ranks.used()["matmul_allreduce"]) == (2, 8)

    ranks.run(2, body, deadline_s=600)
