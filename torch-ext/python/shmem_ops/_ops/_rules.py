"""Tells torch about an operator: its results' shapes, its gradient, and how it is autocast.

A rule reads a call's arguments by their names in the schema, with the defaults filled in.
"""

import functools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from shmem_ops import _native, _torch_compat
from shmem_ops._torch_compat import FakeTensor, schema

Call = SimpleNamespace
Rule = Callable[..., Any]
Named = Mapping[str, Tensor | None]

library = torch.library.Library("shmem", "FRAGMENT")
# Operators are each other's gradients, so they call each other here and import none.
shmem = torch.ops.shmem


def empty_results(operator: str, call: Call) -> Any:
    """What the operator returns, uninitialised. ``call.ranks`` is the size of any group."""
    first = getattr(call, next(iter(_defaults(operator))))
    results = tuple(
        first.new_empty(shape, dtype=getattr(torch, dtype))
        for shape, dtype in _native.result_shapes(operator, vars(call), getattr(call, "ranks", 1))
    )
    return results[0] if len(results) == 1 else results or None


def shapes(operator: str) -> Callable[[Rule], Rule]:
    """Registers ``rule(call)``, which returns empty results. ``call.ranks`` is the group's size.

    A rule checks nothing. A compiled call that is wrong is refused when it runs, as an eager one
    is: with the same message, and on every rank.
    """

    def register(rule: Rule) -> Rule:
        def fake(*args: Any, **kwargs: Any) -> Any:
            call = Call(**by_name(operator, args, kwargs))
            _refuse_real_tensors(operator, args)
            if hasattr(call, "group"):
                from shmem_ops._torch_compat import compiler

                compiler.schedule_in_order(operator)
                call.ranks = compiler.traced_ranks(call.group)
            return rule(call)

        torch.library.register_fake(f"shmem::{operator}", fake, lib=library)
        # torch cannot order an operator that writes to its arguments: see `kv_shuffle._traced`.
        if "group" in _defaults(operator) and not schema(operator).is_mutable:
            _torch_compat.register_ordered_effect(library, operator)
        return rule

    return register


def gradient(operator: str, keep: Rule = lambda *_: {}) -> Callable[[Rule], Rule]:
    """Registers ``rule(call, *grads)``, which returns the arguments' gradients by name.

    ``keep(call, *results)`` returns a dict of what to add to the rule's ``call``, which has no
    other tensors. In both, ``call.needs`` names the arguments that want a gradient, and
    ``call.dtype`` is the first argument's type. A result that was not used has the gradient
    ``None``.
    """

    def register(rule: Rule) -> Rule:
        def setup(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
            arguments = by_name(operator, inputs, keyword_only_inputs or {})
            needs = {name for name, x in _tensors(arguments).items() if x.requires_grad}
            call = arguments | {"needs": needs, "dtype": inputs[0].dtype}
            kept = keep(Call(**call), *(output if isinstance(output, tuple) else [output]))
            ctx.call = {name: x for name, x in (call | kept).items() if not isinstance(x, Tensor)}
            ctx.saved_names = list(_tensors(kept))
            ctx.save_for_backward(*_tensors(kept).values())
            ctx.set_materialize_grads(False)

        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            found: Named = {}
            if any(grad is not None for grad in grads):
                saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
                found = rule(Call(**ctx.call, **saved), *grads)
            return tuple(map(found.get, _defaults(operator)))[: len(ctx.needs_input_grad)]

        check = functools.partial(refuse_tangents, operator)
        kernel = _torch_compat.autograd_kernel(operator, backward, setup, check)
        library.impl(operator, kernel, "Autograd", with_keyset=True)
        return rule

    return register


def refuse_tangents(operator: str, args: tuple[Any, ...]) -> None:
    """torch would take an operator without a forward rule to have a tangent of zero."""
    if _torch_compat.is_forward_ad_active():
        for name, x in _tensors(by_name(operator, args, {})).items():
            if unpack_dual(x).tangent is not None:
                rule = "forward-mode differentiation is not supported: use backward mode"
                refuse(operator, args, f"{name} has a tangent, but {rule}")


def refuse(operator: str, args: tuple[Any, ...], reason: str) -> NoReturn:
    """Raises, and makes the other ranks raise in their call, unless this one is only traced."""
    group = by_name(operator, args, {}).get("group")
    if group is None or isinstance(args[0], FakeTensor):
        raise RuntimeError(f"shmem.{operator}: {reason}")
    raise RuntimeError(_native.refuse(operator, group, reason))


def autocast(operator: str) -> None:
    """Under `torch.autocast`, casts the operator's factors and bias as torch's matmul does."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        arguments = by_name(operator, args, kwargs)
        if next(iter(arguments.values())).is_floating_point():
            for name in arguments.keys() & {"x", "gate_up", "down", "a", "b", "bias"}:
                arguments[name] = autocasted(arguments[name])
        with _torch_compat.without_autocast():
            return getattr(torch.ops.shmem, operator).default(**arguments)

    for key in _torch_compat.AUTOCAST_KEYS:
        library.impl(operator, kernel, key)


def autocasted(x: Any) -> Any:
    """``x`` in the type that autocast would give a matmul's operand. ``None`` passes through."""
    if x is None or not x.is_floating_point() or x.dtype == torch.float64 or x.is_meta:
        return x
    device = x.device.type
    if not torch.is_autocast_enabled(device) or x.dtype == torch.get_autocast_dtype(device):
        return x
    # A cast would read past the end of a shrunk storage. Left uncast, the operator refuses it.
    return x if _torch_compat.outgrows_storage(x) else x.to(torch.get_autocast_dtype(device))


@functools.cache
def _defaults(operator: str) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in schema(operator).arguments}


def by_name(operator: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of a call's arguments, those that the dispatcher left to their defaults included."""
    defaults = _defaults(operator)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def written(operator: str) -> list[str]:
    """The arguments that the operator writes to."""
    return [one.name for one in schema(operator).arguments if one.alias_info]


def _tensors(values: dict[str, Any]) -> dict[str, Tensor]:
    return {name: x for name, x in values.items() if isinstance(x, Tensor)}


def _refuse_real_tensors(operator: str, args: tuple[Any, ...]) -> None:
    """One meta tensor brings a real call here, and the other ranks are waiting in it."""
    tensors = _tensors(by_name(operator, args, {}))
    real = [x for x in tensors.values() if not x.is_meta and not isinstance(x, FakeTensor)]
    meta = [name for name, x in tensors.items() if x.is_meta]
    if real and meta:
        reason = f"{meta[0]} is on device meta, but must be on {real[0].device} like the others"
        refuse(operator, args, reason)
