#!/usr/bin/env bash
# Lints and tests the CPU engines for AArch64: natively on an Arm host, else under qemu-user.
# A Rust toolchain for the target is installed into .venv/ if there is no other.
set -euo pipefail
cd "$(dirname "$0")/../.."

readonly target=aarch64-unknown-linux-gnu
readonly toolchain=$PWD/.venv/rust-aarch64
readonly rust_version=1.94

have() { command -v "$1" >/dev/null; }

skip() {
    echo "NEON tests SKIPPED: $1" >&2
    [[ ${CI:-} != true ]] || exit 1
    exit 0
}

have_cross_tools() { have qemu-aarch64 && have aarch64-linux-gnu-gcc; }

install_cross_tools() {
    [[ $(id -u) == 0 ]] && have apt-get && apt-get update -qq &&
        apt-get install -qqy --no-install-recommends \
            qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross >/dev/null
}

have_target() { [[ -d $(rustc --print target-libdir --target $target 2>/dev/null) ]]; }

install_target() {
    if [[ ! -x $toolchain/bin/rustc ]]; then
        have rustup && rustup target add $target 2>/dev/null && have_target && return
        have micromamba && micromamba create -qy -p "$toolchain" -c conda-forge \
            rust=$rust_version rust-std-$target >/dev/null || return
    fi
    # Another compiler's artifacts get a directory of their own, so that neither rebuilds the other's.
    export PATH=$toolchain/bin:$PATH CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-target}/aarch64-toolchain
    have_target
}

args=(--package shmem-cpu)
case $(uname -m) in
aarch64 | arm64) ;;
*)
    have_cross_tools || install_cross_tools ||
        skip "qemu-aarch64 or aarch64-linux-gnu-gcc is missing, and apt-get could not install it"
    have_target || install_target ||
        skip "Rust's $target target is missing, and neither rustup nor micromamba could install it"
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu"
    args+=(--target "$target")
    ;;
esac

if [[ -x $(rustc --print sysroot)/bin/cargo-clippy ]]; then
    cargo clippy "${args[@]}" --all-targets -- -D warnings
else
    echo "This toolchain has no clippy, so the AArch64 code is not linted." >&2
fi

log=$(mktemp)
trap 'rm -f "$log"' EXIT
RUST_BACKTRACE=0 cargo test "${args[@]}" --lib -- --show-output | tee "$log"
grep -q '^engines: neon ' "$log" || {
    echo "The neon engine did not run." >&2
    exit 1
}
