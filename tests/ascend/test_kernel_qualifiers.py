"""Compiles the kernel with clang in its CUDA mode, which tells host functions from device functions
and one address space from another, as bisheng does and g++ does not.

It takes the branch for CANN, with its launch statements, but against the twin's headers.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from clang import cindex

from support.commands import ROOT
from support.kernel_sites import SOURCES

KERNEL = ROOT / "kernels/ascend/device/kernel.cpp"
PRELUDE = """
#define __aicore__ __attribute__((device))
#define __global__ __attribute__((global))
#define __gm__ __attribute__((address_space(1)))
#define __ubuf__ __attribute__((address_space(6)))
// What clang turns a launch statement into.
int cudaConfigureCall(unsigned blocks, void*, void* stream);
int __cudaPushCallConfiguration(unsigned blocks, void*, void* stream);
#include <functional>
// Only our own code is under test, so the twin's and CATLASS's may be called from both sides.
#pragma clang force_cuda_host_device begin
#include "shmem.h"
{catlass}
#pragma clang force_cuda_host_device end
#include "{kernel}"
"""


def errors(path=None, text=None):
    """With `text` in place of that source file."""
    texts = {source: source.read_text() for source in SOURCES} | ({path: text} if path else {})
    # To clang, a kernel is not a device function too.
    texts[KERNEL] = texts[KERNEL].replace("__global__ __aicore__", "__global__")
    catlass = "\n".join(re.findall(r'#include "catlass/.*', "\n".join(texts.values())))
    texts["prelude.cu"] = PRELUDE.replace("{catlass}", catlass).replace("{kernel}", str(KERNEL))
    builtins = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()
    folders = ["kernels/ascend/include", "catlass-glue", "tests/ascend/twin/include"]
    flags = ["-xcuda", "-std=c++17", "--cuda-device-only", "-nocudainc", "-nocudalib"]
    flags += ["-Xclang", "-fcuda-allow-variadic-functions"]
    flags += ["-DCATLASS_ARCH=2201", *(f"-I{ROOT / folder}" for folder in folders)]
    flags += [f"-isystem{builtins}", f"-isystem{Path(sys.prefix, 'vendor/catlass/include')}"]
    unit = cindex.Index.create().parse("prelude.cu", flags, list(texts.items()))
    return [str(found) for found in unit.diagnostics if found.severity >= found.Error]


def test_the_kernel_compiles():
    assert errors() == []


@pytest.mark.parametrize(
    ("file", "qualifier", "message"),
    [
        ("mover.h", "__aicore__ void Copy", "__host__"),
        ("block_matmul.h", "__aicore__ void Flush", "__host__"),
        ("scalar.h", "__gm__ Word", "address space|__gm__"),
        ("roce.h", "__ubuf__ uint8_t", "address space|no matching function"),
    ],
)
def test_a_dropped_qualifier_fails(file, qualifier, message):
    path = next(source for source in SOURCES if source.name == file)
    mutant = path.read_text().replace(qualifier, qualifier.split(" ", 1)[1], 1)
    assert re.search(message, "\n".join(errors(path, mutant)))
