//! How ranks find each other and connect, before there is a heap to talk through.

pub mod connect;
pub mod fd_socket;
pub mod liveness;
pub mod remote;
pub mod rendezvous;
pub mod store;
