"""Times the CPU tile engines beside torch, on one thread and on the same tensors.

cargo build --release -p shmem-tile-bench
python benches/tiles/race.py --dtype bf16 --layout nt
"""

import argparse
import ctypes
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

SUITE = [
    (2, 4096, 2048),
    (16, 1024, 1024),
    (16, 4096, 2048),
    (128, 1024, 1024),
    (512, 1024, 2048),
    (2048, 4096, 512),
    (2048, 512, 4096),
    (1024, 4096, 4096),
]
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
MIN_ROUNDS = 3

TARGET = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target"))
SUFFIX = "dylib" if sys.platform == "darwin" else "so"
LIB = ctypes.CDLL(str(TARGET / "release" / f"libshmem_tile_bench.{SUFFIX}"))
LIB.find_engine.restype = ctypes.c_ssize_t
LIB.peak_gflops.argtypes = [ctypes.c_size_t] * 2
LIB.peak_gflops.restype = ctypes.c_double
LIB.matmul.argtypes = [ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]


def elem(dtype: torch.dtype) -> int:
    return list(DTYPES.values()).index(dtype)


def describe(*tensors: torch.Tensor) -> ctypes.Array[ctypes.c_size_t]:
    """An array of the library's `Tensor`."""
    fields = [x for t in tensors for x in (t.data_ptr(), elem(t.dtype), *t.shape, *t.stride())]
    return (ctypes.c_size_t * len(fields))(*fields)


def matrix(rows: int, cols: int, order: str, dtype: torch.dtype) -> torch.Tensor:
    """A random matrix, row-major for "n" and column-major for "t"."""
    if order == "t":
        return matrix(cols, rows, "n", dtype).T
    return torch.rand(rows, cols).sub_(0.5).to(dtype)


def race(seconds: float, *contenders: Callable[[], object]) -> list[list[float]]:
    """Each contender's times. They take turns, so that noise hits all alike."""
    times: list[list[float]] = [[] for _ in contenders]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < MIN_ROUNDS or time.perf_counter() < deadline:
        for run, samples in zip(contenders, times, strict=True):
            start = time.perf_counter()
            run()
            samples.append(time.perf_counter() - start)
    return times


def ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def race_matmul(args: argparse.Namespace, engine: int, m: int, k: int, n: int) -> float:
    """Prints one line of results, and returns our time over torch's."""
    dtype = DTYPES[args.dtype]
    a, b = matrix(m, k, args.layout[0], dtype), matrix(k, n, args.layout[1], dtype)
    c, expected = matrix(m, n, "n", dtype), matrix(m, n, "n", dtype)
    operands = describe(a, b, c)
    # Tiny tiles repeat inside the library, to keep Python's cost out of their time.
    repeats = max(1, 2**20 // (m * k * n))
    weight_words = torch.empty(0, dtype=torch.int64).set_(b.untyped_storage())
    peaks: list[float] = []
    ours, theirs, reading, _ = race(
        args.seconds,
        lambda: LIB.matmul(engine, operands, args.chunk_rows or m, repeats),
        lambda: torch.matmul(a, b, out=expected),
        weight_words.sum,
        lambda: peaks.append(LIB.peak_gflops(engine, elem(dtype))),
    )
    torch.testing.assert_close(c, expected, rtol=0.02, atol=0.02)
    ours = [seconds / repeats for seconds in ours]
    seconds = statistics.median(ours)
    gflops = 2 * m * k * n / seconds / 1e9
    print(
        f"{m:5} {k:5} {n:5} {seconds * 1e6:10.1f} {gflops:8.1f}"
        f" {gflops / statistics.median(peaks):8.0%} {b.nbytes / seconds / 1e9:7.1f}"
        f" {ratio(reading, ours):8.0%} {ratio(ours, theirs):10.2f}"
    )
    return ratio(ours, theirs)


def race_memory(args: argparse.Namespace) -> None:
    """Times copy and reduce."""
    dtype = DTYPES[args.dtype]

    def report(name: str, src: torch.Tensor, other: torch.Tensor | None = None) -> None:
        dst = matrix(src.shape[0], src.shape[1], "n", dtype)
        if other is None:
            pair = describe(src, dst)
            ours, theirs = race(args.seconds, lambda: LIB.copy(pair), lambda: dst.copy_(src))
        else:
            triple = describe(src, other, dst)
            ours, theirs = race(
                args.seconds, lambda: LIB.add(triple), lambda: torch.add(src, other, out=dst)
            )
        rate = dst.nbytes / statistics.median(ours) / 1e9
        print(f"{name:20} {rate:12.1f} {ratio(ours, theirs):10.2f}")

    print(f"{'':20} written GB/s time/torch")
    report("copy rows", matrix(512, 4096, "n", dtype)[:, :2048])
    report("copy short rows", matrix(65536, 16, "n", dtype)[:, :6])
    report("copy transposed", matrix(512, 2048, "t", dtype))
    report("reduce", matrix(512, 2048, "n", dtype), matrix(512, 2048, "n", dtype))
    report("reduce transposed", matrix(512, 2048, "t", dtype), matrix(512, 2048, "t", dtype))


def main() -> None:
    parser = argparse.ArgumentParser(description="Times the CPU tile engines beside torch.")
    parser.add_argument("shapes", nargs="*", metavar="MxKxN", help="default: the suite")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument(
        "--layout",
        choices=["nt", "nn", "tn", "tt"],
        default="nt",
        help="a and b, each row-major (n) or column-major (t); default: a weight stored [N, K]",
    )
    parser.add_argument("--engine", help="default: the best")
    parser.add_argument("--chunk-rows", type=int, help="rows per tile; default: all")
    parser.add_argument("--seconds", type=float, default=0.5, help="per line of results")
    parser.add_argument("--memory", action="store_true", help="time copy and reduce instead")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.memory:
        race_memory(args)
        return
    engine = LIB.find_engine(args.engine.encode()) if args.engine else 0
    if engine < 0:
        parser.error(f"this CPU has no engine named {args.engine}")
    shapes = [tuple(map(int, shape.split("x"))) for shape in args.shapes] or SUITE
    print("    M     K     N         µs  GFLOP/s  of peak  b GB/s  of read time/torch")
    ratios = [race_matmul(args, engine, m, k, n) for m, k, n in shapes]
    print(f"geometric mean of time/torch: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
