"""The ``"shmem"`` back end of ``torch.distributed``, which importing the package registers."""

import torch.distributed as dist

from shmem_ops._backend.calls import counts as counts
from shmem_ops._backend.process_group import ShmemProcessGroup

dist.Backend.register_backend("shmem", ShmemProcessGroup, extended_api=True, devices=["cpu"])
