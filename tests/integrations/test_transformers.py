"""Hugging Face models after `shmem_ops.transformers.patch()`, against one process."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig, tensor_parallel

import shmem_ops
from support import ranks


def load_split(name):
    rank, world = dist.get_rank(), dist.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    for _ in range(2):
        shmem_ops.transformers.patch()
    return AutoModelForCausalLM.from_pretrained(
        name, distributed_config=DistributedConfig(tp_size=world)
    )


@pytest.mark.parametrize("vocabulary", [32, 33])
def test_training_gives_the_single_process_gradients(tmp_path, vocabulary):
    def body(rank):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
        config = LlamaConfig(vocab_size=vocabulary, num_hidden_layers=1, mlp_bias=True, **sizes)
        reference, tokens = LlamaForCausalLM(config), torch.randint(32, (2, 5))
        reference.save_pretrained(tmp_path)
        dist.barrier()
        model = load_split(tmp_path)
        warnings.filterwarnings("ignore", "shmem-ops.*features do not divide")
        losses = [m(tokens, labels=tokens).loss for m in (model, reference)]
        assert_close(*losses)
        for loss in losses:
            loss.backward()
        for got, expected in zip(model.parameters(), reference.parameters(), strict=True):
            assert_close(
                got.grad.full_tensor() if isinstance(got, DTensor) else got.grad, expected.grad
            )
        # Two row layers forward, and five column layers and the head backward.
        assert shmem_ops.stats()["matmul_allreduce"]["fused"] == 8 - vocabulary % 2
        assert ranks.calls("serial") == vocabulary % 2

    ranks.run(2, body)


def test_a_transformers_that_has_moved_is_named(monkeypatch):
    monkeypatch.delattr(tensor_parallel, "RowwiseParallel")
    with pytest.raises(RuntimeError, match=r"supports transformers 5\.16.*RowwiseParallel is gone"):
        shmem_ops.transformers.patch()
