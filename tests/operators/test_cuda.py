"""The pipelined path on a device whose collectives have a stream of their own. One GPU will do."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import shmem_ops
from shmem_ops._cli import rivals
from shmem_ops._ops import OPERATORS
from support import ranks, reference
from support.cases import sample_of
from support.reference import DENSE
from support.tensors import assert_same, integers, mapped

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


def on_gpus(world, backend, body):
    def joined(rank):
        # NCCL lets ranks share a GPU if it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
        torch.cuda.set_device(0)
        os.environ["TEST_BACKEND"] = backend
        ranks.init_group()
        torch.manual_seed(0)
        with ranks.expect_path("serial", "cuda" if "gloo" in backend else ""):
            body(rank)

    ranks.run(world, joined, init=False)


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_every_operator_matches_the_stock_calls(backend):
    def body(_rank):
        for name, operator in OPERATORS.items():
            for dtype in (torch.float32, torch.bfloat16):
                case = sample_of(name, torch.empty(0, dtype=dtype, device="cuda"))
                ours, theirs = (mapped(torch.clone, case.arguments) for _ in range(2))
                got, expected = operator.function(**ours), case.stock(*theirs.values())
                if got is None:
                    got, expected = ours, theirs
                assert tree_leaves(got)[0].is_cuda
                for result, answer in zip(tree_leaves(got), tree_leaves(expected), strict=False):
                    rivals.check(name, result, answer, operator.roundings)

    on_gpus(2, backend, body)


@pytest.mark.parametrize("world", [2, 3])
def test_chunks_of_queued_calls_are_exact_and_so_are_their_gradients(world):
    def body(rank):
        shapes, inputs, pending = {"a": (world * 512, 256), "b": (256, 2048)}, [], []
        for name, turns in itertools.product(DENSE * 3, (0, 4)):
            calls = [{k: integers(*v) for k, v in shapes.items()} for _ in range(world)]
            own = mapped(lambda x: x.cuda().requires_grad_(), calls[rank])
            inputs.append((name, turns, calls, own))
        shmem_ops.all_reduce(torch.ones(1, device="cuda"))
        # The host runs ahead of a busy device, so memory is reused with work in flight.
        torch.cuda._sleep(10**9)
        for name, turns, calls, own in inputs:
            got = tree_leaves(getattr(shmem_ops, name)(**own, comm_turn=turns))[0]
            got.sum().backward()
            pending.append((name, calls, got.detach(), own["a"].grad, own["b"].grad))
        for name, calls, got, *grads in pending:
            calls = [mapped(lambda x: x.cuda().requires_grad_(), call) for call in calls]
            results = [getattr(reference, name)(calls, r)[0] for r in range(world)]
            assert_same(got, results[rank].detach(), name)
            # An all-reduce's result is replicated, so it counts once.
            sum(x.sum() for x in results[: 1 if name == DENSE[2] else None]).backward()
            assert_same(grads, [calls[rank][key].grad for key in "ab"], name)

    on_gpus(world, "nccl", body)


def test_layers_train():
    def body(rank):
        first, second = torch.nn.Linear(64, 128).cuda(), torch.nn.Linear(128, 64).cuda()
        column = shmem_ops.nn.ColumnParallelLinear.from_linear(first, sequence_parallel=True)
        row = shmem_ops.nn.RowParallelLinear.from_linear(second, sequence_parallel=True)
        x = torch.randn(32, 64).cuda()
        got, expected = row(column(x.chunk(2)[rank]).tanh()), second(first(x).tanh())
        assert_close(got, expected.chunk(2)[rank])
        for out in (got, expected):
            out.square().sum().backward()
        assert_close(column.weight.grad, first.weight.grad.chunk(2)[rank])
        dist.barrier()

    on_gpus(2, "nccl", body)
