"""Ranks that make different calls all raise, say who passed what, and stay in step."""

import re
import time

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from support import ranks
from support.faults import SharedEvent, good_call, raises_soon

ones = torch.ones
A, B = ones(6, 8), ones(8, 4)
# More dimensions than the text that travels with a header has room for.
DEEP = [1] * 400

# An operator with its arguments, what the odd rank changes, and how the error shows that.
DIFFERENCES = [
    ("allgather_matmul", {"a": A, "b": B}, {"a": ones(7, 8)}, "a=float32[7, 8]"),
    ("allgather_matmul", {"a": A, "b": B}, {"a": ones(0, 8)}, "a=float32[0, 8]"),
    ("allgather_matmul", {"a": ones(0, 8), "b": B}, {"a": A}, "a=float32[6, 8]"),
    ("allgather_matmul", {"a": A, "b": B}, {"gather_index": 1}, "gather_index=1"),
    ("allgather_matmul", {"a": ones(3, 3, 8), "b": B}, {"gather_dim": 1}, "gather_dim=1"),
    ("matmul_reduce_scatter", {"a": A, "b": B}, {"b": ones(8, 0)}, "b=float32[8, 0]"),
    ("matmul_reduce_scatter", {"a": A, "b": B}, {"comm_turn": 2}, "comm_turn=2"),
    ("matmul_reduce_scatter", {"a": ones(6, 6, 8), "b": B}, {"scatter_dim": 1}, "scatter_dim=1"),
    ("matmul_allreduce", {"a": A, "b": B}, {"a": A.half(), "b": B.half()}, "a=float16"),
    ("matmul_allreduce", {"a": A, "b": B}, {"bias": ones(4)}, "bias=float32[4]"),
    ("matmul_allreduce", {"a": A, "b": B}, {"out_dtype": torch.half}, "out_dtype=float16"),
    ("matmul_allreduce", {"a": A, "b": B}, {"reduce_op": "avg"}, "reduce_op=avg"),
    ("matmul_allreduce", {"a": A, "b": B}, {"operator": "allgather_matmul"}, "allgather_matmul("),
    ("all_gather", {"x": A}, {"x": A.int()}, "x=int32"),
    ("all_reduce", {"x": A}, {"x": A.t()}, "x=float32[8, 6]"),
    ("all_reduce", {"x": A}, {"operator": "reduce_scatter"}, "reduce_scatter("),
    ("all_reduce", {"x": A}, {"x": ones(3 << 20)}, "x=float32[3145728]"),
    ("all_reduce", {"x": ones(3 << 20)}, {"x": ones(4 << 20)}, "x=float32[4194304]"),
    ("all_reduce", {"x": ones(*DEEP, 2, 3)}, {"x": ones(*DEEP, 3, 2)}, "x=float32[1, 1"),
]


def call(operator, **arguments):
    return getattr(shmem_ops, operator)(**arguments)


@pytest.mark.timely
@pytest.mark.parametrize(
    ("world", "threads", "path"), [(2, 1, "fused"), (3, 2, "fused"), (3, 1, "serial")]
)
def test_every_rank_says_who_passed_what(world, threads, path):
    def body(rank):
        messages = []
        with ranks.expect_path(path):
            for index, (operator, arguments, changes, shown) in enumerate(DIFFERENCES):
                odd = index % world
                pattern = rf"rank {odd} called ((?!rank).)*{re.escape(shown)}"
                with raises_soon(pattern) as caught:
                    call(**{"operator": operator} | arguments | (changes if rank == odd else {}))
                messages.append(str(caught.value))
                good_call()
        return messages

    env = {"WORKSPACE_MB": 1, "BACKEND": "serial" if path == "serial" else "auto"}
    for messages in ranks.run(world, body, env=env, threads=threads):
        assert all(f"rank {rank} " in text for rank in range(world) for text in messages)


@pytest.mark.timely
def test_a_call_that_never_reaches_the_operator_still_takes_its_turn():
    mistakes = [
        (RuntimeError, {"b": [1.0]}, "'Tensor' for argument 'b'"),
        (RuntimeError, {"b": B, "comm_turn": "2"}, "'int' for argument 'comm_turn'"),
        (RuntimeError, {"b": B, "comm_turn": 1 << 70}, "'int' for argument 'comm_turn'"),
        (RuntimeError, {"b": B, "reduce_op": None}, "'str' for argument 'reduce_op'"),
        (TypeError, {"b": B, "turns": 2}, "unexpected keyword argument 'turns'"),
        (TypeError, {}, "missing 1 required positional argument: 'b'"),
    ]

    def body(rank):
        group = dist.new_group()
        for kind, arguments, reason in mistakes:
            if rank == 0:
                kind, arguments, reason = RuntimeError, {"b": B}, f"rank 1 refused .*{reason}"
            with SharedEvent().raises(f"shmem.matmul_allreduce: .*{reason}", kind):
                shmem_ops.matmul_allreduce(A, group=group, **arguments)
            good_call(group)

    ranks.run(2, body, deadline_s=30)


@pytest.mark.timely
def test_every_side_is_named():
    def body(rank):
        good_call()
        sides = r"rank 0 and rank 3 called .*\[0\].*rank 1 called .*\[1\].*rank 2 called .*\[2\]"
        with raises_soon(sides):
            shmem_ops.all_reduce(ones(rank % 3))
        good_call()

    ranks.run(4, body)


@pytest.mark.timely
def test_nobody_waits_for_a_late_rank_to_learn_of_a_disagreement():
    told = [SharedEvent(), SharedEvent()]

    def body(rank):
        good_call()
        if rank == 2:
            for moment in told:
                moment.wait()
        with raises_soon("rank 0 .*called .*, but rank 1 called"):
            shmem_ops.all_reduce(ones(4 + rank % 2))
        if rank < 2:
            told[rank].mark()
        good_call()

    ranks.run(3, body, deadline_s=30)


@pytest.mark.timely
def test_a_rank_that_is_busy_with_its_own_rows_notices_too():
    def body(rank):
        good_call()
        # Hundreds of tiles before rank 0 first needs anything from its peer.
        b = ones(1, 1).expand(256, 1 << 23) if rank == 0 else ones(256, 1)
        with raises_soon("ranks disagree"):
            shmem_ops.allgather_matmul(ones(16, 256), b)
        good_call()

    ranks.run(2, body)


@pytest.mark.timely
def test_runs_of_failed_calls_leave_nothing_in_the_next_result():
    def body(rank):
        for step in range(300):
            if rank == step % 3:
                time.sleep(0.001)
            x = torch.full((3000,), float(step))
            if step % 5 < 3:
                bad = [x[:1000], x.int(), x[:0]][step % 5]
                with raises_soon("disagree|must be"):
                    shmem_ops.all_reduce(bad if rank == step // 5 % 3 else x)
            else:
                assert shmem_ops.all_reduce(x).eq(3 * step).all()
        ranks.assert_all_fused()

    ranks.run(3, body)


@pytest.mark.timely
def test_workspaces_of_different_sizes(monkeypatch):
    def body(_rank):
        with raises_soon("rank 0 and rank 2 asked .* 2 MiB.*rank 1 asked .* 3 MiB"):
            good_call()
        monkeypatch.setenv("SHMEM_OPS_WORKSPACE_MB", "2")
        good_call()
        ranks.assert_all_fused()

    ranks.run(3, body, env=lambda rank: {"WORKSPACE_MB": 2 + rank % 2})
