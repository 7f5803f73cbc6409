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

    def __init__(self, router: Tensor, up: Tensor, down: Tensor) -> None:
        super().__init__()
        self.router = nn.Parameter(router)
        self.up, self.down = nn.Parameter(up), nn.Parameter(down)

    def forward(self, x: Tensor) -> Tensor:
        gates, experts = (x @ self.router).softmax(-1).topk(TOP_K)
        # Experts are numbered rank by rank, so sorting by expert puts the rows in sending order.
        order = experts.flatten().argsort(stable=True)
        tokens = order // TOP_K
        # Unlike `bincount`, this has a length that `torch.compile` knows.
        counts = nn.functional.one_hot(experts.flatten(), self.router.shape[1]).sum(0)
        sent, received = counts.tolist(), shmem_ops.all_to_all(counts).tolist()

        hidden, _ = shmem_ops.alltoallv_grouped_matmul(x[tokens], self.up, sent, received)
        hidden = nn.functional.silu(hidden)
        y = shmem_ops.grouped_matmul_alltoallv(hidden, self.down, received, sent)
        return torch.zeros_like(x).index_add(0, tokens, y * gates.flatten()[order, None])


def on_one_rank(x: Tensor, router: Tensor, up: Tensor, down: Tensor) -> Tensor:
    gates, experts = (x @ router).softmax(-1).topk(TOP_K)
    hidden = nn.functional.silu(torch.einsum("tw,tkwh->tkh", x, up[experts]))
    return torch.einsum("tkh,tkhw,tk->tw", hidden, down[experts], gates)


def main() -> None:
    dist.init_process_group("gloo")
    rank, experts = dist.get_rank(), dist.get_world_size() * EXPERTS_PER_RANK
    torch.manual_seed(0)
    router = torch.randn(WIDTH, experts)
    up = torch.randn(experts, WIDTH, HIDDEN) / WIDTH**0.5
    down = torch.randn(experts, HIDDEN, WIDTH) / HIDDEN**0.5
    layer = MoE(router, *(weights.split(EXPERTS_PER_RANK)[rank] for weights in (up, down)))

    # Ranks need not have the same number of tokens.
    torch.manual_seed(rank + 1)
    x = torch.randn(24 + 7 * rank, WIDTH, requires_grad=True)
    got, expected = layer(x), on_one_rank(x, router, up, down)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    slopes = (torch.autograd.grad(y.square().sum(), x) for y in (got, expected))
    torch.testing.assert_close(*slopes, rtol=1e-3, atol=1e-3)
    print(f"rank {rank}: {len(x)} tokens through {experts} experts match the layer on one rank")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
