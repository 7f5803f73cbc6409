"""Every kind of odd tensor, as every argument of every entry point, is read right or refused."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_leaves, tree_map_only

import shmem_ops
from shmem_ops import symm
from shmem_ops._ops import OPERATORS
from shmem_ops._torch_compat import all_gather_single
from support import ranks
from support.cases import sample_of
from support.faults import good_call
from support.network import Loopback
from support.quantised import QuantisedLayer
from support.tensors import assert_same, mapped

REFUSALS = (RuntimeError, TypeError, NotImplementedError)


class Subclass(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """It has sizes and strides, but no memory of its own."""

    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, function, _types, args, kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return function(*args, **kwargs)


def shrunk(x, share):
    x.untyped_storage().resize_(int(x.nbytes * share))
    return x


def misaligned(x):
    memory = bytearray(x.nbytes + 1)
    return torch.frombuffer(memory, dtype=x.dtype, offset=1).view(x.shape).copy_(x)


# Each turns a tensor of its own into one that stands for the same values, or for none.
KINDS = {
    "subclass": lambda x: x.as_subclass(Subclass),
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "wrapper": Wrapper,
    "pending": AsyncCollectiveTensor,
    "copy-on-write": torch._lazy_clone,
    "negative": lambda x: torch._neg_view(-x),
    "misaligned": misaligned,
    "freed": lambda x: shrunk(x, 0),
    "shrunk": lambda x: shrunk(x, 0.5),
    "meta": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "opaque": lambda x: x.float().to_mkldnn(),
    "nested": lambda x: torch.nested.as_nested_tensor([x, x]),
    "jagged": lambda x: torch.nested.as_nested_tensor([x, x], layout=torch.jagged),
    "quantised": lambda x: torch.quantize_per_tensor(x.float(), 1, 0, torch.qint8),
}
PLAIN_MEMORY = {"subclass", "parameter", "copy-on-write"}


def odd_ones(x):
    """Each kind's name, an odd tensor of that kind, and the tensor that it was made from."""
    for kind, make in KINDS.items():
        source = x.clone()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            odd = make(source)
        yield kind, odd, source


def outcome(function, arguments):
    """The results and the arguments afterwards, unless the call is refused."""
    with contextlib.suppress(*REFUSALS):
        results = [x for x in tree_leaves(function(**arguments)) if x is not None]
        return [
            torch.empty(x.shape, dtype=x.dtype).copy_(x)
            for x in (*results, *arguments.values())
            if isinstance(x, torch.Tensor)
        ]


def check(function, given, keys=None):
    """Gives each of those arguments, or of all, as each kind of tensor."""
    given = mapped(torch.Tensor.contiguous, given)
    expected = outcome(function, mapped(torch.clone, given))
    assert expected is not None, function
    for key in keys or [key for key, x in given.items() if isinstance(x, torch.Tensor)]:
        for kind, odd, source in odd_ones(given[key]):
            # A call on nothing but meta tensors is a dry run, which involves no peer.
            if kind == "meta" and len(given) == 1:
                continue
            # One rank alone has it, so its refusal has to reach the other.
            own = mapped(torch.clone, given) | ({key: odd} if dist.get_rank() else {})
            got, context = outcome(function, own), (function, key, kind)
            accepted = torch.tensor(int(got is not None))
            dist.all_reduce(accepted)
            # An `out` with a dispatch of its own is tried only once the call has had its turn.
            is_refused = accepted == 0 or (key == "out" and accepted == 1)
            assert accepted == 2 or (is_refused and kind not in PLAIN_MEMORY), context
            assert_same(got or expected, expected, context)
            if kind == "copy-on-write":
                assert_same(source, given[key], context)


@ranks.on_both_paths
def test_operators(path):
    def body(_rank):
        for name, operator in OPERATORS.items():
            check(operator.function, sample_of(name).arguments)
        good_call()

    ranks.on_ranks(2, body, path)


@ranks.on_both_paths
def test_optional_arguments(path):
    def body(_rank):
        a, b = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in [(4, 8), (8, 6)])
        extras = {"bias": torch.randn(6), "a_scale": torch.rand(4), "b_scale": torch.rand(6)}
        check(shmem_ops.matmul_allreduce, {"a": a, "b": b, **extras}, extras)
        check(shmem_ops.all_gather, {"x": torch.randn(3), "out": torch.zeros(6)}, ["out"])
        names = ["x", "expert_ids", "weights", "gate_up", "down", "gate_up_scale", "down_scale"]
        layer = dict(zip(names, QuantisedLayer().draw().arguments(), strict=True))
        check(shmem_ops.moe_ffn, layer, names[3:])
        with torch.autocast("cpu"):
            check(shmem_ops.matmul_allreduce, {"a": a.float(), "b": b.float()})

    ranks.on_ranks(2, body, path)


def test_the_back_end():
    def body(rank):
        group = dist.new_group(backend="shmem")

        def all_gather(out, x):
            all_gather_single(out, x, group)

        check(all_gather, {"out": torch.zeros(4, 3), "x": torch.randn(2, 3)})
        zeros = torch._efficientzerotensor(8) if rank else torch.zeros(8)
        with pytest.raises(RuntimeError, match="has no memory"):
            dist.all_reduce(zeros, group=group)

    ranks.on_ranks(2, body)


@pytest.mark.parametrize("sizes", [(2,), (1, 1)], ids=str)
def test_symmetric_memory(sizes):
    def body(rank):
        values, peer = torch.arange(12.0).view(3, 4), 1 - rank
        box, filled = symm.empty((3, 4), torch.float32), symm.empty((3, 4), torch.float32)
        word = symm.empty(1, torch.int64).zero_()
        filled.copy_(values)
        for write in (symm.put, lambda *ends: symm.put_signal(*ends[:2], word, 1, peer)):
            for kind, odd, _ in odd_ones(values):
                box.zero_()
                symm.barrier()
                try:
                    write(box, odd, peer)
                except REFUSALS:
                    assert kind not in PLAIN_MEMORY
                    box.copy_(values)
                symm.barrier()
                assert_same(box, values, kind)
        for kind, odd, source in odd_ones(torch.zeros(3, 4)):
            try:
                symm.get(odd, filled, peer)
            except REFUSALS:
                assert kind not in PLAIN_MEMORY
            else:
                assert_same(torch.empty(3, 4).copy_(odd), values, kind)
                assert kind != "copy-on-write" or not source.any()
        # None of them is symmetric.
        for _, odd, _ in odd_ones(torch.zeros(1, dtype=torch.int64)):
            for function, *arguments in [
                (symm.put, odd, word, peer),
                (symm.get, word, odd, peer),
                (symm.signal, odd, 1, peer),
                (symm.wait_until, odd, "eq", 0),
                (symm.atomic, odd, "add", 1, peer),
                (symm.compare_swap, odd, 0, 1, peer),
            ]:
                with pytest.raises(REFUSALS):
                    function(*arguments)
        symm.barrier()

    ranks.run(2, body, enter=Loopback(*sizes).enter)
