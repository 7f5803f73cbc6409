"""`shmem-ops selftest`, and what `bench` does about NPUs where there are none."""

import argparse
import contextlib
import io
import re
from types import SimpleNamespace

import pytest
import torch

import shmem_ops
from shmem_ops._cli import rivals, selftest
from shmem_ops._ops import _fallback
from shmem_ops._runtime import npu
from support import ranks
from support.commands import shmem_ops as command
from support.reference import DENSE


def operators(report, path):
    return set(re.findall(rf"^ *{path}  (\w+)", report, re.MULTILINE))


def test_every_operator_passes_on_the_cpu():
    done = command("selftest", "--ranks=3")
    assert done.returncode == 0, done.stdout + done.stderr
    assert operators(done.stdout, "fused") == set(shmem_ops.stats())
    assert done.stdout.endswith(" 0 right but serial, 0 failed\n")


def test_the_report_says_that_the_twin_is_no_npu():
    done = command("selftest", SHMEM_OPS_BACKEND="twin")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "device: the twin (a host model, not an NPU)" in done.stdout
    assert operators(done.stdout, "fused") == set(shmem_ops.stats())
    assert re.findall(r"fused  (\w+) +int8", done.stdout) == list(DENSE)
    assert done.stdout.endswith(" 0 right but serial, 0 failed\n")


@pytest.mark.parametrize(
    ("backend", "cause"), [("auto", "[1-9].* failed"), ("serial", ": 0 right")]
)
def test_a_wrong_result_or_nothing_fused_does_not_pass(backend, cause):
    def body(rank):
        if rank == 1 and backend == "auto":
            right = _fallback.answers
            _fallback.answers = lambda group, operator, arguments: right(
                group, operator, arguments | ({"bias": None} if operator in DENSE else {})
            )
        report = io.StringIO()
        with contextlib.redirect_stdout(report), pytest.raises(RuntimeError, match=cause):
            selftest._selftest(argparse.Namespace(device="cpu"))
        return report.getvalue()

    report = ranks.run(2, body, env={"BACKEND": backend})[0]
    assert ("warning: shmem-ops is running calls serially" in report) == (backend == "serial")
    assert operators(report, "FAILED") == (set(DENSE) if backend == "auto" else set())
    assert ("on rank 1, it differs from the serial result" in report) == (backend == "auto")


@pytest.mark.parametrize(
    ("arguments", "backend", "message"),
    [
        (["bench", "--device=npu"], "auto", "torch_npu is not installed"),
        (["bench"], "twin", "the twin's times say nothing of an NPU's"),
    ],
)
def test_no_time_is_printed_for_an_npu_that_is_not_there(arguments, backend, message):
    done = command(*arguments, SHMEM_OPS_BACKEND=backend)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr


def test_the_vendor_races_only_if_every_rank_accepts_the_shape():
    def body(rank):
        def all_gather(a, b, communicator, world):
            if rank == 1 and a.shape[1] < 256:
                raise RuntimeError("k is too small")
            return communicator, world

        device = SimpleNamespace(synchronize=lambda: None)
        npu.torch_npu = lambda: SimpleNamespace(npu=device, npu_all_gather_base_mm=all_gather)
        rivals._hccl_name = lambda device: "hccl"
        short, long = (
            rivals.vendor("allgather_matmul", torch.ones(1, k), torch.ones(k, 1)) for k in (8, 256)
        )
        assert short is None
        assert long() == ("hccl", 2)

    ranks.run(2, body)
