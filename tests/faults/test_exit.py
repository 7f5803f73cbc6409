"""Whole programs, whose interpreters shut down as a user's would."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time

import pytest

PROGRAM = """
import os, sys, threading, time, torch, torch.distributed as dist
rank, store = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", init_method=store, rank=rank, world_size=3)
import shmem_ops

assert shmem_ops.all_reduce(torch.ones(2)).tolist() == [3, 3]
# Rank 2 ends last, so rank 1's thread is sure to be waiting still when its program ends.
spare = dist.new_group([1, 2])
if rank != 0:
    spare = spare.group_name
    shmem_ops.all_reduce(torch.ones(2), spare)
shmem_ops.all_reduce(torch.ones(2))
if rank == 0:
    print("waiting", flush=True)
    torch.ops.shmem.all_reduce(torch.ones(2))
elif rank == 1:
    threading.Thread(target=shmem_ops.all_reduce, args=(torch.ones(2), spare), daemon=True).start()
sys.stdin.read()
"""


@pytest.mark.timely
def test_programs_end_cleanly_by_ctrl_c_and_with_a_thread_still_waiting(tmp_path):
    pipes = {name: subprocess.PIPE for name in ("stdin", "stdout", "stderr")}
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as cleanup:
        programs = []
        for rank in range(3):
            command = [sys.executable, "-c", PROGRAM, str(rank), (tmp_path / "store").as_uri()]
            programs.append(cleanup.enter_context(subprocess.Popen(command, env=env, **pipes)))
            cleanup.callback(programs[-1].kill)
        assert select.select([programs[0].stdout], [], [], 120)[0]
        time.sleep(0.5)
        programs[0].send_signal(signal.SIGINT)
        errors = [program.communicate(timeout=60)[1].decode() for program in programs]
    assert [program.returncode for program in programs] == [-signal.SIGINT, 0, 0], errors
    assert errors[0].endswith("KeyboardInterrupt\n")
    assert "RuntimeError" not in errors[0]
    # The store removes its file only if no rank keeps its process group alive to the end.
    assert list(tmp_path.iterdir()) == []
