"""What the Ascend back end does when it cannot run a call, on the twin."""

import os
import signal
import sys

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from shmem_ops._ops import _fallback
from support import on_twin, ranks
from support.cases import Case
from support.faults import INTERRUPT_S, SharedEvent, call_that_plans_long
from support.kernel_sites import sites
from support.on_twin import BF16, GOOD, call, check_serial
from support.reference import DENSE


@pytest.mark.parametrize("operator", DENSE[:2])
def test_a_peer_that_never_arrives_gives_an_error(operator):
    def body(rank):
        GOOD.check()
        if rank != 2:
            with pytest.raises(RuntimeError, match=r"timed out .* for rank 2 to start the call"):
                call(operator)
            with pytest.raises(RuntimeError, match=r"unusable.* rank 2 to start the call"):
                call(operator)
        dist.barrier()
        if rank == 2:
            # Their greetings are still there, but their signals say that they gave up.
            with pytest.raises(RuntimeError, match=r"rank [01] gave up"):
                call(operator)
        dist.destroy_process_group()

    on_twin.run(3, body, env={"TIMEOUT_S": 5})


def test_a_peer_that_falls_silent_in_the_middle_of_a_call_gives_an_error():
    def body(rank):
        GOOD.check()
        if rank == 1:
            os.environ["TWIN_MUTE_STEP"] = "1"
            return call("matmul_allreduce").tolist()
        with pytest.raises(RuntimeError, match=r"rank 1 to raise signal 0 to 1 \(lane \d, step"):
            call("matmul_allreduce")

    on_twin.run(2, body, env={"TIMEOUT_S": 5})


@pytest.mark.parametrize("seed", range(3))
def test_ranks_that_disagree_all_raise_and_go_on(seed):
    def body(rank):
        for operator in DENSE:
            with pytest.raises(RuntimeError, match=rf"ranks disagree.*called {operator}\(a="):
                call(operator, rows=600 if rank == seed else 300)
            GOOD.check()
        ranks.assert_all_fused()

    on_twin.run(3, body, seed=seed)


def test_a_refused_call_raises_everywhere_and_the_group_goes_on():
    def body(rank):
        # The first is also the call that connects.
        for _ in range(2):
            message = "must be divisible" if rank == 1 else "rank 1 refused its call"
            with pytest.raises(RuntimeError, match=message):
                call("matmul_reduce_scatter", rows=7 if rank == 1 else 6)
            GOOD.check()
        ranks.assert_all_fused()

    on_twin.run(3, body)


def test_float32_products_run_serially_and_the_rest_stays_fused():
    def body(_rank):
        with ranks.expect_path("serial", "multiplies only float16, bfloat16 and int8"):
            for operator in DENSE:
                Case(operator, (4, 8), 5).check()
        GOOD.check()
        assert ranks.calls("fused") == 1

    on_twin.run(2, body)


def test_a_missing_library_means_serial():
    def lose_it(rank):
        if rank == 1:
            sys.prefix = "/nowhere"

    check_serial(2, "libshmem_ops_twin.so is missing (run `make twin`) on rank 1", lose_it)


def test_a_failed_known_answer_run_means_serial():
    def break_the_kernel(rank):
        if rank == 1:
            os.environ["TWIN_SKIP"] = next(s.place for s in sites() if "M_FIX" in s.text)

    check_serial(2, "failed its known-answer run", break_the_kernel)


def test_a_wrong_known_answer_means_serial():
    def disagree_with_the_kernel(rank):
        if rank == 1:
            right = _fallback.answers
            _fallback.answers = lambda *call: [x + 1 for x in right(*call)]

    check_serial(2, "failed its known-answer run", disagree_with_the_kernel)


@pytest.mark.parametrize(
    ("world", "settings", "reason"),
    [
        (2, {"soc": "Ascend310P3"}, "an Ascend310P3 with 3 blocks, which is not an Atlas A2 or A3"),
        (9, {}, "it has 9 ranks on one server, but at most 8"),
        (2, {"env": {"WORKSPACE_MB": 50_000}}, "aclshmemx_set_attr_uniqueid_args failed"),
    ],
)
def test_an_unsupported_group_means_serial(world, settings, reason):
    check_serial(world, reason, **settings)


def test_a_group_uses_as_many_blocks_as_its_smallest_device_has():
    def body(rank):
        os.environ["TWIN_BLOCKS"] = str([5, 2][rank])
        Case("allgather_matmul", (300, 8), 600, **BF16).check()
        ranks.assert_all_fused()

    on_twin.run(2, body)


def test_workspaces_must_match():
    def body(_rank):
        with pytest.raises(RuntimeError, match=r"rank 0 asked for a workspace of 1 MiB.* of 2 MiB"):
            call("matmul_allreduce")

    on_twin.run(2, body, env=lambda rank: {"WORKSPACE_MB": rank + 1})


def test_calls_that_do_not_wait_raise_late_but_never_go_serial_alone():
    def body(rank):
        os.environ["TWIN_QUEUES"] = "1"
        # Queued calls use their tensors after they have returned.
        a, b = torch.ones(8, 8, **BF16), torch.ones(8, 4, **BF16)

        def serial_call(rows=2):
            return shmem_ops.matmul_allreduce(torch.ones(rows, 8), torch.ones(8, 4))

        kept = [shmem_ops.matmul_allreduce(a, b) for _ in range(5)]
        with pytest.warns(RuntimeWarning, match="only float16, bfloat16 and int8"):
            assert serial_call().eq(16).all()
        assert all(y.eq(16).all() for y in kept)

        with pytest.raises(RuntimeError, match="ranks disagree"):
            serial_call(2 + rank)
        assert serial_call().eq(16).all()

        # Rank 0's call cannot fail before rank 1 has made its own, and so must return.
        if rank == 0:
            kept.append(shmem_ops.matmul_allreduce(a, b))
        dist.barrier()
        if rank == 1:
            with pytest.raises(RuntimeError, match="b has shape"):
                shmem_ops.matmul_allreduce(a, b[1:])
        assert serial_call().eq(16).all()
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"queued before it .* rank 1 refused"):
                shmem_ops.matmul_allreduce(a[:0], b)
        else:
            shmem_ops.matmul_allreduce(a[:0], b)
        assert serial_call().eq(16).all()

    on_twin.run(2, body)


@pytest.mark.timely
def test_ctrl_c_during_planning_refuses_the_call():
    def body(rank):
        GOOD.check()
        if rank == 0:
            (pressed := SharedEvent()).send(signal.SIGINT, after_s=0.1)
            with pressed.raises(None, KeyboardInterrupt, INTERRUPT_S):
                call_that_plans_long(1 << 34)
        else:
            with pytest.raises(RuntimeError, match="rank 0 refused"):
                call("allgather_matmul")
        GOOD.check()

    on_twin.run(2, body, deadline_s=30)
