//! The kernel interface on Linux. Each function that changes the current process requires that it
//! has one thread.

mod landlock;
mod loopback;
mod mounts;

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::{env, io};

use rustix::net::RecvFlags;
use rustix::process::{getegid, geteuid};
use rustix::thread::{
    CapabilitySet, UnshareFlags, move_into_link_name_space, remove_capability_from_bounding_set,
};

use crate::confine::Confinement;
use crate::namespaces::{NamespaceRequest, Namespaces, PerNamespace};

/// The flags for receiving a queued file descriptor that no child process may inherit.
pub const RECEIVE_FLAGS: RecvFlags = RecvFlags::DONTWAIT.union(RecvFlags::CMSG_CLOEXEC);

pub fn check_landlock_support() -> io::Result<()> {
    landlock::create_ruleset().map(drop)
}

/// Confines the current process.
pub fn enforce_confinement(confinement: &Confinement) -> io::Result<()> {
    let Confinement { paths, namespaces, bind_mounts, .. } = confinement;
    namespaces.as_ref().map(join_namespaces).transpose()?;
    if let Some(path) =
        paths.read_only.iter().chain(bind_mounts.iter().map(|mount| &mount.target)).next()
    {
        let is_privileged = namespaces.is_some() || geteuid().is_root();
        let user_flag = if is_privileged { UnshareFlags::empty() } else { UnshareFlags::NEWUSER };
        let mount_all = || {
            unshare_namespaces(user_flag | UnshareFlags::NEWNS)?;
            bind_mounts.iter().try_for_each(mounts::mount_read_only)?;
            paths.read_only.iter().try_for_each(|path| mounts::make_read_only(path))
        };
        mount_all().map_err(|cause| {
            io::Error::other(format!(
                "keeping {} read-only takes a mount namespace, which this machine denies: {cause}. \
                 Use `midwatch task add --sandbox`, which needs none, or name that path under \
                 `write` in [sandbox]",
                path.display()
            ))
        })?;
    }
    if namespaces.is_some() || !paths.read_only.is_empty() {
        // Without this, a program that runs as root could undo the mounts.
        remove_capability_from_bounding_set(CapabilitySet::SYS_ADMIN)?;
    }
    landlock::enforce_rules(paths)
}

/// Moves the current process into new namespaces, and sets them up according to `request`.
pub fn enter_new_namespaces(request: &NamespaceRequest) -> io::Result<Namespaces> {
    // Root gets a user namespace too, so that it has no privilege over the machine's network.
    unshare_namespaces(UnshareFlags::NEWUSER | UnshareFlags::NEWNS | UnshareFlags::NEWNET)?;
    request.overlays.iter().try_for_each(mounts::mount_overlay)?;
    request.bind_mounts.iter().try_for_each(mounts::mount_read_only)?;
    loopback::enable_interface()?;
    let forwarded_listeners =
        request.forwarded_addresses.iter().map(TcpListener::bind).collect::<io::Result<_>>()?;
    let open_file = |name| File::open(format!("/proc/self/ns/{name}")).map(Into::into);
    Ok(Namespaces {
        files: [open_file("user")?, open_file("mnt")?, open_file("net")?],
        refusal_monitor: loopback::create_refusal_monitor()?,
        proxy_listener: TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?,
        forwarded_listeners,
    })
}

/// Creates the namespaces in `flags`, which include a mount namespace. The user and the group keep
/// their ids.
#[expect(deprecated, reason = "it is unsound only for file descriptors, which stay shared")]
fn unshare_namespaces(flags: UnshareFlags) -> io::Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    rustix::thread::unshare(flags)?;
    if flags.contains(UnshareFlags::NEWUSER) {
        fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    }
    mounts::stop_propagation()
}

fn join_namespaces(paths: &PerNamespace<PathBuf>) -> io::Result<()> {
    let directory = env::current_dir()?;
    // Once it is in the user namespace, this process may not open another process's descriptors.
    let files = paths.iter().map(File::open).collect::<io::Result<Vec<_>>>()?;
    files.iter().try_for_each(|file| move_into_link_name_space(file.as_fd(), None))?;
    // Joining a mount namespace resets the working directory.
    env::set_current_dir(directory)
}
