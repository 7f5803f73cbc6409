"""How much of a transfer between hosts hides behind the matmul. It takes root and iproute2.

Two ranks run in network namespaces of their own, on a link that is shaped so that the transfer
takes a given multiple of the matmul's time. The transfer is the payload over the link's rate, and
overlap is (matmul + transfer - fused) / min(matmul, transfer), from times of the same round. The
matmul, which Gloo's side uses too, is the faster of ours and torch's. "x" is our speed-up over a
rival, and "model" is the cost model's fused time over the measured one.
"""

import argparse
import os
import statistics
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops._cli import rivals, timing
from shmem_ops._cli.explain import explain
from shmem_ops._ops import _cases, local

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import network, ranks
from support.reference import DENSE

# As on most cluster networks. Headers then take 0.7% of the link, and not 4.4%.
MTU_BYTES = 9000
# The pipeline gets the better of these.
CHUNKS = [4, 8]


def serial(operator, matmul, a, b):
    if operator == "allgather_matmul":
        return [matmul(_cases.all_gather(a), b)]
    product = matmul(a, b)
    if operator == "matmul_reduce_scatter":
        return [_cases.reduce_scatter(product)]
    dist.all_reduce(product)
    return [product]


def pipeline(operator, matmul, a, b, chunks):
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


def measure(hosts, operator, multiple, matmul, options):
    (m, k, n), (whole, b) = options.shape, operands(options)
    a = whole[: m // 2] if operator == "allgather_matmul" else whole
    payload_elems = dict(zip(DENSE, [m * k // 2, m * n // 2, m * n], strict=True))[operator]
    bare = {"matmul": partial(matmul, whole, b)}
    transfer_s = multiple * statistics.median(timing.race(bare, 3)["matmul"])
    rate = payload_elems * whole.itemsize / transfer_s
    if dist.get_rank() == 0:
        hosts.shape(rate, MTU_BYTES)
    dist.barrier()

    fused = partial(getattr(shmem_ops, operator), a, b)
    theirs = torch.matmul if options.torch_rivals else matmul
    gloo = {"serial": partial(serial, operator, theirs, a, b)}
    gloo |= {chunks: partial(pipeline, operator, theirs, a, b, chunks) for chunks in CHUNKS}
    result = fused()[0] if operator == "allgather_matmul" else fused()
    for rival in gloo.values():
        rivals.check(operator, result, torch.cat(rival()))
    times = timing.race({"fused": fused, **bare, **gloo}, options.rounds)
    ranks.assert_all_fused()

    pairs = zip(times["matmul"], times["fused"], strict=True)
    matmul_s, fused_s = (statistics.median(times[name]) for name in ("matmul", "fused"))
    target = {"hosts": 2, "link_gbit_s": rate * 8e-9, "gflops": 2e-9 * m * k * n / matmul_s}
    model = explain(operator, m=m, k=k, n=n, dtype=options.dtype, no_verify=True, **target)
    return [
        rate * 8e-9,
        *(seconds * 1e3 for seconds in (matmul_s, transfer_s, fused_s)),
        statistics.median((t + transfer_s - f) / min(t, transfer_s) for t, f in pairs),
        timing.paired_ratio(times["serial"], times["fused"]),
        min(timing.paired_ratio(times[chunks], times["fused"]) for chunks in CHUNKS),
        model["performance"]["fused_us"] * 1e-6 / fused_s,
    ]


def operands(options):
    (m, k, n), dtype = options.shape, getattr(torch, options.dtype)
    return torch.randn(m, k).to(dtype), (torch.randn(n, k) / k**0.5).to(dtype).t()


def faster_matmul(options):
    a, b = operands(options)
    matmuls = {"ours": local.matmul, "torch": torch.matmul}
    times = timing.race({name: partial(one, a, b) for name, one in matmuls.items()}, 1)
    return matmuls[min(matmuls, key=times.get)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--op", nargs="+", choices=DENSE, default=DENSE)
    parser.add_argument("--multiple", nargs="+", type=float, default=[0.5, 1, 2])
    parser.add_argument("--shape", nargs=3, type=int, default=[1024, 4096, 4096], help="M K N")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--torch-rivals", action="store_true", help="Gloo gets torch's matmul")
    options = parser.parse_args()
    if not network.Namespaces.are_possible():
        raise SystemExit("it takes root and iproute2 to make network namespaces")
    torch.set_num_threads(1)
    cores, hosts = sorted(os.sched_getaffinity(0)), network.Namespaces(1, 1)

    def enter(rank):
        os.sched_setaffinity(0, [cores[rank % len(cores)]])
        hosts.enter(rank)

    @torch.inference_mode()
    def body(rank):
        matmul = faster_matmul(options)
        for operator in options.op:
            for multiple in options.multiple:
                row = measure(hosts, operator, multiple, matmul, options)
                if rank == 0:
                    print(f"{operator:22}{multiple:9}", *(f"{x:11.2f}" for x in row), flush=True)

    columns = [
        "Gbit/s",
        "matmul ms",
        "transfer ms",
        "fused ms",
        "overlap",
        "x serial",
        "x pipeline",
        "model",
    ]
    print(f"{'Measured':22}{'multiple':>9}", *(f"{name:>11}" for name in columns), flush=True)
    with hosts:
        ranks.run(2, body, enter=enter, deadline_s=3600)


if __name__ == "__main__":
    main()
