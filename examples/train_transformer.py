"""Trains a small Llama-style model on sums, with tensor and sequence parallelism.

    torchrun --nproc-per-node 2 examples/train_transformer.py [--styles torch]

`parallelize` is the only place that knows whose styles are in use.
"""

import argparse
import os
import random

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.tensor.parallel as tp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard

import common
import shmem_ops

BYTE_VALUES = 256
HEAD_SIZE = 64
# The MLP's width for each head.
BAND_SIZE = 176
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


class Block(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        inner = hidden // HEAD_SIZE * BAND_SIZE
        self.attention_norm, self.mlp_norm = nn.RMSNorm(hidden), nn.RMSNorm(hidden)
        # A head's query, key and value are side by side, as are a band's gate and value. So any
        # slice of the outputs is whole, and one gather serves each half of the block.
        self.qkv = nn.Linear(hidden, 3 * hidden, bias=False)
        self.mix = nn.Linear(hidden, hidden, bias=False)
        self.up = nn.Linear(hidden, 2 * inner, bias=False)
        self.down = nn.Linear(inner, hidden, bias=False)

    def forward(self, x: Tensor, past: list[Tensor] | None = None) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, 3 * HEAD_SIZE)).transpose(1, 2)
        q, k, v = heads.chunk(3, -1)
        start = past[0].shape[2] if past else 0
        q, k = rotate(q, start), rotate(k, start)
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        if past is not None:
            past[:] = k, v
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=start == 0)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        gate, value = self.up(self.mlp_norm(x)).unflatten(-1, (-1, 2, BAND_SIZE)).unbind(-2)
        return x + self.down((F.silu(gate) * value).flatten(-2))


class Transformer(nn.Module):
    def __init__(self, hidden: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTE_VALUES, hidden)
        self.blocks = nn.ModuleList(Block(hidden) for _ in range(layers))
        self.norm = nn.RMSNorm(hidden)
        self.head = nn.Linear(hidden, BYTE_VALUES, bias=False)

    def forward(self, tokens: Tensor, pasts: list[list[Tensor]] | None = None) -> Tensor:
        """`pasts` keeps each block's keys and values, for decoding one token at a time."""
        x = self.embedding(tokens)
        for index, block in enumerate(self.blocks):
            x = block(x, pasts and pasts[index])
        return self.head(self.norm(x))


def rotate(x: Tensor, start: int) -> Tensor:
    """Rotary position embedding."""
    rates = 10000 ** torch.linspace(0, -1, HEAD_SIZE // 2, device=x.device)
    angles = torch.arange(start, start + x.shape[2], device=x.device)[:, None] * rates
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    left, right = x.chunk(2, -1)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], -1)


def parallelize(model: Transformer, mesh: DeviceMesh, styles: str, sequence: bool = True) -> None:
    source = shmem_ops.parallel if styles == "shmem" else tp  # The one line.
    between = Shard(1) if sequence else Replicate()
    plan = {
        "embedding": source.RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "blocks.*.qkv": source.ColwiseParallel(input_layouts=between),
        "blocks.*.mix": source.RowwiseParallel(output_layouts=between),
        "blocks.*.up": source.ColwiseParallel(input_layouts=between),
        "blocks.*.down": source.RowwiseParallel(output_layouts=between),
        "head": source.ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    if sequence:
        plan |= {"blocks.*.*_norm": source.SequenceParallel(), "norm": source.SequenceParallel()}
    tp.parallelize_module(model, mesh, plan)


def batch(step: int, rows: int, length: int, device: torch.device) -> Tensor:
    """Text such as "12+30=42 ", as bytes. It is the same on every rank."""
    draw = random.Random(step)
    terms = ((draw.randrange(50), draw.randrange(50)) for _ in range(rows * (length + 1)))
    text = "".join(f"{a}+{b}={a + b} " for a, b in terms).encode()
    return torch.tensor(list(text[: rows * (length + 1)]), device=device).view(rows, -1)


class Trainer:
    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        self.options, self.device, self.step = options, device, 0
        torch.manual_seed(0)
        self.model = Transformer(options.hidden, options.layers).to(device, DTYPES[options.dtype])
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        parallelize(self.model, mesh, options.styles)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), options.rate, fused=True)

    def train_step(self) -> float:
        tokens = batch(self.step, self.options.batch, self.options.length, self.device)
        logits = self.model(tokens[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        return loss.item()

    def save(self, folder: str) -> None:
        dcp.save(self._state(), checkpoint_id=folder)

    def load(self, folder: str) -> None:
        state = self._state()
        dcp.load(state, checkpoint_id=folder)
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        self.step = state["step"]

    def _state(self) -> dict:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--styles", choices=["shmem", "torch"], default="shmem")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--hidden", type=int, default=768, help="the hidden size")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
    parser.add_argument("--length", type=int, default=48, help="tokens in a sequence")
    parser.add_argument("--rate", type=float, default=1e-3, help="the learning rate")
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    parser.add_argument("--device", help="cpu, npu, cuda, ... (the accelerator, if there is one)")
    parser.add_argument("--load", metavar="FOLDER", help="a checkpoint to start from")
    parser.add_argument("--save", metavar="FOLDER", help="where to write a checkpoint at the end")
    options = parser.parse_args(arguments)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    multiples = {"hidden": HEAD_SIZE * ranks, "length": ranks, "steps": 1, "batch": 1, "layers": 1}
    for name, multiple in multiples.items():
        if getattr(options, name) < 1 or getattr(options, name) % multiple:
            parser.error(f"--{name} must be a positive multiple of {multiple} on {ranks} ranks")
    return options


def main(kind: type[Trainer] = Trainer) -> None:
    options = parse()
    with common.joined(options.device) as device:
        trainer = kind(options, device)
        if options.load:
            trainer.load(options.load)
        progress = common.Progress(options.steps, "step")
        for _ in range(options.steps):
            loss = trainer.train_step()
            progress.advance(f"loss {loss:.4f}")
        progress.close()
        if options.save:
            trainer.save(options.save)
        common.report(f"loss {loss:.4f} after step {trainer.step}")


if __name__ == "__main__":
    main()
