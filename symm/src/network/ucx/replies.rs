//! Keeps UCX from aborting the process when a peer's connection breaks.
//!
//! Over TCP, UCX answers each put and get from within its handler, and treats a failure to send
//! that answer as fatal (`ucp_request_try_send`, from 1.13 to at least 1.22). So on our threads its
//! `send` loses the bytes in silence, as it would have a moment before the break. UCX then learns
//! of the break from its next `recv`, where it copes.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::io::{Error, ErrorKind};

use plthook::ObjectFile;

use super::sys::Functions;

thread_local! {
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

/// Makes UCX call our `send`, which for other users of UCX in the process is the usual one.
pub fn intercept(ucx: &Functions) -> Result<(), String> {
    // SAFETY: `dladdr` fills in `info`, whose name stays valid, as the library stays loaded.
    let path = unsafe {
        let mut info = std::mem::zeroed();
        let found = libc::dladdr(ucx.ucs_status_string as *const c_void, &mut info) != 0;
        found.then(|| CStr::from_ptr(info.dli_fname).to_string_lossy().into_owned())
    };
    let libucs = ObjectFile::open_file(path.ok_or("libucs has no file")?);
    // SAFETY: ours has the signature of the one that it replaces, and is never unloaded.
    let replaced = libucs.and_then(|file| unsafe { file.replace("send", send as *const c_void) });
    replaced.map(|mut replaced| replaced.discard()).map_err(|error| error.to_string())
}

pub fn adopt_this_thread() {
    IS_OURS.set(true);
}

unsafe extern "C" fn send(fd: c_int, data: *const c_void, len_bytes: usize, flags: c_int) -> isize {
    // SAFETY: the arguments are those of a call to the real one.
    let sent_bytes = unsafe { libc::send(fd, data, len_bytes, flags) };
    let is_broken =
        || !matches!(Error::last_os_error().kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted);
    if sent_bytes >= 0 || !IS_OURS.get() || !is_broken() {
        return sent_bytes;
    }
    // Whatever the error was, nothing may follow the lost bytes, and `recv` must see the end.
    // SAFETY: it touches no memory.
    unsafe { libc::shutdown(fd, libc::SHUT_RDWR) };
    len_bytes as isize
}
