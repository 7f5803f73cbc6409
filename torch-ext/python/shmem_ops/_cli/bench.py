"""Race the fused operators against serial and against the bare matmul.

Each rank multiplies M x K by K x N, with the weight stored as [N, K]. M counts all ranks' rows.
Times are medians of the slowest rank's, and ratios are medians of the rounds' own ratios.
"""

import argparse
import itertools
import json
import statistics
from typing import Any

import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops import _native
from shmem_ops._cli import launch, rivals, timing

Shape = tuple[int, int, int]
Row = dict[str, Any]

SUITE: list[Shape] = [
    (2, 4096, 2048),
    (16, 1024, 1024),
    (16, 4096, 2048),
    (128, 1024, 1024),
    (512, 1024, 2048),
    (2048, 4096, 512),
    (2048, 512, 4096),
    (1024, 4096, 4096),
]
OPERATORS = ["allgather_matmul", "matmul_reduce_scatter", "matmul_allreduce"]
_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}

# Each column's key, heading and format.
_COLUMNS = [
    ("fused_us", "fused us", ".1f"),
    ("serial_us", "serial us", ".1f"),
    ("matmul_us", "matmul us", ".1f"),
    ("over_matmul", "/ matmul", ".2f"),
    ("speedup", "speed-up", ".2f"),
    ("gflops", "GFLOP/s", ".0f"),
    ("of_peak", "of peak", ".0%"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    launch.add_arguments(parser)
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument("--op", choices=OPERATORS, help="operators (all)", **many)
    parser.add_argument(
        "--dtype",
        type=lambda name: _DTYPES.get(name, name),
        choices=_DTYPES.values(),
        help="types, also as bf16, f16 or f32 (bfloat16)",
        **many,
    )
    parser.add_argument("--shape", type=_shape, metavar="M,K,N", help="shapes (the suite)", **many)
    parser.add_argument("--rounds", type=launch.positive, default=9, help="samples of each (9)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(options: argparse.Namespace) -> None:
    launch.on_ranks(_bench, options)


def _shape(text: str) -> Shape:
    sides = [launch.positive(side.strip()) for side in text.replace("x", ",").split(",")]
    if len(sides) != 3:
        raise argparse.ArgumentTypeError(f"{text!r} is not three sizes, such as 512,1024,2048")
    return sides[0], sides[1], sides[2]


@torch.inference_mode()
def _bench(options: argparse.Namespace) -> None:
    torch.manual_seed(dist.get_rank())
    say = (lambda _: None) if options.json else launch.say
    setup = {
        "ranks": dist.get_world_size(),
        "threads": options.threads,
        "device": "cpu",
        "engine": _native.engines()[0],
        "backend": dist.get_backend(),
        "torch": torch.__version__,
    }
    say("Measured with " + ", ".join(f"{key} {value}" for key, value in setup.items()))
    results, means = [], []
    for dtype, operator in itertools.product(
        options.dtype or ["bfloat16"], options.op or OPERATORS
    ):
        say(f"\n{operator}, {dtype}\n{'M,K,N':>18}" + "".join(f"{c[1]:>11}" for c in _COLUMNS))
        rows = []
        for shape in options.shape or SUITE:
            rows.append(_measure(operator, dtype, shape, options))
            say(_line("{m},{k},{n}".format(**rows[-1]), rows[-1]))
        mean = {
            key: statistics.geometric_mean(row[key] for row in rows)
            for key in ("over_matmul", "speedup")
        }
        say(_line("geometric mean", mean))
        results += rows
        means.append({"operator": operator, "dtype": dtype, **mean})
    if options.json:
        launch.say(json.dumps({**setup, "results": results, "geometric_means": means}, indent=2))


def _line(label: str, row: Row) -> str:
    cells = (format(row[key], style) if key in row else "" for key, _, style in _COLUMNS)
    note = "  (ran serially)" if row.get("fused") is False else ""
    return (f"{label:>18}" + "".join(f"{cell:>11}" for cell in cells)).rstrip() + note


def _measure(operator: str, dtype: str, shape: Shape, options: argparse.Namespace) -> Row:
    (m, k, n), ranks = shape, dist.get_world_size()
    m += -m % ranks
    whole = torch.randn(m, k).to(getattr(torch, dtype))
    a = whole[: m // ranks] if operator == "allgather_matmul" else whole
    b = (torch.randn(n, k) / k**0.5).to(whole.dtype).t()
    fused, serial = getattr(torch.ops.shmem, operator), getattr(rivals, operator)

    fused_before = shmem_ops.stats()[operator]["fused"]
    got, expected = (
        out[0] if isinstance(out, tuple) else out for out in (fused(a, b), serial(a, b))
    )
    rivals.check(operator, got, expected)
    del got, expected

    peaks = [_native.peak_gflops(dtype)]
    contenders = {
        "fused": lambda: fused(a, b),
        "serial": lambda: serial(a, b),
        "matmul": lambda: torch.matmul(whole, b),
    }
    times = timing.race(contenders, options.rounds)
    peaks.append(_native.peak_gflops(dtype))
    gflops = 2 * m * k * n / statistics.median(times["fused"]) / 1e9
    return {
        **{"operator": operator, "dtype": dtype, "m": m, "k": k, "n": n},
        "fused": shmem_ops.stats()[operator]["fused"] > fused_before,
        **{f"{name}_us": statistics.median(samples) * 1e6 for name, samples in times.items()},
        "over_matmul": timing.paired_ratio(times["fused"], times["matmul"]),
        "speedup": timing.paired_ratio(times["serial"], times["fused"]),
        "gflops": gflops,
        "of_peak": gflops / (max(peaks) * options.threads),
    }
