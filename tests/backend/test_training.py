"""Training on the back end gives Gloo's losses, and makes no call on Gloo."""

import pytest
import torch

import shmem_ops.parallel  # noqa: F401  # Imported once, and not by each rank.
from support import ranks
from support.training import llama_step

SIZES = "--hidden 128 --layers 1 --batch 2 --length 8 --rate 1e-2"


@pytest.mark.parametrize(("scheme", "world"), [("ddp", 2), ("fsdp", 2), ("fsdp+tp", 4)])
def test_losses(scheme, world):
    def train(backend, styles):
        step = llama_step(backend, scheme, f"{SIZES} --styles {styles}")
        losses = [step(), step()]
        with torch.profiler.profile() as profile:
            losses.append(step())
        names = {event.name.partition(":")[0] for event in profile.events()}
        return losses, names & {"gloo", "shmem"}

    def body(_rank):
        want, used = train("gloo", "torch")
        assert used == {"gloo"} and want[-1] < want[0]
        got, used = train("shmem", "shmem")
        assert used == {"shmem"}
        assert got == pytest.approx(want, rel=1e-4)
        ranks.assert_all_fused()

    ranks.run(world, body, backend="shmem", env={"WORKSPACE_MB": 2}, deadline_s=240)
