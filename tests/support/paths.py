"""Runs a body on each executor in turn."""

import pytest
import torch

from support import on_twin, ranks

on_every_executor = pytest.mark.parametrize("executor", ["cpu", "hosts", "twin", "serial"])


def on_executor(executor, world, body, **settings):
    """Runs `body` with the same seed on every rank, and checks which path its calls took."""
    env = {"WORKSPACE_MB": 1}
    if executor == "hosts":
        ranks.on_ranks(world, body, env=lambda rank: env | {"HOST": rank % 2}, **settings)
    elif executor == "twin":

        def seeded(rank):
            torch.manual_seed(0)
            with ranks.expect_path("fused"):
                body(rank)

        on_twin.run(world, seeded, env=env, **settings)
    else:
        ranks.on_ranks(world, body, "serial" if executor == "serial" else "fused", env, **settings)
