//! Mounts in a private mount namespace, for what Landlock cannot express.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::mount::{
    MountFlags, MountPropagationFlags, mount, mount_bind_recursive, mount_change, mount_remount,
};

use crate::namespaces::Mount;

/// The restrictions that a namespace must keep on a mount that it inherits.
const INHERITED_FLAGS: [(StatVfsMountFlags, MountFlags); 3] = [
    (StatVfsMountFlags::NODEV, MountFlags::NODEV),
    (StatVfsMountFlags::NOEXEC, MountFlags::NOEXEC),
    (StatVfsMountFlags::NOSUID, MountFlags::NOSUID),
];

/// Keeps this namespace's mounts from appearing in any other.
pub(super) fn stop_propagation() -> io::Result<()> {
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// Makes `path` read-only, even inside a writable directory.
pub(super) fn make_read_only(path: &Path) -> io::Result<()> {
    mount_read_only(&Mount { source: path.to_owned(), target: path.to_owned() })
}

pub(super) fn mount_read_only(Mount { source, target }: &Mount) -> io::Result<()> {
    mount_bind_recursive(source, target)?;
    let current = statvfs(target)?.f_flag;
    let inherited = INHERITED_FLAGS.iter().filter(|(flag, _)| current.contains(*flag));
    let flags = inherited.fold(MountFlags::BIND | MountFlags::RDONLY, |all, &(_, flag)| all | flag);
    Ok(mount_remount(target, flags, "")?)
}

/// Makes changes to the directory `target` go to the new directory `source` or, if its file system
/// cannot hold a layer, to memory. If neither is possible, `target` is read-only instead.
pub(super) fn mount_overlay(Mount { source, target }: &Mount) -> io::Result<()> {
    let try_mount = || {
        let [upper, work] = ["upper", "work"].map(|name| source.join(name));
        [&upper, &work].into_iter().try_for_each(fs::create_dir_all)?;
        // A path could contain the separators of the options, and a descriptor's path cannot.
        let files = [File::open(target)?, File::open(upper)?, File::open(work)?];
        let [lower, upper, work] =
            files.each_ref().map(|file| format!("/proc/self/fd/{}", file.as_raw_fd()));
        // Without `volatile`, unmounting would sync the whole file system of `source`.
        let options =
            format!("userxattr,volatile,lowerdir={lower},upperdir={upper},workdir={work}");
        let options = CString::new(options)?;
        io::Result::Ok(mount("overlay", target, "overlay", MountFlags::empty(), &*options)?)
    };
    let try_mount_in_memory = |_| {
        mount("tmpfs", source, "tmpfs", MountFlags::empty(), None)?;
        try_mount()
    };
    try_mount().or_else(try_mount_in_memory).or_else(|_| make_read_only(target))
}
