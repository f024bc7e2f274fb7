//! The calls that are particular to Linux, apart from mapping and locking.

use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rand::TryRng;
use rustix::fs::{AtFlags, CWD, FallocateFlags, MemfdFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::error::ensure;
use crate::{Error, Result, host};

pub(super) const SHARED_MEMORY: &str = "/dev/shm";

/// Fresh from the kernel, so that it differs across a fork.
pub(crate) fn random() -> u64 {
    rand::rngs::SysRng.try_next_u64().expect("the kernel gives random bytes")
}

/// Differs from one boot of the machine to the next.
pub(crate) fn boot() -> Result<u64> {
    let path = "/proc/sys/kernel/random/boot_id";
    let id = fs::read_to_string(path)
        .map_err(|error| Error::io(format!("cannot read {path}"), error))?;
    let digits = id.chars().filter_map(|digit| digit.to_digit(16));
    Ok(digits.take(16).fold(0, |boot, digit| boot << 4 | u64::from(digit)))
}

/// Opening this gives a new description of the same file, even one without a name.
pub(super) fn reopening_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Where another process can open what `pid` has as `fd`.
pub(super) fn foreign_path(pid: u32, fd: i32) -> PathBuf {
    format!("/proc/{pid}/fd/{fd}").into()
}

/// A file in `folder` that has no name yet or, without a folder, one that never will.
pub(super) fn unnamed_file(folder: Option<&Path>, mode: u32) -> Result<File> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let opened = match folder {
        Some(folder) => rustix::fs::open(folder, flags, Mode::RUSR | Mode::WUSR),
        None => rustix::fs::memfd_create("stepring", MemfdFlags::CLOEXEC),
    };
    let context = || {
        folder.map_or("cannot create a buffer".into(), |it| {
            format!("cannot create a buffer in {it:?}")
        })
    };
    let file = File::from(opened.map_err(|error| Error::io(context(), error))?);
    file.set_permissions(Permissions::from_mode(mode))
        .map_err(|error| Error::io(context(), error))?;
    Ok(file)
}

/// Gives an unnamed file its name. False if that is taken.
pub(super) fn link(file: &File, path: &Path) -> Result<bool> {
    match rustix::fs::linkat(CWD, reopening_path(file), CWD, path, AtFlags::SYMLINK_FOLLOW) {
        Ok(()) => Ok(true),
        Err(Errno::EXIST) => Ok(false),
        Err(error) => Err(Error::io(format!("cannot create {path:?}"), error)),
    }
}

pub(super) fn is_in_memory(file: &File) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC)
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
    // `fallocate` looks at neither limit: past them, the kernel kills a process instead.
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
            Err(error) => return Err(Error::io(context(), error)),
        }
        host::check()?;
    }
    Ok(())
}

/// The number after `name` in a file of such lines.
fn figure(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}

fn free_memory() -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    Some((figure(&text, "MemAvailable:")? + figure(&text, "SwapFree:")?) * 1024)
}

/// The least room under the memory limit of this process's cgroup or of any above it.
fn cgroup_room() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let rooms = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, limit, usage, prefix) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max", "memory.current", ""),
            "memory" => (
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
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(room).min()
    });
    rooms.min()
}
