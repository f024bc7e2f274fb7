//! The one error type.

use std::any::Any;
use std::sync::Arc;
use std::{fmt, io};

/// What went wrong. Each message gives the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No such buffer or file.
    #[error("{0}")]
    NotFound(String),
    /// The name is taken.
    #[error("{0}")]
    AlreadyExists(String),
    /// Memory, the disk or another resource of the system has run out.
    #[error("{0}")]
    NoSpace(String),
    /// The lanes asked for all have writers.
    #[error("{0}")]
    NoFreeLane(String),
    /// A step came with no episode open.
    #[error("{0}")]
    Episode(String),
    /// A schema or an option is invalid, or data does not fit the schema.
    #[error("{0}")]
    Schema(String),
    /// Too few items are eligible, or a rate limit holds them back.
    #[error("{0}")]
    NotEnoughData(Shortage),
    /// A file or a segment is damaged or foreign.
    #[error("{0}")]
    Format(String),
    /// A file or a segment is whole, and only a later release can read it.
    #[error("{what} needs {needs}, which this release lacks; upgrade stepring")]
    Newer {
        /// The file or the buffer.
        what: String,
        /// A format version or a feature.
        needs: String,
    },
    /// A wait ran out, or could never end.
    #[error("{0}")]
    Timeout(String),
    /// The buffer does not hold the step with this id.
    #[error(
        "the buffer holds no step with id {0}: it was overwritten, cleared or never written, or \
         this is a position or an episode's number, and not from a column `id`"
    )]
    Gone(i64),
    /// The object was closed, or belongs to the process that this one was forked from.
    #[error("{0}")]
    Closed(String),
    /// The [`Host`](crate::Host) asked for the work to stop.
    #[error("interrupted")]
    Interrupted,
    /// The caller's own code failed while it was being called back.
    #[error(transparent)]
    Callback(Box<dyn std::error::Error + Send + Sync>),
    /// Any other failure of the operating system.
    #[error("{context}: {source}")]
    Io {
        /// What was being done.
        context: String,
        /// What the system answered.
        source: io::Error,
    },
}

/// The facts of an [`Error::NotEnoughData`].
///
/// A waiting sampler meets one at every try, so the message is worded, and the lanes' steps are
/// counted, only when it is shown. Until it is dropped it keeps the buffer open.
#[derive(thiserror::Error)]
#[error("{}", wording())]
pub struct Shortage {
    /// The items that were asked of the sampler.
    pub wanted: usize,
    /// The items that it could have given. 0 if a rate limit held them back.
    pub available: u64,
    /// The lanes whose writers can end it, if it knows them, so that a wait can listen for those.
    pub(crate) awaited: Option<Arc<dyn Any + Send + Sync>>,
    wording: Box<dyn Fn() -> String + Send + Sync>,
}

impl fmt::Debug for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.to_string(), f)
    }
}

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Too little data. `wording` is called each time that the error is shown.
    pub(crate) fn shortage(
        wanted: usize,
        available: u64,
        wording: impl Fn() -> String + Send + Sync + 'static,
    ) -> Self {
        Self::NotEnoughData(Shortage {
            wanted,
            available,
            awaited: None,
            wording: Box::new(wording),
        })
    }

    /// Says what a shortage is waiting for.
    pub(crate) fn awaiting(mut self, awaited: Option<Arc<dyn Any + Send + Sync>>) -> Self {
        if let Self::NotEnoughData(shortage) = &mut self {
            shortage.awaited = awaited;
        }
        self
    }

    /// Sorts a system error into the variant that callers act on. `context` reads "cannot ...".
    pub(crate) fn io(context: impl Into<String>, source: impl Into<io::Error>) -> Self {
        let (context, source) = (context.into(), source.into());
        let with = |remedy: &str| format!("{context}: {source}; {remedy}");
        match source.raw_os_error() {
            Some(libc::ENOSPC | libc::EDQUOT | libc::EFBIG) => {
                Self::NoSpace(with("free some space there, or choose another place"))
            }
            Some(libc::ENOMEM) => Self::NoSpace(with("free some memory, or ask for less")),
            Some(libc::EMFILE | libc::ENFILE) => {
                Self::NoSpace(with("close some buffers, writers or files, or raise `ulimit -n`"))
            }
            _ if source.kind() == io::ErrorKind::NotFound => Self::NotFound(with("check the path")),
            _ => Self::Io { context, source },
        }
    }
}

/// Returns an error of the given variant, with a formatted message.
macro_rules! bail {
    ($variant:ident, $($message:tt)+) => {
        return Err($crate::Error::$variant(format!($($message)+)))
    };
}

/// Like [`bail`], unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $variant:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::error::bail!($variant, $($message)+);
        }
    };
}

pub(crate) use {bail, ensure};
