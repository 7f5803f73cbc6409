"""int8 and int4 weights with group scales, against floating-point rows."""

import resource

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import shmem_ops
from shmem_ops import _native
from shmem_ops._ops import _pipeline
from support import ranks, reference
from support.quantised import SHAPES, check, check_shapes, weight
from support.ranks import on_both_paths, on_ranks
from support.reference import DENSE
from support.tensors import assert_same, integers


@pytest.mark.parametrize(
    ("world", "path"), [(1, "fused"), (2, "fused"), (3, "fused"), (2, "serial")]
)
def test_results(world, path):
    on_ranks(world, lambda rank: check_shapes(rank, world, SHAPES), path)


@pytest.mark.parametrize("engine", [*_native.engines()[1:], "torch"])
def test_engines_and_threads_in_the_smallest_workspace(engine):
    def body(rank):
        check_shapes(rank, 2, [(2, 768, 140, 6), (20, 750, 20, 50)])
        # A row is longer than a stage, so K is cut within groups.
        for bits in (8, 4):
            check("allgather_matmul", rank, 2, (2, 30_006), 3, (bits, 6, True), torch.float32)

    on_ranks(2, body, env={"ISA": engine, "WORKSPACE_MB": 1}, threads=2)


def test_the_pipelined_path_cuts_a_weight_by_columns():
    def body(rank):
        torch.manual_seed(0)
        _pipeline._CPU_CHUNK = (64, 1)
        with ranks.expect_path("serial", "pipelined"):
            check_shapes(rank, 2, [(3, 64, 90, 2)])

    ranks.run(2, body, env=lambda rank: {"BACKEND": "pipelined", "HOST": f"host-{rank}"})


@on_both_paths
def test_no_copy_of_the_weight_is_made(path):
    def body(_rank):
        def step(n):
            a = torch.ones(1, 4096, requires_grad=True)
            b = torch.full((n, 2048), 0x99, dtype=torch.uint8).t()
            before_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            shmem_ops.matmul_allreduce(a, b, b_scale=torch.ones(n)).sum().backward()
            assert a.grad.unique().tolist() == [n]
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib

        step(256)
        # The weight takes 24 MiB as it is, and 192 MiB in float32.
        assert step(12_288) < 20 << 10

    on_ranks(1, body, path)


@on_both_paths
def test_gradients_flops_and_compilation(path):
    def body(rank):
        for operator, bits in zip(DENSE * 2, [4, 8] * 3, strict=True):
            weights = [weight(bits, 16, 6, 2, True) for _ in range(2)]
            calls = [{"a": integers(4, 16).double().requires_grad_(), "b": w[2]} for w in weights]
            results = [getattr(reference, operator)(calls, one) for one in range(2)]
            # A replicated result's gradient is not summed over the ranks.
            used = results[:1] if operator == "matmul_allreduce" else results
            sum(x.square().sum() / 2 for one in used for x in one).backward()

            def loss(a, operator=operator, own=weights[rank]):
                out = getattr(shmem_ops, operator)(a, own[0], b_scale=own[1])
                return sum(x.square().sum() / 2 for x in (out if isinstance(out, tuple) else [out]))

            a = calls[rank]["a"].detach().float().requires_grad_()
            is_compiled = (operator, bits, path) == (DENSE[0], 4, "fused")
            run = torch.compile(loss, backend="aot_eager", fullgraph=True) if is_compiled else loss
            (got,) = torch.autograd.grad(run(a), a)
            torch.testing.assert_close(got.double(), calls[rank]["a"].grad, rtol=1e-5, atol=0.5)
            with FlopCounterMode(display=False) as counter, torch.no_grad():
                loss(a)
            assert counter.get_total_flops() == 2 * 16 * 6 * (8 if operator == DENSE[0] else 4)

    on_ranks(2, body, path)


@on_both_paths
@pytest.mark.parametrize("culprits", [[0], [0, 1]])
def test_a_scale_that_requires_a_gradient_leaves_the_ranks_in_step(path, culprits):
    def body(rank):
        b, b_scale, _ = weight(8, 16, 6, 2, True)
        b_scale.requires_grad_(rank in culprits)
        for operator in DENSE:
            out = getattr(shmem_ops, operator)(integers(4, 16).requires_grad_(), b, b_scale=b_scale)
            loss = (out[0] if isinstance(out, tuple) else out).sum()
            # The backward pass of an all-reduce makes no call, in which a peer could hear of it.
            if rank in culprits or operator != "matmul_allreduce":
                with pytest.raises(RuntimeError, match="b_scale requires a gradient"):
                    loss.backward()
            else:
                loss.backward()
            assert shmem_ops.all_reduce(torch.ones(1)) == 2

    on_ranks(2, body, path, timeout_s=20)


def test_a_local_matmul():
    def body(_rank):
        (b, b_scale, floats), a = weight(4, 64, 5, 2, True), integers(3, 64).requires_grad_()
        out = torch.ops.shmem._matmul(a, b, None, b_scale)
        assert_same(out.double(), a.double() @ floats, "the product")
        out.sum().backward()
        assert_same(a.grad.double(), floats.sum(1).expand(3, 64), "the gradient")
        shmem_ops.all_reduce(out)

    on_ranks(1, body)


REFUSALS = [
    ({"b_scale": None}, "b has dtype uint8, but must be bfloat16 like a, unless it is quantised"),
    ({"b_scale": torch.ones(3, 6)}, r"b_scale has shape \[3, 6\].*divide the weight's 8 rows"),
    ({"b_scale": torch.ones(0, 6)}, r"b_scale has shape \[0, 6\]"),
    ({"b_scale": torch.ones(2, 6, 3)}, r"must be \[6\], \[G, 6\] or \[G, 6, 2\]"),
    ({"b_scale": torch.ones(6).half()}, "b_scale has dtype float16, but must be float32 or bfloat"),
    ({"b_scale": torch.ones(4, 6)}, r"ranks disagree.*b_scale=float32\[4, 6\]"),
    ({"a_scale": torch.ones(4)}, "a_scale was given, but must be None for bfloat16"),
    ({"b": torch.ones(8, 6).byte()}, r"b has shape \[8, 6\], but must be \[4, N\]"),
    ({"a": torch.ones(4, 9).bfloat16()}, "a has 9 columns, but must have an even number"),
    ({"gather_index": 1}, "must be 0 for a quantised b"),
]


def test_one_rank_s_mistake_raises_on_both():
    def body(rank):
        b, b_scale, _ = weight(4, 8, 6, 2)
        good = {"a": torch.ones(4, 8).bfloat16(), "b": b, "b_scale": b_scale}
        for changes, text in REFUSALS:
            with pytest.raises(RuntimeError, match=text):
                shmem_ops.allgather_matmul(**(good | changes if rank == 1 else good))
            assert shmem_ops.allgather_matmul(**good)[0].dtype == torch.bfloat16

    on_ranks(2, body)
