"""What an operator's module defines, for the rest of the package to read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from shmem_ops._ops import _rules
from shmem_ops._ops._cases import Case
from shmem_ops._ops._quantised import depth
from shmem_ops._ops._rules import Call, Rule
from shmem_ops._runtime.imports import when_imported

OPERATORS: dict[str, "Operator"] = {}


@dataclass(frozen=True)
class Operator:
    # The typed function, which has the operator's name.
    function: Callable[..., Any]
    # `(call, collectives, *results)` fills contiguous results with torch's own operators.
    on_process_group: Callable[..., None]
    # `(shape, like, **variant)` makes a call for `selftest` and `bench`, in the type and on the
    # device of `like`. With a matmul, the shape is M, K, N, where M counts all ranks' rows.
    # Without one, it is that of the input or the result, whichever is larger.
    case: Callable[..., Case]
    variants: Sequence[Mapping[str, str]] = ({},)
    # `(call)` returns empty results, if the Rust definition cannot tell their shapes.
    results: Rule | None = None
    # See `_rules.gradient`.
    gradient: Rule | None = None
    keep: Rule = lambda *_: {}
    # The FLOPs of this rank's matmul, given the call and its first result, if it has a matmul.
    flops: Callable[[Call, Any], int] | None = None
    # How many rounded results in a row lead to its own, each with an error that checks must allow.
    roundings: int = 1
    # Whether it is a tensor-parallel layer's: it takes int8, and `bench --model` has its shapes.
    is_dense: bool = False
    # Whether its case works for one row, which cannot be shared among the ranks.
    takes_one_row: bool = False
    # The flags of `explain` that apply to it, of those that do not apply to all.
    explain_flags: Sequence[str] = ()

    def empty_results(self, call: Call) -> Any:
        name = self.function.__name__
        return self.results(call) if self.results else _rules.empty_results(name, call)

    def register(self) -> None:
        name = self.function.__name__
        OPERATORS[name] = self
        _rules.shapes(name)(self.empty_results)
        if self.gradient:
            _rules.gradient(name, self.keep)(self.gradient)
        if self.flops:
            _rules.autocast(name)
            count_flops(name, self.flops)


def count_flops(operator: str, formula: Callable[[Call, Any], int]) -> None:
    """Tells `FlopCounterMode`, whose module imports Triton and so takes a quarter of a second."""

    def count(*args: Any, out_val: Any, **kwargs: Any) -> int:
        first = out_val[0] if isinstance(out_val, tuple | list) else out_val
        return formula(Call(**_rules.by_name(operator, args, kwargs)), first)

    def register(flop_counter: ModuleType) -> None:
        flop_counter.register_flop_formula(getattr(_rules.shmem, operator), get_raw=True)(count)

    when_imported("torch.utils.flop_counter", register)


def flops_before_exchange(call: Call, _out: Any) -> Any:
    """For an operator that multiplies ``a`` as it is given."""
    return 2 * call.a.numel() * call.b.shape[-1]


def flops_after_exchange(call: Call, out: Any) -> Any:
    """For an operator whose first result is its product."""
    return 2 * out.numel() * depth(call.b)
