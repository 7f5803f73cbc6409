"""The operators under `torch.library.opcheck` and `torch.compile`."""

import pytest
import torch
import torch._dynamo.testing  # Imported once here, and not again by every rank.
import torch._inductor.compile_fx
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import shmem_ops
from support import ranks

ops = torch.ops.shmem
pytestmark = pytest.mark.usefixtures("compiler_cache")


def numbers(*shape):
    return torch.randint(-2, 3, shape).float().requires_grad_()


def assert_same_step(got, expected, inputs):
    torch.testing.assert_close(got, expected)
    gradients = (torch.autograd.grad(out.square().sum(), inputs) for out in (got, expected))
    torch.testing.assert_close(*gradients)


def test_opcheck():
    def body(rank):
        torch.manual_seed(rank)
        a, b, bias = numbers(2, 4, 3), numbers(3, 5), numbers(5)
        for operator, arguments, options in [
            (ops.allgather_matmul, (a, b, "", bias), {"gather_dim": -2}),
            (ops.allgather_matmul, (a, b), {"gather_index": 1, "gather_output": False}),
            (ops.matmul_reduce_scatter, (a, b, "", bias), {"scatter_dim": 1, "reduce_op": "avg"}),
            (ops.matmul_allreduce, (a, b), {"out_dtype": torch.bfloat16}),
            (ops.all_gather, (a,), {"gather_dim": -1}),
            (ops.reduce_scatter, (a,), {}),
            (ops.all_reduce, (a,), {}),
            (ops._matmul, (a, b, bias), {}),
        ]:
            torch.library.opcheck(operator.default, arguments, options)
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_one_whole_graph_serves_every_length():
    def body(rank):
        torch.manual_seed(rank)
        mesh = init_device_mesh("cpu", (2,))

        def block(x, up, down):
            hidden, _ = shmem_ops.allgather_matmul(
                x, up.t(), mesh, gather_dim=1, gather_output=False
            )
            out = shmem_ops.matmul_reduce_scatter(
                hidden.relu(), down.t(), mesh.get_group(), scatter_dim=1
            )
            return x + shmem_ops.all_reduce(out, reduce_op="avg")

        counter = torch._dynamo.testing.CompileCounterWithBackend("inductor")
        compiled = torch.compile(block, backend=counter, fullgraph=True, dynamic=True)
        for length in (5, 7, 12):
            inputs = numbers(3, length, 4), numbers(6, 4), numbers(4, 6)
            assert_same_step(compiled(*inputs), block(*inputs), inputs)
        assert counter.frame_count == 1
        ranks.assert_all_fused()

    ranks.run(2, body, deadline_s=300)


def test_autocast_and_checkpointing_inside_a_graph():
    def block(x, up, down):
        hidden, _ = shmem_ops.allgather_matmul(x, up)
        return shmem_ops.matmul_reduce_scatter(hidden.relu(), down)

    def model(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(block, *inputs, use_reentrant=False)

    def body(rank):
        torch.manual_seed(rank)
        inputs = numbers(3, 4), numbers(4, 6), numbers(6, 4)
        got = torch.compile(model, backend="aot_eager", fullgraph=True)(*inputs)
        assert got.dtype == torch.bfloat16
        assert_same_step(got, model(*inputs), inputs)

    ranks.run(2, body)


def test_calls_are_neither_dropped_nor_reordered_where_ranks_use_them_differently():
    def body(rank):
        def program(x, y):
            first, second = ops.all_reduce(x), ops.all_reduce(y)
            third = ops.matmul_reduce_scatter(x, y)
            return (third, second, first) if rank else (second,)

        results = torch.compile(program, fullgraph=True)(torch.ones(4, 4), torch.full((4, 4), 3.0))
        assert [x.unique().item() for x in results] == ([24, 6, 2] if rank else [6])
        assert ranks.calls("fused") == 3

    ranks.run(2, body, deadline_s=300)


def test_kv_shuffle_keeps_its_turn_whether_or_not_a_rank_uses_its_caches():
    def body(rank):
        def program(x, y, table, blocks):
            k, v = y @ y, y @ x
            first = ops.all_reduce(x)
            ops.kv_shuffle(k, v, table, blocks, blocks)
            second = ops.all_reduce(first)
            return (second, first, k) if rank else (first,)

        x, y = torch.ones(2, 2), torch.full((2, 2), 2.0 - rank)
        table, blocks = torch.tensor([[1, 0], [0, 1]]), torch.tensor([1])
        with torch.inference_mode():
            results = torch.compile(program, fullgraph=True)(x, y, table, blocks)
        expected = [[4, 4], [2, 2], [2, 8]] if rank else [[2, 2]]
        assert [result[:, 0].tolist() for result in results] == expected
        assert ranks.calls("fused") == 3

    ranks.run(2, body, deadline_s=300)


def test_a_bad_compiled_call_raises_on_every_rank():
    def body(rank):
        compiled = torch.compile(shmem_ops.matmul_allreduce, backend="aot_eager", fullgraph=True)
        with pytest.raises(RuntimeError, match=r"b has shape \[9, 2\], but must be \[8, N\]"):
            compiled(torch.ones(4, 8), torch.ones(8 + rank, 2))
        assert shmem_ops.all_reduce(torch.ones(1)).item() == 2

    ranks.run(2, body)


def test_the_disk_cache_tells_group_sizes_apart():
    def body(_rank):
        gathered = torch.compile(lambda x: ops.all_gather(x), fullgraph=True)(torch.ones(3))
        assert gathered.shape == (3 * dist.get_world_size(),)

    for world in (1, 2):
        ranks.run(world, body, deadline_s=300)


def test_meta_tensors_give_shapes_without_a_call():
    def body(_rank):
        a, b = torch.empty(3, 4, device="meta"), torch.empty(4, 5, device="meta")
        assert [x.shape for x in shmem_ops.allgather_matmul(a, b)] == [(6, 5), (6, 4)]
        assert ranks.calls("fused") == 0

    ranks.run(2, body)
