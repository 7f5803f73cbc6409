"""Race the fused operators against serial and against the bare matmul.

Each rank multiplies M x K by K x N, with the weight stored as [N, K]. M counts all ranks' rows.
For MoE, M tokens each go to 2 experts, with 8 experts a rank. int8, and w8 and w4 (bfloat16 rows
with int8 or int4 weights), race bfloat16. Up to 256 rows, weights come from memory, and the bare
matmuls of oneDNN and zentorch, packed once, or torch's quantised one are timed too. A plain
collective's size is that of its input or its result, whichever is larger.
Times are medians of the slowest rank's, and ratios are medians of the rounds' own ratios.
The kernel's time is the part of the fused call's that is spent in the CPU executor. The speed-up
is over the process group plus torch, and the next columns give it over our pipelined path, over
each other rival and over the best rival. Under torchrun the ranks may be on several hosts. There,
and on NPUs, overlap is (matmul + transfer - fused) / min(matmul, transfer), with our own matmul and
plain collective. On NPUs, serial is HCCL plus matmul, and the vendor is torch_npu's fused operator.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shmem_ops import _native
from shmem_ops._cli import launch
from shmem_ops._cli.bench import chart, figures, mpich, workloads
from shmem_ops._cli.bench.deepspeed import DeepSpeed
from shmem_ops._cli.bench.figures import Row
from shmem_ops._cli.bench.table import Table, label
from shmem_ops._cli.bench.weights import in_turn
from shmem_ops._cli.bench.workloads import PLAIN, QUANTISED
from shmem_ops._cli.models import DENSE, MODELS, Shape
from shmem_ops._ops import OPERATORS
from shmem_ops._runtime import npu
from shmem_ops._runtime.collectives import Collectives
from shmem_ops._runtime.groups import resolve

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
_DTYPES |= {"w8": "int8-weights", "w4": "int4-weights"}
_TOKENS = [16, 512]
_LIBRARIES: dict[str, type[mpich.Mpich | DeepSpeed]] = {
    "mpich": mpich.Mpich,
    "deepspeed": DeepSpeed,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    launch.add_arguments(parser)
    launch.add_device_argument(parser)
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument("--op", choices=OPERATORS, help="operators (all)", **many)
    parser.add_argument(
        "--dtype",
        type=lambda name: _DTYPES.get(name, name),
        choices=_DTYPES.values(),
        help="types, also as bf16, f16, f32, i8, w8 or w4 (bfloat16)",
        **many,
    )
    parser.add_argument(
        "--shape", type=launch.shape, metavar="M,K,N", help="shapes (the suite)", **many
    )
    parser.add_argument("--model", choices=MODELS, help="a model's shapes, split over the ranks")
    parser.add_argument("--tokens", type=launch.positive, help="M for --model (16 512)", **many)
    parser.add_argument(
        "--bytes",
        type=launch.positive,
        help="sizes of plain collectives (4 KiB to 256 MiB)",
        **many,
    )
    parser.add_argument(
        "--rivals",
        choices=_LIBRARIES,
        nargs="*",
        help="libraries to race besides the process group (those installed that can run)",
    )
    parser.add_argument("--rounds", type=launch.positive, default=9, help="samples of each (9)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--chart", type=_svg, metavar="FILE.svg", help="draw the results too")
    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        default=sys.stderr.isatty(),
        help="show progress on standard error (if that is a terminal)",
    )


def run(options: argparse.Namespace) -> None:
    if not _chosen(options):
        raise SystemExit(f"no operator takes those options: int8 is for {', '.join(DENSE)}")
    if options.tokens and not options.model:
        raise SystemExit("--tokens is for --model. Without one, give M in --shape")
    if options.model and not options.shape and set(options.op or []) - {*DENSE, *PLAIN}:
        raise SystemExit(f"--model has shapes only for {', '.join(DENSE)}. Others take --shape")
    launch.refuse_twin()
    options.rivals = _rivals(options)
    launch.on_ranks(_bench, options, mpich.mpiexec() if "mpich" in options.rivals else None)


def _chosen(options: argparse.Namespace) -> list[tuple[str, str]]:
    """Types and operators. Once sizes are given, operators that have none are left out."""
    usual = [name for name in OPERATORS if _given(name, options)] or list(OPERATORS)
    pairs = itertools.product(options.dtype or ["bfloat16"], options.op or usual)
    return [(dtype, name) for dtype, name in pairs if dtype not in QUANTISED or name in DENSE]


def _given(operator: str, options: argparse.Namespace) -> list[Any]:
    """The shapes that the options give the operator, or a plain collective's sizes."""
    if operator in PLAIN:
        return options.bytes or []
    shapes: list[Shape] = options.shape or []
    if options.model and operator in DENSE:
        model, ranks = MODELS[options.model], launch.rank_count(options)
        return shapes + model.shapes(operator, options.tokens or _TOKENS, ranks)
    return shapes


def _rivals(options: argparse.Namespace) -> list[str]:
    """The libraries to race. One that was asked for by name has to run."""
    ranks, asked = launch.rank_count(options), options.rivals is not None

    def obstacle(name: str) -> str | None:
        if not _LIBRARIES[name].is_installed():
            return "it is not installed. The extra shmem-ops[rivals] has it"
        if options.device != "cpu":
            return "it is for --device cpu"
        if not asked and ranks > len(os.sched_getaffinity(0)):
            return "it spins, and there are more ranks than cores"
        return _LIBRARIES[name].obstacle(ranks)

    installed = [name for name, library in _LIBRARIES.items() if library.is_installed()]
    reasons = {name: obstacle(name) for name in (options.rivals if asked else installed)}
    for name, reason in reasons.items():
        if reason and asked:
            raise SystemExit(f"cannot race {name}: {reason}")
        if reason and os.environ.get("RANK", "0") == "0":
            print(f"Not racing {name}: {reason}", file=sys.stderr)
    return [name for name, reason in reasons.items() if not reason]


def _svg(text: str) -> Path:
    path = Path(text)
    if path.suffix != ".svg" or not path.parent.is_dir() or path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not an .svg file in a folder that exists")
    return path


@torch.inference_mode()
def _bench(options: argparse.Namespace) -> None:
    torch.manual_seed(dist.get_rank())
    say = (lambda _: None) if options.json else launch.say
    on_npu = options.device == "npu"
    hosts = Collectives(resolve(""), is_serial=True).count_hosts()
    setup = {
        "ranks": dist.get_world_size(),
        "hosts": hosts,
        "threads": options.threads,
        "device": options.device,
        "engine": npu.torch_npu().npu.get_device_name() if on_npu else _native.engines()[0],
        "backend": dist.get_backend(),
        "torch": torch.__version__,
    }
    caption = "Measured with " + ", ".join(f"{key} {value}" for key, value in setup.items())
    say(caption)
    results, means = [], []
    for (dtype, operator), measured in itertools.groupby(
        _rows(options), lambda row: (row["dtype"], row["operator"])
    ):
        rows: list[Row] = []
        for row in measured:
            if not rows:
                # These are for some shapes only, which need not include the first.
                later = {"over_vendor" if on_npu else "of_read"} if "matmul_us" in row else set()
                table = Table(
                    row, later, hidden={"overlap"} if hosts == 1 and not on_npu else set()
                )
                say(table.heading())
            rows.append(row)
            say(table.line(label(row), row))
        ratios = [key for key in rows[0] if key.startswith(("over_", "speedup", "pipelined_over"))]
        ratios = [key for key in ratios if all(key in row for row in rows)]
        mean: Row = {key: statistics.geometric_mean(row[key] for row in rows) for key in ratios}
        say(table.line("geometric mean", mean))
        results += rows
        means.append({"operator": operator, "dtype": dtype, **mean})
    if options.json:
        report = {**setup, "rivals": options.rivals, "results": results, "geometric_means": means}
        launch.say(json.dumps(report, indent=2))
    if options.chart and dist.get_rank() == 0:
        options.chart.write_text(
            chart.draw(results, "HCCL" if on_npu else "Gloo", caption), "utf-8"
        )


def _rows(options: argparse.Namespace) -> Iterator[Row]:
    libraries = {}
    for name in options.rivals:
        _show_progress(options, f"starting {name}")
        try:
            with launch.stdout_to_stderr():
                libraries[name] = _LIBRARIES[name]()
        except (ImportError, OSError, RuntimeError) as error:
            cause = f"{error}".partition("\n")[0]
            raise RuntimeError(f"{name} did not start (--rivals leaves it out): {cause}") from error
    pipelined_group = launch.pipelined_group(options.device)
    cases = [
        (dtype, operator, build)
        for dtype, operator in _chosen(options)
        for build in workloads.of(
            operator,
            dtype,
            _given(operator, options) or (SIZES_BYTES if operator in PLAIN else SUITE),
            options.device,
            pipelined_group,
        )
    ]
    for index, (dtype, operator, build) in enumerate(cases, 1):
        workload = build()
        _show_progress(options, f"[{index}/{len(cases)}] {operator} {label(workload.sizes)}")
        others = {}
        for name, library in libraries.items():
            made = (library.contender(operator, *operands) for operands in workload.operands)
            if calls := [call for call in made if call]:
                others[name] = in_turn(calls)
        on_npu = options.device == "npu"
        row = figures.measure(operator, dtype, workload, others, options.rounds, on_npu)
        _show_progress(options, "")
        yield row


def _show_progress(options: argparse.Namespace, text: str) -> None:
    """Writes over the last such line."""
    if options.progress and dist.get_rank() == 0:
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
