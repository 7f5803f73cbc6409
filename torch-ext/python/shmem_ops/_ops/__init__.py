"""The registry of operators. Each has a module here, and a line below, in the order of reports."""

# ruff: noqa: I001

from typing import TYPE_CHECKING

from shmem_ops._ops._operator import OPERATORS as OPERATORS

from shmem_ops._ops.allgather_matmul import allgather_matmul as allgather_matmul
from shmem_ops._ops.matmul_reduce_scatter import matmul_reduce_scatter as matmul_reduce_scatter
from shmem_ops._ops.matmul_allreduce import matmul_allreduce as matmul_allreduce
from shmem_ops._ops.matmul_allreduce_rms_norm import (
    matmul_allreduce_rms_norm as matmul_allreduce_rms_norm,
)
from shmem_ops._ops.alltoall_matmul import alltoall_matmul as alltoall_matmul
from shmem_ops._ops.matmul_alltoall import matmul_alltoall as matmul_alltoall
from shmem_ops._ops.alltoallv_grouped_matmul import (
    alltoallv_grouped_matmul as alltoallv_grouped_matmul,
)
from shmem_ops._ops.grouped_matmul_alltoallv import (
    grouped_matmul_alltoallv as grouped_matmul_alltoallv,
)
from shmem_ops._ops.moe_ffn import moe_ffn as moe_ffn
from shmem_ops._ops.moe_dispatch import moe_dispatch as moe_dispatch
from shmem_ops._ops.moe_combine import moe_combine as moe_combine
from shmem_ops._ops.all_gather import all_gather as all_gather
from shmem_ops._ops.reduce_scatter import reduce_scatter as reduce_scatter
from shmem_ops._ops.all_reduce import all_reduce as all_reduce
from shmem_ops._ops.all_to_all import all_to_all as all_to_all
from shmem_ops._ops.kv_shuffle import kv_shuffle as kv_shuffle

# Type checkers take the lines above for the list.
if not TYPE_CHECKING:
    __all__ = list(OPERATORS)
