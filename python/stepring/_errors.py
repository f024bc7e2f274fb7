"""The exceptions, and the two functions through which the native module warns and waits."""

import gc
import sys
import warnings


class Error(Exception):
    """The base of every exception that stepring raises. Messages give the cause and the remedy."""


class NotFound(Error, FileNotFoundError):
    """There is no buffer or file of that name."""


class AlreadyExists(Error, FileExistsError):
    """A buffer of that name exists, and may not be used instead."""


class NoSpace(Error, OSError):
    """Memory, the shared directory or the disk is too small."""


class NoFreeLane(Error):
    """Live writers hold the lanes that were asked for."""


class EpisodeError(Error):
    """A step was written while no episode was open."""


class SchemaError(Error, ValueError):
    """A key, shape, value or option does not fit."""


class NotEnoughData(Error, ValueError):
    """Too few items are eligible for the draw."""


class FormatError(Error, ValueError):
    """A file is damaged, or is not of the kind expected."""


class Closed(Error, ValueError):
    """The object was closed, ended with its creator, or belongs to the parent of this fork."""


class Timeout(Error, TimeoutError):
    """A wait ran out of time, or could never end."""


class Gone(Error, KeyError):
    """The buffer does not hold a step of that id."""

    __str__ = Error.__str__


class SystemFailure(Error, OSError):
    """The operating system refused."""


class Denied(SystemFailure, PermissionError):
    """The file belongs to somebody else."""


# Tracebacks and pickles then name the public path, which is the one that stays.
for _class in (Error, *Error.__subclasses__(), Denied):
    _class.__module__ = "stepring"


def is_only_thread() -> bool:
    """Whether no other Python thread could end a wait. If so, collect garbage, which might."""
    if len(sys._current_frames()) > 1:
        return False
    gc.collect()
    return True


def warn(message: str) -> None:
    """Warn at the nearest line outside the package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("stepring."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
