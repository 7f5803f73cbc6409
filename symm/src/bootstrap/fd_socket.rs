//! Passes the heap's descriptor between the processes of a team (rule 9).
//!
//! Each rank binds an abstract Unix socket before it publishes the name, so nobody else can hold
//! that name. The descriptor is only ever sent to published names, and only accepted from one.
//! There is nothing that an outsider could ask for.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::fork::PrivateFd;

pub struct FdSocket {
    fd: PrivateFd,
    pub name: String,
}

impl FdSocket {
    pub fn bind() -> io::Result<Self> {
        let mut random = [0; 16];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let name = format!("shmem-ops-{:032x}", u128::from_ne_bytes(random));
        let fd = PrivateFd::open(|| Ok(socket()?))?;
        net::bind(&fd, &address(&name)?)?;
        Ok(Self { fd, name })
    }

    /// Sends `file` to the socket called `to`, or returns `None` if its queue is full.
    pub fn send(&self, to: &str, file: BorrowedFd<'_>) -> io::Result<Option<()>> {
        let files = [file];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&files));
        let body = [IoSlice::new(b"heap")];
        match net::sendmsg_addr(&self.fd, &address(to)?, &body, &mut rights, SendFlags::empty()) {
            Ok(_) => Ok(Some(())),
            Err(Errno::AGAIN) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// The file that the socket called `from` sent, if it is next in the queue.
    pub fn receive(&self, from: &str) -> io::Result<Option<PrivateFd>> {
        match PrivateFd::open(|| self.next_file(from)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            file => file.map(Some),
        }
    }

    fn next_file(&self, from: &str) -> io::Result<OwnedFd> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        let mut body = [0; 4];
        let body = &mut [IoSliceMut::new(&mut body)];
        let message = net::recvmsg(&self.fd, body, &mut rights, RecvFlags::CMSG_CLOEXEC)?;
        if message.address != Some(address(from)?.into()) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let file = rights.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        // The kernel drops a descriptor that it has no room for.
        file.ok_or_else(|| Errno::MFILE.into())
    }
}

/// Whether the socket called `name` is known to be closed.
pub fn is_closed(name: &str) -> bool {
    let probe = || net::connect(socket()?, &address(name)?);
    probe() == Err(Errno::CONNREFUSED)
}

fn socket() -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)
}

fn address(name: &str) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(name.as_bytes())
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_file_is_accepted_only_from_the_named_port() {
        let [leader, member, other] = [(); 3].map(|()| FdSocket::bind().unwrap());
        let file = std::fs::File::open("/dev/null").unwrap();
        other.send(&member.name, file.as_fd()).unwrap();
        assert!(member.receive(&leader.name).unwrap().is_none());
        leader.send(&member.name, file.as_fd()).unwrap();
        assert!(member.receive(&leader.name).unwrap().is_some());
    }

    #[test]
    fn a_dropped_port_is_seen_to_be_closed() {
        let socket = FdSocket::bind().unwrap();
        let name = socket.name.clone();
        assert!(!is_closed(&name));
        drop(socket);
        assert!(is_closed(&name));
    }
}
