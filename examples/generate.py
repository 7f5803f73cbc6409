"""Answers a question with a pretrained model that is split over the ranks.

    torchrun --nproc-per-node 3 examples/generate.py [--styles torch]

It needs `pip install transformers accelerate`. The number of ranks must divide the model's
key-value heads, of which the default model has 3.
"""

import argparse

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, StoppingCriteria
from transformers.distributed import DistributedConfig

import common
import shmem_ops

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


class ShowProgress(StoppingCriteria):
    """Sees each new token, and never stops."""

    def __init__(self, progress: common.Progress) -> None:
        self.progress = progress

    def __call__(self, tokens: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        self.progress.advance()
        return tokens.new_zeros(len(tokens), dtype=torch.bool)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--styles", choices=["shmem", "torch"], default="shmem")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=48, help="the most tokens to add")
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    options = parser.parse_args()

    if options.styles == "shmem":
        shmem_ops.transformers.patch()  # The one line.

    with common.joined():
        model = AutoModelForCausalLM.from_pretrained(
            options.model,
            dtype=DTYPES[options.dtype],
            distributed_config=DistributedConfig(tp_size=dist.get_world_size()),
        )
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        chat = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        ).to(model.device)
        progress = common.Progress(options.tokens, "token")
        tokens = model.generate(
            **inputs,
            max_new_tokens=options.tokens,
            do_sample=False,
            stopping_criteria=[ShowProgress(progress)],
        )
        progress.close()
        answer = tokens[0, inputs["input_ids"].shape[1] :]
        common.report(tokenizer.decode(answer, skip_special_tokens=True))


if __name__ == "__main__":
    main()
