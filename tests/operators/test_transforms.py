"""What torch's FLOP counter, `torch.func` and forward mode make of each operator."""

import pytest
import torch
from torch.autograd import forward_ad

import shmem_ops
from shmem_ops._ops import OPERATORS, local
from support import ranks
from support.cases import sample_of
from support.commands import python
from support.faults import good_call

M, K, N = 8, 32, 64


def flops(call, *arguments, **options):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        call(*arguments, **options)
    return counter.get_total_flops()


@ranks.on_both_paths
def test_flops_are_those_that_torch_counts_for_the_same_work(path):
    def body(_rank):
        for name, operator in OPERATORS.items():
            case = sample_of(name)
            ours = flops(operator.function, **case.arguments)
            theirs = flops(case.stock, *case.arguments.values())
            if name == "moe_ffn":
                # It counts a token where it starts, and torch where its experts are.
                ours, theirs = shmem_ops.all_reduce(torch.tensor([ours, theirs])).tolist()
            assert ours == theirs, name
            assert (ours > 0) == ("matmul" in name or name == "moe_ffn"), name
        a, b = torch.ones(M, K, requires_grad=True), torch.ones(K, N, requires_grad=True)
        assert flops(shmem_ops.matmul_allreduce, a, b) == flops(local.matmul, a, b) == 32_768
        assert flops(shmem_ops.allgather_matmul, a, b, gather_index=1) == 2 * 32_768
        assert flops(lambda: shmem_ops.matmul_reduce_scatter(a, b).sum().backward()) == 3 * 32_768

    ranks.on_ranks(2, body, path)


@pytest.mark.parametrize("is_counter_first", [False, True])
def test_the_flop_counter_is_not_imported_for_us_and_may_come_before_or_after(is_counter_first):
    counter = "from torch.utils.flop_counter import flop_registry"
    script = f"""
import sys, torch
{counter if is_counter_first else ""}
import shmem_ops
assert ("torch.utils.flop_counter" in sys.modules) == {is_counter_first}
{counter}
assert torch.ops.shmem.matmul_allreduce in flop_registry
"""
    python("-c", script)


def test_a_tangent_on_one_rank_is_an_error_on_all():
    def body(rank):
        for name, operator in OPERATORS.items():
            arguments = sample_of(name).arguments
            for key in sorted(arguments.keys() & {"a", "b", "x", "v_cache"}):
                x, error = arguments[key], f"shmem.{name}: .*{key} has a tangent, but forward-mode"

                def call(x, function=operator.function, arguments=arguments, key=key):
                    function(**arguments | {key: x})
                    return x

                with pytest.raises(RuntimeError, match=error), forward_ad.dual_level():
                    call(forward_ad.make_dual(x, x.clone()) if rank else x)
                with pytest.raises(RuntimeError, match=error):
                    torch.func.jvp(call, (x,), (x.clone(),))
        good_call()
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_forward_mode_passes_by_a_call_on_constants():
    def body(_rank):
        ones = torch.ones(3)
        _, tangent = torch.func.jvp(lambda x: shmem_ops.all_reduce(ones) * x, (ones,), (ones,))
        assert tangent.tolist() == [2, 2, 2]

    ranks.run(2, body)


def of_first_argument(name):
    """The operator's first result as a function of its first argument, and a value for that."""
    x, *others = sample_of(name).arguments.values()

    def call(x):
        results = OPERATORS[name].function(x, *others)
        return results[0] if isinstance(results, tuple) else results

    return call, x


def test_vmap_makes_one_call_for_each_slice():
    def body(rank):
        for name in sorted(OPERATORS.keys() - {"kv_shuffle"}):
            call, x = of_first_argument(name)
            slices = torch.stack([x, 2 * x, -x])
            expected, before = torch.stack([*map(call, slices)]), ranks.calls("fused")
            # Rank 1's calls pair with those of rank 0's loop.
            got = torch.vmap(call)(slices) if rank else torch.stack([*map(call, slices)])
            assert torch.equal(got, expected), name
            assert ranks.calls("fused") == before + len(slices), name
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_vmap_refuses_a_call_that_writes_to_an_argument():
    def body(_rank):
        shuffle, cache = of_first_argument("kv_shuffle")
        with pytest.raises(RuntimeError, match="Batching rule not implemented"):
            torch.vmap(shuffle)(cache[None])
        x, out = torch.ones(2, 3), torch.zeros(2, 3)
        with pytest.raises(RuntimeError, match="Batching rule not implemented"):
            torch.vmap(lambda x, out: shmem_ops.all_reduce(x, out=out))(x, out)
        assert not out.any()
        good_call()
        ranks.assert_all_fused()

    ranks.run(2, body)


def test_reverse_mode_transforms_raise_where_autograd_works():
    def body(_rank):
        for name in sorted(OPERATORS.keys() - {"kv_shuffle"}):
            call, x = of_first_argument(name)

            def loss(x, call=call):
                return call(x).sum()

            for transform in (torch.func.grad, torch.func.jacrev):
                with pytest.raises(RuntimeError, match="functorch transforms"):
                    transform(loss)(x)
            with pytest.raises(RuntimeError, match="functorch transforms"):
                torch.func.vjp(loss, x)
            (grad,) = torch.autograd.grad(loss(x.requires_grad_()), x)
            loss(x).backward()
            assert torch.equal(x.grad, grad), name
        ranks.assert_all_fused()

    ranks.run(2, body)
