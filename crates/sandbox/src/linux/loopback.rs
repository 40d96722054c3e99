//! The loopback interface of a new network namespace.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, recv, send, socket};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

const RTM_NEWLINK: u16 = 16;
const NLM_F_REQUEST_AND_ACK: u16 = 1 | 4;
const LOOPBACK_INDEX: u32 = 1;
const IFF_UP: u32 = 1;

/// A classic BPF program that accepts a TCP segment if its flags are RST and ACK and its sequence
/// number is 0, which is how the kernel refuses a connection. The offsets are those after an IPv4
/// header of 20 bytes.
const REFUSAL_FILTER: [SockFilter; 6] = [
    SockFilter::new(0x30, 0, 0, 33),       // Load the flags.
    SockFilter::new(0x15, 0, 3, 0x14),     // Unless they are RST and ACK, reject.
    SockFilter::new(0x20, 0, 0, 24),       // Load the sequence number.
    SockFilter::new(0x15, 0, 1, 0),        // Unless it is 0, reject.
    SockFilter::new(0x06, 0, 0, u32::MAX), // Accept.
    SockFilter::new(0x06, 0, 0, 0),        // Reject.
];

/// Does what `ip link set lo up` does.
pub(super) fn enable_interface() -> io::Result<()> {
    // An `nlmsghdr` with a length, a type, flags, a sequence number and a port, and then an
    // `ifinfomsg` with a family and a type, an index, flags, and the mask of the flags to change.
    let request = [
        &32_u32.to_ne_bytes()[..],
        &RTM_NEWLINK.to_ne_bytes(),
        &NLM_F_REQUEST_AND_ACK.to_ne_bytes(),
        &[0; 12],
        &LOOPBACK_INDEX.to_ne_bytes(),
        &IFF_UP.to_ne_bytes(),
        &IFF_UP.to_ne_bytes(),
    ];
    let netlink = socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    send(&netlink, &request.concat(), SendFlags::empty())?;
    // The reply is an `nlmsghdr` of 16 bytes, and then the negated error number.
    let mut reply = [0; 20];
    recv(&netlink, &mut reply, RecvFlags::empty())?;
    let [.., first, second, third, fourth] = reply;
    match i32::from_ne_bytes([first, second, third, fourth]) {
        0 => Ok(()),
        negated => Err(io::Error::from_raw_os_error(-negated)),
    }
}

/// Returns a raw socket that receives the segment of each refused IPv4 connection.
pub(super) fn create_refusal_monitor() -> io::Result<OwnedFd> {
    let monitor = Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::TCP))?;
    monitor.attach_filter(&REFUSAL_FILTER)?;
    Ok(monitor.into())
}
