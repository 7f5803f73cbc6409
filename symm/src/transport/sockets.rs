//! Minds UCX's TCP sockets, which it does not show us.

use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::RawFd;
use std::sync::Once;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

thread_local! {
    /// What the fork that this thread is making must close.
    static DOOMED: Cell<Vec<RawFd>> = const { Cell::new(Vec::new()) };
}

/// Fails if UCX is held to a range of ports that are all taken, as it would try them for ever.
pub fn check_for_a_port() -> Result<(), String> {
    let Ok(range) = std::env::var("UCX_TCP_PORT_RANGE") else { return Ok(()) };
    let (first, last) = range.split_once('-').unwrap_or((&range, &range));
    let (Ok(first), Ok(last)) = (first.parse::<u16>(), last.parse()) else { return Ok(()) };
    let bind = |port| {
        let socket =
            net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        net::bind(socket, &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port))
    };
    match (first..=last).all(|port| bind(port) == Err(Errno::ADDRINUSE)) {
        true => Err(format!("every port of UCX_TCP_PORT_RANGE, {range}, is in use")),
        false => Ok(()),
    }
}

/// Closes them in a forked child, where they would keep a dead rank looking alive. We have UCX give
/// its connections an unusual option, and its listeners are those on the same ports.
pub fn keep_from_forks() {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers live as long as the library, and may run around any fork.
    HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), None, Some(child)) });
}

extern "C" fn before() {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let fds = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let _ = DOOMED.try_with(|doomed| doomed.set(fds.collect()));
}

extern "C" fn child() {
    let Ok(mut fds) = DOOMED.try_with(Cell::take) else { return };
    let is_marked = |fd| option(fd, libc::IPPROTO_TCP, libc::TCP_SYNCNT) == Some(1);
    let listens = |fd| option(fd, libc::SOL_SOCKET, libc::SO_ACCEPTCONN) == Some(1);
    fds.retain(|&fd| port(fd).is_some());
    let ports: Vec<_> = fds.iter().filter(|&&fd| is_marked(fd)).map(|&fd| port(fd)).collect();
    for fd in
        fds.into_iter().filter(|&fd| is_marked(fd) || listens(fd) && ports.contains(&port(fd)))
    {
        // SAFETY: only the network's thread used it, and a child has no such thread.
        unsafe { libc::close(fd) };
    }
}

fn option(fd: RawFd, level: libc::c_int, name: libc::c_int) -> Option<libc::c_int> {
    let (mut value, mut len_bytes) = (0, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: it writes at most `len_bytes`, and fails on anything but a socket.
    let status =
        unsafe { libc::getsockopt(fd, level, name, (&raw mut value).cast(), &mut len_bytes) };
    (status == 0).then_some(value)
}

/// The local port of an IPv4 or IPv6 socket, whose addresses both start with family and port.
fn port(fd: RawFd) -> Option<u16> {
    let (mut start, mut len_bytes) = ([0_u16; 2], 4);
    // SAFETY: it writes at most `len_bytes`, and fails on anything but a socket.
    let status = unsafe { libc::getsockname(fd, start.as_mut_ptr().cast(), &mut len_bytes) };
    (status == 0 && [libc::AF_INET, libc::AF_INET6].contains(&start[0].into())).then_some(start[1])
}
