"""The code between torch_npu and the executor, on the stand-in `npu` device. No NPU takes part."""

import ctypes
import json
import os
import time
import types

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shmem_ops
from shmem_ops._runtime import npu
from support import commands, exchanges, norm, on_stand_in, ranks
from support.cases import every_operator
from support.on_twin import BF16, GOOD
from support.tensors import contiguous, stepped, transposed

pytestmark = pytest.mark.npu


def ones(*shape):
    return torch.ones(shape, device="npu", **BF16)


@pytest.fixture
def command(tmp_path):
    path = os.pathsep.join(map(str, [on_stand_in.install(tmp_path).parent, on_stand_in.STAND_IN]))

    def run(*arguments):
        done = commands.shmem_ops(*arguments, "--device=npu", PYTHONPATH=path)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_stand_in_is_strict():
    def body(_rank):
        x = ones(4)
        # Its address cannot be read, which a system call reports without a crash.
        assert ctypes.CDLL(None).write(os.pipe()[1], ctypes.c_void_p(x.data_ptr()), 8) == -1
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(4)
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(4))
        total = torch.zeros(4, device="npu", **BF16)
        work = dist.all_gather_single(total, x, async_op=True)
        assert total.tolist() == [0] * 4
        work.wait()
        assert total.tolist() == [1] * 4

    on_stand_in.run(1, body)


def test_selftest(command):
    report = command("selftest")
    assert "torch_npu: stand-in" in report
    assert " right and fused, 0 right but serial, 0 failed" in report


def test_bench_runs_every_contender(command):
    """Its times are a host model's, and mean nothing."""
    results = json.loads(
        command("bench", "--shape=8,32,32", "--bytes=4096", "--rounds=1", "--json")
    )
    assert {"allgather_matmul", "all_reduce"} <= {row["operator"] for row in results["results"]}
    assert any("vendor_us" in row for row in results["results"])


@pytest.mark.parametrize("path", ["mte", "sdma", "pipelined"])
def test_every_operator_is_exact(path):
    def body(_rank):
        on_stand_in.move_operands()
        torch.manual_seed(0)
        with ranks.expect_path("serial" if path == "pipelined" else "fused"):
            for shape, layout in [((3, 37, 29), stepped), ((70, 256, 260), contiguous)]:
                for case in every_operator(2, *shape, **BF16, bias=True, a_layout=layout):
                    case.check()
            for reference, calls in exchanges.dense_calls(2, (70, 2), 19, 50, torch.float16):
                exchanges.check(reference, calls, transposed)
            norm.check((5,), 8, 130, torch.bfloat16, stepped)
            counts = exchanges.random_counts(2, 3, 20)
            exchanges.check_each(exchanges.expert_calls(counts, 19, 40, torch.float16))

    on_stand_in.run(2, body, env={"BACKEND" if path == "pipelined" else "NPU_ENGINE": path})


def test_a_training_step_through_the_drop_ins():
    def body(rank):
        from torch.distributed.tensor import Shard
        from torch.distributed.tensor.parallel import parallelize_module

        from shmem_ops.parallel import ColwiseParallel, RowwiseParallel

        def step(model, x):
            optimiser = torch.optim.SGD(model.parameters(), lr=0.25)
            model(x).float().square().sum().div(64).backward()
            optimiser.step()

        def mlp():
            torch.manual_seed(0)
            layers = torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 16)
            return torch.nn.Sequential(*layers).half()

        whole, x = mlp(), torch.randn(8, 16).half()
        step(whole, x)
        styles = {
            "0": ColwiseParallel(input_layouts=Shard(0)),
            "2": RowwiseParallel(output_layouts=Shard(0)),
        }
        mesh = dist.device_mesh.init_device_mesh("npu", (2,))
        sharded = parallelize_module(mlp().npu(), mesh, styles)
        step(sharded, x.chunk(2)[rank].npu().requires_grad_())
        for got, wanted in zip(sharded.parameters(), whole.parameters(), strict=True):
            assert_close(got.full_tensor().cpu(), wanted, atol=1e-3, rtol=2e-3)
        assert ranks.calls("fused") >= 4
        ranks.assert_all_fused()

    on_stand_in.run(2, body)


def test_calls_keep_their_order_across_streams_groups_and_replays():
    """The twin faults on any two kernels that nothing orders."""

    def body(rank):
        other, side, graph = dist.new_group(), torch.npu.Stream(), torch.npu.NPUGraph()
        a, b, x = ones(4, 8), ones(8, 16), ones(3)
        for group in (None, other):
            shmem_ops.all_reduce(x, group)
        with torch.npu.graph(graph):
            y = shmem_ops.matmul_allreduce(a * 2, b) + 1
        for step in range(1, 4):
            before = shmem_ops.all_reduce(x)
            with torch.npu.stream(side):
                a.fill_(step + rank)
                graph.replay()
            between = shmem_ops.all_reduce(x, other)
            with torch.npu.stream(side):
                after = shmem_ops.all_reduce(x)
            torch.npu.synchronize()
            assert y.cpu().eq(16 * (2 * step + 1) + 1).all()
            assert before.tolist() == between.tolist() == after.tolist() == [2] * 3
        ranks.assert_all_fused()
        dist.destroy_process_group()

    on_stand_in.run(2, body)


@pytest.mark.parametrize("has_queue", [True, False])
def test_calls_join_the_task_queue_or_else_empty_it(has_queue):
    def body(_rank):
        if not has_queue:
            npu._ENQUEUE = "of another release"
        library, x = torch.npu.library, ones(3)
        shmem_ops.all_reduce(x)
        torch.npu.synchronize()
        # Long enough for the stand-in's earlier threads to end.
        time.sleep(0.2)
        library.stand_in_delay_task_queue(60_000)
        queued = []
        for _ in range(3):
            x = shmem_ops.all_reduce(x + 1)
            queued.append(library.stand_in_queued_tasks())
        assert queued[2] > queued[1] > queued[0] > 1 if has_queue else max(queued) <= 2, queued
        assert x.tolist() == [22] * 3
        ranks.assert_all_fused()

    on_stand_in.run(2, body)


def test_a_launch_that_the_task_queue_drops_is_not_waited_for():
    def body(_rank):
        library, x = torch.npu.library, ones(3)
        assert shmem_ops.all_reduce(x).tolist() == [2] * 3
        # Long enough for the stand-in's earlier threads to end.
        time.sleep(0.2)
        library.stand_in_delay_task_queue(60_000)
        shmem_ops.all_reduce(x)
        library.stand_in_stop_task_queue()
        start_s = time.monotonic()
        dist.destroy_process_group()
        assert 1 <= time.monotonic() - start_s < 60

    on_stand_in.run(2, body)


def test_a_failed_replay_is_raised_by_the_next_call():
    def body(rank):
        x, graph = ones(3), torch.npu.NPUGraph()
        shmem_ops.all_reduce(x)
        with torch.npu.graph(graph):
            shmem_ops.all_reduce(ones(3 + rank))
        graph.replay()
        torch.npu.synchronize()
        with pytest.raises(RuntimeError, match="ranks disagree"):
            shmem_ops.all_reduce(x)
        assert shmem_ops.all_reduce(x).tolist() == [2] * 3

    on_stand_in.run(2, body)


def test_fractal_weights_are_read_in_place_if_they_are_whole():
    def body(_rank):
        cast, copies, copy = npu.torch_npu().npu_format_cast, [], npu.contiguous_copy
        npu.contiguous_copy = lambda *arguments: copies.append(1) or copy(*arguments)
        torch.manual_seed(0)
        for dtype, (k, n) in [(torch.float16, (300, 270)), (torch.int8, (530, 40))]:
            a, b = (torch.randint(-2, 3, shape).to(dtype) for shape in [(20, k), (k, n)])
            scales = [torch.ones(size, device="npu") for size in (20, n) if dtype == torch.int8]
            whole = cast(b.npu(), 29), cast(b.t().contiguous().npu(), 29).t()
            reshaped = cast(b.view(n, k).npu(), 29).view(k, n)
            sliced = cast(torch.cat([b, b]).npu(), 29)[:k]
            for weight, copied in [(whole[0], 0), (whole[1], 0), (reshaped, 1), (sliced, 1)]:
                copies.clear()
                got = shmem_ops.matmul_allreduce(
                    a.npu(), weight, None, None, *scales, out_dtype=torch.float32
                )
                assert torch.equal(got.cpu(), 2 * a.float() @ b.float())
                assert len(copies) == copied
        ranks.assert_all_fused()

    on_stand_in.run(2, body)


def test_float32_falls_back_to_hccl():
    def body(_rank):
        on_stand_in.move_operands()
        with ranks.expect_path("serial", "multiplies only float16, bfloat16 and int8"):
            for case in list(every_operator(2, 5, 9, 7, bias=True))[:3]:
                case.check()

    on_stand_in.run(2, body)


@pytest.mark.parametrize(
    "settings",
    [
        {"variables": {"HCCL_OP_EXPANSION_MODE": "AIV"}},
        {"options": types.SimpleNamespace(hccl_config={"hccl_op_expansion_mode": 3})},
    ],
)
def test_beside_hccls_aiv_mode_calls_fall_back_and_say_why(settings):
    def body(_rank):
        on_stand_in.move_operands()
        with ranks.expect_path("serial", "could deadlock with HCCL on the vector cores"):
            GOOD.check()

    on_stand_in.run(2, body, **settings)


def test_a_limit_that_is_lowered_later_ends_a_wait_with_our_own_error():
    def body(rank):
        x = ones(3)
        shmem_ops.all_reduce(x)
        if rank == 0:
            torch.npu.set_op_timeout_ms(32_000)
            os.environ["TWIN_CLOCK_SPEED"] = "10"
            shmem_ops.all_reduce(x)
            torch.npu.synchronize()
            time.sleep(0.01)
            with pytest.raises(RuntimeError, match=r"after 30.* rank 1 .*set_op_timeout_ms lifts"):
                shmem_ops.all_reduce(x)

    on_stand_in.run(2, body)
