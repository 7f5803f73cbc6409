//! Loads UCX, and keeps it from changing how the process behaves.

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::sys::{self, Functions};
use crate::transport::FALLBACK_UCX_HOME;

const FILE: &str = "libucp.so.0";

/// UCX takes these over when it is loaded.
const SIGNALS: [libc::c_int; 5] =
    [libc::SIGHUP, libc::SIGILL, libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE];

static LOADED: OnceLock<Result<(Functions, PathBuf), String>> = OnceLock::new();

/// The version and the file of the UCX that is used, or why there is none.
pub fn version() -> Result<String, String> {
    let (ucx, path) = LOADED.get_or_init(load).as_ref()?;
    // SAFETY: it returns a static string.
    let version = unsafe { CStr::from_ptr(ucx.ucp_get_version_string()) };
    Ok(format!("{} ({})", version.to_string_lossy(), path.display()))
}

/// For those who hold something of UCX's, which shows that it is loaded.
pub fn ucx() -> &'static Functions {
    &LOADED.get().and_then(|loaded| loaded.as_ref().ok()).expect("UCX is loaded").0
}

/// UCX's own words for a status that is not success.
pub fn check(status: sys::ucs_status_t) -> Result<(), String> {
    if status == sys::UCS_OK {
        return Ok(());
    }
    // SAFETY: it returns a static string for any status.
    let text = unsafe { CStr::from_ptr(ucx().ucs_status_string(status)) }.to_string_lossy();
    Err(super::log::take_error().map_or(text.to_string(), |logged| format!("{text}: {logged}")))
}

fn load() -> Result<(Functions, PathBuf), String> {
    let within = |home: &Path| home.join("lib").join(FILE);
    let built_with = option_env!("UCX_HOME_PATH").map(Path::new).filter(|home| home.is_absolute());
    let fallbacks = built_with.into_iter().chain(FALLBACK_UCX_HOME.get().map(PathBuf::as_path));
    // The system's comes first, as only it can have RDMA.
    let paths: Vec<_> = match std::env::var_os("UCX_HOME_PATH") {
        Some(home) if !home.is_empty() => vec![within(home.as_ref())],
        _ => [FILE.into()].into_iter().chain(fallbacks.map(within)).collect(),
    };
    let handlers = SIGNALS.map(|signal| swap_handler(signal, None));
    // SAFETY: the file is UCX, whose interface only ever grows, so it matches the bindings.
    let open = |path: &PathBuf| unsafe { Functions::new(path) }.map(|ucx| (ucx, path.clone()));
    let loaded = paths[1..]
        .iter()
        .fold(open(&paths[0]), |first, path| first.or_else(|error| open(path).or(Err(error))));
    for (signal, handler) in SIGNALS.into_iter().zip(handlers) {
        swap_handler(signal, Some(handler));
    }
    let advice = "install the system's, or shmem-ops[ucx]";
    let (ucx, path) =
        loaded.map_err(|error| format!("UCX cannot be loaded ({error}): {advice}"))?;
    super::log::install(&ucx);
    Ok((ucx, path))
}

fn swap_handler(signal: libc::c_int, new: Option<libc::sigaction>) -> libc::sigaction {
    let new = new.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: zeros are a valid `sigaction`, and a new one is one that the process had before.
    unsafe {
        let mut old = std::mem::zeroed();
        libc::sigaction(signal, new, &mut old);
        old
    }
}
