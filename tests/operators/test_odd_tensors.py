"""Every kind of odd tensor, as every argument of every entry point, is read right or refused."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from shmem_ops import symm
from shmem_ops._ops import OPERATORS
from support import ranks
from support.cases import sample_of
from support.faults import good_call
from support.network import Loopback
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


@ranks.on_both_paths
def test_operators(path):
    def body(rank):
        for name, operator in OPERATORS.items():
            given = mapped(torch.Tensor.contiguous, sample_of(name).arguments)
            expected = outcome(operator.function, mapped(torch.clone, given))
            assert expected is not None, name
            for key, x in given.items():
                for kind, odd, source in odd_ones(x) if isinstance(x, torch.Tensor) else ():
                    # A call on nothing but meta tensors is a dry run, which involves no peer.
                    if kind == "meta" and len(given) == 1:
                        continue
                    # One rank alone has it, so its refusal has to reach the other.
                    own = mapped(torch.clone, given) | ({key: odd} if rank else {})
                    got, context = outcome(operator.function, own), (name, key, kind)
                    accepted = torch.tensor(int(got is not None))
                    dist.all_reduce(accepted)
                    assert accepted == 2 or (accepted == 0 and kind not in PLAIN_MEMORY), context
                    assert_same(got or expected, expected, context)
                    if kind == "copy-on-write":
                        assert_same(source, x, context)
        good_call()

    ranks.on_ranks(2, body, path)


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
