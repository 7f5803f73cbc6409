"""Gradients of the all-to-all and MoE operators, and how `torch.compile` sees them."""

import itertools

import pytest
import torch

import shmem_ops
from support.exchanges import dense_calls, expert_calls, random_counts, run
from support.ranks import on_both_paths, on_ranks
from support.tensors import assert_same, contiguous, integers, mapped


def every_call(world):
    # Rank 0 has no tokens, and the last rank's experts get none.
    counts = random_counts(world, 2, 4)
    counts[0], counts[:, -1] = 0, 0
    yield from dense_calls(world, (2, 3), 4, 5)
    yield from expert_calls(counts, 4, 5)
    yield from expert_calls(1 + counts, 4, 5)


def weight_last(x):
    return x.mT.contiguous().mT if x.dim() > 1 else x


def check_gradients(reference, calls, rank, needs, used, layout, options):
    """The loss is the sum over all ranks of the results in `used`, each times its own weights."""

    def leaves(call, layout):
        call = mapped(lambda x: layout(x.clone()), call)
        return call, [call[name].requires_grad_() for name in needs]

    def loss(results, weights):
        return sum((results[index] * weights[index]).sum() for index in used)

    everyone, their_leaves = zip(*(leaves(call, contiguous) for call in calls), strict=True)
    results = [reference(everyone, r) for r in range(len(calls))]
    weights = [[integers(*x.shape) for x in own] for own in results]
    total = sum(map(loss, results, weights))
    expected = torch.autograd.grad(total, their_leaves[rank], materialize_grads=True)

    mine, my_leaves = leaves(calls[rank], layout)
    own_loss = loss(run(reference, mine, **options), weights[rank])
    got = torch.autograd.grad(own_loss, my_leaves, materialize_grads=True)
    assert_same(got, expected, (reference.__name__, needs, used, options))


@on_both_paths
def test_gradients(path):
    def body(rank):
        layouts = itertools.cycle([contiguous, weight_last, contiguous])
        for reference, calls in every_call(3):
            names = [name for name, x in calls[0].items() if isinstance(x, torch.Tensor)]
            cases = [(needs, [0], {}) for needs in [names, *([name] for name in names)]]
            if reference.__name__.startswith("alltoall"):
                cases += [(names, [0, 1], {}), (names, [1], {})]
                cases += [(names, [0], {"exchange_output": False})]
            for needs, used, options in cases:
                check_gradients(reference, calls, rank, needs, used, next(layouts), options)

    on_ranks(3, body, path)


@on_both_paths
def test_an_infinite_gradient_of_the_arrivals_stays_in_its_place(path):
    def body(rank):
        a, counts = torch.ones(4, 3, requires_grad=True), [1] * 4
        _, arrivals = shmem_ops.alltoallv_grouped_matmul(a, torch.ones(2, 3, 5), counts, counts)
        arrivals.backward(torch.tensor([torch.inf, 1, rank]).expand(4, 3))
        assert a.grad.tolist() == [[torch.inf, 1, source] for source in (0, 0, 1, 1)]

    on_ranks(2, body, path)


def shuffle_arguments(rank):
    caches = [torch.full((3, 2), float(rank)) for _ in range(2)]
    return *caches, torch.tensor([[1, 0], [0, 1]]), torch.tensor([0]), torch.tensor([2])


def test_opcheck():
    def body(rank):
        counts = torch.arange(2, 10).view(2, 2, 2)
        for reference, calls in [*dense_calls(2, (3,), 4, 5), *expert_calls(counts, 4, 5)]:
            mine = mapped(torch.Tensor.requires_grad_, calls[rank])
            bias = {"bias": mine.pop("bias")} if "bias" in mine else {}
            operator = getattr(torch.ops.shmem, reference.__name__).default
            torch.library.opcheck(operator, tuple(mine.values()), bias)
        torch.library.opcheck(torch.ops.shmem.kv_shuffle.default, shuffle_arguments(rank))

    on_ranks(2, body, deadline_s=300)


def test_a_compiled_layer_takes_new_counts():
    def layer(x, up, down, sent, received):
        hidden, _ = shmem_ops.alltoallv_grouped_matmul(x, up, sent, received)
        return shmem_ops.grouped_matmul_alltoallv(hidden.relu(), down, received, sent)

    def body(rank):
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
        for _ in range(2):
            _, calls = next(expert_calls(torch.randint(2, 9, (2, 2, 2)), 4, 5))
            x, up, sent, received = calls[rank].values()
            arguments = (x, up, integers(2, 5, 4), sent, received)
            assert_same(compiled(*arguments), layer(*arguments), "compiled")

    on_ranks(2, body, deadline_s=300)


def test_autograd_sees_that_a_cache_was_written():
    def body(rank):
        arguments, scale = shuffle_arguments(rank), torch.ones(2, requires_grad=True)
        loss = (arguments[0] * scale).sum()
        shmem_ops.kv_shuffle(*arguments)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    on_ranks(2, body)
