"""The twin's modelled cycles: how busy the block matmul keeps a cube, and the cost model's view."""

import functools
import itertools
import json
import os

import pytest
import torch

import shmem_ops
from shmem_ops._cli.explain import explain
from support import on_twin, ranks

# A cube multiplies two fractals in a cycle, and a whole tile's Mmad takes 14 more than its 512.
FLOPS_PER_CYCLE = 2 * 16**3 * 512 / 526
# M, K, N, the type and the blocks.
SHAPES = [
    # The cube sets the pace: large tiles, short sums, ragged tiles and int8.
    (512, 4096, 1024, "bfloat16", 2),
    (1024, 1024, 1024, "bfloat16", 2),
    (1024, 512, 1024, "bfloat16", 2),
    (600, 1024, 900, "float16", 2),
    (512, 8192, 1024, "int8", 2),
    # A core's loads do, and with every core loading, the memory.
    (16, 4096, 1024, "bfloat16", 2),
    (16, 8192, 5120, "bfloat16", 20),
    (16, 2048, 5120, "bfloat16", 20),
    # Half of the cubes have no tile.
    (16, 8192, 1280, "bfloat16", 20),
    # The vector core that scales int8 tiles does.
    (512, 2048, 1024, "int8", 2),
    (1024, 512, 1024, "int8", 2),
]
# The model's fixed cost of a call includes the host's part, so both leave out that of this one.
SMALLEST = (16, 16, 16, "bfloat16", 2)


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    path = tmp_path_factory.mktemp("twin") / "times"

    def body(shapes, _rank):
        on_twin.GOOD.check()
        os.environ["TWIN_TIMES"] = str(path)
        for m, k, n, dtype, _ in shapes:
            a, b = (torch.ones(rows, k, dtype=getattr(torch, dtype)) for rows in (m, n))
            scales = [torch.ones(size) for size in (m, n) if dtype == "int8"]
            assert shmem_ops.matmul_allreduce(a, b.t(), None, None, *scales).eq(k).all()
        ranks.assert_all_fused()

    for blocks, run in itertools.groupby(shapes := [*SHAPES, SMALLEST], lambda shape: shape[-1]):
        on_twin.run(1, functools.partial(body, list(run)), blocks=blocks)
    return dict(zip(shapes, map(json.loads, path.read_text().splitlines()), strict=True))


@pytest.mark.parametrize(("shape", "least"), [(SHAPES[0], 0.9), (SHAPES[1], 0.8)])
def test_large_tiles_keep_the_cube_busy(launches, shape, least):
    busy = min(launches[shape]["cube_busy_cycles"]) / launches[shape]["cycles"]
    print(f"modelled busy share at {shape}: {busy:.3f}")
    assert least <= busy <= 1


def modelled_cycles(m, k, n, dtype, blocks):
    flags = {"m": m, "k": k, "n": n, "dtype": dtype, "ranks": 1, "blocks": blocks, "target": "a2"}
    times = explain("matmul_allreduce", **flags, no_verify=True)["performance"]
    return times["fused_us"] * 1e-6 * times["machine"]["flops_per_s"] / FLOPS_PER_CYCLE


@pytest.mark.parametrize("shape", SHAPES)
def test_the_cost_model_agrees(launches, shape):
    model = modelled_cycles(*shape) - modelled_cycles(*SMALLEST)
    twin = launches[shape]["cycles"] - launches[SMALLEST]["cycles"]
    print(f"cost model over twin at {shape}: {model / twin:.3f}")
    assert model == pytest.approx(twin, rel=0.1)
