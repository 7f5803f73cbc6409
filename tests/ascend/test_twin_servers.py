"""Ascend groups that span servers, whose ranks reach each other over RoCE, on the twin."""

import os

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from support import exchanges, int8, norm, on_twin, ranks
from support.cases import Case, every_operator
from support.exchanges import check_each, random_counts
from support.on_twin import BF16, GOOD, call, check_serial
from support.tensors import contiguous
from support.top_k import Layer


def on_servers(servers, **variables):
    """Settings that put rank `r` on the server `servers[r]`, with the smallest workspace."""
    return {"env": lambda rank: {"HOST": servers[rank], "WORKSPACE_MB": 1, **variables}}


@pytest.mark.parametrize(("servers", "blocks"), [("ab", 2), ("aab", 5), ("abab", 3)])
def test_every_operator(servers, blocks):
    world = len(servers)

    def body(rank):
        torch.manual_seed(0)
        # The last has enough rounds to reuse each stage.
        for shape in [(0, 8, 8), (1, 1, 1), (19, 37, 29), (1500 // world, 130, 140)]:
            for case in every_operator(world, *shape, **BF16, bias=True):
                case.check()
        for reference, calls in exchanges.dense_calls(world, (70, 2), 19, 50, torch.float16):
            exchanges.check(reference, calls, contiguous)
        counts = random_counts(world, 3, 20)
        counts[-1, 0, 2] = 900
        check_each(exchanges.expert_calls(counts, 100, 90, torch.float16))
        norm.check((19,), 8, 130, torch.bfloat16)
        int8.check_shapes(rank, world, [(3, 40, 21)])
        (layer := Layer(dtype=torch.bfloat16)).check_exchanges()
        layer.check()

        caches = torch.arange(6 * 30_000.0).view(2, 3, -1)
        mine, table = caches + rank, [[1, 0], [0, 1], [-1, 0], [-1, 0]][:world]
        if servers == "aab":
            table = [[-1, 0], [2, 1], [1, 0]]
        shmem_ops.kv_shuffle(*mine, torch.tensor(table), *torch.tensor([[0, 2], [2, 1]]))
        expected = caches + rank
        if rank == 1:
            expected[:, [2, 1]] = caches[:, [0, 2]] + table[1][0]
        assert torch.equal(mine, expected)
        assert all(paths["fused"] for paths in shmem_ops.stats().values())
        ranks.assert_all_fused()

    on_twin.run(world, body, blocks=blocks, seed=world, **on_servers(servers))


def test_more_a2s_than_one_server_links():
    on_twin.check_all(
        9, [Case("matmul_allreduce", (9, 40), 24, **BF16)], blocks=2, **on_servers("aaaaabbbb")
    )


def test_an_acknowledgement_that_rests_through_an_epoch_wrap_around_is_not_believed():
    rare = Case("matmul_reduce_scatter", (600, 8), 64, **BF16, options={"comm_turn": 3})

    def body(_rank):
        rare.check()
        for _ in range(255):
            assert shmem_ops.all_reduce(torch.ones(1)) == 2
        rare.check()
        ranks.assert_all_fused()

    on_twin.run(2, body, blocks=2, **on_servers("ab"))


def test_ranks_that_disagree_or_refuse_raise_and_go_on():
    def body(rank):
        with pytest.raises(RuntimeError, match="ranks disagree"):
            call("allgather_matmul", rows=600 if rank == 2 else 300)
        GOOD.check()
        with pytest.raises(RuntimeError, match=r"must be divisible|rank 2 refused its call"):
            call("matmul_reduce_scatter", rows=7 if rank == 2 else 6)
        GOOD.check()
        ranks.assert_all_fused()

    on_twin.run(3, body, **on_servers("aab"))


def test_a_link_that_fails_in_a_call_gives_an_error():
    def body(rank):
        GOOD.check()
        if rank == 1:
            os.environ["TWIN_MUTE_STEP"] = "1"
            return call("matmul_allreduce").tolist()
        with pytest.raises(RuntimeError, match=r"timed out .* rank 1 to raise signal 0"):
            call("matmul_allreduce")

    on_twin.run(2, body, **on_servers("ab", TIMEOUT_S=5))


def test_one_group_at_a_time_has_the_roce_engine():
    def body(rank):
        first, second, third = (dist.new_group() for _ in range(3))
        near = dist.new_group([0, 1])
        GOOD.check(first, seed=1)
        if rank < 2:
            GOOD.check(near, seed=1)
        dist.destroy_process_group(first)
        GOOD.check(second, seed=1)
        ranks.assert_all_fused()
        with pytest.warns(RuntimeWarning, match="another group that does has SHMEM's only RoCE"):
            GOOD.check(third, seed=1)
        assert ranks.calls("serial") == 1

    on_twin.run(3, body, **on_servers("aab"))


def test_a_super_pod_is_one_server():
    def body(rank):
        os.environ["TWIN_POD"] = "778"[rank]
        pod = dist.new_group([0, 1])
        GOOD.check()
        # The first group has the RoCE engine, so this one runs fused only if it needs none.
        if rank < 2:
            GOOD.check(pod, seed=1)
        ranks.assert_all_fused()

    on_twin.run(3, body, soc="Ascend910_9391", **on_servers("abc"))


def test_servers_that_are_taken_for_one_fail_the_known_answer_run():
    def move(rank):
        os.environ["TWIN_SERVER"] = str(rank)

    check_serial(2, "is on another server, which only RoCE reaches", move)
