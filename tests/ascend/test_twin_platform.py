"""The platform's limits and engines, on the twin: timeouts, sets of cards, and SDMA."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from support import exchanges, int8, norm, on_twin, ranks
from support.cases import Case, every_operator
from support.on_twin import BF16, GOOD, call
from support.tensors import contiguous
from support.top_k import Layer

SDMA = {"NPU_ENGINE": "sdma"}


def test_a_peer_that_is_20_minutes_late_is_waited_for():
    def body(rank):
        GOOD.check()
        if rank == 0:
            os.environ["TWIN_CLOCK_SPEED"] = "1000"
        dist.barrier()
        time.sleep(1.3 * rank)
        GOOD.check()
        ranks.assert_all_fused()

    on_twin.run(2, body, env={"TIMEOUT_S": 36_000})


def test_a_limit_that_the_runtime_will_not_raise_is_stated_and_kept():
    def body(rank):
        os.environ["TWIN_MAX_OP_S"] = "640"
        with pytest.warns(RuntimeWarning, match="at most 600 s.*set_op_timeout_ms lifts"):
            GOOD.check()
        if rank == 0:
            os.environ["TWIN_CLOCK_SPEED"] = "100"
            with pytest.raises(RuntimeError, match=r"after 600.* rank 1 .*set_op_timeout_ms lifts"):
                call("matmul_allreduce")

    on_twin.run(2, body, env={"TIMEOUT_S": 1800})


def test_leaving_does_not_wait_past_the_timeout_for_a_peer_that_stays():
    def body(rank):
        group = dist.new_group()
        GOOD.check(group, seed=1)
        if rank == 0:
            os.environ["TWIN_CLOCK_SPEED"] = "20"
            dist.destroy_process_group(group)

    on_twin.run(2, body, env={"TIMEOUT_S": 20}, deadline_s=60)


def test_a2_cards_in_different_sets_of_eight_use_roce():
    def body(rank):
        os.environ["TWIN_CARD"] = str([0, 7, 8][rank])
        for case in every_operator(3, 5, 40, 24, **BF16):
            case.check()
        ranks.assert_all_fused()

    on_twin.run(3, body)


@pytest.mark.parametrize(("hosts", "blocks"), [("aa", 2), ("aab", 4), ("aaa", 25)])
def test_every_operator_over_sdma(hosts, blocks):
    world = len(hosts)

    def body(rank):
        torch.manual_seed(0)
        for case in every_operator(world, 140, 300, 270, **BF16, bias=True):
            case.check()
        for reference, calls in exchanges.dense_calls(world, (70, 2), 130, 130, torch.float16):
            exchanges.check(reference, calls, contiguous)
        exchanges.check_each(
            exchanges.expert_calls(torch.full((world, world, 2), 150), 130, 130, torch.float16)
        )
        int8.check_shapes(rank, world, [(130, 260, 140)])
        norm.check((140,), 8, 256, torch.bfloat16)
        (layer := Layer(dtype=torch.bfloat16)).check_exchanges()
        layer.check()
        caches, table = torch.arange(6e4 * 3).view(2, 3, -1), [[1, 0], [0, 1], [-1, 0]][:world]
        mine = caches + rank
        shmem_ops.kv_shuffle(*mine, torch.tensor(table), *torch.tensor([[0, 1], [1, 2]]))
        assert torch.equal(mine[:, 1:], caches[:, :2] if rank == 1 else caches[:, 1:] + rank)
        assert all(paths["fused"] for paths in shmem_ops.stats().values())
        ranks.assert_all_fused()

    on_twin.run(world, body, blocks=blocks, env=lambda rank: {**SDMA, "HOST": hosts[rank]})


def test_an_sdma_put_that_never_arrives_is_not_signalled():
    def body(rank):
        GOOD.check()
        if rank == 0:
            os.environ["TWIN_MUTE_SDMA"] = "1"
        message = "rank 0 gave up" if rank else "an SDMA put to rank 1 did not arrive"
        with pytest.raises(RuntimeError, match=message):
            shmem_ops.all_gather(torch.ones(1 << 14))

    on_twin.run(2, body, env=SDMA)


def test_a_second_group_cannot_have_sdma_and_says_so():
    def body(_rank):
        GOOD.check()
        with pytest.warns(RuntimeWarning, match="puts use MTE though"):
            Case("all_gather", (1 << 14,)).check(dist.new_group())
        ranks.assert_all_fused()

    on_twin.run(2, body, env=SDMA)
