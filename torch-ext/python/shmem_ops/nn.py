"""Tensor-parallel linear layers that hold plain tensors."""

import math
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from shmem_ops._layers import linear
from shmem_ops._runtime.groups import GroupLike

__all__ = ["ColumnParallelLinear", "RowParallelLinear"]

_Layer = TypeVar("_Layer", bound="_ParallelLinear")


class _ParallelLinear(nn.Module):
    # The dimension of the weight that the ranks share out.
    _SHARD_DIM: ClassVar[int]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        group: GroupLike,
        sequence_dim: int | None,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.sequence_dim = sequence_dim
        self._place = linear.Place.of(f"nn.{type(self).__name__}", group)
        shape, ranks = [out_features, in_features], self._place.ranks
        if shape[self._SHARD_DIM] % ranks:
            raise ValueError(
                f"{type(self).__name__}: {['out', 'in'][self._SHARD_DIM]}_features is "
                f"{shape[self._SHARD_DIM]}, but must be divisible by the group's {ranks} ranks"
            )
        shape[self._SHARD_DIM] //= ranks
        self.weight = nn.Parameter(torch.empty(shape, **factory))
        self.bias = nn.Parameter(torch.empty(shape[0], **factory)) if bias else None
        self.reset_parameters()

    @classmethod
    def from_linear(
        cls: type[_Layer], linear: nn.Linear, group: GroupLike = None, **options: Any
    ) -> _Layer:
        """A copy of this rank's shard of ``linear``, which must be the same on every rank."""
        sizes = (linear.in_features, linear.out_features, linear.bias is not None)
        layer = cls(*sizes, group, device="meta", **options)
        for name, whole in (("weight", linear.weight), ("bias", linear.bias)):
            if whole is not None:
                shard = whole.detach()
                if whole.dim() > cls._SHARD_DIM:
                    shard = shard.tensor_split(layer._place.ranks, cls._SHARD_DIM)[
                        layer._place.rank
                    ]
                shard = shard.clone(memory_format=torch.contiguous_format)
                setattr(layer, name, nn.Parameter(shard, whole.requires_grad))
        return layer.train(linear.training)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the weight as `torch.nn.Linear` does, and zeroes the bias.

        Ranks get different shards even from the same seed, and use up the same random numbers.
        """
        if self.weight.is_meta:
            return
        seed = int(torch.randint(2**62, (), device="cpu")) + self._place.rank
        generator = torch.Generator(self.weight.device).manual_seed(seed)
        bound = 1 / math.sqrt(max(1, self.in_features))
        self.weight.uniform_(-bound, bound, generator=generator)
        if self.bias is not None:
            self.bias.zero_()

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, ranks={self._place.ranks}, "
            f"sequence_dim={self.sequence_dim}"
        )


class ColumnParallelLinear(_ParallelLinear):
    """A linear layer of which each rank holds a slice of the output features.

    Args:
        in_features: The whole layer's input size.
        out_features: The whole layer's output size, which must divide by the number of ranks.
        bias: Whether to add a bias, which is sharded like the output.
        group: A process group, its name, a 1-D mesh, or ``None`` for the default group.
        sequence_parallel: Whether the input is sharded on ``sequence_dim``, and not replicated.
        sequence_dim: Any dimension of the input but the last.
        gather_output: Whether to return all output features, and not only this rank's.
    """

    _SHARD_DIM = 0

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        group: GroupLike = None,
        *,
        sequence_parallel: bool = False,
        sequence_dim: int = 0,
        gather_output: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        dim = sequence_dim if sequence_parallel else None
        super().__init__(in_features, out_features, bias, group, dim, device=device, dtype=dtype)
        self.gather_output = gather_output

    def forward(self, input: Tensor) -> Tensor:
        out = linear.column(input, self.weight, self.bias, self._place, self.sequence_dim)
        return linear.gather_features(out, self._place) if self.gather_output else out


class RowParallelLinear(_ParallelLinear):
    """A linear layer of which each rank holds a slice of the input features.

    Args:
        in_features: The whole layer's input size, which must divide by the number of ranks.
        out_features: The whole layer's output size.
        bias: Whether to add a bias. It is replicated, and so is its gradient.
        group: A process group, its name, a 1-D mesh, or ``None`` for the default group.
        sequence_parallel: Whether the output is sharded on ``sequence_dim``, and not replicated.
        sequence_dim: Any dimension of the input but the last.
        input_is_parallel: Whether the input holds only this rank's features, and not all.
    """

    _SHARD_DIM = 1

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        group: GroupLike = None,
        *,
        sequence_parallel: bool = False,
        sequence_dim: int = 0,
        input_is_parallel: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        dim = sequence_dim if sequence_parallel else None
        super().__init__(in_features, out_features, bias, group, dim, device=device, dtype=dtype)
        self.input_is_parallel = input_is_parallel

    def forward(self, input: Tensor) -> Tensor:
        if not self.input_is_parallel:
            input = linear.split_features(input, self._place)
        return linear.row(input, self.weight, self.bias, self._place, self.sequence_dim)
