#!/usr/bin/env bash
# Builds the source distribution and a manylinux wheel into dist/. `make wheel` provides the tools.
set -euo pipefail
cd "$(dirname "$0")/.."

arch=$(uname -m)
target=$arch-unknown-linux-gnu
platform=auto
if command -v micromamba >/dev/null; then
    # Linked against glibc 2.28, the wheel runs wherever torch's does.
    prefix=$PWD/.venv/glibc-2.28
    sysroot=$prefix/$arch-conda-linux-gnu/sysroot
    [[ -d $sysroot ]] || micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge \
        "sysroot_linux-${arch/x86_64/64}=2.28" "gxx_impl_linux-${arch/x86_64/64}=10"
    # Later compilers need a newer libstdc++. As a linker, this one would record its own folder.
    export "CXX_${target//-/_}=$prefix/bin/$arch-conda-linux-gnu-g++"
    export RUSTFLAGS="-Clink-arg=--sysroot=$sysroot -Clink-arg=-B$sysroot/usr/lib64 -L$sysroot/usr/lib64"
    platform=manylinux_2_28_$arch
else
    echo "Without micromamba, the wheel needs a glibc as new as this machine's." >&2
fi

built=$(mktemp -d)
trap 'rm -rf "$built"' EXIT
maturin sdist --out dist
maturin build --release --strip --target "$target" --out "$built"
# This checks the tag. libtorch is the user's.
auditwheel repair --plat "$platform" --only-plat --exclude libtorch_cpu.so --wheel-dir dist "$built"/*.whl
