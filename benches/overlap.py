"""How much of a transfer between hosts hides behind the matmul. It takes root and iproute2.

Two ranks run in network namespaces of their own, on a link that is shaped so that the transfer
takes a given multiple of the matmul's time. The transfer's time is that of the payload and its
TCP, IP and Ethernet headers at the link's rate, less what an idle link lets through at once.

The first contender is the one measured. Its overlap is (matmul + transfer - call) / min(matmul,
transfer), from times of the same round. "p10" is the 10th percentile of the rounds', and "good" the
share of them that reach 0.8. "x" is its speed-up over each other contender.

"fused" and "pipelined" are our two paths. "serial" and "handwritten" use Gloo with the matmul that
shapes the link: torch's when the pipelined path is measured, so that "serial" is the stock pair,
and otherwise the faster of ours and torch's.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops._cli import launch, rivals
from shmem_ops._cli.explain import explain
from shmem_ops._cli.timing import paired_ratio
from shmem_ops._ops import _cases, local

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import network, ranks
from support.reference import DENSE

CONTENDERS = ["fused", "pipelined", "serial", "handwritten"]
MATMULS = {"ours": local.matmul, "torch": torch.matmul}
ETHERNET_BYTES, TCP_IP_BYTES = 14, 52
# Calls cycle through this much of weights, so that each comes from memory, as in a model.
WEIGHTS_BYTES = 64 << 20
GOOD_OVERLAP = 0.8


def serial(operator, matmul, a, b):
    if operator == "allgather_matmul":
        return [matmul(_cases.all_gather(a), b)]
    product = matmul(a, b)
    if operator == "matmul_reduce_scatter":
        return [_cases.reduce_scatter(product)]
    dist.all_reduce(product)
    return [product]


def handwritten(operator, matmul, a, b, chunks):
    """What a careful user would write for two ranks. It need not even join its pieces."""
    rank, peer = dist.get_rank(), 1 - dist.get_rank()
    if operator == "allgather_matmul":
        arrivals = torch.empty_like(a).chunk(chunks)
        receipts = [dist.irecv(arrival, peer) for arrival in arrivals]
        works, own, theirs = [dist.isend(x, peer) for x in a.chunk(chunks)], [matmul(a, b)], []
        for receipt, arrival in zip(receipts, arrivals, strict=True):
            receipt.wait()
            theirs.append(matmul(arrival, b))
        pieces = own + theirs if rank == 0 else theirs + own
    elif operator == "matmul_reduce_scatter":
        halves, arrivals = a.chunk(2), a.new_empty(len(a) // 2, b.shape[1])
        works = [dist.irecv(arrival, peer) for arrival in arrivals.chunk(chunks)]
        works += [dist.isend(matmul(part, b), peer) for part in halves[peer].chunk(chunks)]
        pieces = [matmul(halves[rank], b)]
    else:
        pieces, works = [], []
        for part in a.chunk(chunks):
            pieces.append(matmul(part, b))
            works.append(dist.all_reduce(pieces[-1], async_op=True))
    for work in works:
        work.wait()
    return [pieces[0].add_(arrivals)] if operator == "matmul_reduce_scatter" else pieces


class Stopwatch:
    """Times a call on both ranks. They meet in shared memory, as Gloo would add milliseconds."""

    def __init__(self):
        self._barrier, self._seconds = multiprocessing.Barrier(2), multiprocessing.RawArray("d", 2)

    def __call__(self, call, weights):
        """The slower rank's seconds."""
        b = next(weights)
        self._barrier.wait()
        start = time.perf_counter()
        call(b)
        self._seconds[dist.get_rank()] = time.perf_counter() - start
        self._barrier.wait()
        return max(self._seconds)


def contenders(operator, matmul, a, groups, options):
    """Functions of the weight, by contender and number of chunks."""
    calls = {}
    for name in options.contenders:
        if name == "handwritten":
            calls |= {
                (name, n): partial(handwritten, operator, matmul, a, chunks=n)
                for n in options.chunks
            }
        elif name == "serial":
            calls[name, 1] = partial(serial, operator, matmul, a)
        else:
            ours = getattr(shmem_ops, operator)
            calls[name, 0] = partial(ours, a, group=groups[name], comm_turn=options.comm_turn)
    return calls


def check(operator, calls, b):
    """Also connects, and warms each contender up."""
    expected = None
    for (name, _), call in calls.items():
        fused_before, result = ranks.calls("fused"), call(b)
        assert ranks.calls("fused") - fused_before == (name == "fused"), "it took another path"
        result = torch.cat(result) if isinstance(result, list) else result
        result = result[0] if isinstance(result, tuple) else result
        expected = result if expected is None else expected
        rivals.check(f"{name} {operator}", result, expected)


def shape_link(hosts, payload_bytes, transfer_s, mtu):
    """Makes the payload take that long. Returns the payload's bytes a second."""
    frame_bytes = mtu + ETHERNET_BYTES
    wire_bytes = payload_bytes * frame_bytes / (mtu - TCP_IP_BYTES)
    # A small burst costs the cores more, and a large one would carry most of a small payload.
    burst_bytes = int(min(max(wire_bytes / 32, 1.1 * frame_bytes), 80 << 10))
    assert wire_bytes > 2 * burst_bytes, "the payload is too small for this MTU"
    if dist.get_rank() == 0:
        hosts.shape((wire_bytes - burst_bytes) / transfer_s, mtu, burst_bytes)
    # A packet that was queued under a larger burst would never leave, and would block the link.
    dist.barrier()
    return payload_bytes / transfer_s


def race(calls, time_of, options):
    """Each call's seconds in each round. The first two are the matmul and the one measured."""
    names, times = list(calls), {name: [] for name in calls}
    for index in range(options.rounds):
        racing = names if index < (options.rival_rounds or options.rounds) else names[:2]
        # Whoever runs first inherits the caches of the last, so they take turns at it.
        first = index % len(racing)
        for name in racing[first:] + racing[:first]:
            times[name].append(time_of(calls[name]))
    return times


def figures(times, transfer_s):
    (_, matmuls), (_, own), *others = times.items()
    row = {"matmul ms": statistics.median(matmuls) * 1e3, "call ms": statistics.median(own) * 1e3}
    if transfer_s:
        overlaps = [
            (t + transfer_s - s) / min(t, transfer_s) for t, s in zip(matmuls, own, strict=True)
        ]
        row["overlap"] = statistics.median(overlaps)
        row["p10"] = torch.tensor(overlaps).quantile(0.1).item()
        row["good"] = statistics.mean(overlap >= GOOD_OVERLAP for overlap in overlaps)
    for (name, _), theirs in others:
        speedup = paired_ratio(theirs, own[: len(theirs)])
        row[f"x {name}"] = min(speedup, row.get(f"x {name}", speedup))
    return row


def rows_of(shape, hosts, mtu, stopwatch, groups, options):
    """One shape's rows, with the operator and ratio of each."""
    (m, k, n), like = shape, torch.empty(0, dtype=getattr(torch, options.dtype))
    whole, b = _cases.random(like, m, k), _cases.weight(like, k, n)
    weights = itertools.cycle([b, *(b.clone() for _ in range(min(WEIGHTS_BYTES // b.nbytes, 16)))])
    time_of = partial(stopwatch, weights=weights)
    if options.matmul is None:
        # On a few rows, because the slower one may be several times slower.
        few = {name: partial(matmul, whole[:256]) for name, matmul in MATMULS.items()}
        options.matmul = min(few, key=lambda name: min(time_of(few[name]) for _ in range(2)))
    matmul = MATMULS[options.matmul]
    matmul_s = statistics.median(time_of(partial(matmul, whole)) for _ in range(3))

    for operator in options.op:
        a = whole[: m // 2] if operator == "allgather_matmul" else whole
        payload_elems = dict(zip(DENSE, [m * k // 2, m * n // 2, m * n], strict=True))[operator]
        calls = contenders(operator, matmul, a, groups, options)
        for index, ratio in enumerate([0] if options.one_host else options.ratio):
            row, transfer_s = {}, ratio * matmul_s
            if ratio:
                rate = shape_link(hosts, payload_elems * like.itemsize, transfer_s, mtu)
                row = {"Gbit/s": rate * 8e-9, "link ms": transfer_s * 1e3}
            if index == 0:
                check(operator, calls, b)
            row |= figures(
                race({"matmul": partial(matmul, whole)} | calls, time_of, options), transfer_s
            )
            matmul_s = row["matmul ms"] / 1e3
            if options.model:
                target = {"link_gbit_s": row["Gbit/s"], "gflops": 2e-9 * m * k * n / matmul_s}
                sizes = {"m": m, "k": k, "n": n, "dtype": options.dtype, "hosts": 2}
                model = explain(operator, no_verify=True, **sizes, **target)
                row["model"] = model["performance"]["fused_us"] / 1e3 / row["call ms"]
            yield operator, ratio, row


def measure(congestion, mtu, options):
    """Prints and returns the rows of one kind of link, which needs connections of its own."""
    hosts = network.Loopback(2) if options.one_host else network.Namespaces(1, 1)
    if options.delay_ms:
        hosts = network.DelayedNamespaces(1, 1, delay_ms=options.delay_ms)
    cores, stopwatch = sorted(os.sched_getaffinity(0)), Stopwatch()

    def enter(rank):
        os.sched_setaffinity(0, [cores[rank % len(cores)]])
        hosts.enter(rank)

    @torch.inference_mode()
    def body(rank):
        torch.manual_seed(rank)
        groups, rows = {"fused": None}, []
        if "pipelined" in options.contenders:
            groups["pipelined"] = launch.pipelined_group("cpu")
        for shape in options.shape:
            for operator, ratio, row in rows_of(shape, hosts, mtu, stopwatch, groups, options):
                if not rows:
                    link = "one host" if options.one_host else f"{congestion}, MTU {mtu}"
                    caption = f"{link}, {options.dtype}, matmul: {options.matmul}"
                    launch.say(f"\nMeasured: {options.contenders[0]}, {caption}")
                    launch.say(line("", "M,K,N", "ratio", {key: key for key in row}))
                cells = {key: f"{x:.2f}" for key, x in row.items()}
                launch.say(line(operator, ",".join(map(str, shape)), ratio, cells))
                rows.append((ratio, row))
        return rows, options.matmul

    with hosts:
        if not options.one_host:
            hosts.use_congestion_control(congestion)
            # A connection keeps the segment size that it started with.
            hosts.shape(1e9, mtu)
        rows, options.matmul = ranks.run(2, body, enter=enter, deadline_s=3600)[0]
    return rows


def line(operator, shape, ratio, cells):
    columns = "".join(cell.rjust(max(len(key), 5) + 2) for key, cell in cells.items())
    return f"{operator:22}{shape:>16}{ratio:>6}{columns}"


def summarise(rows):
    print()
    for ratio in dict(rows):
        own = [row for other, row in rows if other == ratio]
        worst = {key: min(row[key] for row in own) for key in own[0]}
        parts = [f"worst {key} {worst[key]:.2f}" for key in ("overlap", "p10") if key in worst]
        if "good" in worst:
            parts.append(f"good rounds {statistics.mean(row['good'] for row in own):.0%}")
        for key in (key for key in worst if key.startswith("x ")):
            mean = statistics.geometric_mean(row[key] for row in own)
            parts.append(f"{key} worst {worst[key]:.2f}, geometric mean {mean:.2f}")
        print(f"Ratio {ratio}, {len(own)} cells: {'; '.join(parts)}")


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add, many = parser.add_argument, partial(parser.add_argument, nargs="+")
    many("--op", choices=DENSE, default=DENSE)
    many("--shape", type=launch.shape, default=[(1024, 4096, 4096)], metavar="M,K,N")
    many("--ratio", type=float, default=[0.5, 1, 2], help="the transfer's time over the matmul's")
    many("--mtu", type=launch.positive, default=[9000])
    many("--congestion", default=["cubic"], help="TCP's congestion control, such as cubic or bbr")
    many("--contenders", choices=CONTENDERS, default=["fused", "serial", "handwritten"])
    many(
        "--chunks", type=launch.positive, default=[4, 8], help="handwritten gets the best of these"
    )
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--rounds", type=launch.positive, default=10)
    add("--rival-rounds", type=launch.positive, help="rounds for all but the first contender (all)")
    add("--matmul", choices=MATMULS, help="the matmul for Gloo and for shaping the link")
    add("--comm-turn", type=int, default=0, help="for our two paths")
    add("--delay-ms", type=float, help="each way, by vde-switch and vde-wirefilter, at MTU 1500")
    add("--one-host", action="store_true", help="no link, and no root: only the speed-ups")
    add("--model", action="store_true", help="add the cost model's time over the measured one")
    options = parser.parse_args()
    if any(m % 2 for m, _, _ in options.shape) or min(options.ratio) <= 0:
        parser.error("M must be even, and a ratio above 0")
    if options.delay_ms and (options.one_host or options.mtu != [1500]):
        parser.error("--delay-ms needs a link, with --mtu 1500")
    if options.one_host and options.model:
        parser.error("--model needs a link")
    if options.contenders[0] == "pipelined":
        options.matmul = options.matmul or "torch"
    return options


def main():
    options = parse()
    if not (options.one_host or network.Namespaces.are_possible()):
        raise SystemExit("it takes root and iproute2 to make network namespaces")
    torch.set_num_threads(1)
    links = itertools.product(options.congestion, options.mtu)
    summarise([row for link in links for row in measure(*link, options)])


if __name__ == "__main__":
    main()
