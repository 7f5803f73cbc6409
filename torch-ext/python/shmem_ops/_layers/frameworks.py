"""Finds the part of an optional framework that a patch replaces, or says what would do."""

import importlib
import importlib.metadata
import inspect
import operator
from collections.abc import Mapping, Sequence
from types import ModuleType


def load(
    patch: str,
    distribution: str,
    supported: str,
    module: str,
    parameters: Mapping[str, Sequence[str]],
    uses: Mapping[str, Sequence[str]] = {},
) -> ModuleType:
    """Imports ``module``, and checks what the patch relies on, whatever the release's number.

    Each function in ``parameters`` must have at least those, and each in ``uses`` must refer to
    those names.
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
    for name, expected in parameters.items():
        where = f"{needs}, but in {version or 'this copy'}, {module}.{name}"
        try:
            function = operator.attrgetter(name)(loaded)
        except AttributeError:
            raise RuntimeError(f"{where} is gone") from None
        for parameter in expected:
            if parameter not in inspect.signature(function).parameters:
                raise RuntimeError(f"{where} has no parameter {parameter}")
        for used in uses.get(name, []):
            if used not in inspect.unwrap(function).__code__.co_names:
                raise RuntimeError(f"{where} does not use {used}")
    return loaded
