//! Ownership that ends with its owner: byte-range locks of an open file description.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use crate::{Error, Result};

/// What a locked byte stands for. The bytes themselves mean nothing.
#[derive(Clone, Debug)]
pub(crate) enum Token {
    /// Shared by every process that has the segment open.
    Attached,
    /// Shared by the samplers that have a rate limit.
    RateLimit,
    /// Held while mutable fields are rewritten or flushed.
    Updating,
    /// Shared by every process that uses the segment, and held alone while it is repaired.
    InUse,
    /// Held by the creator of an owned segment.
    Owner,
    /// Held while the name of an owned segment is removed.
    Removing,
    /// Shared by the samplers that are waiting for a queue's items, for display.
    Starved,
    Reader(usize),
    /// Held by the one who does this job under this id.
    Worker(Job, u64),
    /// Everyone who does this job under one of these ids.
    Workers(Job, Range<u64>),
}

/// What the holder of a [`Token::Worker`] does. All but writers lock a folder.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Job {
    Writing = 1,
    Creating,
    Snapshotting,
    Recording,
}

/// The ids of workers lie below this.
pub(crate) const WORKER_IDS: u64 = 1 << 56;

impl Token {
    pub const WRITERS: Self = Self::Workers(Job::Writing, 0..WORKER_IDS);

    fn bytes(&self) -> Range<u64> {
        const FIRST_READER: u64 = 64;
        let one = |byte: u64| byte..byte + 1;
        match self {
            Self::Attached => one(0),
            Self::RateLimit => one(1),
            Self::Updating => one(2),
            Self::InUse => one(3),
            Self::Owner => one(8),
            Self::Removing => one(9),
            Self::Starved => one(16),
            &Self::Reader(slot) => one(FIRST_READER + slot as u64),
            &Self::Worker(job, id) => one(job as u64 * WORKER_IDS + id % WORKER_IDS),
            Self::Workers(job, ids) => {
                *job as u64 * WORKER_IDS + ids.start..*job as u64 * WORKER_IDS + ids.end
            }
        }
    }
}

fn fcntl(
    fd: RawFd,
    command: libc::c_int,
    kind: libc::c_int,
    bytes: Range<u64>,
) -> io::Result<libc::c_int> {
    let mut lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: bytes.start as _,
        l_len: (bytes.end - bytes.start) as _,
        l_pid: 0,
    };
    // SAFETY: the lock commands read and write only the `flock` that they are given.
    match unsafe { libc::fcntl(fd, command, &raw mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn try_set(fd: RawFd, kind: libc::c_int, token: &Token) -> Result<bool> {
    match fcntl(fd, libc::F_OFD_SETLK, kind, token.bytes()) {
        Ok(_) => Ok(true),
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
            Ok(false)
        }
        Err(error) => Err(Error::io("cannot lock the buffer's file", error)),
    }
}

/// Takes `token` for `file` and for every fork that inherits it, unless another holds it.
pub(super) fn try_lock_file(file: &File, token: &Token, shared: bool) -> Result<bool> {
    try_set(file.as_raw_fd(), if shared { libc::F_RDLCK } else { libc::F_WRLCK }, token)
}

/// Whether any description but that of `file` holds `token`, or a part of it.
pub(super) fn is_held(file: &File, token: &Token) -> Result<bool> {
    conflicts(file, token, libc::F_WRLCK)
}

/// Whether `file` would be refused a lock of this kind on `token`.
pub(super) fn conflicts(file: &File, token: &Token, kind: libc::c_int) -> Result<bool> {
    let found = fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, kind, token.bytes());
    Ok(found.map_err(|error| Error::io("cannot test a lock", error))? != libc::F_UNLCK)
}

/// A description of the segment's file, or of a folder, for holding locks. A forked child does not share it.
pub(crate) struct Locks {
    fd: RawFd,
    generation: Generation,
}

impl Locks {
    pub(super) fn open(file: &File) -> Result<Self> {
        Self::listed(|| {
            File::options().read(true).write(true).open(super::os::reopening_path(file))
        })
        .map_err(|error| Error::io("cannot reopen the buffer through /proc", error))
    }

    /// A folder can only be read, so its tokens can be shared but not held alone.
    pub fn of_folder(folder: &Path) -> io::Result<Self> {
        Self::listed(|| File::open(folder))
    }

    fn listed(open: impl FnOnce() -> io::Result<File>) -> io::Result<Self> {
        let generation = Generation::now();
        // Held while opening, so that no fork can come before the descriptor is listed.
        let mut listed = descriptors();
        let fd = open()?.into_raw_fd();
        listed.push(fd);
        Ok(Self { fd, generation })
    }

    /// False in a forked child, where the locks are the parent's.
    #[inline]
    pub fn is_ours(&self) -> bool {
        self.generation.is_current()
    }

    fn fd(&self) -> RawFd {
        if self.is_ours() { self.fd } else { -1 }
    }

    pub fn try_lock(&self, token: &Token) -> Result<bool> {
        try_set(self.fd(), libc::F_WRLCK, token)
    }

    pub fn try_share(&self, token: &Token) -> Result<bool> {
        try_set(self.fd(), libc::F_RDLCK, token)
    }

    /// Announces a job in a folder, and says whether a rival has announced one of `rivals`.
    ///
    /// Of two that announce themselves, at least one sees the other. A file system without locks
    /// on folders shows no rivals, so the files themselves must not depend on the answer.
    pub fn meets_rival(&self, own: &Token, rivals: &[Token]) -> bool {
        let is_held = |rival: &Token| {
            let bytes = rival.bytes();
            !bytes.is_empty()
                && fcntl(self.fd(), libc::F_OFD_GETLK, libc::F_WRLCK, bytes)
                    .is_ok_and(|found| found != libc::F_UNLCK)
        };
        self.try_share(own).is_ok() && rivals.iter().any(is_held)
    }

    pub fn unlock(&self, token: &Token) {
        // This fails only in a forked child, which holds nothing.
        let _ = try_set(self.fd(), libc::F_UNLCK, token);
    }
}

impl Drop for Locks {
    fn drop(&mut self) {
        if self.is_ours() {
            // Closing alone would leave the locks to a child that has not reached `exec` yet.
            let _ = fcntl(self.fd, libc::F_OFD_SETLK, libc::F_UNLCK, 0..0);
            let mut listed = descriptors();
            listed.retain(|&fd| fd != self.fd);
            // SAFETY: we own the descriptor, and no fork has closed it.
            unsafe { libc::close(self.fd) };
        }
    }
}

/// How many forks lie between the first process and this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u64);

static FORKS: AtomicU64 = AtomicU64::new(0);
/// The standard mutex is one futex word, so a forked child can unlock it.
static DESCRIPTORS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static FORKING: RefCell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { RefCell::new(None) };
    static THREAD_MARK: Cell<u64> = const { Cell::new(0) };
}

impl Generation {
    pub fn now() -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers live as long as the process, and the child's only closes descriptors.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

/// A number that no other thread of any process has.
pub(crate) fn thread_mark() -> u64 {
    if THREAD_MARK.get() == 0 {
        Generation::now();
        THREAD_MARK.set(super::os::random() | 1);
    }
    THREAD_MARK.get()
}

fn descriptors() -> MutexGuard<'static, Vec<RawFd>> {
    DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    FORKING.set(Some(descriptors()));
}

extern "C" fn in_parent() {
    FORKING.take();
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    THREAD_MARK.set(0);
    for fd in FORKING.take().iter_mut().flat_map(|listed| listed.drain(..)) {
        // SAFETY: its `Locks` is of an older generation now, and will not touch it again.
        unsafe { libc::close(fd) };
    }
}
