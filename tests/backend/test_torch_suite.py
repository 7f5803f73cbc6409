"""A quick part of torch's own suite for back ends. `tests/torch_suite.py` runs all of it."""

import subprocess
import sys
from pathlib import Path

QUICK = [
    "DistributedDataParallelCPU",
    "all_gather_coalesced_with_empty",
    "all_gather_full_group",
    "all_reduce_coalesced_product",
    "all_reduce_sum_async",
    "broadcast_full_group",
    "gather_full_group",
    "reduce_min",
    "scatter_complex",
    "send_recv_any_source",
    "sparse_all_reduce_sum",
]


def test_a_quick_part():
    script, names = Path(__file__).parents[1] / "torch_suite.py", "|".join(QUICK)
    command = [sys.executable, script, "--only", f"^test_({names})$"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert run.stdout.splitlines()[-1:] == [f"{len(QUICK)} passed"], run.stdout + run.stderr
