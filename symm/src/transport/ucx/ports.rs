//! The TCP ports that UCX may listen on.

use std::net::{Ipv4Addr, SocketAddrV4};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// Fails if UCX is held to a range of ports that are all taken, as it would try them for ever.
pub fn check_for_a_port() -> Result<(), String> {
    let Ok(range) = std::env::var("UCX_TCP_PORT_RANGE") else { return Ok(()) };
    let (first, last) = range.split_once('-').unwrap_or((&range, &range));
    let (Ok(first), Ok(last)) = (first.parse::<u16>(), last.parse()) else { return Ok(()) };
    if first > last {
        return Err(format!("UCX_TCP_PORT_RANGE is {range}, but must start with its lower end"));
    }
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
