"""The `shmem-ops` command, as a user runs it."""

import json
import os
import subprocess
import sys

import pytest

from reference import DENSE
from shmem_ops import stats

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def shmem_ops(*arguments, launcher=(), **settings):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **settings}
    command = [sys.executable, *launcher, "-m", "shmem_ops", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=180)


def test_demo_joins_torchruns_ranks():
    done = shmem_ops("demo", launcher=[*TORCHRUN, "--nproc-per-node=3"])
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("MLP on 3 ranks") == 1
    assert "ran fused, and matches serial" in done.stdout
    assert "speed-up" in done.stdout


def test_bench_prints_json():
    done = shmem_ops("bench", "--json", "--shape=3,64,32", "--dtype=f32", "--rounds=1")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)["results"]
    assert [row["operator"] for row in results if row["operator"] in DENSE] == DENSE
    for row in results:
        assert row["fused"]
        assert row["speedup"] == pytest.approx(row["serial_us"] / row["fused_us"])


def test_bench_covers_every_operator_and_int8():
    arguments = ["--shape=4,9,7", "--bytes=100", "--dtype=bf16", "--dtype=int8", "--ranks=3"]
    done = shmem_ops("bench", "--json", "--rounds=1", *arguments)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)["results"]
    assert all(row["fused"] for row in results)
    assert {row["operator"] for row in results} == set(stats())
    assert [row["operator"] for row in results if "over_bf16" in row] == DENSE


def test_bench_prints_a_table_and_marks_what_ran_serially():
    arguments = ["--op=matmul_allreduce", "--shape=2x8x8", "--rounds=1", "--ranks=1"]
    done = shmem_ops("bench", *arguments, SHMEM_OPS_BACKEND="serial")
    assert done.returncode == 0, done.stderr
    row = next(line for line in done.stdout.splitlines() if "2,8,8" in line)
    assert row.endswith("(ran serially)")


def test_a_bad_flag_is_named():
    done = shmem_ops("bench", "--shape=2,8")
    assert done.returncode == 2
    assert "'2,8' is not three sizes" in done.stderr


def test_a_failure_on_a_rank_is_reported_without_a_traceback():
    done = shmem_ops("demo", "--ranks=1", SHMEM_OPS_ISA="abacus")
    assert done.returncode == 1
    assert 'SHMEM_OPS_ISA is "abacus"' in done.stderr
    assert "Traceback" not in done.stderr
