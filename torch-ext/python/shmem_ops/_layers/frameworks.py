"""Finds the part of an optional framework that a patch replaces, or says what would do."""

import importlib
import importlib.metadata
import inspect
import operator
from types import ModuleType


def load(
    patch: str, distribution: str, supported: str, module: str, seams: dict[str, str]
) -> ModuleType:
    """Imports ``module``, and checks that each function in ``seams`` has those parameters.

    A release that we have not seen is accepted as long as the seams are unchanged.
    """
    needs = f"shmem_ops.{patch}.patch() supports {distribution} {supported}"
    try:
        version = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        version = None
    try:
        loaded = importlib.import_module(module)
    except ImportError as error:
        found = f"{version} has no usable {module} ({error})" if version else "it is not installed"
        raise ImportError(f"{needs}, but {found}") from error
    for name, expected in seams.items():
        try:
            parameters = " ".join(inspect.signature(operator.attrgetter(name)(loaded)).parameters)
        except AttributeError:
            parameters = None
        if parameters != expected:
            change = "is gone" if parameters is None else "has other parameters"
            raise RuntimeError(
                f"{needs}, but in {version or 'this copy'}, {module}.{name} {change}"
            )
    return loaded
