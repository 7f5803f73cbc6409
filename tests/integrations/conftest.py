"""Loads once what each forked rank would otherwise take seconds to load for itself."""

import torch._inductor.compile_fx
import torch._inductor.fx_passes.joint_graph
import torch.distributed.checkpoint.state_dict

import shmem_ops.inductor
import shmem_ops.parallel  # noqa: F401

# It reads all of torch's sources, for the key of the compiler's cache.
torch._inductor.codecache.torch_key()
