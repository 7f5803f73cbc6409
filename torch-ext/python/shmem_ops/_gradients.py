"""Each operator's backward pass, which is fused too: gathers and scatters swap places.

The conventions are Megatron's. An all-reduce's result is replicated, so its gradient passes back
unsummed, and a bias gets this rank's part of its gradient.
"""

from typing import Any

from torch import Tensor

from shmem_ops import _local
from shmem_ops._functional import (
    all_gather,
    allgather_matmul,
    matmul_reduce_scatter,
    reduce_scatter,
)
from shmem_ops._groups import resolve
from shmem_ops._rules import Call, Named, autocast, gradient

for _operator in ("allgather_matmul", "matmul_reduce_scatter", "matmul_allreduce"):
    autocast(_operator)


def _keep_factors(call: Call, *_results: Tensor) -> dict[str, Any]:
    """Each factor is needed only for the other's gradient."""
    return {
        "a": call.a if "b" in call.needs else None,
        "b": call.b if "a" in call.needs else None,
        "b_is_transposed": bool(call.b.stride(0) == 1),
    }


def _keep_gathered(call: Call, _out: Tensor, gathered: Tensor) -> dict[str, Any]:
    """The gathered factor stands in for its shard, if it was built."""
    kept, name = _keep_factors(call), "ab"[call.gather_index]
    if call.gather_output and kept[name] is not None:
        kept[name] = gathered
    return kept


@gradient("allgather_matmul", _keep_gathered)
def _allgather_matmul(call: Call, grad: Tensor | None, grad_gathered: Tensor | None) -> Named:
    name, dim = ("b", 1) if call.gather_index == 1 else ("a", call.gather_dim)
    direct = None
    # First, so that ranks which differ in whether they used it find out at once.
    if grad_gathered is not None and call.gather_output and name in call.needs:
        direct = reduce_scatter(grad_gathered, call.group, scatter_dim=dim)
    if grad is None:
        return {name: direct}

    found, grad = _begin(call, "allgather_matmul", grad)
    whole = getattr(call, name)
    if whole is not None and not call.gather_output:
        whole = all_gather(whole, call.group, gather_dim=dim)
    turn = call.comm_turn
    if name == "a":
        if "a" in call.needs:
            b_t = call.b.t()
            found["a"] = matmul_reduce_scatter(
                grad, b_t, call.group, scatter_dim=dim, comm_turn=turn
            )
        if "b" in call.needs:
            found["b"] = _grad_b(call, whole, grad)
    else:
        if "a" in call.needs:
            found["a"] = _local.matmul(grad, whole.t())
        if "b" in call.needs:
            grad_t, a = _local.rows(grad).t(), _local.rows(call.a)
            found["b"] = matmul_reduce_scatter(grad_t, a, call.group, comm_turn=turn).t()
    if direct is not None:
        found[name] = found[name] + direct
    return found


@gradient("matmul_reduce_scatter", _keep_factors)
def _matmul_reduce_scatter(call: Call, grad: Tensor) -> Named:
    found, grad = _begin(call, "matmul_reduce_scatter", grad)
    grad, dim, needs_b = _share(call, grad), call.scatter_dim, "b" in call.needs
    if "a" in call.needs:
        found["a"], grad = allgather_matmul(
            grad,
            call.b.t(),
            call.group,
            gather_dim=dim,
            gather_output=needs_b,
            comm_turn=call.comm_turn,
        )
    elif needs_b:
        grad = all_gather(grad, call.group, gather_dim=dim)
    if needs_b:
        found["b"] = _grad_b(call, call.a, grad)
    return found


@gradient("matmul_allreduce", _keep_factors)
@gradient("_matmul", _keep_factors)
def _matmul(call: Call, grad: Tensor) -> Named:
    found, grad = _begin(call, "matmul_allreduce", grad)
    grad = _share(call, grad)
    if "a" in call.needs:
        found["a"] = _local.matmul(grad, call.b.t())
    if "b" in call.needs:
        found["b"] = _grad_b(call, call.a, grad)
    return found


@gradient("all_gather")
def _all_gather(call: Call, grad: Tensor) -> Named:
    dim = call.gather_dim % grad.dim()
    if grad.dtype in _local.FLOATS:
        return {"x": reduce_scatter(grad, call.group, scatter_dim=dim)}
    if grad.dtype.itemsize == 1:
        # Not even torch can sum float8.
        return {"x": reduce_scatter(grad.float(), call.group, scatter_dim=dim).to(grad.dtype)}
    # We can move float64 and complex numbers, but not sum them.
    group = resolve(call.group)
    total = all_gather(grad.unsqueeze(0), call.group).sum(0)
    return {"x": total.tensor_split(group.size, dim)[group.rank]}


@gradient("reduce_scatter")
def _reduce_scatter(call: Call, grad: Tensor) -> Named:
    return {"x": all_gather(_share(call, grad), call.group, gather_dim=call.scatter_dim)}


@gradient("all_reduce")
def _all_reduce(call: Call, grad: Tensor) -> Named:
    return {"x": _share(call, grad)}


def _begin(call: Call, operator: str, grad: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """The bias's gradient by name, and the product's in the factors' type."""
    for scale in sorted(call.needs & {"a_scale", "b_scale"}):
        raise RuntimeError(
            f"shmem.{operator}: {scale} requires a gradient, but a quantised call has one only "
            f"for its bias: pass {scale}.detach()"
        )
    found = {"bias": _local.rows(grad).sum(0)} if "bias" in call.needs else {}
    return found, grad.to(call.dtype) if call.dtype.is_floating_point else grad


def _share(call: Call, grad: Tensor) -> Tensor:
    """The gradient of one rank's term in a sum or an average."""
    return grad / resolve(call.group).size if getattr(call, "reduce_op", "") == "avg" else grad


def _grad_b(call: Call, a: Tensor, grad: Tensor) -> Tensor:
    """Laid out like ``b``, so that autograd can keep it without a transposing copy."""
    return _local.outer(grad, a).t() if call.b_is_transposed else _local.outer(a, grad)
