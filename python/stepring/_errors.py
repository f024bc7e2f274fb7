"""The exceptions. The native module finds them here by name."""


class Error(Exception):
    """The base of every exception that stepring raises."""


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


class Timeout(Error, TimeoutError):
    """A wait ran out of time."""


# Tracebacks and pickles then name the public path, which is the one that stays.
for _class in (Error, *Error.__subclasses__()):
    _class.__module__ = "stepring"
