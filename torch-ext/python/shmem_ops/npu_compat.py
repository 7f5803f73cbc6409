"""torch_npu's three fused operators, with its arguments and formulas, and with gradients.

``hcom`` is an HCCL communicator's name, or anything that our own operators take as ``group``.
``comm_mode`` and the ``comm_quant_scale`` pair choose how data travels, and are ignored.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from shmem_ops import (
    _native,
    all_reduce,
    allgather_matmul,
    matmul_allreduce,
    matmul_reduce_scatter,
)
from shmem_ops._ops._linear_backward import with_summed_gradient
from shmem_ops._runtime.groups import GroupLike, name_of, resolve

__all__ = ["npu_all_gather_base_mm", "npu_mm_all_reduce_base", "npu_mm_reduce_scatter_base"]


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
) -> Tensor:
    """Returns ``allreduce(x1 @ ((x2 + antiquant_offset) * antiquant_scale) + bias + x3)``.

    Every rank's ``bias`` and ``x3`` are summed. With int8 operands, ``x1 @ x2 + bias`` is
    multiplied by ``dequant_scale`` and ``pertoken_scale``.
    """
    call = _Call("npu_mm_all_reduce_base", hcom)
    a_scale = call.scale("pertoken_scale", pertoken_scale, x1)
    b_scale = call.scale("dequant_scale", dequant_scale, x1)
    if antiquant_scale is not None:
        x2 = x2.to(x1.dtype)
        if antiquant_offset is not None:
            x2 = x2 + _for_each_row(antiquant_offset, antiquant_group_size, x2)
        x2 = x2 * _for_each_row(antiquant_scale, antiquant_group_size, x2)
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


class _Call:
    """Translates a call's arguments. What it refuses raises on every rank."""

    def __init__(self, operator: str, hcom: GroupLike, world_size: int | None = None) -> None:
        self.operator = operator
        self.group, ranks = _find(name_of(operator, hcom))
        if world_size not in (None, ranks):
            raise self.refusal(f"world_size is {world_size}, but must be the group's {ranks}")

    def refusal(self, reason: str) -> RuntimeError:
        return RuntimeError(_native.refuse(self.operator, self.group, reason))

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
    groups = c10d._world.pg_names
    if name and name not in groups.values():
        name = next((own for group, own in groups.items() if _hccl_name(group) == name), name)
    return name, resolve(name).size


def _hccl_name(group: dist.ProcessGroup) -> str | None:
    for device in group._device_types:
        if get_name := getattr(group._get_backend(device), "get_hccl_comm_name", None):
            # Creating a communicator would wait for that group's other ranks.
            return str(get_name(dist.get_rank(), init_comm=False))
    return None


def _for_each_row(values: Tensor, group_rows: int, weight: Tensor) -> Tensor:
    return values.repeat_interleave(group_rows, 0)[: len(weight)] if group_rows else values
