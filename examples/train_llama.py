"""Trains a small Llama with the tensor-parallel plan that torchtitan uses.

    torchrun --nproc-per-node 2 examples/train_llama.py [--styles torch]

It has sequence parallelism, a parallel loss, activation checkpointing and gradient clipping. The
options are those of `train_transformer.py`.
"""

import argparse

import torch
import torch.distributed as dist
import torch.distributed.tensor.parallel
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard

import shmem_ops
import train_transformer as base
from train_transformer import BAND_SIZE, BYTE_VALUES, HEAD_SIZE, rotate


class Attention(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(hidden, hidden, False) for _ in range(4))

    def forward(self, x: Tensor, start: int) -> Tensor:
        rows, length, _ = x.shape
        q, k, v = (
            layer(x).view(rows, length, -1, HEAD_SIZE).transpose(1, 2)
            for layer in (self.wq, self.wk, self.wv)
        )
        seen = F.scaled_dot_product_attention(rotate(q, start), rotate(k, start), v, is_causal=True)
        return self.wo(seen.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        inner = hidden // HEAD_SIZE * BAND_SIZE
        self.w1, self.w3 = nn.Linear(hidden, inner, False), nn.Linear(hidden, inner, False)
        self.w2 = nn.Linear(inner, hidden, False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.attention_norm, self.ffn_norm = nn.RMSNorm(hidden), nn.RMSNorm(hidden)
        self.attention, self.feed_forward = Attention(hidden), FeedForward(hidden)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), 0)
        return x + self.feed_forward(self.ffn_norm(x))


class Llama(nn.Module):
    def __init__(self, hidden: int, layers: int) -> None:
        super().__init__()
        self.tok_embeddings = nn.Embedding(BYTE_VALUES, hidden)
        self.layers = nn.Sequential(*(Block(hidden) for _ in range(layers)))
        self.norm, self.output = nn.RMSNorm(hidden), nn.Linear(hidden, BYTE_VALUES, False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.output(self.norm(self.layers(self.tok_embeddings(tokens))))


def parallelize(model: Llama, mesh: DeviceMesh, styles: str) -> None:
    tp = shmem_ops.parallel if styles == "shmem" else torch.distributed.tensor.parallel  # One line.
    ends = {
        "tok_embeddings": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "norm": tp.SequenceParallel(),
        "output": tp.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    tp.parallelize_module(model, mesh, ends)
    for block in model.layers:
        plan = {
            "*_norm": tp.SequenceParallel(),
            "attention": tp.PrepareModuleInput(
                input_layouts=(Shard(1), None), desired_input_layouts=(Replicate(), None)
            ),
            "attention.w[qkv]": tp.ColwiseParallel(),
            "attention.wo": tp.RowwiseParallel(output_layouts=Shard(1)),
            "feed_forward": tp.PrepareModuleInput(
                input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),)
            ),
            "feed_forward.w[13]": tp.ColwiseParallel(),
            "feed_forward.w2": tp.RowwiseParallel(output_layouts=Shard(1)),
        }
        tp.parallelize_module(block, mesh, plan)


class Trainer(base.Trainer):
    def __init__(
        self, options: argparse.Namespace, device: torch.device, recompute: bool = True
    ) -> None:
        self.options, self.device, self.step = options, device, 0
        torch.manual_seed(0)
        self.model = Llama(options.hidden, options.layers).to(device, base.DTYPES[options.dtype])
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        parallelize(self.model, mesh, options.styles)
        for index, block in enumerate(self.model.layers if recompute else []):
            self.model.layers[index] = checkpoint_wrapper(block)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), options.rate, fused=True)

    def train_step(self) -> float:
        tokens = base.batch(self.step, self.options.batch, self.options.length, self.device)
        with torch.distributed.tensor.parallel.loss_parallel():
            logits = self.model(tokens[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
            loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        return loss.item()


if __name__ == "__main__":
    base.main(Trainer)
