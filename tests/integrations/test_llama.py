"""A Llama with torchtitan's plan: the same losses as with torch's styles, and no more bytes."""

import os

import pytest
import torch
from torch.distributed.tensor import Replicate

import train_llama
import train_transformer
from support import network, ranks

# Inductor takes minutes, so it is left to `make test-releases`.
BACKEND = os.environ.get("LLAMA_BACKEND", "aot_eager")
SIZES = "--hidden 128 --layers 1 --batch 4 --length 64 --rate 3e-3"


def trainer(styles, backend=None):
    """torch's own styles fail in the compiled backward pass, so they always run eagerly.

    Against our compiled model, which repeats no collective, they then have no checkpoints.
    """
    options = train_transformer.parse([*SIZES.split(), "--styles", styles])
    is_ours = styles == "shmem"
    made = train_llama.Trainer(options, torch.device("cpu"), recompute=is_ours or not backend)
    for block in made.model.layers if backend and is_ours else []:
        block.compile(backend=backend, fullgraph=True)
    # With partial gradients, torch 2.10's own step strays from that of the unsplit model.
    for name, parameter in made.model.named_parameters():
        if "norm" in name and not is_ours and torch.__version__ < "2.11":
            parameter.register_hook(lambda grad: grad.redistribute(placements=[Replicate()]))
    return made


@pytest.mark.usefixtures("compiler_cache")
@pytest.mark.parametrize("backend", [None, BACKEND])
def test_losses_bytes_and_checkpoints(backend, tmp_path):
    hosts = network.namespaces(1, 1)

    def body(_rank):
        # With its own styles too, torch 2.13 fails to compile a checkpoint around flash attention.
        torch.backends.cuda.enable_flash_sdp(backend is None)
        losses, sent_bytes = {}, {}
        for styles in ("torch", "shmem"):
            first = trainer(styles, backend)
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
        count = 5 if backend else 7
        assert each_step["allgather_matmul"] == each_step["matmul_reduce_scatter"] == count

        for saver, loader in [] if backend else [("shmem", "torch"), ("torch", "shmem")]:
            second = trainer(loader)
            second.load(tmp_path / saver)
            resumed = [second.train_step() for _ in range(2)]
            assert resumed == pytest.approx(losses[saver][2:4], rel=1e-5)
        ranks.assert_all_fused()

    with hosts:
        ranks.run(2, body, enter=hosts.enter, deadline_s=400)
