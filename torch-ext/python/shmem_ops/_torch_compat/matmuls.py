"""torch's matmuls for packed and quantised weights, which the benchmark races. All releases."""

from typing import Any

import torch

int_mm = torch._int_mm
int8_weight_mm = torch._weight_int8pack_mm
pack_int4_weight = torch._convert_weight_to_int4pack_for_cpu
int4_weight_mm = torch._weight_int4pack_mm_for_cpu


def onednn_linear() -> tuple[Any, Any]:
    """What packs a weight, and what multiplies by it. A build without oneDNN raises."""
    return torch.ops.mkldnn._reorder_linear_weight, torch.ops.mkldnn._linear_pointwise
