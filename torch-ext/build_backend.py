"""maturin, plus bindings to UCX, and the Ascend device library where CANN is there."""

import contextlib
import importlib.metadata
import os
import shutil
from pathlib import Path
from typing import Any

import maturin
from maturin import (  # noqa: F401  # The hooks that need no change.
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

Settings = dict[str, Any] | None

_DEVICE_DIR = Path(__file__).resolve().parent / "python" / "shmem_ops" / "_device"
_HAS_CANN = bool(os.environ.get("ASCEND_HOME_PATH") and os.environ.get("SHMEM_HOME_PATH"))
_CATLASS_WHEEL = "ascend-catlass-dsl"


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    requires: list[str] = maturin.get_requires_for_build_wheel(config_settings)
    if _HAS_CANN:
        requires += ["cmake>=3.18"]
        if not os.environ.get("CATLASS_HOME_PATH"):
            requires += [f"{_CATLASS_WHEEL}==2.1.*"]
    return requires


get_requires_for_build_editable = get_requires_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    try:
        settings = _prepare(config_settings)
        return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))
    finally:
        # So that no later wheel carries this build's library.
        shutil.rmtree(_DEVICE_DIR, ignore_errors=True)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    settings = _prepare(config_settings)
    return str(maturin.build_editable(wheel_directory, settings, metadata_directory))


def _prepare(config_settings: Settings) -> Settings:
    """Sets up the environment for the build scripts, and turns the Ascend feature on."""
    os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"
    shutil.rmtree(_DEVICE_DIR, ignore_errors=True)
    if not os.environ.get("UCX_INCLUDE_DIR"):
        os.environ["UCX_INCLUDE_DIR"] = str(_ucx_include_dir())
    if not os.environ.get("LIBCLANG_PATH"):
        # A build without isolation may not have it, and bindgen then looks for the system's.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            os.environ["LIBCLANG_PATH"] = str(_installed("libclang", "*/libclang.so").parent)
    if not _HAS_CANN:
        return config_settings
    if not shutil.which("bisheng"):
        raise SystemExit("bisheng is not on PATH: source CANN's set_env.sh first")
    _DEVICE_DIR.mkdir()
    os.environ["SHMEM_OPS_DEVICE_DIR"] = str(_DEVICE_DIR)
    if checkout := os.environ.get("CATLASS_HOME_PATH"):
        licence = Path(checkout, "LICENSE")
    else:
        header = _installed(_CATLASS_WHEEL, "include/catlass/catlass.hpp")
        os.environ["CATLASS_HOME_PATH"] = str(header.parents[2])
        licence = _installed(_CATLASS_WHEEL, "licenses/LICENSE")
    # The library contains CATLASS and SHMEM code, so their licence has to travel with it.
    shutil.copy(licence, _DEVICE_DIR / "LICENSE-CANN")
    arguments = [*maturin.get_maturin_pep517_args(config_settings), "--features=ascend"]
    return {**(config_settings or {}), "maturin.build-args": arguments}


def _ucx_include_dir() -> Path:
    """pip provides the wheel, unless the build has no isolation."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return _installed("libucx-cu12", "include/ucp/api/ucp.h").parents[2]
    homes = filter(None, [os.environ.get("UCX_HOME_PATH"), "/usr/local", "/usr"])
    for home in homes:
        if Path(home, "include/ucp/api/ucp.h").exists():
            return Path(home, "include")
    raise SystemExit("UCX's headers are missing: pip install libucx-cu12 libclang")


def _installed(distribution: str, pattern: str) -> Path:
    files = importlib.metadata.files(distribution) or []
    return Path(next(file for file in files if file.match(pattern)).locate())
