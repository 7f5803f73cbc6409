"""Runs programs as a user would."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def shmem_ops(*arguments, launcher=(), deadline_s=180, **settings):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **settings}
    command = [sys.executable, *launcher, "-m", "shmem_ops", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=deadline_s)


def python(*arguments):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


def torchrun(world, *arguments):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python("-m", "torch.distributed.run", *loopback, f"--nproc-per-node={world}", *arguments)
