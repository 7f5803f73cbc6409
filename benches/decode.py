"""Tokens a second of a Llama that is split by `shmem_ops.transformers.patch()`, at batch 1.

The model has the shapes of Llama 3.2 1B, with made-up weights. It races the same model in
bfloat16 in one process with all the ranks' threads, while the other ranks sleep. A sample is one
token after `--context` others, and the speed-up is the median of the rounds' own ratios.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

import shmem_ops
from shmem_ops._cli import launch, timing

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128_256}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
INT4_GROUP_ROWS = 128
Step = Callable[[], Any]


def save_model(folder: str, layers: int) -> None:
    config = transformers.LlamaConfig(num_hidden_layers=layers, **SIZES, **HEADS)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    # Drawing every weight would take minutes. A prime number of them, repeated, makes rows differ.
    values = (torch.randn(100_003) * 0.02).bfloat16()

    def filled(x: torch.Tensor) -> torch.Tensor:
        repeated = values.repeat(x.numel() // len(values) + 1)[: x.numel()].view(x.shape)
        return repeated + 1 if x.dim() == 1 else repeated

    weights = {name: filled(x) for name, x in model.state_dict().items()}
    model.save_pretrained(folder, state_dict=weights)


def quantisation(weights: str) -> Any:
    if weights == "bf16":
        return None
    from torchao import quantization

    if weights == "int8":
        config = quantization.Int8WeightOnlyConfig()
    else:
        config = quantization.IntxWeightOnlyConfig(
            torch.int4, quantization.PerGroup(INT4_GROUP_ROWS)
        )
    # The head is a fifth of the weights, so it is quantised too.
    return transformers.TorchAoConfig(config, modules_to_not_convert=[])


def decoder(options: argparse.Namespace, **how: Any) -> Step:
    """What makes the logits of the next token, again and again."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.folder, dtype=torch.bfloat16, **how
    )
    tokens = torch.arange(options.context + 1)[None]
    cache = model(tokens[:, :-1], logits_to_keep=1).past_key_values

    def step() -> torch.Tensor:
        logits: torch.Tensor = model(tokens[:, -1:], past_key_values=cache).logits.float()
        cache.crop(-1)
        return logits

    return step


def on_all_cores(step: Step, options: argparse.Namespace) -> Step:
    own_cores = os.sched_getaffinity(0)

    def widened() -> Any:
        os.sched_setaffinity(0, options.cores)
        torch.set_num_threads(options.ranks * options.threads)
        result = step()
        os.sched_setaffinity(0, own_cores)
        torch.set_num_threads(options.threads)
        return result

    return widened


@torch.no_grad()
def race(options: argparse.Namespace) -> None:
    rank, ranks = str(dist.get_rank()), dist.get_world_size()
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(ranks))
    transformers.logging.disable_progress_bar()
    whole = on_all_cores(decoder(options), options) if rank == "0" else lambda: None
    shmem_ops.transformers.patch()
    steps = {
        weights: decoder(
            options,
            distributed_config=DistributedConfig(tp_size=ranks),
            quantization_config=quantisation(weights),
        )
        for weights in options.weights
    }
    expected, logits = whole(), {weights: step() for weights, step in steps.items()}
    times = timing.race({"one process": whole, **steps}, options.rounds)
    if rank != "0":
        return
    print(f"one process, bf16: {1 / statistics.median(times['one process']):.2f} tokens/s")
    for weights in steps:
        ratios = sorted(t / s for t, s in zip(times["one process"], times[weights], strict=True))
        similarity = torch.cosine_similarity(logits[weights], expected, -1).item()
        print(
            f"{ranks} ranks, {weights}: {1 / statistics.median(times[weights]):.2f} tokens/s, "
            f"speed-up {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}), "
            f"logits' cosine similarity {similarity:.3f}"
        )
    print(f"{sum(counts['serial'] for counts in shmem_ops.stats().values())} serial calls")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    launch.add_arguments(parser)
    kinds = ["bf16", "int8", "int4"]
    parser.add_argument("--weights", choices=kinds, nargs="+", default=kinds, help="(all)")
    parser.add_argument("--layers", type=launch.positive, default=16, help="blocks (16)")
    parser.add_argument("--context", type=launch.positive, default=32, help="earlier tokens (32)")
    parser.add_argument("--rounds", type=launch.positive, default=15, help="samples of each (15)")
    options = parser.parse_args()
    options.cores = os.sched_getaffinity(0)
    # Ranks are forks, which would hang in an OpenMP pool that this process had started.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as options.folder:
        save_model(options.folder, options.layers)
        launch.on_ranks(race, options)


if __name__ == "__main__":
    main()
