"""Race the fused operators against serial and against the bare matmul.

Each rank multiplies M x K by K x N, with the weight stored as [N, K]. M counts all ranks' rows.
For MoE, M tokens each go to 2 experts, with 8 experts a rank. int8 races bfloat16. A plain
collective's size is that of its input or its result, whichever is larger.
Times are medians of the slowest rank's, and ratios are medians of the rounds' own ratios.
On NPUs, serial is HCCL plus matmul, and the vendor is torch_npu's own fused operator.
"""

import argparse
import itertools
import json
import statistics
from typing import Any

import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops import _native, _npu
from shmem_ops._cli import launch, rivals, timing, workloads
from shmem_ops._cli.workloads import CPU_ONLY, DENSE, OPERATORS, PLAIN, Shape, Workload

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
SIZES_BYTES = [4 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20]
_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "i8": "int8"}

# Each column's key, heading and format.
_COLUMNS = [
    ("fused_us", "fused us", ".1f"),
    ("serial_us", "serial us", ".1f"),
    ("matmul_us", "matmul us", ".1f"),
    ("over_matmul", "/ matmul", ".2f"),
    ("over_bf16", "/ bf16", ".2f"),
    ("over_vendor", "/ vendor", ".2f"),
    ("speedup", "speed-up", ".2f"),
    ("gflops", "GFLOP/s", ".0f"),
    ("of_peak", "of peak", ".0%"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    launch.add_arguments(parser)
    launch.add_device_argument(parser)
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument("--op", choices=OPERATORS, help="operators (all)", **many)
    parser.add_argument(
        "--dtype",
        type=lambda name: _DTYPES.get(name, name),
        choices=_DTYPES.values(),
        help="types, also as bf16, f16, f32 or i8 (bfloat16)",
        **many,
    )
    parser.add_argument("--shape", type=_shape, metavar="M,K,N", help="shapes (the suite)", **many)
    parser.add_argument(
        "--bytes",
        type=launch.positive,
        help="sizes of plain collectives (4 KiB to 256 MiB)",
        **many,
    )
    parser.add_argument("--rounds", type=launch.positive, default=9, help="samples of each (9)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(options: argparse.Namespace) -> None:
    if not _chosen(options):
        raise SystemExit(
            f"no operator takes those options: int8 is for {', '.join(DENSE)}; "
            f"it and {', '.join(CPU_ONLY)} are for --device cpu"
        )
    launch.refuse_twin()
    launch.on_ranks(_bench, options)


def _chosen(options: argparse.Namespace) -> list[tuple[str, str]]:
    """Types and operators. Shapes alone leave out the plain collectives, and sizes the others."""
    given = {False: options.shape, True: options.bytes}
    usual = [name for name in OPERATORS if given[name in PLAIN] or not any(given.values())]
    pairs = itertools.product(options.dtype or ["bfloat16"], options.op or usual)
    if options.device == "npu":
        return [(dtype, name) for dtype, name in pairs if dtype != "int8" and name not in CPU_ONLY]
    return [(dtype, name) for dtype, name in pairs if dtype != "int8" or name in DENSE]


def _shape(text: str) -> Shape:
    sides = [launch.positive(side.strip()) for side in text.replace("x", ",").split(",")]
    if len(sides) != 3:
        raise argparse.ArgumentTypeError(f"{text!r} is not three sizes, such as 512,1024,2048")
    return sides[0], sides[1], sides[2]


@torch.inference_mode()
def _bench(options: argparse.Namespace) -> None:
    torch.manual_seed(dist.get_rank())
    say = (lambda _: None) if options.json else launch.say
    on_npu = options.device == "npu"
    setup = {
        "ranks": dist.get_world_size(),
        "threads": options.threads,
        "device": options.device,
        "engine": _npu.torch_npu().npu.get_device_name() if on_npu else _native.engines()[0],
        "backend": dist.get_backend(),
        "torch": torch.__version__,
    }
    say("Measured with " + ", ".join(f"{key} {value}" for key, value in setup.items()))
    results, means = [], []
    shapes, sizes_bytes = options.shape or SUITE, options.bytes or SIZES_BYTES
    for dtype, operator in _chosen(options):
        rows: list[Row] = []
        kind = getattr(torch, dtype)
        for workload in workloads.of(operator, kind, shapes, sizes_bytes, options.device):
            rows.append(_measure(operator, dtype, workload, options))
            # The vendor takes only some shapes, and they need not include the first.
            keys = {*rows[0], *(["over_vendor"] if on_npu and operator in DENSE else [])}
            columns = [column for column in _COLUMNS if column[0] in keys]
            if len(rows) == 1:
                heading = f"{'size' if operator in PLAIN else 'M,K,N':>22}"
                say(f"\n{operator}, {dtype}\n{heading}" + "".join(f"{c[1]:>11}" for c in columns))
            say(_line(_label(rows[-1]), rows[-1], columns))
        ratios = [key for key in ("over_matmul", "over_bf16", "speedup") if key in rows[0]]
        mean: Row = {key: statistics.geometric_mean(row[key] for row in rows) for key in ratios}
        say(_line("geometric mean", mean, columns))
        results += rows
        means.append({"operator": operator, "dtype": dtype, **mean})
    if options.json:
        launch.say(json.dumps({**setup, "results": results, "geometric_means": means}, indent=2))


def _line(label: str, row: Row, columns: list[tuple[str, str, str]]) -> str:
    cells = (format(row[key], style) if key in row else "" for key, _, style in columns)
    note = "  (ran serially)" if row.get("fused") is False else ""
    return (f"{label:>22}" + "".join(f"{cell:>11}" for cell in cells)).rstrip() + note


def _label(row: Row) -> str:
    if "bytes" in row:
        return f"{row['bytes']:,} bytes"
    return f"{row.get('routing', '')} {row['m']},{row['k']},{row['n']}"


def _measure(operator: str, dtype: str, workload: Workload, options: argparse.Namespace) -> Row:
    fused_before = shmem_ops.stats()[operator]["fused"]
    got, expected = (
        out[0] if isinstance(out, tuple) else out for out in (workload.fused(), workload.serial())
    )
    rivals.check(operator, got, expected)
    del got, expected

    on_npu = options.device == "npu"
    has_peak = "matmul" in workload.yardsticks and not on_npu

    def at_peak_s() -> float:
        return workload.flops / (_native.peak_gflops(dtype) * 1e9 * int(options.threads))

    contenders = {"fused": workload.fused, "serial": workload.serial, **workload.yardsticks}
    drain = _npu.torch_npu().npu.synchronize if on_npu else lambda: None
    times = timing.race(contenders, options.rounds, drain, {"peak": at_peak_s} if has_peak else {})
    row = {
        **{"operator": operator, "dtype": dtype, **workload.sizes},
        "fused": shmem_ops.stats()[operator]["fused"] > fused_before,
        **{f"{name}_us": statistics.median(samples) * 1e6 for name, samples in times.items()},
        **{f"over_{y}": timing.paired_ratio(times["fused"], times[y]) for y in workload.yardsticks},
        "speedup": timing.paired_ratio(times["serial"], times["fused"]),
    }
    if workload.flops:
        row["gflops"] = workload.flops / row["fused_us"] / 1e3
    if has_peak:
        row["of_peak"] = timing.paired_ratio(times["peak"], times["fused"])
    return row
