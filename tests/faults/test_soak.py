"""Seeded mixes of calls, and a short version of `soak.py`."""

import random
import time

import pytest
import torch.distributed as dist

from support import ranks, soak
from support.cases import Case
from support.reference import DENSE, PLAIN
from support.tensors import FLOATS, contiguous, stepped, transposed


def test_mixed_calls():
    # Enough to take both groups past the wrap-around of their tags, and several renewals.
    soak.mixed_calls(10_000, seed=1, deadline_s=120)


def test_the_back_ends_calls():
    soak.backend_calls(1500, seed=1, deadline_s=120)


@pytest.mark.timely
@pytest.mark.parametrize("seed", range(8))
def test_a_kill_at_a_random_moment(seed):
    soak.kill(seed)


def test_making_and_destroying_groups():
    soak.group_cycles(15, seed=1, deadline_s=120)


def draw_case(shared, world):
    operator = shared.choice(DENSE + PLAIN)
    m, k, n = (shared.choice([0, 1, 2, 7, 33, 64, 130]) for _ in range(3))
    shape, dim = [m, shared.randint(1, 3), k], shared.randrange(2)
    options = {}
    if "gather" in operator:
        options["gather_dim"] = dim
    else:
        options["reduce_op"] = shared.choice(["sum", "avg"])
    if "scatter" in operator:
        options["scatter_dim"] = dim
        shape[dim] *= world
    fields = {"dtype": shared.choice(FLOATS), "a_layout": shared.choice([contiguous, stepped])}
    if operator in DENSE:
        options["comm_turn"] = shared.choice([0, 1, 3, 8])
        fields |= {"n": n, "bias": shared.random() < 0.5}
        fields["b_layout"] = shared.choice([contiguous, transposed])
    return Case(operator, tuple(shape), options=options, **fields)


@pytest.mark.parametrize("seed", range(3))
def test_any_calls_on_overlapping_groups_with_random_delays(seed):
    def body(rank):
        shared, own = random.Random(seed), random.Random(f"{seed} {rank}")
        lists = [sorted(shared.sample(range(4), size)) for size in (1, 2, 2, 3, 4)]
        groups = [(members, dist.new_group(members)) for members in lists]
        for step in range(150):
            members, group = shared.choice(groups)
            case = draw_case(shared, len(members))
            if rank in members:
                time.sleep(own.choice([0, 0, 0, 0.0005, 0.005]))
                case.check(group, step)
        ranks.assert_all_fused()

    ranks.run(4, body, env=soak.ENV, threads=1 + seed % 2)
