"""Run a tensor-parallel MLP, check it, print the speed-up, and repeat it across two hosts."""

import argparse
import os
import statistics
from types import ModuleType

import torch
import torch.distributed as dist
from torch import Tensor

import shmem_ops
from shmem_ops import _native
from shmem_ops._cli import launch, rivals, timing

_TOKENS_PER_RANK = 128
_HIDDEN = 1024
_INNER_PER_RANK = 2048

add_arguments = launch.add_arguments


def run(options: argparse.Namespace) -> None:
    launch.refuse_twin()
    launch.on_ranks(_demo, options)


@torch.inference_mode()
def _demo(_: argparse.Namespace) -> None:
    ranks = dist.get_world_size()
    torch.manual_seed(dist.get_rank())
    x = torch.randn(_TOKENS_PER_RANK, _HIDDEN).bfloat16()
    up = (torch.randn(_INNER_PER_RANK, _HIDDEN) / _HIDDEN**0.5).bfloat16()
    down = (torch.randn(_HIDDEN, _INNER_PER_RANK) / _INNER_PER_RANK**0.5).bfloat16()

    def mlp(operators: ModuleType, *group: dist.ProcessGroup) -> Tensor:
        inner, _gathered = operators.allgather_matmul(x, up.t(), *group)
        inner = torch.nn.functional.gelu(inner)
        y: Tensor = operators.matmul_reduce_scatter(inner, down.t(), *group)
        return y

    launch.say(
        f"Tensor-parallel MLP on {ranks} ranks: {ranks * _TOKENS_PER_RANK} tokens, "
        f"{_HIDDEN} -> {ranks * _INNER_PER_RANK} -> {_HIDDEN}, bfloat16, "
        f"on the CPU ({_native.engines()[0]})"
    )
    expected = mlp(rivals)

    def check(*group: dist.ProcessGroup) -> None:
        before = shmem_ops.stats()["allgather_matmul"]["fused"]
        difference = rivals.check("the fused MLP", mlp(shmem_ops, *group), expected)
        is_fused = shmem_ops.stats()["allgather_matmul"]["fused"] > before
        path = "fused" if is_fused else "on the process group"
        launch.say(
            f"shmem-ops ran {path}, and matches serial (largest difference {difference:.2g})"
        )

    check()

    times = timing.race({"fused": lambda: mlp(shmem_ops), "serial": lambda: mlp(rivals)}, 15)
    # Rounded as they are printed, so that a reader who divides them gets the speed-up.
    fused_ms, serial_ms = (round(statistics.median(times[x]) * 1e3, 2) for x in ("fused", "serial"))
    launch.say(f"  Gloo + matmul {serial_ms:7.2f} ms")
    launch.say(f"  shmem-ops     {fused_ms:7.2f} ms")
    launch.say(f"  speed-up      {serial_ms / fused_ms:7.2f}x")

    if ranks > 1:
        launch.say("The same MLP with the ranks on two simulated hosts, which talk over UCX")
        # A group reads this when it connects.
        os.environ["SHMEM_OPS_HOST"] = f"host-{2 * dist.get_rank() // ranks}"
        check(dist.new_group())
