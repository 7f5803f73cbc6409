"""Races `moe_ffn` on two ranks: against torch on one host, on a shaped link, or against itself.

rivals   The same layer in torch, on Gloo and on MPICH if that is installed, with the fastest of
         torch's matmuls for each cell. "x best" is the speed-up over the faster of the two.
         "x same" is that over the same layer with our matmul, and so is the gain of fusion alone.
link     Overlap, as in overlap.py, where the busier direction takes as long as the slower rank's
         matmuls. It takes root and iproute2.
scaling  Time and peak memory with ten times the experts or tokens.
"""

import argparse
import itertools
import os
import re
import statistics
from functools import partial
from pathlib import Path

import overlap
import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops._cli import launch, rivals, timing
from shmem_ops._cli.bench import mpich
from shmem_ops._ops import OPERATORS, _cases, _expert_cases, _top_k_cases, local


def cells(options):
    like = torch.empty(0, dtype=getattr(torch, options.dtype))
    for tokens, routing in itertools.product(options.tokens, ["even", "skewed"]):
        case = OPERATORS["moe_ffn"].case((2 * tokens, options.width, options.inner), like, routing)
        yield f"{tokens:5} {routing:7}", case.stock, list(case.arguments.values())


def on_mpich():
    mpich.Mpich()
    from mpi4py import MPI

    def exchange(x, sent, received):
        arrivals, row_bytes = (
            x.new_empty(sum(received), *x.shape[1:]),
            x.shape[1:].numel() * x.itemsize,
        )
        ends = (
            [
                MPI.buffer.fromaddress(own.data_ptr(), own.nbytes),
                [n * row_bytes for n in rows],
                MPI.BYTE,
            ]
            for own, rows in ((x, sent), (arrivals, received))
        )
        MPI.COMM_WORLD.Alltoallv(*ends)
        return arrivals

    return exchange


def torch_matmuls(dtype):
    """By name: what prepares a weight once, and what multiplies by that."""
    onednn = torch.ops.mkldnn
    matmuls = {"mm": (lambda b: b, torch.mm)}
    if dtype != torch.float32:
        matmuls["fp32"] = (lambda b: b.float(), lambda a, b: torch.mm(a.float(), b).to(dtype))
        matmuls["packed32"] = (
            lambda b: onednn._reorder_linear_weight(b.t().float()),
            lambda a, b: onednn._linear_pointwise(a.float(), b, None, "none", [], "").to(dtype),
        )
    if dtype != torch.bfloat16 or onednn._is_mkldnn_bf16_supported():
        matmuls["packed"] = (
            lambda b: onednn._reorder_linear_weight(b.t()),
            lambda a, b: onednn._linear_pointwise(a, b, None, "none", [], ""),
        )
    return matmuls


@torch.inference_mode()
def against_rivals(options):
    torch.manual_seed(dist.get_rank())
    exchanges = {"Gloo": _top_k_cases.on_process_group}
    exchanges |= {"MPICH": on_mpich()} if options.has_mpich else {}
    quickest, speedups = [*exchanges.values()][-1], []
    for label, layer, (*choices, gate_up, down) in cells(options):
        layers = {
            name: partial(
                layer, *choices, [*map(pack, gate_up)], [*map(pack, down)], multiply=matmul
            )
            for name, (pack, matmul) in torch_matmuls(down.dtype).items()
        }
        trials = timing.race({name: partial(own, quickest) for name, own in layers.items()}, 3)
        matmul = min(trials, key=lambda name: statistics.median(trials[name]))
        calls = {"fused": partial(shmem_ops.moe_ffn, *choices, gate_up, down)}
        calls |= {name: partial(layers[matmul], own) for name, own in exchanges.items()}
        calls["same"] = partial(layer, *choices, gate_up, down, quickest, local.matmul)
        rivals.check("moe_ffn", calls["fused"](), calls["same"](), OPERATORS["moe_ffn"].roundings)
        times = timing.race(calls, options.rounds)
        ratios = {name: timing.paired_ratio(times[name], times["fused"]) for name in [*calls][1:]}
        best = min(exchanges, key=ratios.get)
        worst = min(a / b for a, b in zip(times[best], times["fused"], strict=True))
        speedups.append(ratios[best])
        columns = "".join(f"  x {name} {ratio:.2f}" for name, ratio in ratios.items())
        fused_ms = statistics.median(times["fused"]) * 1e3
        launch.say(f"{label}{fused_ms:8.2f} ms  {matmul:9}{columns}  worst round {worst:.2f}")
    assert not shmem_ops.stats()["moe_ffn"]["serial"]
    launch.say(
        f"x best: geometric mean {statistics.geometric_mean(speedups):.2f}, "
        f"worst {min(speedups):.2f}"
    )


def on_a_link(options):
    hosts, stopwatch, cores = (
        overlap.network.Namespaces(1, 1),
        overlap.Stopwatch(),
        sorted(os.sched_getaffinity(0)),
    )

    def enter(rank):
        os.sched_setaffinity(0, [cores[rank % len(cores)]])
        hosts.enter(rank)

    def matmuls(rows, gate_up, down):
        for own, first, second in zip(rows, gate_up, down, strict=True):
            local.matmul(local.matmul(own, first)[:, : len(second)], second)

    def time_of(call):
        return stopwatch(lambda _: call(), itertools.repeat(None))

    @torch.inference_mode()
    def body(rank):
        torch.manual_seed(rank)
        for label, _, (x, ids, weights, *experts) in cells(options):
            rows, counts, _ = shmem_ops.moe_dispatch(x, ids, 2 * _expert_cases.EXPERTS)
            alone = partial(matmuls, rows.split(counts.tolist()), *experts)
            is_away = ids // _expert_cases.EXPERTS != rank
            sent_rows = is_away.any(1).sum() + len(rows) - (~is_away).sum()
            payload_bytes = int(shmem_ops.all_reduce(sent_rows, reduce_op="max")) * x[0].nbytes
            transfer_s = statistics.median(time_of(alone) for _ in range(3))
            overlap.shape_link(hosts, payload_bytes, transfer_s, 9000)
            fused = partial(shmem_ops.moe_ffn, x, ids, weights, *experts)
            fused()
            rounds = [(time_of(alone), time_of(fused)) for _ in range(options.rounds)]
            shares = [(t + transfer_s - s) / min(t, transfer_s) for t, s in rounds]
            launch.say(
                f"{label}link {transfer_s * 1e3:7.1f} ms  "
                f"overlap {statistics.median(shares):.2f}  worst round {min(shares):.2f}"
            )
            overlap.shape_link(hosts, 1 << 30, 1, 9000)
        overlap.ranks.assert_all_fused()

    with hosts:
        hosts.shape(1e9, 9000)
        overlap.ranks.run(2, body, enter=enter, deadline_s=3600)


def status_bytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@torch.inference_mode()
def scaling(options):
    """On small experts, so that routing and planning are not hidden."""
    like = torch.empty(0, dtype=getattr(torch, options.dtype))

    def top_k(tokens, experts):
        ids = (torch.randint(2 * experts, (tokens, 1)) + torch.arange(2)) % (2 * experts)
        weights = (_cases.weight(like, experts, *own) for own in ((256, 64), (32, 256)))
        return partial(
            shmem_ops.moe_ffn,
            _cases.random(like, tokens, 256),
            ids,
            torch.rand(tokens, 2),
            *weights,
        )

    def from_counts(experts):
        a, b, counts = (
            like.new_ones(2 * experts, 8),
            like.new_ones(experts, 8, 8),
            [1] * 2 * experts,
        )
        return partial(shmem_ops.alltoallv_grouped_matmul, a, b, counts, counts)

    def peak_bytes(call):
        Path("/proc/self/clear_refs").write_text("5")
        before = status_bytes("VmRSS")
        call()
        return status_bytes("VmHWM") - before

    for label, pair in {
        "moe_ffn, 8,000 to 80,000 tokens": (top_k(8000, 8), top_k(80_000, 8)),
        "moe_ffn, 256 to 2,560 experts": (top_k(8000, 256), top_k(8000, 2560)),
        "alltoallv_grouped_matmul, 2,560 to 25,600 experts": (
            from_counts(1280),
            from_counts(12_800),
        ),
    }.items():
        peaks = " and ".join(f"{peak_bytes(call) / 2**20:.0f}" for call in pair)
        times = timing.race(dict(zip("ab", pair, strict=True)), options.rounds)
        launch.say(
            f"{label}: time x {timing.paired_ratio(times['b'], times['a']):.1f}, {peaks} MiB"
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("race", choices=["rivals", "link", "scaling"])
    add(
        "--tokens", type=launch.positive, nargs="+", default=[1, 16, 256, 2048], help="on each rank"
    )
    add("--width", type=launch.positive, default=2048, help="H (2048)")
    add("--inner", type=launch.positive, default=768, help="I (768)")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    add("--rounds", type=launch.positive, default=5)
    options = parser.parse_args()
    options.ranks, options.threads, options.has_mpich = 2, 1, mpich.Mpich.is_installed()
    if options.race == "link":
        return on_a_link(options)
    # New processes find their work by this module's name.
    folders = [str(Path(__file__).resolve().parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(folders)
    import experts

    if options.race == "scaling":
        return launch.on_ranks(experts.scaling, options)
    return launch.on_ranks(
        experts.against_rivals, options, mpich.mpiexec() if options.has_mpich else None
    )


if __name__ == "__main__":
    main()
