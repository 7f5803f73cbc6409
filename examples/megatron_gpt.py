"""Trains a small Megatron-core `GPTModel` on CPUs, with tensor and sequence parallelism.

    torchrun --nproc-per-node 2 examples/megatron_gpt.py [--stock]

Only the call of `shmem_ops.megatron.patch` is for us. `allow_cpus` is needed without it too.
"""

import argparse
import contextlib
import warnings

import torch
import torch.distributed as dist
from torch import nn

import common
import shmem_ops
from train_transformer import BYTE_VALUES, batch

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # It lists each CUDA extension that it lacks.
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig, torch_norm

ROWS, LENGTH = 4, 32


def allow_cpus() -> None:
    """Megatron allocates on CUDA, and its plain torch norm refuses sequence parallelism."""
    warnings.filterwarnings("ignore", ".*CUDA")
    torch.cuda.current_device = lambda: "cpu"
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    torch_norm.WrappedTorchNorm.__new__ = lambda _, config, hidden_size, eps, **__: nn.LayerNorm(
        hidden_size, eps
    )


def build() -> GPTModel:
    ranks = dist.get_world_size()
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64 * ranks,
        num_attention_heads=2 * ranks,
        tensor_model_parallel_size=ranks,
        sequence_parallel=ranks > 1,
        use_cpu_initialization=True,
        hidden_dropout=0,
        attention_dropout=0,
    )
    vocabulary = -(-BYTE_VALUES // ranks) * ranks
    return GPTModel(config, get_gpt_layer_local_spec(), vocabulary, LENGTH * ranks)


def train_step(model: GPTModel, optimizer: torch.optim.Optimizer, step: int) -> float:
    length = model.max_sequence_length
    tokens = batch(step, ROWS, length, torch.device("cpu"))
    positions, future = torch.arange(length).expand(ROWS, -1), torch.ones(length, length).triu(1)
    loss = model(tokens[:, :-1], positions, future.bool()[None, None], labels=tokens[:, 1:]).mean()
    loss.backward()
    # Each rank applied these to its own part of the sequence.
    for name, parameter in model.named_parameters():
        if "norm" in name or getattr(parameter, "sequence_parallel", False):
            dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stock", action="store_true", help="leave Megatron's layers as they are")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be positive")
    allow_cpus()
    if not options.stock:
        shmem_ops.megatron.patch()
    with common.joined("cpu"):
        parallel_state.initialize_model_parallel(dist.get_world_size())
        model = build()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        progress = common.Progress(options.steps, "step")
        for step in range(options.steps):
            loss = train_step(model, optimizer, step)
            progress.advance(f"loss {loss:.4f}")
        progress.close()
        common.report(f"loss {loss:.4f} after step {options.steps}")


if __name__ == "__main__":
    main()
