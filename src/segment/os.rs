//! The calls that are particular to Linux, apart from mapping and locking.

use std::fs::{self, File};
use std::ops::Range;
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

/// Backs the first `bytes` of a new file, so that no later write to them can meet SIGBUS.
pub(super) fn reserve(file: &File, bytes: u64, folder: Option<&Path>) -> Result<()> {
    let megabytes = bytes.div_ceil(1_000_000);
    if let Some((folder, free)) = folder.zip(file_system_room(file)) {
        ensure!(
            bytes <= free,
            NoSpace,
            "the buffer needs {megabytes} MB, and {folder:?} has {} MB free; lower the capacity, free \
             space there (`stepring gc`, or Docker's --shm-size), set STEPRING_DIR, or use no name",
            free / 1_000_000
        );
    }
    if let Some((room, what)) = is_in_memory(file).then(memory_room).flatten() {
        ensure!(
            bytes <= room,
            NoSpace,
            "the buffer needs {megabytes} MB, and {what} has {} MB of memory left; lower the \
             capacity, raise the limit, or keep the buffer in a file by giving a path",
            room / 1_000_000
        );
    }
    if is_in_memory(file) {
        super::map::back_with_huge_pages(file, bytes as usize)?;
    }
    let context = format!("cannot reserve {megabytes} MB for the buffer");
    allocate(file, 0..bytes, |error| Error::io(&context, error))
}

/// The bytes that are free where `file` lies. None if its file system has no limit.
pub(super) fn file_system_room(file: &File) -> Option<u64> {
    let system = rustix::fs::fstatvfs(file).ok().filter(|system| system.f_blocks > 0)?;
    Some(system.f_bavail.saturating_mul(system.f_frsize))
}

/// The memory that is left, and whose limit that is. `fallocate` looks at neither limit: past them,
/// the kernel kills a process instead.
pub(super) fn memory_room() -> Option<(u64, &'static str)> {
    let rooms = [(free_memory(), "the machine"), (cgroup_room(), "this cgroup")];
    rooms.into_iter().filter_map(|(room, what)| Some((room?, what))).min()
}

/// Backs these bytes of `file`, which hold nothing yet.
pub(super) fn allocate(
    file: &File,
    mut bytes: Range<u64>,
    failure: impl Fn(std::io::Error) -> Error,
) -> Result<()> {
    const PIECE: u64 = 64 << 20;
    while !bytes.is_empty() {
        let piece = PIECE.min(bytes.end - bytes.start);
        match rustix::fs::fallocate(file, FallocateFlags::empty(), bytes.start, piece) {
            Ok(()) => bytes.start += piece,
            Err(Errno::INTR) => {}
            // NFS before 4.2 and some FUSE file systems back a block only once it is written.
            Err(Errno::OPNOTSUPP) => {
                let zeros = vec![0; piece.min(1 << 20) as usize];
                file.write_all_at(&zeros, bytes.start).map_err(&failure)?;
                bytes.start += zeros.len() as u64;
            }
            Err(error) => return Err(failure(error.into())),
        }
        if !bytes.is_empty() {
            host::check()?;
        }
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
