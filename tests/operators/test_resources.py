"""Memory and cores: a call takes what it is given, and no more."""

import os
import time
from pathlib import Path

import pytest
import torch

import shmem_ops
from support import ranks
from support.faults import status_bytes

MIB = 1 << 20
# Packing buffers, the plan, and the ends of huge pages.
FIXED_BYTES = 16 * MIB


@pytest.mark.parametrize(
    ("operator", "rows", "options"),
    [
        ("allgather_matmul", 10_240, {"gather_output": False}),
        ("allgather_matmul", 10_240, {"gather_dim": 1}),
        ("matmul_reduce_scatter", 20_480, {"scatter_dim": 1}),
        ("matmul_allreduce", 20_480, {}),
    ],
)
def test_memory_beyond_the_results_is_bounded(operator, rows, options):
    k, n = (2048, 64) if operator == "allgather_matmul" else (64, 2048)

    def body(_rank):
        call = getattr(shmem_ops, operator)
        # Strided, so that a hidden contiguous copy would show too.
        a = torch.ones(4, rows // 4, k).transpose(0, 1)
        b = torch.ones(n, k).t()
        call(a[:2], b, **options)
        Path("/proc/self/clear_refs").write_text("5")
        before_bytes = status_bytes("VmRSS")
        results = call(a, b, **options)
        grown_bytes = status_bytes("VmHWM") - before_bytes
        results = results if isinstance(results, tuple) else (results,)
        # Each rank maps its peer's workspace as well as its own.
        assert grown_bytes <= sum(x.nbytes for x in results) + 2 * 4 * MIB + FIXED_BYTES
        assert results[0].eq(k if operator == "allgather_matmul" else 2 * k).all()
        ranks.assert_all_fused()

    ranks.run(2, body, env={"WORKSPACE_MB": 4})


@pytest.mark.timely
def test_waiting_ranks_sleep():
    def body(rank):
        x = torch.ones(4)
        shmem_ops.all_reduce(x)
        if rank == 0:
            time.sleep(2)
        before_s = time.process_time()
        assert shmem_ops.all_reduce(x).eq(8).all()
        return time.process_time() - before_s

    # Seven ranks that spun would burn two seconds on each core.
    assert sum(ranks.run(8, body)) < 0.5


@pytest.mark.timely
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_it_uses_torchs_threads(threads):
    def busy_ticks():
        tasks = Path("/proc/self/task").iterdir()
        return {task.name: int((task / "schedstat").read_text().split()[0]) for task in tasks}

    def body(_rank):
        a = torch.ones(1024, 1024)
        shmem_ops.matmul_allreduce(a, a)
        before = busy_ticks()
        for _ in range(20):
            shmem_ops.matmul_allreduce(a, a)
        spent = [ticks - before.get(task, 0) for task, ticks in busy_ticks().items()]
        assert len(os.listdir("/proc/self/task")) == len(before)
        return sum(ticks > sum(spent) / 20 for ticks in spent)

    assert ranks.run(1, body, threads=threads) == [threads]


def test_calls_leak_nothing():
    def body(_rank):
        x = torch.ones(2, 2)

        def resident_after(calls):
            for _ in range(calls):
                torch.ops.shmem.matmul_allreduce(x, x, "", x[0], out_dtype=torch.float32)
            return status_bytes("RssAnon")

        before_bytes = resident_after(1000)
        # The smallest block that the allocator hands out would add up to 3 MiB.
        assert resident_after(100_000) - before_bytes < MIB
        ranks.assert_all_fused()

    ranks.run(1, body)


def test_experts_keep_their_temporaries_up_to_a_limit():
    def body(_rank):
        def call(tokens, inner):
            ids = torch.zeros(tokens, 1, dtype=torch.int64)
            experts = torch.ones(1, 1, 2 * inner), torch.ones(1, inner, 1)
            out = shmem_ops.moe_ffn(
                torch.ones(tokens, 1), ids, 1.0 + ids, *experts, activation="relu"
            )
            assert out.eq(inner).all()

        call(1, 1)
        before_bytes = status_bytes("RssAnon")
        # The hidden rows are 48 MiB, and then 300 MiB.
        call(192, 1 << 16)
        assert status_bytes("RssAnon") - before_bytes >= 48 * MIB
        call(1200, 1 << 16)
        assert status_bytes("RssAnon") - before_bytes < FIXED_BYTES
        ranks.assert_all_fused()

    ranks.run(1, body)
