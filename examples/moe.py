"""An expert-parallel mixture-of-experts layer, checked against the same layer on one rank.

torchrun --standalone --nproc-per-node 2 examples/moe.py
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shmem_ops

EXPERTS_PER_RANK, TOP_K, WIDTH, HIDDEN = 4, 2, 64, 128


class MoE(nn.Module):
    """Every rank has the whole router, and its own share of the experts."""

    def __init__(self, router: Tensor, gate_up: Tensor, down: Tensor) -> None:
        super().__init__()
        self.router = nn.Parameter(router)
        self.gate_up, self.down = nn.Parameter(gate_up), nn.Parameter(down)

    def forward(self, x: Tensor) -> Tensor:
        weights, experts = (x @ self.router).softmax(-1).topk(TOP_K)
        return shmem_ops.moe_ffn(x, experts, weights, self.gate_up, self.down)


def on_one_rank(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    weights, experts = (x @ router).softmax(-1).topk(TOP_K)
    gate, up = torch.einsum("tw,tkwh->tkh", x, gate_up[experts]).chunk(2, -1)
    return torch.einsum("tkh,tkhw,tk->tw", nn.functional.silu(gate) * up, down[experts], weights)


def main() -> None:
    dist.init_process_group("gloo")
    rank, experts = dist.get_rank(), dist.get_world_size() * EXPERTS_PER_RANK
    torch.manual_seed(0)
    router = torch.randn(WIDTH, experts)
    gate_up = torch.randn(experts, WIDTH, 2 * HIDDEN) / WIDTH**0.5
    down = torch.randn(experts, HIDDEN, WIDTH) / HIDDEN**0.5
    layer = MoE(router, *(weights.split(EXPERTS_PER_RANK)[rank] for weights in (gate_up, down)))

    # Ranks need not have the same number of tokens.
    torch.manual_seed(rank + 1)
    x = torch.randn(24 + 7 * rank, WIDTH, requires_grad=True)
    got, expected = layer(x), on_one_rank(x, router, gate_up, down)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    slopes = (torch.autograd.grad(y.square().sum(), x) for y in (got, expected))
    torch.testing.assert_close(*slopes, rtol=1e-3, atol=1e-3)
    print(f"rank {rank}: {len(x)} tokens through {experts} experts match the layer on one rank")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
