"""Runs a test's body on ranks whose calls go through the Ascend kernel, on the twin."""

import os

import torch

import shmem_ops
from support import ranks
from support.cases import Case


def run(world, body, *, blocks=3, seed=0, soc="Ascend910B4", env=None, **settings):
    """As `ranks.run`, on devices with that name and that many blocks."""

    def on_device(rank):
        os.environ.update(TWIN_BLOCKS=str(blocks), TWIN_SEED=str(seed * 64 + rank), TWIN_SOC=soc)
        return body(rank)

    def variables(rank):
        return {"BACKEND": "twin", **((env(rank) if callable(env) else env) or {})}

    return ranks.run(world, on_device, env=variables, **settings)


def run_fused(world, body, env=lambda _rank: {}, **settings):
    """The same in the smallest workspace, with one seed on all ranks. Every call must run fused."""

    def seeded(rank):
        torch.manual_seed(0)
        body(rank)
        ranks.assert_all_fused()

    run(world, seeded, env=lambda rank: {"WORKSPACE_MB": 1, **env(rank)}, **settings)


def check_all(world, cases, **settings):
    """Checks the cases one after another, on one group, and that each ran fused."""
    cases = list(cases)

    def body(_rank):
        for case in cases:
            case.check()
        assert (ranks.calls("fused"), ranks.calls("serial")) == (len(cases), 0)

    run(world, body, **settings)


BF16 = {"dtype": torch.bfloat16}
GOOD = Case("matmul_allreduce", (6, 8), 4, **BF16)


def call(operator, rows=6):
    return getattr(shmem_ops, operator)(torch.ones(rows, 8, **BF16), torch.ones(8, 4, **BF16))


def check_serial(world, reason, prepare=lambda rank: None, **settings):
    def body(rank):
        prepare(rank)
        with ranks.expect_path("serial", reason):
            GOOD.check()
            GOOD.check()

    run(world, body, **settings)
