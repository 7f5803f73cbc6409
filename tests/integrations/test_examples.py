"""The examples as a user runs them, and the training run against torch's own styles."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moe
import shmem_ops
import train_transformer as example
from support import ranks
from support.commands import python, torchrun

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = ["--hidden", "128", "--length", "16"]


def test_fifty_steps_match_torchs_styles_and_checkpoints_cross(tmp_path):
    def trainer(styles):
        return example.Trainer(example.parse([*SMALL, "--styles", styles]), torch.device("cpu"))

    def body(_rank):
        losses, fused = {}, {}
        for styles in ("torch", "shmem"):
            first = trainer(styles)
            losses[styles] = [first.train_step() for _ in range(50)]
            fused[styles] = {name: counts["fused"] for name, counts in shmem_ops.stats().items()}
            first.save(tmp_path / styles)
            losses[styles] += [first.train_step() for _ in range(2)]
        assert losses["shmem"] == pytest.approx(losses["torch"], rel=1e-4)
        assert losses["shmem"][-1] < 0.6 * losses["shmem"][0]
        # Five column layers and four row layers, each with one operator forward and one backward.
        assert fused["shmem"]["allgather_matmul"] == fused["shmem"]["matmul_reduce_scatter"] == 450
        assert not any(fused["torch"].values())

        for saver, loader in [("torch", "shmem"), ("shmem", "torch")]:
            second = trainer(loader)
            second.load(tmp_path / saver)
            resumed = [second.train_step() for _ in range(2)]
            assert resumed == pytest.approx(losses[saver][50:], rel=1e-5)
        ranks.assert_all_fused()

    ranks.run(2, body, deadline_s=300)


def test_the_training_script():
    done = torchrun(2, "examples/train_transformer.py", *SMALL, "--steps", 3)
    assert "3/3" in done.stderr
    assert "matmul_reduce_scatter: 27 fused, 0 serial" in done.stdout


def test_the_moe_example_compiles_into_one_graph():
    def body(rank):
        torch.manual_seed(0)
        layer = moe.MoE(torch.randn(8, 8), torch.randn(4, 8, 12), torch.randn(4, 6, 8))
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        for seed in range(2):
            torch.manual_seed(2 * seed + rank)
            x = torch.randn(5 + 7 * rank, 8, requires_grad=True)
            outs = compiled(x), layer(x)
            grads = (torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()]) for out in outs)
            torch.testing.assert_close(*zip(outs, grads, strict=True))
        ranks.assert_all_fused()

    ranks.run(2, body, deadline_s=300)


def test_the_pretrained_model_generates_the_single_process_tokens():
    prompt, count = "Why is the sky blue?", 24

    def alone(_rank):
        tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        model = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
        tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)
        return tokenizer.decode(tokens[0, -count:])

    (expected,) = ranks.run(1, alone, init=False, deadline_s=600)
    done = torchrun(3, "examples/generate.py", prompt, "--tokens", count)
    assert done.stdout.startswith(expected + "\n")
    # Two in each of the 30 blocks, for each token.
    assert f"matmul_allreduce: {60 * count} fused, 0 serial" in done.stdout


def test_the_benchmark_runs():
    options = [
        "--hidden",
        128,
        "--layers",
        1,
        "--rounds",
        1,
        "--only",
        "decode",
        "--measure",
        "time",
    ]
    assert re.search(r"speed-up [\d.]+, 0 serial", python("benches/drop_in.py", *options).stdout)
