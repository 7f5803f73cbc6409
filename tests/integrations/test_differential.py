"""Seeded manipulations give the same values, gradients and errors as with torch's styles."""

import itertools
import os
import random
import warnings

import pytest
import torch
import torch.distributed.tensor.parallel as stock
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import shmem_ops.parallel
from support import ranks
from support.manipulations import CHANGES, USES, Model, Subject, penalty, whole

SEEDS = int(os.environ.get("DIFFERENTIAL_SEEDS", 24))


def outcome(action, subject, seed):
    """What was seen, or the type of the error."""
    torch.manual_seed(seed)
    subject.seen.clear()
    try:
        action(subject)
    except Exception as error:
        subject.model.zero_grad()
        # Its frames would keep the failed step's graph alive during the next.
        return error.with_traceback(None)
    return subject.seen


def test_random_sequences():
    def body(_rank):
        warnings.simplefilter("ignore")
        mesh, errors = init_device_mesh("cpu", (2,)), 0
        for seed in range(SEEDS):
            theirs, ours = (Subject(styles, mesh, seed) for styles in (stock, shmem_ops.parallel))
            draw, story = random.Random(-seed), f"seed {seed}, {ours.form}"
            for step in range(8):
                action = draw.choice(USES if step % 2 else CHANGES)
                story += f", {action.__name__}"
                expected, got = (outcome(action, one, seed * 8 + step) for one in (theirs, ours))
                if isinstance(expected, Exception) or isinstance(got, Exception):
                    assert type(got) is type(expected), f"{story}: {got!r}, not {expected!r}"
                    errors += 1
                else:
                    explain = f"{story}: {{}}".format
                    assert_close(got, expected, rtol=1e-3, atol=1e-4, msg=explain)
        # Most steps must run, and on both paths.
        assert 0 < errors < 2 * SEEDS
        assert ranks.calls("fused") > ranks.calls("serial") > SEEDS

    ranks.run(2, body, deadline_s=120 + 3 * SEEDS)


@pytest.mark.parametrize("path", ["fused", "torch's"])
def test_derivatives_of_any_order_are_those_of_one_process(path):
    def body(rank):
        mesh = init_device_mesh("cpu", (2,))
        warnings.filterwarnings("ignore", "shmem-ops.*a hook watches")
        forms = itertools.product(["replicated", "sequence", "shared"], ["plain", "reuses"], [2, 3])
        for form, habit, order in forms:
            torch.manual_seed(0)
            reference, model = Model(), Subject(shmem_ops.parallel, mesh, 0, form).model
            reference.block.habit = model.block.habit = habit
            for layer in [] if path == "fused" else [model.block.gate, model.block.down]:
                layer.register_forward_hook(lambda *_: None)
            tokens, x = torch.randint(6, (2, 4)), torch.randn(2, 4, 8, requires_grad=True)
            own = x if form == "replicated" else x.chunk(2, 1)[rank]
            own = own.detach().requires_grad_()
            for one, given in [(model, own), (reference, x)]:
                penalty(one, tokens, given, order).backward()
                if order == 2:
                    # As in meta-learning, the parameters' own gradients are differentiated too.
                    loss = penalty(one, tokens, given, 1)
                    slopes = torch.autograd.grad(loss, [*one.parameters()], create_graph=True)
                    wholes = [g.full_tensor() if isinstance(g, DTensor) else g for g in slopes]
                    sum(g.square().sum() for g in wholes).backward()
            for got, expected in zip(model.parameters(), reference.parameters(), strict=True):
                error = (whole(got.grad) - expected.grad).norm() / expected.grad.norm()
                assert error < 1e-4, (form, habit, order)
        assert ranks.calls("fused") > 0
        assert (ranks.calls("serial") == 0) == (path == "fused")

    ranks.run(2, body)
