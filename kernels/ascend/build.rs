//! Generates the bindings, and builds the device library if SHMEM_OPS_DEVICE_DIR says where to.

use std::path::PathBuf;

const HEADER: &str = "include/shmem_ops_ascend.h";

fn main() {
    let out_dir = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets it"));
    bindgen::builder()
        .header(HEADER)
        .allowlist_file(HEADER)
        .derive_default(true)
        .dynamic_library_name("Functions")
        .dynamic_link_require_all(true)
        .wrap_unsafe_ops(true)
        .generate()
        .expect("the header is plain C")
        .write_to_file(out_dir.join("bindings.rs"))
        .expect("OUT_DIR is writable");
    println!("cargo::rerun-if-changed={HEADER}");

    println!("cargo::rerun-if-env-changed=SHMEM_OPS_DEVICE_DIR");
    if let Some(folder) = std::env::var_os("SHMEM_OPS_DEVICE_DIR").map(PathBuf::from) {
        build_for_cann(folder);
    }
}

fn build_for_cann(folder: PathBuf) {
    const LIBRARY: &str = "libshmem_ops_ascend.so";
    let mut config = cmake::Config::new(".");
    config.define("CMAKE_CXX_COMPILER", "bisheng").no_default_flags(true).profile("Release");
    std::fs::copy(config.build().join("lib").join(LIBRARY), folder.join(LIBRARY))
        .expect("SHMEM_OPS_DEVICE_DIR is a writable folder");
    for path in [".".into(), "../../catlass-glue".into(), folder] {
        println!("cargo::rerun-if-changed={}", path.display());
    }
}
