//! The kernel interface on a system that has no confinement. Every function fails.

use std::io;

use rustix::net::RecvFlags;

use crate::confine::Confinement;
use crate::namespaces::{NamespaceRequest, Namespaces};

pub const RECEIVE_FLAGS: RecvFlags = RecvFlags::DONTWAIT;

pub fn check_landlock_support() -> io::Result<()> {
    Err(create_error())
}

pub fn enforce_confinement(_: &Confinement) -> io::Result<()> {
    Err(create_error())
}

pub fn enter_new_namespaces(_: &NamespaceRequest) -> io::Result<Namespaces> {
    Err(create_error())
}

fn create_error() -> io::Error {
    io::Error::other("Landlock is available only on Linux")
}
