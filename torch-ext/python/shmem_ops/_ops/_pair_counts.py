"""Checks that every pair of ranks agrees on how much passes between them, before anything does."""

import zlib
from collections.abc import Sequence

import torch

from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import Disagreement

# How many things pass between two ranks, and the numbers that both must agree on.
PairCount = tuple[int, Sequence[int]]


def validate(
    counts: list[list[PairCount]],
    unit: str,
    names: list[str],
    device: torch.device,
    collectives: Collectives,
) -> None:
    """Raises on all ranks unless what each sends (``counts[0]``) is what its peer expects."""
    words = [[(n, zlib.crc32(str(details).encode())) for n, details in side] for side in counts]
    everyone = collectives.gather(torch.tensor(words, device=device))()
    sent, expected = torch.stack(list(everyone)).cpu().unbind(1)
    for source, target in (sent != expected.transpose(0, 1)).any(2).nonzero().tolist():
        n, due = int(sent[source, target, 0]), int(expected[target, source, 0])
        raise Disagreement(
            f"ranks disagree: rank {source} sends {n} {unit} to rank {target} by its {names[0]}, "
            f"but rank {target} expects {due} from it by its {names[1]}"
            + (", whose entries differ" if n == due else "")
        )
