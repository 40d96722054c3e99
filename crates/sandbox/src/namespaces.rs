//! The namespaces of a sandbox.
//!
//! A process with several threads cannot create a user namespace. So `midwatch __isolate REQUEST`
//! creates the namespaces, sends their file descriptors over the socket on its standard input, and
//! exits. They last as long as a descriptor or a process refers to them.

use std::ffi::OsString;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use midwatch_process::find_own_executable;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

use crate::platform;

/// The hidden subcommand that creates the namespaces of a sandbox.
pub const SUBCOMMAND: &str = "__isolate";

/// What to set up in new namespaces.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct NamespaceRequest {
    /// The directories whose changes go to a temporary layer.
    pub overlays: Vec<Mount>,
    /// The bind mounts, which are made after the overlays.
    pub bind_mounts: Vec<Mount>,
    /// The loopback addresses to listen on, besides that of the proxy.
    pub forwarded_addresses: Vec<SocketAddr>,
}

/// A file or directory, and the path at which a sandbox sees it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
}

/// One value for each namespace of a sandbox, in the order in which they are joined: user, mount and
/// network.
pub(crate) type PerNamespace<T> = [T; 3];

/// The namespaces of a sandbox, and the sockets in its network.
#[derive(Debug)]
pub(crate) struct Namespaces {
    pub files: PerNamespace<OwnedFd>,
    /// A raw socket that receives the TCP segment of each refused connection.
    pub refusal_monitor: OwnedFd,
    pub proxy_listener: TcpListener,
    /// One listener for each forwarded address of the request, in the same order.
    pub forwarded_listeners: Vec<TcpListener>,
}

impl Namespaces {
    /// Runs the subcommand, and blocks until it has exited.
    pub fn create(request: &NamespaceRequest) -> io::Result<Self> {
        let (socket, child_socket) = UnixStream::pair()?;
        let output = Command::new(find_own_executable()?)
            .args([SUBCOMMAND, &serde_json::to_string(request)?])
            .stdin(OwnedFd::from(child_socket))
            .output()?;
        if !output.status.success() {
            let message = String::from_utf8_lossy(&output.stderr);
            let cause = message.trim().rsplit(": ").next().unwrap_or_default();
            return Err(io::Error::other(format!("namespaces cannot be created: {cause}")));
        }
        let receive = || receive_descriptor(&socket);
        Ok(Self {
            files: [receive()?, receive()?, receive()?],
            refusal_monitor: receive()?,
            proxy_listener: receive()?.into(),
            forwarded_listeners: (request.forwarded_addresses.iter())
                .map(|_| receive().map(TcpListener::from))
                .collect::<io::Result<_>>()?,
        })
    }

    /// Returns the paths through which another process can open the namespaces.
    pub fn get_paths(&self) -> PerNamespace<PathBuf> {
        let format_path =
            |file: &OwnedFd| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        self.files.each_ref().map(|file| format_path(file).into())
    }
}

/// Runs the subcommand, given the `arguments` after [`SUBCOMMAND`].
pub fn main(mut arguments: impl Iterator<Item = OsString>) -> io::Result<()> {
    let request = serde_json::from_slice(arguments.next().unwrap_or_default().as_encoded_bytes())?;
    let Namespaces { files, refusal_monitor, proxy_listener, forwarded_listeners } =
        platform::enter_new_namespaces(&request)?;
    let listeners = [proxy_listener].into_iter().chain(forwarded_listeners).map(OwnedFd::from);
    let mut descriptors = files.into_iter().chain([refusal_monitor]).chain(listeners);
    descriptors.try_for_each(|descriptor| send_descriptor(io::stdin(), &descriptor))
}

fn send_descriptor(socket: impl AsFd, descriptor: &OwnedFd) -> io::Result<()> {
    let descriptors = [descriptor.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    // The receiver reads only after this process has exited, so a full buffer must be an error.
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::DONTWAIT)?;
    Ok(())
}

fn receive_descriptor(socket: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, platform::RECEIVE_FLAGS)?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    descriptor.ok_or_else(|| io::Error::other("a descriptor of the namespaces was not received"))
}
