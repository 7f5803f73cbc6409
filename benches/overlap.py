"""How much of a transfer between hosts hides behind the matmul. It takes root and iproute2.

Two ranks run in network namespaces of their own, on a link that is shaped so that the transfer
takes a given multiple of the matmul's time. The matmul is the faster of ours and torch's, and the
transfer is the payload over the link's rate. Overlap is
(matmul + transfer - fused) / min(matmul, transfer), from times taken in the same round.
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
from shmem_ops import _local
from shmem_ops._cli import rivals, timing

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import lab
import ranks
from reference import DENSE

# As on most cluster networks. Headers then take 0.7% of the link, and not 4.4%.
MTU_BYTES = 9000
PIPELINE_CHUNKS = [4, 8]


def pipelined_allgather_matmul(a, b, chunks):
    parts, rank = a.chunk(chunks), dist.get_rank()
    gathered, out = a.new_empty(2, *a.shape), a.new_empty(2, len(a), b.shape[1])
    arrivals, products = gathered[1 - rank].chunk(chunks), out[1 - rank].chunk(chunks)
    receipts = [dist.irecv(arrival, 1 - rank) for arrival in arrivals]
    sends = [dist.isend(part, 1 - rank) for part in parts]
    torch.mm(gathered[rank].copy_(a), b, out=out[rank])
    for receipt, arrival, product in zip(receipts, arrivals, products, strict=True):
        receipt.wait()
        torch.mm(arrival, b, out=product)
    for send in sends:
        send.wait()
    return out.flatten(0, 1)


def pipelined_matmul_reduce_scatter(a, b, chunks):
    halves, rank = a.chunk(2), dist.get_rank()
    arrivals = a.new_empty(len(a) // 2, b.shape[1])
    works = [dist.irecv(arrival, 1 - rank) for arrival in arrivals.chunk(chunks)]
    works += [dist.isend(part @ b, 1 - rank) for part in halves[1 - rank].chunk(chunks)]
    own = halves[rank] @ b
    for work in works:
        work.wait()
    return own.add_(arrivals)


def pipelined_matmul_allreduce(a, b, chunks):
    out, works = a.new_empty(len(a), b.shape[1]), []
    for part, product in zip(a.chunk(chunks), out.chunk(chunks), strict=True):
        works.append(dist.all_reduce(torch.mm(part, b, out=product), async_op=True))
    for work in works:
        work.wait()
    return out


def measure(hosts, operator, multiple, options):
    (m, k, n), dtype = options.shape, getattr(torch, options.dtype)
    whole, b = torch.randn(m, k).to(dtype), (torch.randn(n, k) / k**0.5).to(dtype).t()
    a = whole[: m // 2] if operator == DENSE[0] else whole
    payload_bytes = dict(zip(DENSE, [m * k // 2, m * n // 2, m * n], strict=True))[operator]
    payload_bytes *= dtype.itemsize
    bare = {"ours": partial(_local.matmul, whole, b), "torch": partial(torch.matmul, whole, b)}
    rate = payload_bytes / multiple / min(map(statistics.median, timing.race(bare, 3).values()))
    if dist.get_rank() == 0:
        hosts.shape(rate, MTU_BYTES)
    dist.barrier()

    pipeline = globals()[f"pipelined_{operator}"]
    contenders = {
        "fused": partial(getattr(shmem_ops, operator), a, b),
        "serial": partial(getattr(rivals, operator), a, b),
        **{chunks: partial(pipeline, a, b, chunks) for chunks in PIPELINE_CHUNKS},
    }
    results = [
        out[0] if isinstance(out, tuple) else out for out in (c() for c in contenders.values())
    ]
    for result in results:
        rivals.check(operator, result, results[1])
    times = timing.race(contenders | bare, options.rounds)
    ranks.assert_all_fused()

    def fastest(names):
        return min((times[name] for name in names), key=statistics.median)

    matmul, fused, transfer_s = fastest(bare), times["fused"], payload_bytes / rate
    pairs = zip(matmul, fused, strict=True)
    matmul_s, fused_s = statistics.median(matmul), statistics.median(fused)
    return [
        rate * 8e-9,
        *(seconds * 1e3 for seconds in (matmul_s, transfer_s, fused_s)),
        statistics.median((t + transfer_s - f) / min(t, transfer_s) for t, f in pairs),
        timing.paired_ratio(times["serial"], fused),
        timing.paired_ratio(fastest(PIPELINE_CHUNKS), fused),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--op", nargs="+", choices=DENSE, default=DENSE)
    parser.add_argument("--multiple", nargs="+", type=float, default=[0.5, 1, 2])
    parser.add_argument("--shape", nargs=3, type=int, default=[1024, 4096, 4096], help="M K N")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not lab.Namespaces.are_possible():
        raise SystemExit("it takes root and iproute2 to make network namespaces")
    torch.set_num_threads(1)
    cores, hosts = sorted(os.sched_getaffinity(0)), lab.Namespaces(1, 1)

    def enter(rank):
        os.sched_setaffinity(0, [cores[rank % len(cores)]])
        hosts.enter(rank)

    @torch.inference_mode()
    def body(rank):
        for operator in options.op:
            for multiple in options.multiple:
                row = measure(hosts, operator, multiple, options)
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
    ]
    print(f"{'Measured':22}{'multiple':>9}", *(f"{name:>11}" for name in columns), flush=True)
    with hosts:
        ranks.run(2, body, enter=enter, deadline_s=3600)


if __name__ == "__main__":
    main()
