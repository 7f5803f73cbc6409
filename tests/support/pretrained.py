"""A tiny Hugging Face Llama, saved and then loaded split over the ranks."""

import os

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig

import shmem_ops


def load_split(name, patches=2, **options):
    rank, world = dist.get_rank(), dist.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    for _ in range(patches):
        shmem_ops.transformers.patch()
    return AutoModelForCausalLM.from_pretrained(
        name, distributed_config=DistributedConfig(tp_size=world), **options
    )


def save_llama(folder, vocabulary=32, **sizes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2} | sizes
    config = LlamaConfig(vocab_size=vocabulary, num_hidden_layers=1, mlp_bias=True, **sizes)
    (model := LlamaForCausalLM(config)).save_pretrained(folder)
    dist.barrier()
    return model
