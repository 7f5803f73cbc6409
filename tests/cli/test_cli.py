"""The `shmem-ops` command, as a user runs it."""

import json
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import pytest

from shmem_ops import stats
from shmem_ops._cli import main
from shmem_ops._cli.bench.deepspeed import DeepSpeed
from shmem_ops._cli.bench.mpich import Mpich
from support.commands import shmem_ops
from support.reference import DENSE

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def test_demo_joins_torchruns_ranks():
    done = shmem_ops("demo", launcher=[*TORCHRUN, "--nproc-per-node=3"])
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("MLP on 3 ranks") == 1
    one_host, two_hosts = done.stdout.split("on two simulated hosts")
    assert all("ran fused, and matches serial" in part for part in (one_host, two_hosts))
    serial_ms, fused_ms = map(float, re.findall(r"([\d.]+) ms", one_host))
    assert f"speed-up {serial_ms / fused_ms:12.2f}x" in one_host


def test_bench_prints_json_shows_progress_and_draws_a_chart(tmp_path):
    chart = tmp_path / "chart.svg"
    arguments = ["--shape=3,64,32", "--dtype=f32", "--rounds=1", "--progress", f"--chart={chart}"]
    done = shmem_ops("bench", "--json", *arguments, "--rivals")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)["results"]
    assert f"[{len(results)}/{len(results)}]" in done.stderr
    for row in results:
        assert row["fused"]
        assert 0 < row["kernel_us"] < row["fused_us"]
        assert row["speedup"] == pytest.approx(row["serial_us"] / row["fused_us"])
        assert row["speedup_pipelined"] == pytest.approx(row["pipelined_us"] / row["fused_us"])
    dense = [row for row in results if row["operator"] in DENSE]
    assert [row["operator"] for row in dense] == DENSE
    # M is rounded up to 4. Each rank sends half of A, half of the product, or all of it.
    for row, sent_elems in zip(dense, [2 * 64, 2 * 32, 4 * 32], strict=True):
        assert row["bus_gb_s"] == pytest.approx(4 * sent_elems / row["fused_us"] / 1e3)
        halves = row["compute_us"], row["transfer_us"]
        assert row["overlap"] == pytest.approx((sum(halves) - row["fused_us"]) / min(halves))
        assert row["of_read"] == pytest.approx(row["read_us"] / row["fused_us"])
    texts = {element.text for element in ElementTree.parse(chart).iter()}
    assert {f"{row['operator']}, float32" for row in results} <= texts
    assert {f"{row['speedup']:.2f}x" for row in results} <= texts


@pytest.mark.skipif(
    not (Mpich.is_installed() and DeepSpeed.is_installed()), reason="needs shmem-ops[rivals]"
)
def test_bench_races_the_other_libraries_and_leaves_no_files():
    before = set(Path("/dev/shm").glob("deepspeed*"))
    arguments = ["--shape=4,9,7", "--bytes=100", "--dtype", "bf16", "f32", "--rounds=1"]
    # DeepSpeed compiles its library at its first use, which takes minutes on a busy machine.
    done = shmem_ops(
        "bench", "--json", *arguments, "--rivals", "mpich", "deepspeed", deadline_s=900
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)["results"]
    assert {row["operator"] for row in results if "mpich_us" in row} >= {*DENSE, "all_gather"}
    both = [row for row in results if "deepspeed_us" in row]
    assert {row["operator"] for row in both} == {*DENSE[1:], "all_reduce"}
    for row in both:
        best_us = min(row[f"{name}_us"] for name in ("serial", "mpich", "deepspeed"))
        assert row["speedup_best"] == pytest.approx(best_us / row["fused_us"])
    assert set(Path("/dev/shm").glob("deepspeed*")) <= before


def test_bench_covers_every_operator_and_int8():
    arguments = ["--shape=4,9,7", "--bytes=100", "--dtype=bf16", "--dtype=int8", "--ranks=3"]
    done = shmem_ops("bench", "--json", "--rounds=1", *arguments)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)["results"]
    assert all(row["fused"] for row in results)
    assert {row["operator"] for row in results} == set(stats())
    assert [row["operator"] for row in results if "over_bf16" in row] == DENSE


def test_bench_races_one_row_against_torch_s_quantised_kernels():
    arguments = ["--op=matmul_allreduce", "--shape=1,256,64", "--dtype", "w8", "w4", "f32"]
    done = shmem_ops("bench", "--json", "--rounds=1", *arguments, "--rivals")
    assert done.returncode == 0, done.stderr
    *quantised, plain = json.loads(done.stdout)["results"]
    assert [row["dtype"] for row in quantised] == ["int8-weights", "int4-weights"]
    for row in quantised:
        assert (row["m"], row["fused"]) == (1, True)
        assert row["over_torch_quantised"] == pytest.approx(
            row["fused_us"] / row["torch_quantised_us"]
        )
    assert plain["over_onednn"] == pytest.approx(plain["fused_us"] / plain["onednn_us"])


def test_bench_prints_a_table_and_marks_what_ran_serially():
    arguments = ["--op=matmul_allreduce", "--shape=2x8x8", "--rounds=1", "--ranks=1"]
    arguments += ["--model=gpt2-xl", "--tokens=1"]
    done = shmem_ops("bench", *arguments, SHMEM_OPS_BACKEND="serial")
    assert done.returncode == 0, done.stderr
    marked = [line.split()[0] for line in done.stdout.splitlines() if "(ran serially)" in line]
    assert marked == ["2,8,8", "1,1600,1600", "1,6400,1600"]
    assert "hosts 1" in done.stdout
    assert "overlap" not in done.stdout


def test_bench_measures_across_torchruns_nodes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]

    def node(number):
        launcher = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={number}", *meeting]
        arguments = ["--op=matmul_allreduce", "--shape=4,8,8", "--rounds=1"]
        return shmem_ops("bench", *arguments, launcher=launcher, SHMEM_OPS_HOST=f"host-{number}")

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(node, range(2))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "ranks 2, hosts 2" in first.stdout
    assert {"pipelined", "overlap"} <= set(first.stdout.split())
    assert "ran serially" not in first.stdout
    assert not second.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shape=2,8", "'2,8' is not three sizes"),
        ("--chart=chart.png", "'chart.png' is not an .svg file"),
        ("--tokens=4", "--tokens is for --model"),
        ("--model=llama3-8b --op=alltoall_matmul", "--model has shapes only for"),
        ("--rivals=deepspeed --ranks=3", "cannot race deepspeed: it is"),
    ],
)
def test_a_bad_flag_is_named(flags, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["shmem-ops", "bench", *flags.split()])
    with pytest.raises(SystemExit) as ending:
        main()
    assert ending.value.code
    assert message in f"{capsys.readouterr().err}{ending.value.code}"


def test_a_failure_on_a_rank_is_reported_without_a_traceback():
    done = shmem_ops("demo", "--ranks=1", SHMEM_OPS_ISA="abacus")
    assert done.returncode == 1
    assert 'SHMEM_OPS_ISA is "abacus"' in done.stderr
    assert "Traceback" not in done.stderr
