"""The matmuls that one rank makes in a tensor-parallel block of some well-known models."""

from typing import NamedTuple

from shmem_ops._ops import OPERATORS

# M, K and N.
Shape = tuple[int, int, int]

# The operators that a model has shapes for.
DENSE = [name for name, operator in OPERATORS.items() if operator.is_dense]


class Model(NamedTuple):
    hidden: int
    # The outputs of the layers that read the hidden state: Q, K and V, then the MLP's gate and up.
    qkv: int
    up: int
    # The input of the MLP's last layer.
    inner: int

    def shapes(self, operator: str, tokens: list[int], ranks: int) -> list[Shape]:
        """Attention's and the MLP's. The all-gather feeds the layers that are split by columns."""
        if operator == "allgather_matmul":
            layers = [(self.hidden, -(-n // ranks)) for n in (self.qkv, self.up)]
        else:
            layers = [(-(-k // ranks), self.hidden) for k in (self.hidden, self.inner)]
        return [(m, k, n) for m in tokens for k, n in layers]


MODELS = {
    "gpt2-xl": Model(1600, 4800, 6400, 6400),
    "llama2-7b": Model(4096, 12288, 2 * 11008, 11008),
    "llama3-8b": Model(4096, 6144, 2 * 14336, 14336),
    "llama3-70b": Model(8192, 10240, 2 * 28672, 28672),
    "qwen2.5-7b": Model(3584, 4608, 2 * 18944, 18944),
    "qwen2.5-72b": Model(8192, 10240, 2 * 29568, 29568),
}
