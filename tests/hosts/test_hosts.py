"""Groups on several hosts give the results that they would on one."""

import os
import re
import socket
from pathlib import Path

import pytest
import torch

import shmem_ops
from shmem_ops import symm
from support import int8, network, ranks
from support.cases import every_operator
from support.exchanges import check_each, dense_calls, expert_calls, random_counts
from support.faults import good_call, raises_soon
from support.kv_shuffle import check_blocks
from support.network import Loopback, namespaces, on_hosts, use_the_systems_ucx


def check_every_operator(rank):
    world = torch.distributed.get_world_size()
    for shape in [(1, 8, 8), (0, 8, 8), (70, 33, 19), (300, 500, 400)]:
        for case in every_operator(world, *shape, bias=True):
            case.check()
    check_each(dense_calls(world, (200,), 300, 40))
    check_each(expert_calls(random_counts(world, 3, 200), 300, 20))
    int8.check_shapes(rank, world, [(40, 130, 67)])


@pytest.mark.parametrize(
    ("make", "sizes"),
    [(namespaces, (1, 1)), (namespaces, (2, 1)), (namespaces, (2, 2)), (Loopback, (1, 2))],
)
def test_every_operator(make, sizes):
    # The least workspace takes many rounds, and the usual one few.
    env = {"WORKSPACE_MB": 1 if make is namespaces else 64}
    on_hosts(make(*sizes), check_every_operator, env=env)


def test_three_hosts_with_threads_and_a_kv_shuffle():
    def body(rank):
        check_blocks(rank)
        for case in every_operator(5, 70, 200, 100):
            case.check()

    on_hosts(Loopback(2, 2, 1), body, env={"WORKSPACE_MB": 1}, threads=2)


def test_the_systems_own_ucx(monkeypatch):
    use_the_systems_ucx(monkeypatch)

    def body(rank):
        check_every_operator(rank)
        assert re.search(r" /usr/lib/.*libucp", Path("/proc/self/maps").read_text())

    on_hosts(Loopback(1, 1), body)


def test_gathered_rows_cross_to_a_host_once():
    hosts, x = namespaces(2, 2), torch.ones(256, 4096)

    def body(_rank):
        good_call()
        before_bytes = hosts.sent_bytes()
        good_call()
        shmem_ops.allgather_matmul(x, torch.ones(4096, 8))
        good_call()
        assert 0.9 < (hosts.sent_bytes() - before_bytes) / (2 * x.nbytes) < 1.2

    on_hosts(hosts, body)


def test_signals_outlast_the_epoch_wrap_and_a_renewal():
    def body(rank):
        for step in range(1100):
            assert shmem_ops.all_reduce(torch.tensor([float(step + rank)])) == 2 * step + 1

    on_hosts(Loopback(1, 1), body)


@pytest.mark.timely
def test_disagreement_is_found_and_survived():
    def body(rank):
        for _ in range(3):
            with raises_soon(r"rank 0 and rank 1 called all_gather.*but rank 2 called all_gather"):
                shmem_ops.all_gather(torch.ones(100_000 + rank // 2))
            with raises_soon("reduce_op"):
                shmem_ops.all_reduce(torch.ones(4), reduce_op="max" if rank == 2 else "sum")
            good_call()

    on_hosts(Loopback(2, 1), body)


def test_without_ucx_the_group_runs_serially_with_one_warning():
    def body(rank):
        if rank == 1:
            os.environ["UCX_HOME_PATH"] = os.environ["TEST_FOLDER"]
        with ranks.expect_path("serial", "different hosts, and on rank 1 UCX cannot be loaded"):
            for case in every_operator(2, 3, 8, 4):
                case.check()
        with pytest.raises(RuntimeError, match=r"cannot reach each other's memory.*UCX"):
            symm.empty(4, torch.int32)
        symm.barrier()

    ranks.run(2, body, enter=Loopback(1, 1).enter)


@pytest.mark.parametrize("sizes", [(2,), (1, 1)], ids=str)
def test_one_host_opens_no_port_and_one_machine_none_beyond_loopback(sizes):
    def listeners():
        listens = (socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        return {copy.getsockname() for copy in network.tcp_sockets() if copy.getsockopt(*listens)}

    def body(_rank):
        before = listeners()
        good_call()
        addresses = {address for address, *_ in listeners() - before}
        assert addresses == (set() if len(sizes) == 1 else {"127.0.0.1"})
        assert ("libucp" in Path("/proc/self/maps").read_text()) == (len(sizes) > 1)

    on_hosts(Loopback(*sizes), body)
