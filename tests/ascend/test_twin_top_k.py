"""The operators on top-k choices through the Ascend kernel, on the twin."""

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from support import on_stand_in, on_twin, ranks
from support.top_k import Layer, check_bad_ids, varied


@pytest.mark.parametrize(
    ("world", "servers", "dtype"), [(2, 1, torch.float16), (3, 2, torch.bfloat16)]
)
def test_results_and_mistakes(world, servers, dtype):
    def body(rank):
        for layer in varied(dtype):
            layer.check_exchanges()
            layer.check()
        Layer(dtype=dtype).check(gradients=True)
        check_bad_ids(dtype, 6, ["token 3 .* does not exist", "expert -2", "expert 1 twice"])
        x, ids, weights, *_ = (layer := Layer(dtype=dtype).draw()).arguments()
        with pytest.raises(RuntimeError, match=r"max_tokens|refused"):
            shmem_ops.moe_ffn(*layer.arguments(), max_tokens=1)
        rows, _, handle = shmem_ops.moe_dispatch(x, ids, world * layer.experts)
        with pytest.raises(RuntimeError, match="rank 1 refused"):
            shmem_ops.moe_combine(rows[: 0 if rank == 1 else None], weights, handle)
        with pytest.raises(RuntimeError, match="does not exist"):
            shmem_ops.moe_combine(rows, weights, handle + 1000)
        layer.check()

    on_twin.run_fused(world, body, lambda rank: {"HOST": rank % servers})


def test_several_phases_tiles_and_messages():
    def body(_rank):
        sizes = {"experts": 4, "k": 4, "width": 1100, "inner": 8, "max_tokens": 256}
        Layer(tokens=(140, 30), dtype=torch.bfloat16, **sizes).check()
        Layer(tokens=(150, 3), dtype=torch.bfloat16, routing="one", **sizes).check()

    on_twin.run_fused(2, body)


@pytest.mark.npu
def test_one_captured_graph_serves_every_routing_and_reports_a_bad_one_late():
    def body(rank):
        torch.manual_seed(0)
        layer = Layer(tokens=(5, 9), dtype=torch.bfloat16, max_tokens=9, is_transposed=True)
        inputs, graph = [own.npu() for own in layer.draw().arguments()], torch.npu.NPUGraph()
        layer.check(device="npu")
        Layer(dtype=torch.bfloat16).check(device="npu")
        with torch.npu.graph(graph):
            out = layer.ffn(*inputs)

        def replayed(*arguments):
            for target, own in zip(inputs, arguments, strict=True):
                target.copy_(own)
            graph.replay()
            torch.npu.synchronize()
            return out

        for layer.routing in ("even", "one", "none", "holes"):
            layer.check(replayed)
        x, ids, *others = layer.arguments()
        replayed(x, ids + 100 * rank, *others)
        with pytest.raises(RuntimeError, match=r"rank 1 refused.*does not exist"):
            shmem_ops.all_reduce(inputs[0][0])
        layer.check(replayed)
        ranks.assert_all_fused()
        dist.destroy_process_group()

    on_stand_in.run(2, body)
