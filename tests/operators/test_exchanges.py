"""The all-to-all and MoE operators, element by element, and what they refuse."""

import itertools
import os
import subprocess
import sys

import pytest
import torch

import shmem_ops
from support.commands import ROOT
from support.exchanges import check_each, dense_calls, expert_calls, random_counts, run
from support.ranks import on_both_paths, on_ranks
from support.tensors import FLOATS, contiguous, integers, stepped, transposed

EMPTY = [(0, 8), (8, 0)]


@pytest.mark.parametrize(
    ("world", "path"), [*((w, "fused") for w in (1, 2, 5)), (1, "serial"), (3, "serial")]
)
def test_results(world, path):
    def body(_rank):
        for dtype, layout in zip(FLOATS, [stepped, transposed, contiguous], strict=True):
            for k, n in [(19, 67), *{stepped: [(1, 1)], transposed: [(8, 8)]}.get(layout, EMPTY)]:
                for rows in [(1,), (33,), (2, 3), (0,)]:
                    check_each(dense_calls(world, rows, k, n, dtype, bias=k != 8), layout)
                for experts, most in [(1, 3), (3, 20), (2, 0)]:
                    counts = random_counts(world, experts, most)
                    check_each(expert_calls(counts, k, n, dtype), layout)

    on_ranks(world, body, path)


@on_both_paths
def test_all_to_all_moves_any_type(path):
    def body(rank):
        for dtype in (torch.bool, torch.int64, torch.complex128, torch.float8_e4m3fn):
            values = torch.arange(12).view(2, 2, 3) % 5
            got = shmem_ops.all_to_all(values[rank].flatten().to(dtype))
            assert torch.equal(
                *(x.view(torch.uint8) for x in (got, values[:, rank].flatten().to(dtype)))
            )

    on_ranks(2, body, path)


@pytest.mark.parametrize(("world", "threads"), [(2, 2), (3, 1)])
def test_more_than_the_workspace_holds(world, threads):
    def body(_rank):
        for rows, k, n in [(1100, 130, 3), (1100, 3, 130), (1, 70_000, 1), (1, 1, 70_000)]:
            check_each(dense_calls(world, (rows,), k, n))
            counts = random_counts(world, 2, 2)
            counts[0, -1, 1] = 2 * rows
            check_each(expert_calls(counts, k, n))

    on_ranks(world, body, env={"WORKSPACE_MB": 1}, threads=threads)


@on_both_paths
def test_lopsided_routings(path):
    def body(_rank):
        many, to_one, from_one = torch.zeros(3, 2, 2, 256, dtype=torch.int64)
        many[:, :, [0, 255]] = 1
        to_one[:, 0, 7], from_one[1, :, 9] = 2, 3
        for counts in (many, to_one, from_one, 0 * many, random_counts(2, 256, 3)):
            check_each(expert_calls(counts, 4, 4))

    on_ranks(2, body, path)


@on_both_paths
def test_counts_on_which_two_ranks_disagree_raise_on_all_three(path):
    def body(rank):
        counts = torch.full((3, 3, 2), 400)
        wrong_counts = {"expects 801 from it": [400, 401], "entries differ": [399, 401]}
        for (text, wrong), index in itertools.product(wrong_counts.items(), range(2)):
            reference, calls = list(expert_calls(counts, 128, 128))[index]
            calls[1]["recv_counts"][:2] = wrong
            with pytest.raises(RuntimeError, match=f"rank 0 sends 800 rows to rank 1 .*{text}"):
                run(reference, calls[rank])
            check_each(expert_calls(counts, 8, 8))

    on_ranks(3, body, path, env={"WORKSPACE_MB": 1}, timeout_s=20)


GOOD = {
    "all_to_all": {"x": (4, 3)},
    "alltoall_matmul": {"a": (4, 3), "b": (6, 5)},
    "matmul_alltoall": {"a": (4, 3), "b": (3, 6)},
    "alltoallv_grouped_matmul": {"a": (4, 3), "b": (2, 3, 5)},
    "grouped_matmul_alltoallv": {"a": (4, 3), "b": (2, 3, 5)},
}
INT8 = {"a": integers(4, 3, dtype=torch.int8), "b": integers(3, 6, dtype=torch.int8)}
REFUSALS = [
    ("all_to_all", {"x": integers(3, 2)}, r"x has shape \[3, 2\].*divisible .* 2 ranks"),
    ("all_to_all", {"x": integers()}, "x is a scalar"),
    ("all_to_all", {"x": integers(6, 3)}, r"ranks disagree.*\[6, 3\]"),
    ("alltoall_matmul", {"a": integers(3, 3)}, r"a has shape \[3, 3\].*divisible"),
    ("alltoall_matmul", {"b": integers(3, 5)}, r"b has shape \[3, 5\], but must be \[6, N\]"),
    ("matmul_alltoall", {"b": integers(3, 5)}, r"b has shape \[3, 5\].*dimension 1 .*divisible"),
    ("matmul_alltoall", {"bias": integers(3)}, r"bias has shape \[3\], but must be \[6\]"),
    ("matmul_alltoall", INT8, "a has dtype int8, but must be float16"),
    ("alltoallv_grouped_matmul", {"a": integers(2, 2, 3)}, r"a has shape \[2, 2, 3\]"),
    ("alltoallv_grouped_matmul", {"b": integers(3, 5)}, r"b .* must be \[E, 3, N\]"),
    ("alltoallv_grouped_matmul", {"b": integers(2, 3, 5).half()}, "b has dtype float16"),
    ("alltoallv_grouped_matmul", {"b": integers(2, 3, 6)}, r"ranks disagree.*\[2, 3, 6\]"),
    ("alltoallv_grouped_matmul", {"send_counts": [2, 2]}, "send_counts has 2 entries.*2 ranks x 2"),
    ("alltoallv_grouped_matmul", {"recv_counts": [2**62] * 4}, "recv_counts add up to more"),
    ("grouped_matmul_alltoallv", {"recv_counts": [1, -1, 1, 1]}, r"recv_counts\[1\] is -1"),
    ("grouped_matmul_alltoallv", {"send_counts": [1, 1, 1, 2]}, "add up to 5.*the 4 rows of a"),
]


def test_one_rank_s_mistake_raises_on_both():
    def body(rank):
        for name, changes, text in REFUSALS:
            good = {key: integers(*shape) for key, shape in GOOD[name].items()}
            if "grouped" in name:
                good |= {"send_counts": [1] * 4, "recv_counts": [1] * 4}
            with pytest.raises(RuntimeError, match=f"shmem.{name}: .*{text}"):
                getattr(shmem_ops, name)(**(good | changes if rank == 1 else good))
            getattr(shmem_ops, name)(**good)

    on_ranks(2, body)


def test_the_moe_example():
    script = ROOT / "examples/moe.py"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([*launch, script], env=env, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("match the layer on one rank") == 2
    assert "serially" not in done.stderr


@on_both_paths
def test_countless_rows_without_elements_take_no_time(path):
    def body(_rank):
        a, b, counts = torch.empty(2**40, 0), torch.empty(1, 0, 0), [2**39] * 2
        out, _ = shmem_ops.alltoallv_grouped_matmul(a, b, counts, counts)
        assert shmem_ops.grouped_matmul_alltoallv(out, b, counts, counts).shape == (2**40, 0)

    on_ranks(2, body, path, deadline_s=30)
