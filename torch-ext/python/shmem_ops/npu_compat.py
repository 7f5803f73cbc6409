"""torch_npu's seven fused operators, with its arguments and formulas, and with gradients.

``hcom`` is an HCCL communicator's name, or anything that our own operators take as ``group``.
``comm_mode`` and the ``comm_quant_scale`` pair choose how data travels, and are ignored.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from shmem_ops import (
    _native,
    _torch_compat,
    all_reduce,
    allgather_matmul,
    alltoall_matmul,
    alltoallv_grouped_matmul,
    grouped_matmul_alltoallv,
    matmul_allreduce,
    matmul_alltoall,
    matmul_reduce_scatter,
)
from shmem_ops._ops._linear_backward import is_differentiated, with_summed_gradient
from shmem_ops._runtime import npu
from shmem_ops._runtime.groups import GroupLike, name_of, resolve

__all__ = [
    "npu_all_gather_base_mm",
    "npu_all_to_all_matmul",
    "npu_alltoallv_gmm",
    "npu_gmm_alltoallv",
    "npu_matmul_all_to_all",
    "npu_mm_all_reduce_base",
    "npu_mm_reduce_scatter_base",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _first_argument_also(*aliases: str) -> Callable[[_Function], _Function]:
    """torch_npu's schemas call it ``self``, and its manual ``input``."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            first = [kwargs.pop(alias) for alias in aliases if alias in kwargs]
            if first and len(first) + len(args) > 1:
                raise TypeError(f"{function.__name__}() got its first argument more than once")
            return function(*first, *args, **kwargs)

        return cast(_Function, call)

    return decorate


@_first_argument_also("self", "input")
def npu_all_gather_base_mm(
    x1: Tensor,
    x2: Tensor,
    hcom: GroupLike,
    world_size: int,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    output_dtype: torch.dtype | None = None,
    comm_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns ``(allgather(x1) @ x2 + bias, allgather(x1))``."""
    call = _Call("npu_all_gather_base_mm", hcom, world_size)
    call.refuse_quantised_bias(x1, bias)
    return allgather_matmul(
        x1,
        x2,
        call.group,
        bias,
        call.scale("x1_scale", x1_scale, x1),
        call.scale("x2_scale", x2_scale, x1),
        gather_index=gather_index,
        gather_output=gather_output,
        comm_turn=comm_turn,
        out_dtype=output_dtype,
    )


@_first_argument_also("self")
def npu_mm_reduce_scatter_base(
    input: Tensor,
    x2: Tensor,
    hcom: GroupLike,
    world_size: int,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    comm_turn: int = 0,
    output_dtype: torch.dtype | None = None,
    comm_mode: str | None = None,
) -> Tensor:
    """Returns ``reducescatter(input @ x2 + bias)``, in which every rank's bias is summed."""
    call = _Call("npu_mm_reduce_scatter_base", hcom, world_size)
    call.refuse_quantised_bias(input, bias)
    scales = call.scale("x1_scale", x1_scale, input), call.scale("x2_scale", x2_scale, input)
    if bias is not None:
        bias = all_reduce(bias, call.group, reduce_op=reduce_op)
        bias = with_summed_gradient(bias, call.group)
    return matmul_reduce_scatter(
        input,
        x2,
        call.group,
        bias,
        *scales,
        reduce_op=reduce_op,
        comm_turn=comm_turn,
        out_dtype=output_dtype,
    )


def npu_mm_all_reduce_base(
    x1: Tensor,
    x2: Tensor,
    hcom: GroupLike,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    x3: Tensor | None = None,
    dequant_scale: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    comm_quant_scale_1: Tensor | None = None,
    comm_quant_scale_2: Tensor | None = None,
    comm_turn: int = 0,
    antiquant_group_size: int = 0,
    group_sizes: Sequence[int] | None = None,
    y_dtype: int | None = None,
    x1_dtype: int | None = None,
    x2_dtype: int | None = None,
    dequant_scale_dtype: int | None = None,
    pertoken_scale_dtype: int | None = None,
    comm_quant_mode: int = 0,
    comm_mode: str | None = None,
) -> Tensor:
    """Returns ``allreduce(x1 @ ((x2 + antiquant_offset) * antiquant_scale) + bias + x3)``.

    Every rank's ``bias`` and ``x3`` are summed. With int8 operands, ``x1 @ x2 + bias`` is
    multiplied by ``dequant_scale`` and ``pertoken_scale``.
    """
    call = _Call("npu_mm_all_reduce_base", hcom)
    call.refuse_given(
        "4- and 8-bit floats are not supported",
        group_sizes=group_sizes,
        y_dtype=y_dtype,
        x1_dtype=x1_dtype,
        x2_dtype=x2_dtype,
        dequant_scale_dtype=dequant_scale_dtype,
        pertoken_scale_dtype=pertoken_scale_dtype,
    )
    call.refuse_given("sums travel unquantised", comm_quant_mode=comm_quant_mode or None)
    a_scale = call.scale("pertoken_scale", pertoken_scale, x1)
    b_scale = call.scale("dequant_scale", dequant_scale, x1)
    if antiquant_scale is not None:
        call.refuse_given("antiquant_scale was given too", dequant_scale=dequant_scale)
        x2, b_scale = call.weight(x1, x2, antiquant_scale, antiquant_offset, antiquant_group_size)
    elif antiquant_offset is not None:
        raise call.refusal("antiquant_offset was given, but needs antiquant_scale too")
    out_dtype = None
    if a_scale is not None and b_scale is not None:
        is_bf16 = dequant_scale is not None and dequant_scale.dtype == torch.bfloat16
        out_dtype = torch.bfloat16 if is_bf16 else torch.float16
        if bias is not None:
            scaled = (a_scale[:, None] * (b_scale * bias)).expand(x1.shape[:-1].numel(), -1)
            scaled = scaled.reshape(*x1.shape[:-1], -1)
            x3, bias = scaled if x3 is None else scaled + x3, None
    if bias is not None:
        bias = all_reduce(bias, call.group, reduce_op=reduce_op)
    options = {"reduce_op": reduce_op, "comm_turn": comm_turn, "out_dtype": out_dtype}
    out = matmul_allreduce(x1, x2, call.group, bias, a_scale, b_scale, **options)  # type: ignore[arg-type]
    if x3 is None:
        return out
    return (out + all_reduce(x3, call.group, reduce_op=reduce_op)).to(out.dtype)


def npu_all_to_all_matmul(
    x1: Tensor,
    x2: Tensor,
    hcom: GroupLike,
    world_size: int,
    bias: Tensor | None = None,
    all2all_axes: Sequence[int] | None = None,
    all2all_out_flag: bool = True,
    comm_mode: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Sends row block ``j`` to rank ``j``. Returns ``(g @ x2 + bias, g)``, for arrivals ``g``."""
    call = _Call("npu_all_to_all_matmul", hcom, world_size)
    call.refuse_axes(all2all_axes, [-2, -1])
    out, arrivals = alltoall_matmul(x1, x2, call.group, bias, exchange_output=all2all_out_flag)
    return out, arrivals if all2all_out_flag else None


def npu_matmul_all_to_all(
    x1: Tensor,
    x2: Tensor,
    hcom: GroupLike,
    world_size: int,
    bias: Tensor | None = None,
    all2all_axes: Sequence[int] | None = None,
    comm_mode: str | None = None,
) -> Tensor:
    """Sends column block ``j`` of ``x1 @ x2 + bias`` to rank ``j``, and stacks the arrivals."""
    call = _Call("npu_matmul_all_to_all", hcom, world_size)
    call.refuse_axes(all2all_axes, [-1, -2])
    return matmul_alltoall(x1, x2, call.group, bias)


def npu_alltoallv_gmm(
    gmm_x: Tensor,
    gmm_weight: Tensor,
    hcom: GroupLike,
    ep_world_size: int,
    send_counts: Sequence[int],
    recv_counts: Sequence[int],
    *,
    send_counts_tensor: Tensor | None = None,
    recv_counts_tensor: Tensor | None = None,
    mm_x: Tensor | None = None,
    mm_weight: Tensor | None = None,
    trans_gmm_weight: bool = False,
    trans_mm_weight: bool = False,
    permute_out_flag: bool = False,
    comm_mode: str | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Sends rows to their experts. Returns their products, ``mm_x @ mm_weight``, and the rows."""
    call = _Call("npu_alltoallv_gmm", hcom, ep_world_size, "ep_world_size")
    call.refuse_count_tensors(send_counts_tensor, recv_counts_tensor)
    shared = call.shared_expert(mm_x, mm_weight, trans_mm_weight)
    experts = gmm_weight.mT if trans_gmm_weight else gmm_weight
    out, arrivals = alltoallv_grouped_matmul(
        gmm_x, experts, send_counts, recv_counts, call.group, exchange_output=permute_out_flag
    )
    return out, shared, arrivals if permute_out_flag else None


def npu_gmm_alltoallv(
    gmm_x: Tensor,
    gmm_weight: Tensor,
    hcom: GroupLike,
    ep_world_size: int,
    send_counts: Sequence[int],
    recv_counts: Sequence[int],
    *,
    send_counts_tensor: Tensor | None = None,
    recv_counts_tensor: Tensor | None = None,
    mm_x: Tensor | None = None,
    mm_weight: Tensor | None = None,
    trans_gmm_weight: bool = False,
    trans_mm_weight: bool = False,
    comm_mode: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Multiplies rows by their experts and sends them back. Also returns ``mm_x @ mm_weight``."""
    call = _Call("npu_gmm_alltoallv", hcom, ep_world_size, "ep_world_size")
    call.refuse_count_tensors(send_counts_tensor, recv_counts_tensor)
    shared = call.shared_expert(mm_x, mm_weight, trans_mm_weight)
    experts = gmm_weight.mT if trans_gmm_weight else gmm_weight
    return grouped_matmul_alltoallv(gmm_x, experts, send_counts, recv_counts, call.group), shared


class _Call:
    """Translates a call's arguments. What it refuses raises on every rank."""

    def __init__(
        self,
        operator: str,
        hcom: GroupLike,
        world_size: int | None = None,
        size_name: str = "world_size",
    ) -> None:
        self.operator = operator
        self.group, ranks = _find(name_of(operator, hcom))
        if world_size not in (None, ranks):
            raise self.refusal(f"{size_name} is {world_size}, but must be the group's {ranks}")

    def refusal(self, reason: str) -> RuntimeError:
        return RuntimeError(_native.refuse(self.operator, self.group, reason))

    def refuse_given(self, why: str, **arguments: object) -> None:
        for name, value in arguments.items():
            if value is not None:
                raise self.refusal(f"{name} was given, but must be left out: {why}")

    def refuse_axes(self, axes: Sequence[int] | None, only: list[int]) -> None:
        if axes and list(axes) != only:
            raise self.refusal(f"all2all_axes is {list(axes)}, but must be {only}")

    def refuse_count_tensors(self, send: Tensor | None, recv: Tensor | None) -> None:
        self.refuse_given("counts are lists", send_counts_tensor=send, recv_counts_tensor=recv)

    def shared_expert(
        self, x: Tensor | None, weight: Tensor | None, transposes: bool
    ) -> Tensor | None:
        if x is None and weight is None:
            return None
        if x is None or weight is None:
            raise self.refusal("only one of mm_x and mm_weight was given, but each needs the other")
        try:
            return x @ (weight.mT if transposes else weight)
        except RuntimeError as error:
            raise self.refusal(f"mm_x and mm_weight cannot be multiplied: {error}") from None

    def weight(
        self, x1: Tensor, x2: Tensor, scale: Tensor, offset: Tensor | None, group_rows: int
    ) -> tuple[Tensor, Tensor | None]:
        """The ``b`` and ``b_scale`` that stand for ``(x2 + offset) * scale``."""
        if x2.dim() != 2 or group_rows < 0:
            given = f"x2 has shape {list(x2.shape)} and antiquant_group_size is {group_rows}"
            raise self.refusal(f"{given}, but they must be [K, N] and 0 or more")
        (k, n), parts = x2.shape, [scale] if offset is None else [scale, offset]
        groups = -(-k // group_rows) if group_rows else 1
        for name, x in zip(["antiquant_scale", "antiquant_offset"], parts, strict=False):
            rows, *cols = torch.atleast_2d(x).shape
            fits = rows >= groups if group_rows else rows in (1, k)
            if not fits or cols not in ([1], [n]):
                wanted = f"[{groups}, {n}]" if group_rows else f"[{n}], or have one entry"
                raise self.refusal(f"{name} has shape {list(x.shape)}, but must be {wanted}")
        if x2.dtype != torch.int8 or any(map(is_differentiated, parts)):
            # Only a weight of floats can pass a gradient on to its scale.
            scale, *offsets = (_regrouped(x, group_rows, 1, k) for x in parts)
            return sum(offsets, x2.to(x1.dtype)) * scale, None
        # Our groups are even, so a shorter last one makes them all smaller.
        parts = [_regrouped(x, group_rows, math.gcd(group_rows, k), k) for x in parts]
        if offset is not None:
            scale, offset = torch.broadcast_tensors(*(x.float() for x in parts))
            return x2, torch.stack([scale, offset * scale], -1).expand(-1, n, 2)
        return x2, (parts[0] if scale.dtype == x1.dtype else parts[0].float()).expand(-1, n)

    def refuse_quantised_bias(self, x: Tensor, bias: Tensor | None) -> None:
        if x.dtype == torch.int8 and bias is not None:
            raise self.refusal("bias was given, but must be None for int8 operands")

    def scale(self, name: str, scale: Tensor | None, x: Tensor) -> Tensor | None:
        if scale is None:
            return x.new_ones(1, dtype=torch.float32) if x.dtype == torch.int8 else None
        if not scale.is_floating_point():
            raise self.refusal(
                f"{name} has dtype {scale.dtype}, but must be floating-point: "
                "pass it as it was before npu_trans_quant_param"
            )
        return scale.float().flatten()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _find(name: str) -> tuple[str, int]:
    """The name and size of the process group that has this name, or whose communicator does."""
    groups = _torch_compat.process_groups()
    if name and name not in groups:
        name = next((own for own, group in groups.items() if _hccl_name(group) == name), name)
    return name, resolve(name).size


def _hccl_name(group: dist.ProcessGroup) -> str | None:
    backend = npu.hccl_backend(group)
    # Creating a communicator would wait for that group's other ranks.
    return str(backend.get_hccl_comm_name(dist.get_rank(), init_comm=False)) if backend else None


def _regrouped(values: Tensor, group_rows: int, new_rows: int, k: int) -> Tensor:
    """A row of ``values`` for each ``new_rows`` of a weight's ``k``, if they are by group."""
    values = torch.atleast_2d(values)
    if group_rows > new_rows:
        values = values.repeat_interleave(group_rows // new_rows, 0)
    return values[: k // new_rows] if group_rows else values
