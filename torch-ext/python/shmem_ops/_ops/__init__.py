"""The operators, one module each."""

from shmem_ops._ops import _shapes  # noqa: F401  # It registers its rules.
