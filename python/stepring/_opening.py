"""Making, finding, loading and removing a buffer."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from . import _core, _exits
from ._buffer import Buffer, Name, Source
from ._errors import SchemaError
from ._options import Episodes, Sequences, Transitions
from ._schema import Schema, _codecs
from ._sources import source_of


def create(
    name: Name | None,
    schema: Schema,
    capacity: int,
    lanes: int = 1,
    *,
    exist_ok: bool = False,
    owned: bool = False,
    restore: Name | None = None,
    mode: int = 0o600,
    max_bytes: int | None = None,
    queue: bool | Transitions | Sequences | Episodes | None = None,
) -> Buffer:
    """Make a buffer, and return its `Buffer`.

    All of its memory is reserved at once, except that of compressed values and values of varying
    length, which is taken as they come.

    Args:
        name: The name under which other processes can `attach`. The buffer is then the file
            `/dev/shm/stepring.NAME`, or lies in the folder that the environment variable
            `STEPRING_DIR` names. It stays until it is removed or the machine reboots, unless it is
            `owned`. With None it has no name, is not limited by the size of `/dev/shm`, and ends
            with its last user. A `Path`, or a name with a `/`, is the path of a file, which may be
            larger than memory and may begin with `~`.
        schema: The `Schema` of a row.
        capacity: The number of rows in all lanes together. It is split evenly among them, and
            rounded up. A step takes a row, and so does an episode's first observation.
        lanes: The number of environments that can write at the same time. A lane that nobody writes
            wastes its share of the capacity.
        exist_ok: Whether to attach if a buffer of this name, schema and size exists. By default a
            name that is taken is an error. Creators of one name take turns.
        owned: Whether the buffer ends when this process closes it, exits or is killed. By default a
            named buffer outlives its creator. When an owned buffer ends, its name goes, and within
            a second every write and wait raises `Closed` in every process. Its steps can still be
            read.
        restore: A snapshot, or a folder of them, that fills the new buffer before anyone can
            attach. A missing path or an empty folder leaves it empty, so the first run and a
            restart make the same call.
        mode: The permissions of the buffer's file. The default, 0o600, lets only you open it.
        max_bytes: A bound on `Buffer.nbytes`, all of which is reserved now. A lane that has used
            its share drops its oldest steps. By default there is no bound.
        queue: Makes the buffer a queue, which loses nothing: each item goes to exactly one of all
            its `Fifo` samplers, and writers wait when it is full. With True an item is a step or a
            table's row. You can also give `Sequences` or `Episodes`. By default the buffer is a
            ring, which overwrites its oldest steps.

    Raises:
        AlreadyExists: The name is taken. With `exist_ok`, the buffer under it has another schema or
            size, or is another run's or older than the snapshot in `restore`.
        NoSpace: The memory, `/dev/shm` or the disk is too small.
        FormatError: The snapshot in `restore` is damaged.
        SchemaError: An argument is bad.
    """
    if not isinstance(schema, Schema):
        raise SchemaError(f"the schema must be a stepring.Schema, not {type(schema).__name__}")
    saved = None if restore is None else os.path.expanduser(restore)
    native = _core.Buffer.create(
        name,
        schema._json,
        capacity,
        lanes,
        bool(exist_ok),
        mode,
        saved,
        max_bytes,
        bool(owned),
        queue,
    )
    buffer = Buffer(native)
    if owned:
        buffer._close_owned = _exits.close_at_exit(native.close)
    return buffer


def attach(name: Name, *, timeout: float | None = 0, any_owner: bool = False) -> Buffer:
    """Open the buffer of this name, from any process on the machine.

    Args:
        name: The name or path that `create` was given.
        timeout: The most seconds to wait for the buffer to be made. By default it does not wait,
            and with None it waits for ever.
        any_owner: Whether to trust a buffer that another user made, with a `mode` that lets you
            write. By default such a buffer is refused with a PermissionError.

    Raises:
        NotFound: There is no such buffer, and `timeout` is 0.
        Timeout: The wait ran out.
    """
    return Buffer(_core.Buffer.attach(name, timeout, any_owner))


def load(
    path: Source,
    name: Name | None = None,
    *,
    capacity: int | None = None,
    lanes: int | None = None,
    keys: Mapping[str, str | None] | None = None,
    episode_length: int | None = None,
    image_size: tuple[int, int] | None = None,
    compression: str | Mapping[str, Any] | None = None,
    max_bytes: int | None = None,
    exist_ok: bool = False,
) -> Buffer:
    """Make a buffer from a snapshot, a recording, another library's file or a data set.

    The format is recognised from the contents. Nobody can attach to the buffer before it is full.

    Args:
        path: A file or a folder. It may also be a nested mapping of arrays, or a list with one
            mapping for each episode. An array is anything with `shape`, `dtype` and slices, and is
            read a few MB at a time.
        name: As for `create`. By default the buffer has no name.
        capacity: The number of steps to make room for. By default there is just enough for the
            source, so give more if collectors will add to it. If the source has more steps, the
            newest are kept.
        lanes: The number of lanes, by default that of the source. In another number, episodes are
            shared out evenly and in order, and one is split only where it would not fit.
        keys: Maps stepring's keys to the source's, as in `{"obs": "joints"}`. By default the usual
            names are recognised. `{"reward": None}` makes all rewards 0, and `{"": "train"}`
            chooses the group that has the steps.
        episode_length: Truncates an episode after so many steps, for a source that does not mark
            its time limits.
        image_size: The height and width to which every image among the observations is resized,
            bilinearly and with antialiasing, as by torchvision. An image is uint8 with two axes or
            more, so this also blends the labels of a mask. By default images keep their size.
        compression: `"lossless"` or `"jpeg"` for the images among the observations, by the rule of
            `Schema.from_env`. A dict chooses by key, as in `{"obs/wrist": "jpeg", "obs/mask":
            None}`. Steps are compressed as they are read, so the plain images need not fit in
            memory.
        max_bytes: A bound on `Buffer.nbytes`, within which the newest steps are kept. By default a
            snapshot or a recording has the bound of the buffer that wrote it, raised if the steps
            need more.
        exist_ok: Whether to attach, and load nothing, if a buffer of this name was loaded from this
            very file with the same options. By default a name that is taken is an error.

    Raises:
        NotFound: There is no such file.
        FormatError: The file is damaged, or could be read in two ways. The message then names the
            option that chooses.
        AlreadyExists: The name is taken.
        NoSpace: The memory is too small.
    """
    source, codecs = source_of(path), _codecs(compression)
    return Buffer(
        _core.load(
            source,
            name,
            capacity,
            lanes,
            keys,
            episode_length,
            bool(exist_ok),
            codecs,
            max_bytes,
            image_size,
        )
    )


def remove(name: Name) -> None:
    """Remove a named buffer, or raise `NotFound`.

    Processes that have it open go on with it, and the last of them frees its memory.
    """
    _core.remove(name)


def list_buffers() -> list[str]:
    """Return the sorted names of the buffers in `/dev/shm`, or in `STEPRING_DIR` if that is set."""
    return _core.list_buffers()
