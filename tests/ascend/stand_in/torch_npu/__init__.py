"""A stand-in for as much of torch_npu as shmem-ops calls. Its device is ../device.cpp."""

import ctypes
import sys
import types

import torch
import torch.distributed as dist

from torch_npu import hccl, npu

__version__ = "stand-in"

_ND, _FRACTAL_NZ = 2, 29

torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend()
hccl.register()


def _fractal_shape(storage):
    return npu.library.stand_in_fractal_shape(ctypes.c_void_p(storage.data_ptr())).contents


def get_npu_format(x):
    return _FRACTAL_NZ if _fractal_shape(x.untyped_storage())[0] else _ND


def npu_format_cast(x, acl_format):
    """Only for matrices."""
    if acl_format == _ND:
        return x.clone()
    (rows, cols), block = x.shape, 32 // x.itemsize
    padded = torch.nn.functional.pad(x.cpu(), (0, -cols % block, 0, -rows % 16))
    fractals = padded.unflatten(1, (-1, block)).transpose(0, 1).contiguous().to(x.device)
    _fractal_shape(fractals.untyped_storage())[:] = rows, cols
    return x.new_empty(0).set_(fractals.untyped_storage(), 0, (rows, cols), (cols, 1))


def _tensor_construct_from_storage(storage):
    """The tensor that was cast, though here of bytes."""
    rows, cols = _fractal_shape(storage)
    blank = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return blank.set_(storage, 0, (rows, cols), (cols, 1))


_C = sys.modules["torch_npu._C"] = types.ModuleType("torch_npu._C")
_C.__file__ = str(npu.library._name)
_C._npu_getCurrentRawStreamNoWait = lambda index: npu.current_stream(index).stream_id
_C._tensor_construct_from_storage = _tensor_construct_from_storage
_C._construct_storage_from_data_pointer = torch._C._construct_storage_from_data_pointer


def npu_all_gather_base_mm(x, weight, hcom, world_size):
    gathered = x.new_empty(world_size * len(x), x.shape[1])
    dist.all_gather_single(gathered, x, hccl.group_of(hcom))
    return gathered @ weight, gathered


def npu_mm_reduce_scatter_base(x, weight, hcom, world_size):
    shard = x.new_empty(len(x) // world_size, weight.shape[1])
    dist.reduce_scatter_single(shard, x @ weight, group=hccl.group_of(hcom))
    return shard


def npu_mm_all_reduce_base(x, weight, hcom):
    product = x @ weight
    dist.all_reduce(product, group=hccl.group_of(hcom))
    return product
