"""Every operator's gradients, against autograd on one process's model of all the ranks."""

import itertools
from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import shmem_ops
from support import ranks, reference
from support.reference import DENSE
from support.tensors import contiguous, mapped, transposed


@dataclass
class Case:
    """A call on small whole numbers, so that every type gives the exact gradients."""

    operator: str
    options: dict = field(default_factory=dict)
    trained: tuple = ("a", "b", "bias")
    # Which results the loss depends on.
    used: tuple = (0,)
    dtype: torch.dtype = torch.float32
    b_layout: object = transposed
    seed: int = 0

    def inputs(self, rank, dtype):
        world = dist.get_world_size()
        shapes = {"a": (world, 2 * world, 3)}
        if self.operator in DENSE:
            shapes |= {
                "b": (3, 5),
                "bias": (5 * (world if self.options.get("gather_index") else 1),),
            }
        made = {name: self.numbers(shape, rank, dtype) for name, shape in shapes.items()}
        if "b" in made:
            made["b"] = self.b_layout(made["b"])
        return {name: x.requires_grad_(name in self.trained) for name, x in made.items()}

    def numbers(self, shape, rank, dtype):
        generator = torch.Generator().manual_seed(hash((self.seed, rank, *shape)) % 2**32)
        return torch.randint(-1, 2, shape, generator=generator).to(dtype)

    def call(self, a, b=None, bias=None):
        arguments = (a,) if b is None else (a, b, None, bias)
        results = getattr(shmem_ops, self.operator)(*arguments, **self.options)
        return results if isinstance(results, tuple) else (results,)

    def loss(self, results, rank):
        # A replicated result has the same gradient on every rank.
        rank = 0 if self.operator.endswith("reduce") else rank
        used = [results[index] for index in self.used]
        return sum((x * self.numbers(x.shape, 64 + rank, x.dtype)).sum() for x in used)

    def model(self, everyone, rank):
        """What `rank` gets, from plain torch."""
        calls = [{"x": inputs["a"], **inputs, **self.options} for inputs in everyone]
        if self.operator.endswith("reduce"):
            # Each rank's loss is the whole loss, so it reaches only that rank's term.
            calls = [c if r == rank else mapped(torch.detach, c) for r, c in enumerate(calls)]
        return getattr(reference, self.operator)(calls, rank)

    def start(self, wrap=lambda call: call):
        """Runs the forward pass, and returns a function that runs and checks the backward pass."""
        rank, world = dist.get_rank(), dist.get_world_size()
        inputs = self.inputs(rank, self.dtype)
        loss = self.loss(wrap(self.call)(*inputs.values()), rank)

        def finish():
            loss.backward()
            everyone = [self.inputs(r, torch.float64) for r in range(world)]
            sum(self.loss(self.model(everyone, r), r) for r in range(world)).backward()
            for name, x in inputs.items():
                expected = everyone[rank][name].grad
                assert (x.grad is None) == (expected is None), (self, name)
                if expected is not None:
                    message = lambda text, name=name: f"{self}, {name}: {text}"  # noqa: E731
                    torch.testing.assert_close(x.grad, expected.to(x.dtype), msg=message)

        return finish


def every_form():
    for dim, reduce_op in itertools.product([0, 1, -2], ["sum", "avg"]):
        yield "matmul_reduce_scatter", {"scatter_dim": dim, "reduce_op": reduce_op}
        yield "reduce_scatter", {"scatter_dim": dim, "reduce_op": reduce_op}
    for dim, kept in itertools.product([0, 1, -2], [True, False]):
        yield "allgather_matmul", {"gather_dim": dim, "gather_output": kept}
    for kept in (True, False):
        yield "allgather_matmul", {"gather_index": 1, "gather_output": kept, "comm_turn": 2}
    for dim in (0, 1, -1):
        yield "all_gather", {"gather_dim": dim}
    for reduce_op in ("sum", "avg"):
        yield "matmul_allreduce", {"reduce_op": reduce_op}
        yield "all_reduce", {"reduce_op": reduce_op}


@pytest.mark.parametrize(
    ("world", "backend"), [(1, "auto"), (2, "auto"), (3, "auto"), (2, "serial")]
)
def test_gradients(world, backend):
    def body(_rank):
        with ranks.expect_path("serial" if backend == "serial" else "fused"):
            for operator, options in every_form():
                Case(operator, options, b_layout=contiguous).start()()
                frozen = [("a",), ("b",), ("bias",), ("a", "b")] if operator in DENSE else []
                for trained in frozen:
                    Case(operator, options, trained).start()()
                if options.get("gather_output"):
                    Case(operator, options, used=(1,)).start()()
                    for trained in [("a", "b", "bias"), ("a",), ("b",)]:
                        Case(operator, options, trained, used=(0, 1)).start()()

    ranks.run(world, body, env={"BACKEND": backend})


def test_gradients_in_other_types():
    def body(_rank):
        for (operator, options), dtype in itertools.product(
            every_form(), [torch.bfloat16, torch.half]
        ):
            Case(operator, options, dtype=dtype).start()()
            if operator in DENSE:
                Case(operator, options | {"out_dtype": torch.float32}, dtype=dtype).start()()
        Case("all_gather", {"gather_dim": -2}, dtype=torch.float64).start()()
        ranks.assert_all_fused()

    ranks.run(2, body)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_float8_gradient_is_summed_in_fp32_and_rounded_once(dtype):
    def body(rank):
        x = torch.ones(1).to(dtype).requires_grad_()
        # In float8, 16 + 1 is 16.
        grad = torch.tensor([16.0 if rank == 0 else 1.0] * 5) * 2.0 ** -torch.arange(5)
        shmem_ops.all_gather(x).backward(grad.to(dtype))
        assert (x.grad.dtype, x.grad.item()) == (dtype, 20 / 2**rank)
        ranks.assert_all_fused()

    ranks.run(5, body)


def test_many_forward_passes_before_their_backward_passes():
    def body(_rank):
        forms = list(every_form()) * 2
        pending = [Case(*form, seed=seed).start() for seed, form in enumerate(forms)]
        for finish in pending[::2] + pending[::-2]:
            finish()
        ranks.assert_all_fused()

    ranks.run(2, body, env={"WORKSPACE_MB": 1})


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    def wrap(call):
        return lambda *inputs: checkpoint(call, *inputs, use_reentrant=reentrant)

    def body(_rank):
        for form in every_form():
            Case(*form).start(wrap)()
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_autocast():
    def body(_rank):
        for operator, options in every_form():

            def wrap(call, operator=operator):
                def cast(*inputs):
                    with torch.autocast("cpu", torch.bfloat16):
                        results = call(*inputs)
                    assert results[0].dtype == (
                        torch.bfloat16 if operator in DENSE else torch.float32
                    )
                    return results

                return cast

            Case(operator, options).start(wrap)()
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_the_backward_pass_is_the_other_fused_operator_and_keeps_only_the_shard():
    def counts():
        return {name: count["fused"] for name, count in shmem_ops.stats().items() if count["fused"]}

    def body(_rank):
        a, weight = torch.ones(4, 8, requires_grad=True), torch.ones(6, 8, requires_grad=True)
        shmem_ops.matmul_reduce_scatter(a, weight.t()).sum().backward()
        assert counts() == {"matmul_reduce_scatter": 1, "allgather_matmul": 1}

        out, _ = shmem_ops.allgather_matmul(a, weight.t(), gather_output=False)
        assert [x.shape for x in out.grad_fn.saved_tensors] == [(4, 8), (8, 6)]
        (grad,) = torch.autograd.grad(out.sum(), [weight])
        assert grad.is_contiguous()
        assert counts() == {"matmul_reduce_scatter": 2, "allgather_matmul": 2, "all_gather": 1}

    ranks.run(2, body)


def test_empty_operands_and_second_derivatives():
    def body(_rank):
        for m, k, n in [(0, 3, 2), (2, 0, 2), (2, 3, 0)]:
            for operator in DENSE:
                a, b = torch.ones(m, k, requires_grad=True), torch.ones(k, n, requires_grad=True)
                Case(operator).call(a, b)[0].sum().backward()
                assert not a.grad.any() and not b.grad.any()
        a, b = torch.ones(2, 3, requires_grad=True), torch.ones(3, 5, requires_grad=True)
        out, _ = shmem_ops.allgather_matmul(a, b, gather_output=False)
        (grad_b,) = torch.autograd.grad(out.sum(), b, create_graph=True)
        grad_b.sum().backward()
        assert a.grad.eq(2 * 5).all()

    ranks.run(2, body)


def test_ranks_that_differ_in_using_the_gathered_result_are_told():
    def body(rank):
        out, gathered = shmem_ops.allgather_matmul(
            torch.ones(2, 3).requires_grad_(), torch.ones(3, 5)
        )
        with pytest.raises(RuntimeError, match="rank 1 called reduce_scatter"):
            (out.sum() + (gathered.sum() if rank else 0)).backward()

    ranks.run(2, body)
