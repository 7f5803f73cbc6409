"""Hugging Face models after `shmem_ops.transformers.patch()`, against one process."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from transformers.distributed import tensor_parallel

import shmem_ops
from support import ranks
from support.pretrained import load_split, save_llama


@pytest.mark.parametrize("vocabulary", [32, 33])
def test_training_gives_the_single_process_gradients(tmp_path, vocabulary):
    if vocabulary % 2 and "validate_param" in vars(tensor_parallel.ColwiseParallel):
        pytest.skip("this release refuses an uneven vocabulary itself")

    def body(_rank):
        reference, tokens = save_llama(tmp_path, vocabulary), torch.randint(32, (2, 5))
        model = load_split(tmp_path)
        warnings.filterwarnings("ignore", "shmem-ops.*features do not divide")
        losses = [m(tokens, labels=tokens).loss for m in (model, reference)]
        assert_close(*losses)
        for loss in losses:
            loss.backward()
        for got, expected in zip(model.parameters(), reference.parameters(), strict=True):
            assert_close(
                got.grad.full_tensor() if isinstance(got, DTensor) else got.grad, expected.grad
            )
        # Two row layers forward, and five column layers and the head backward.
        assert shmem_ops.stats()["matmul_allreduce"]["fused"] == 8 - vocabulary % 2
        assert ranks.calls("serial") == vocabulary % 2

    ranks.run(2, body)


def test_a_copy_uses_its_own_weights_on_both_paths(tmp_path):
    @torch.no_grad()
    def body(_rank):
        reference, x = save_llama(tmp_path).model.layers[0].mlp, torch.randn(3, 16)
        original = load_split(tmp_path).model.layers[0].mlp
        # torch cannot copy a DTensor that starts in the middle of a mapped file.
        original._apply(torch.clone)
        copied = copy.deepcopy(original)
        for parameter in original.parameters():
            parameter.zero_()
        assert_close(copied(x), reference(x))
        with pytest.warns(RuntimeWarning, match="float64"):
            assert_close(copied.double()(x.double()), reference.double()(x.double()))
        assert (ranks.calls("fused"), ranks.calls("serial")) == (1, 3)

    ranks.run(2, body)


def test_what_only_one_rank_does_to_a_layer_takes_all_down_the_stock_path(tmp_path):
    class Counting(TorchFunctionMode):
        def __torch_function__(self, func, _types, args=(), kwargs=None):
            self.linears += func is torch.nn.functional.linear
            return func(*args, **kwargs or {})

    def body(rank):
        reference, x = save_llama(tmp_path).model.layers[0].mlp, torch.randn(3, 16)
        model, mode = load_split(tmp_path).model.layers[0].mlp, Counting()
        mode.linears = 0
        warnings.filterwarnings("ignore", "shmem-ops")
        with mode if rank else contextlib.nullcontext():
            got = model(x.requires_grad_())
        assert mode.linears == 3 * rank
        assert_close(got, reference(x))
        assert_close(*(torch.autograd.grad(out.sum(), x) for out in (got, reference(x))))
        assert (ranks.calls("fused"), ranks.calls("serial")) == (0, 3)

    ranks.run(2, body, timeout_s=20)


def test_a_transformers_that_has_moved_is_named(monkeypatch):
    monkeypatch.delattr(tensor_parallel, "RowwiseParallel")
    with pytest.raises(RuntimeError, match=r"supports transformers 5\.16.*RowwiseParallel is gone"):
        shmem_ops.transformers.patch()
