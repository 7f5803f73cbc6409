//! Stands in for four of the system calls that UCX makes, where it has no setting that would do.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::io::{Error, ErrorKind};

use plthook::ObjectFile;

use super::sys::Functions;

thread_local! {
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

pub fn install(ucx: &Functions) -> Result<(), String> {
    // SAFETY: `dladdr` fills in `info`, whose name stays valid, as the library stays loaded.
    let path = unsafe {
        let mut info = std::mem::zeroed();
        let found = libc::dladdr(ucx.ucs_status_string as *const c_void, &mut info) != 0;
        found.then(|| CStr::from_ptr(info.dli_fname).to_string_lossy().into_owned())
    };
    let libucs = ObjectFile::open_file(path.ok_or("libucs has no file")?);
    let libucs = libucs.map_err(|error| error.to_string())?;
    let hooks = [
        ("send", send as *const c_void),
        ("sendmsg", sendmsg as _),
        ("socket", socket as _),
        ("accept", accept as _),
    ];
    for (name, hook) in hooks {
        // SAFETY: each has the signature of the one that it replaces, and is never unloaded.
        unsafe { libucs.replace(name, hook) }.map_err(|error| error.to_string())?.discard();
    }
    Ok(())
}

pub fn adopt_this_thread() {
    IS_OURS.set(true);
}

unsafe extern "C" fn send(fd: c_int, data: *const c_void, len_bytes: usize, flags: c_int) -> isize {
    // SAFETY: the arguments are those of a call to the real one.
    hide_error(fd, unsafe { libc::send(fd, data, len_bytes, flags) }, len_bytes)
}

unsafe extern "C" fn sendmsg(fd: c_int, message: *const libc::msghdr, flags: c_int) -> isize {
    // SAFETY: the arguments are those of a call to the real one, so the message lists its parts.
    unsafe {
        let parts =
            (0..(*message).msg_iovlen).map(|index| (*(*message).msg_iov.add(index)).iov_len);
        hide_error(fd, libc::sendmsg(fd, message, flags), parts.sum())
    }
}

/// Over TCP, UCX aborts the process if it cannot send its answer to a put or a get, or a request
/// that it had held back (`ucp_request_try_send`, from 1.13 to at least 1.22). So on our threads
/// the bytes are lost in silence, as they would have been a moment before the connection broke.
/// UCX then learns of the break from its next `recv`, where it copes.
fn hide_error(fd: c_int, sent_bytes: isize, len_bytes: usize) -> isize {
    let is_broken =
        || !matches!(Error::last_os_error().kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted);
    if sent_bytes >= 0 || !is_broken() || !IS_OURS.get() {
        return sent_bytes;
    }
    // Whatever the error was, nothing may follow the lost bytes, and `recv` must see the end.
    // SAFETY: it touches no memory.
    unsafe { libc::shutdown(fd, libc::SHUT_RDWR) };
    len_bytes as isize
}

/// A program that the rank starts must not hold its sockets, and so keep it looking alive.
unsafe extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    // SAFETY: it touches no memory.
    unsafe { libc::socket(domain, kind | libc::SOCK_CLOEXEC, protocol) }
}

unsafe extern "C" fn accept(
    fd: c_int,
    address: *mut libc::sockaddr,
    len_bytes: *mut libc::socklen_t,
) -> c_int {
    // SAFETY: the arguments are those of a call to the real one.
    unsafe { libc::accept4(fd, address, len_bytes, libc::SOCK_CLOEXEC) }
}
