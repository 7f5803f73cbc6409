"""Where earlier releases' pickles of `shmem_ops.nn` layers look for `Place`."""

from shmem_ops._layers.linear import Place

__all__ = ["Place"]
