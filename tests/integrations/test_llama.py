"""A Llama with torchtitan's plan: the same losses as with torch's styles, and no more bytes."""

import os

import pytest
import torch

import train_llama
import train_transformer
from support import network, ranks
from support.releases import IS_OLD_TORCH, fails_on_old_torch

# Inductor takes minutes, so it is left to `make test-releases`.
BACKEND = os.environ.get("LLAMA_BACKEND", "aot_eager")
INEXACT_RESUME = fails_on_old_torch("a checkpoint does not resume exactly with the other styles")
SIZES = "--hidden 128 --layers 1 --batch 4 --length 64 --rate 3e-3"


def trainer(styles, backend=None):
    options = train_transformer.parse([*SIZES.split(), "--styles", styles])
    made = train_llama.Trainer(options, torch.device("cpu"))
    for block in made.model.layers if backend else []:
        block.compile(backend=backend, fullgraph=True)
    return made


@pytest.mark.usefixtures("compiler_cache")
@pytest.mark.parametrize("backend", [pytest.param(None, marks=INEXACT_RESUME), BACKEND])
def test_losses_bytes_and_checkpoints(backend, tmp_path):
    hosts = network.namespaces(1, 1)

    def body(_rank):
        # With its own styles too, torch 2.13 fails to compile a checkpoint around flash attention.
        torch.backends.cuda.enable_flash_sdp(backend is None)
        losses, sent_bytes = {}, {}
        for styles in ("torch", "shmem"):
            # torch's own styles fail in this model's compiled backward pass, so they run eagerly.
            first = trainer(styles, backend if styles == "shmem" else None)
            losses[styles] = [first.train_step() for _ in range(2)]
            first.save(tmp_path / styles)
            before_bytes, before = hosts.sent_bytes(), ranks.used()
            losses[styles] += [first.train_step() for _ in range(4)]
            sent_bytes[styles] = hosts.sent_bytes() - before_bytes
        assert losses["shmem"] == pytest.approx(losses["torch"], rel=1e-4)
        assert losses["shmem"][-1] < 0.8 * losses["shmem"][0]
        assert 0 < sent_bytes["shmem"] <= sent_bytes["torch"]
        # The head has one of each, and each half of the block has two. An eager checkpoint
        # repeats the block's forward pass, and a compiled one saves our results.
        each_step = {
            name: (count - before.get(name, 0)) / 4 for name, count in ranks.used().items()
        }
        count = (3 if IS_OLD_TORCH else 5) if backend else 7
        assert each_step["allgather_matmul"] == each_step["matmul_reduce_scatter"] == count

        for saver, loader in [] if backend else [("shmem", "torch"), ("torch", "shmem")]:
            second = trainer(loader)
            second.load(tmp_path / saver)
            resumed = [second.train_step() for _ in range(2)]
            assert resumed == pytest.approx(losses[saver][2:4], rel=1e-5)
        ranks.assert_all_fused()

    with hosts:
        ranks.run(2, body, enter=hosts.enter, deadline_s=400)
