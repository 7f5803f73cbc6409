//! Compiles the C++ side of the bridge against the torch that the building Python has.

use std::path::PathBuf;
use std::process::Command;

/// The oldest torch whose stable ABI the library may use.
const TORCH_2_10: &str = "0x020a000000000000";

fn main() {
    let torch = torch_folder();
    cxx_build::bridge("src/torch/ffi.rs")
        .file("csrc/bridge.cpp")
        .std("c++20")
        .define("TORCH_TARGET_VERSION", TORCH_2_10)
        .flag(format!("-isystem{}", torch.join("include").display()))
        .compile("shmem-torch-bridge");
    // No run path is needed: the package imports torch first, so the library is already loaded.
    println!("cargo::rustc-link-search={}", torch.join("lib").display());
    println!("cargo::rustc-link-lib=torch_cpu");
    println!("cargo::rerun-if-changed=csrc");
    println!("cargo::rerun-if-changed=src/torch/ffi.rs");
    println!("cargo::rerun-if-changed={}", torch.join("version.py").display());
    println!("cargo::rerun-if-env-changed=PYO3_PYTHON");
}

fn torch_folder() -> PathBuf {
    let python = std::env::var_os("PYO3_PYTHON").unwrap_or("python3".into());
    let script = "import importlib.util as u; print(u.find_spec('torch').origin)";
    let output = Command::new(&python).args(["-c", script]).output();
    let Some(output) = output.ok().filter(|output| output.status.success()) else {
        panic!(
            "{python:?} has no torch: run `make build`, or name a Python that has in PYO3_PYTHON"
        );
    };
    let init_file = PathBuf::from(String::from_utf8_lossy(&output.stdout).trim());
    init_file.parent().expect("torch is a package").into()
}
