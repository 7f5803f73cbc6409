//! Generates bindings to UCX. pip and make always supply its headers. Cargo alone may find none,
//! and then warns that teams will stay on one host.

use std::path::PathBuf;
use std::process::Command;

const FUNCTIONS: &str = "ucp_(config_(read|modify|release)|init_version|cleanup|get_version_string\
    |context_print_info|request_(check_status|free)|ep_(create|close_nbx|evaluate_perf)|am_send_nbx\
    |worker_(create|destroy|progress|arm|get_efd|get_address|release_address|set_am_recv_handler))\
    |ucs_(status_string|log_push_handler)";
const FLAGS: &str = "ucp_(feature|params_field|ep_params_field|ep_close_flags_t|op_attr_t\
    |ep_perf_(param|attr)_field|am_handler_param_field|am_recv_attr_t|send_am_flags)";

fn main() {
    println!("cargo::rustc-check-cfg=cfg(ucx)");
    println!("cargo::rerun-if-env-changed=LIBCLANG_PATH");
    let (home, chosen) = (folder("UCX_HOME_PATH"), folder("UCX_INCLUDE_DIR"));
    let is_explicit = home.is_some() || chosen.is_some();
    let homes = home.map_or(vec!["/usr/local".into(), "/usr".into()], |home| vec![home]);
    let includes = homes.iter().map(|home| home.join("include"));
    let found = || includes.clone().find(|path| path.join("ucp/api/ucp.h").exists());
    let Some(include) = chosen.or_else(found) else {
        for include in includes.filter(|include| include.exists()) {
            println!("cargo::rerun-if-changed={}", include.display());
        }
        return warn("UCX's headers are missing (install them, or set UCX_HOME_PATH)");
    };
    println!("cargo::rerun-if-changed={}", include.join("ucp").display());
    // bindgen panics if there is no libclang.
    match std::panic::catch_unwind(|| generate(include)) {
        Ok(()) => println!("cargo::rustc-cfg=ucx"),
        Err(panic) if is_explicit => std::panic::resume_unwind(panic),
        Err(_) => warn("bindgen or libclang failed"),
    }
}

fn folder(variable: &str) -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed={variable}");
    std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

fn warn(reason: &str) {
    println!("cargo::warning=this build cannot span hosts, as {reason}");
}

fn generate(include: PathBuf) {
    // A libclang from a Python package comes without stddef.h, so borrow the C compiler's.
    let compiler = Command::new("cc").arg("-print-file-name=include").output().expect("cc runs");
    let builtins = String::from_utf8_lossy(&compiler.stdout).trim().to_owned();
    let out_dir = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets it"));
    bindgen::builder()
        .header_contents("ucx.h", "#include <ucp/api/ucp.h>\n#include <ucs/debug/log_def.h>")
        .clang_args([format!("-I{}", include.display()), format!("-idirafter{builtins}")])
        .allowlist_function(FUNCTIONS)
        .allowlist_type(FLAGS)
        .prepend_enum_name(false)
        .generate_comments(false)
        .layout_tests(false)
        .derive_default(true)
        .dynamic_library_name("Functions")
        .dynamic_link_require_all(true)
        .wrap_unsafe_ops(true)
        .generate()
        .expect("UCX's headers are plain C")
        .write_to_file(out_dir.join("ucx.rs"))
        .expect("OUT_DIR is writable");
}
