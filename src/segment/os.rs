//! The calls that are particular to Linux, apart from mapping and locking.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use procfs::{FromRead, ProcessCGroups};
use rand::TryRng;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use crate::error::ensure;
use crate::{Error, Result, host};

pub(super) const SHARED_MEMORY: &str = "/dev/shm";

/// A random number straight from the kernel, so that a forked child does not repeat its parent's.
pub(crate) fn random() -> u64 {
    rand::rngs::SysRng.try_next_u64().expect("the kernel gives random bytes")
}

/// A number that differs for each boot of the machine. `None` where /proc shows only processes.
pub(crate) fn boot() -> Option<u64> {
    let id = procfs::sys::kernel::random::boot_id().ok()?;
    let digits = id.chars().filter_map(|digit| digit.to_digit(16));
    Some(digits.take(16).fold(0, |boot, digit| boot << 4 | u64::from(digit)))
}

/// Unix time, in seconds.
pub(crate) fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// A path that opens `file` again, even if it has no name. The new handle has locks of its own.
pub(super) fn reopening_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Where another process can open what `pid` has as `fd`.
#[cfg(feature = "python")]
pub(super) fn foreign_path(pid: u32, fd: i32) -> PathBuf {
    format!("/proc/{pid}/fd/{fd}").into()
}

pub(super) fn is_in_memory(file: &File) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC)
}

pub(super) fn is_on_network(file: &File) -> bool {
    // NFS, SMB in its two forms, FUSE, Ceph, Lustre and GPFS.
    const KINDS: [u32; 7] =
        [0x6969, 0xff53_4d42, 0xfe53_4d42, 0x6573_5546, 0x00c3_6400, 0x0bd0_0bd0, 0x4750_4653];
    rustix::fs::fstatfs(file).is_ok_and(|system| KINDS.contains(&(system.f_type as u32)))
}

/// Gives `file` its size with every block backed, so that no later write can meet SIGBUS.
pub(super) fn reserve(file: &File, bytes: u64, folder: Option<&Path>) -> Result<()> {
    const PIECE: u64 = 64 << 20;
    let megabytes = |bytes: u64| bytes.div_ceil(1_000_000);
    let context = || format!("cannot reserve {} MB for the buffer", megabytes(bytes));
    if let Some(folder) = folder {
        let system = rustix::fs::fstatvfs(file).map_err(|error| Error::io(context(), error))?;
        let free = system.f_bavail.saturating_mul(system.f_frsize);
        ensure!(
            bytes <= free || system.f_blocks == 0,
            NoSpace,
            "the buffer needs {} MB, and {folder:?} has {} MB free; lower the capacity, free space \
             there (`stepring gc`, or Docker's --shm-size), set STEPRING_DIR, or use no name",
            megabytes(bytes),
            free / 1_000_000
        );
    }
    // `fallocate` does not fail when the machine or the cgroup runs out of memory. The kernel kills
    // a process instead, so both limits are checked first.
    if is_in_memory(file) {
        for (room, what) in [(free_memory(), "the machine"), (cgroup_room(), "this cgroup")] {
            let room = room.unwrap_or(u64::MAX);
            ensure!(
                bytes <= room,
                NoSpace,
                "the buffer needs {} MB, and {what} has {} MB of memory left; lower the capacity, \
                 raise the limit, or keep the buffer in a file by giving a path",
                megabytes(bytes),
                room / 1_000_000
            );
        }
    }
    let mut done = 0;
    while done < bytes {
        let piece = PIECE.min(bytes - done);
        match rustix::fs::fallocate(file, FallocateFlags::empty(), done, piece) {
            Ok(()) => done += piece,
            Err(Errno::INTR) => {}
            // NFS before 4.2 and some FUSE file systems back a block only once it is written.
            Err(Errno::OPNOTSUPP) => {
                let zeros = vec![0; piece.min(1 << 20) as usize];
                file.write_all_at(&zeros, done).map_err(|error| Error::io(context(), error))?;
                done += zeros.len() as u64;
            }
            Err(error) => return Err(Error::io(context(), error)),
        }
        host::check()?;
    }
    Ok(())
}

/// The number after `name`, in a text whose lines each have a name and a number.
fn figure(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}

/// `procfs::Meminfo` is not used, because it fails where a line is missing, as some are in gVisor.
fn free_memory() -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    Some((figure(&text, "MemAvailable:")? + figure(&text, "SwapFree:")?) * 1024)
}

/// The least room under the memory limit of this process's cgroup or of any above it.
fn cgroup_room() -> Option<u64> {
    let groups = ProcessCGroups::from_file("/proc/self/cgroup").ok()?;
    let rooms = groups.into_iter().filter_map(|own| {
        let (root, limit, usage, prefix) = match &own.controllers[..] {
            [] => ("/sys/fs/cgroup", "memory.max", "memory.current", ""),
            names if names.iter().any(|name| name == "memory") => (
                "/sys/fs/cgroup/memory",
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                "total_",
            ),
            _ => return None,
        };
        let room = |group: &Path| {
            let read = |name| fs::read_to_string(Path::new(root).join(group).join(name)).ok();
            let number = |name| read(name)?.trim().parse::<u64>().ok();
            let stat = read("memory.stat")?;
            let cached = |kind| figure(&stat, &format!("{prefix}{kind}_file")).unwrap_or(0);
            let used = number(usage)?.saturating_sub(cached("active") + cached("inactive"));
            Some(number(limit)?.saturating_sub(used))
        };
        Path::new(own.pathname.trim_start_matches('/')).ancestors().filter_map(room).min()
    });
    rooms.min()
}
