"""With `SHMEM_OPS_BATCH_INVARIANT=1`, a row's bits depend on nothing else in its call."""

import os

import pytest
import torch
import torch.distributed as dist

import shmem_ops
from support import on_twin, ranks
from support.network import Loopback
from support.quantised import QuantisedLayer, weight
from support.ranks import on_ranks
from support.tensors import assert_same, transposed
from support.top_k import Layer

K, N, ROWS = 1100, 150, 90
# Which rows share a call, its threads, its `comm_turn`, and its group's workspace in MiB.
BATCHES = [
    (slice(7, 8), 1, 0, 64),
    (slice(3, 8), 2, 2, 1),
    (slice(20, 43), 1, 0, 1),
    (slice(0, 70), 3, 3, 1),
]


def calls(dtype, k=K):
    """Functions of `(x, group, comm_turn)`, where `x` is `[world, rows, k]`."""
    b, bias = torch.randn(N, k).to(dtype).t(), torch.randn(N).to(dtype)
    int4, int8 = (weight(bits, k, N)[0] for bits in (4, 8))
    weights = [(b, None), (b.contiguous(), None)]
    weights += [(transposed(int4), torch.randn(5, N, 2)), (transposed(int8), torch.randn(N))]
    for b, scale in weights:
        for name in ("allgather_matmul", "matmul_reduce_scatter", "matmul_allreduce"):

            def dense(x, group, turns, name=name, b=b, scale=scale):
                out = getattr(shmem_ops, name)(x, b, group, bias, None, scale, comm_turn=turns)
                return out[0] if isinstance(out, tuple) else out

            yield (name, b.dtype, b.stride()), dense

        def norm(x, group, _turns, b=b, scale=scale):
            both = shmem_ops.matmul_allreduce_rms_norm(
                x, b, x[..., :N], bias, group, bias, None, scale
            )
            return torch.cat(both, -1)

        yield ("norm", b.dtype, b.stride()), norm
    sizes = {"dtype": dtype, "width": k, "inner": 40, "is_transposed": True}
    for layer in (Layer(**sizes), QuantisedLayer(**sizes)):
        experts, total = layer.draw().arguments()[3:], len(layer.down)

        def ffn(x, group, _turns, experts=experts, total=total):
            tokens = x.flatten(0, 1)
            weights, ids = tokens[:, :total].topk(3)
            out = shmem_ops.moe_ffn(tokens, ids, weights, *experts[:2], group, *experts[2:])
            return out.view_as(x)

        yield layer, ffn
    yield "all_reduce", lambda x, group, _: shmem_ops.all_reduce(x, group, reduce_op="avg")
    yield "reduce_scatter", lambda x, group, _: shmem_ops.reduce_scatter(x, group)


def groups():
    found = {}
    for mib in (64, 1):
        os.environ["SHMEM_OPS_WORKSPACE_MB"] = str(mib)
        found[mib] = dist.new_group()
        shmem_ops.all_reduce(torch.ones(1), found[mib])
    return found


def check_batches(x, named_calls, batches):
    by_mib = groups()
    for name, call in named_calls:
        whole = call(x, by_mib[64], 0)
        for rows, threads, turns, mib in batches:
            torch.set_num_threads(threads)
            assert_same(call(x[:, rows], by_mib[mib], turns), whole[:, rows], (name, rows))
            torch.set_num_threads(1)


@pytest.mark.parametrize(("world", "dtype"), [(2, torch.float32), (3, torch.bfloat16)])
def test_a_row_has_the_same_bits_in_any_batch(world, dtype):
    def body(rank):
        torch.manual_seed(rank)
        check_batches(torch.randn(world, ROWS, K).to(dtype), calls(dtype), BATCHES)

    on_ranks(world, body, env={"BATCH_INVARIANT": 1})


def test_so_it_has_across_hosts_and_on_the_back_end():
    def body(rank):
        torch.manual_seed(rank)
        backend, dtype = dist.new_group(backend="shmem"), torch.float16

        def all_reduce(x, *_):
            dist.all_reduce(x := x.clone(), group=backend)
            return x

        named_calls = [*calls(dtype), ("the back end", all_reduce)]
        check_batches(torch.randn(3, ROWS, K).to(dtype), named_calls, BATCHES[:3])

    on_ranks(3, body, env={"BATCH_INVARIANT": 1}, enter=Loopback(2, 1).enter)


def test_so_it_has_on_the_twin():
    """The whole batch is so large that an all-reduce of it would take other exchanges."""

    def body(rank):
        torch.manual_seed(rank)
        k, dtype = 160, torch.bfloat16
        check_batches(torch.randn(3, 200, k).to(dtype), calls(dtype, k), BATCHES[:2])

    on_twin.run_fused(3, body, lambda _rank: {"BATCH_INVARIANT": 1})


@pytest.mark.parametrize("is_on", [False, True])
def test_rows_longer_than_a_stage(is_on):
    def body(_rank):
        a, b, bias = torch.randn(3, 40_000), torch.randn(20, 40_000).t(), torch.randn(20)
        whole, cut = (shmem_ops.allgather_matmul(a, b, one, bias)[0] for one in groups().values())
        assert torch.equal(whole, cut) == is_on
        exact = torch.cat([a, a]).double() @ b.double() + bias
        torch.testing.assert_close(cut.double(), exact, rtol=0, atol=0.02)

    on_ranks(2, body, env={"BATCH_INVARIANT": int(is_on), "ISA": "torch"})


def test_ranks_must_agree_on_it():
    def body(_rank):
        with pytest.raises(RuntimeError, match="with SHMEM_OPS_BATCH_INVARIANT=1"):
            shmem_ops.all_reduce(torch.ones(1))
        os.environ["SHMEM_OPS_BATCH_INVARIANT"] = "yes"
        with pytest.raises(RuntimeError, match=r"BATCH_INVARIANT is \"yes\", but must be 0 or 1"):
            shmem_ops.all_reduce(torch.ones(1), dist.new_group())

    ranks.run(2, body, env=lambda rank: {"BATCH_INVARIANT": rank})
