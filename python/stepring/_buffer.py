"""Buffer, and making and finding one."""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt

from . import _core, _exits
from ._batch import Batch
from ._errors import Closed, SchemaError
from ._metadata import Metadata, as_json
from ._options import Episodes, Hindsight, Order, RateLimit, Sequences, Transitions, Uniform, Unit
from ._sampler import Sampler
from ._schema import Schema, _codecs
from ._sources import source_of

Name = str | os.PathLike[str]
Source = Name | Mapping[str, Any] | Batch | Sequence[Mapping[str, Any] | Batch]

_STEPS, _ALIKE = Transitions(), Uniform()
_QUEUE_UNITS: dict[Any, Callable[..., Transitions | Sequences | Episodes]] = {
    unit._kind: unit for unit in (Transitions, Sequences, Episodes)
}


class Buffer:
    """A handle of a replay buffer. Get one from `create`, `attach` or `load`.

    It pickles as a handle, under fork and spawn alike; to keep the rows, `save` them.
    """

    #: Closes an owned buffer, which the exit of the process would otherwise do.
    _close_owned: Callable[[], None] | None = None

    def __init__(self, native: _core.Buffer) -> None:
        self._open: _core.Buffer | None = native
        self._name, schema, self._capacity, self._lanes, self._nbytes = native.describe()
        self._schema = Schema._from_json(schema)
        self._sampler: Sampler | None = None

    @property
    def _native(self) -> _core.Buffer:
        if self._open is None:
            raise Closed("this buffer is closed; attach to it again")
        if (moved := self._open.moved()) is not None:
            Buffer.__init__(self, moved)
        return self._open

    def _followed(self) -> Buffer:
        """Itself, with the description of the buffer that an adapter may have moved it to."""
        if self._open is not None:
            self._open = self._native
        return self

    @property
    def name(self) -> str | None:
        """Its name or path; None if it is temporary."""
        return self._name

    @property
    def schema(self) -> Schema:
        """What its rows hold."""
        return self._followed()._schema

    @property
    def capacity(self) -> int:
        """Rows over all lanes."""
        return self._followed()._capacity

    @property
    def lanes(self) -> int:
        """How many lanes it has."""
        return self._lanes

    @property
    def nbytes(self) -> int:
        """The memory, or disk, that it takes now. Compressed and varying values make it grow."""
        if (native := self._followed()._open) is not None:
            self._nbytes = native.nbytes()
        return self._nbytes

    @property
    def queue(self) -> Transitions | Sequences | Episodes | None:
        """The unit of its items if it is a queue, and otherwise None."""
        if (text := self._native.queue()) is None:
            return None
        options = {k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(text).items()}
        return _QUEUE_UNITS[options.pop("kind")](**options)

    @property
    def steps_written(self) -> int:
        """All steps ever, those before a snapshot that it came from too."""
        return self._native.steps_written()

    @property
    def metadata(self) -> dict[str, Any]:
        """That of the snapshot that it was loaded or restored from, or else an empty dict."""
        metadata: dict[str, Any] = json.loads(self._native.metadata() or "{}")
        return metadata

    @property
    def _lineage(self) -> int:
        """A number that it shares with all of its restores, and with no other run's buffer."""
        return self._native.origin()

    def __len__(self) -> int:
        return self._native.len()

    def wait_for(self, steps: int, timeout: float | None = None) -> None:
        """Wait until `steps_written` is at least `steps`."""
        self._native.wait_for(steps, timeout)

    def stats(self) -> dict[str, Any]:
        """Counts, recent returns and writers: what `stepring stat --json` prints."""
        stats: dict[str, Any] = json.loads(self._native.stats())
        return stats

    def writer(self, lane: int | None = None, *, timeout: float | None = None) -> _core.Writer:
        """Claim a lane, by default the free one written least.

        `timeout` bounds the wait for it, and each later wait for a reader or a rate limit.
        """
        return self._native.writer(lane, timeout)

    def vector_writer(
        self, envs: Any, *, autoreset: Any = None, timeout: float | None = None
    ) -> _core.VectorWriter:
        """Claim a lane for each env of a Gymnasium vector env, or for a count of them.

        `autoreset` is "next_step", "same_step" or "disabled"; by default, what the env says.
        """
        if autoreset is None:
            autoreset = getattr(getattr(envs, "unwrapped", envs), "autoreset_mode", None)
        if autoreset is None:
            autoreset = getattr(envs, "metadata", {}).get("autoreset_mode", "unknown")
        mode = str(getattr(autoreset, "value", autoreset))
        return self._native.vector_writer(getattr(envs, "num_envs", envs), mode, timeout)

    def sampler(
        self,
        unit: Unit = _STEPS,
        order: Order = _ALIKE,
        *,
        seed: int | None = None,
        fields: Iterable[str] | None = None,
        lanes: Iterable[int] | None = None,
        episodes: Any = None,
        where: str | None = None,
        newest: int | None = None,
        skip_newest: int = 0,
        max_uses: int | None = None,
        max_staleness: int | None = None,
        version_key: str = "policy_version",
        max_total: Mapping[str, int] | None = None,
        rate_limit: RateLimit | None = None,
        hindsight: Hindsight | None = None,
    ) -> Sampler:
        """Make a sampler. The same `seed` on the same rows gives the same batches.

        `fields` picks keys, those of `read` too. `newest` keeps to each lane's newest steps, and
        `skip_newest` leaves them out. No item is drawn more than `max_uses` times. `max_staleness`
        leaves out each step whose integer field `version_key` is further behind `policy_version`.

        With Fifo or Epochs, `max_total={"tokens": m}` ends a batch before the item that would take
        that field's summed length past `m`. Such a batch has at least one item, and is not short
        of data. The length of text is its bytes of UTF-8.

        `episodes` keeps to the episodes that hold these ids now. `where` keeps to the items whose
        first step, after any burn-in, has that bool extra set.
        """
        arguments = SimpleNamespace(
            unit=unit,
            order=order,
            seed=seed,
            fields=fields,
            lanes=lanes,
            episodes=episodes,
            where=where,
            newest=newest,
            skip_newest=skip_newest,
            max_uses=max_uses,
            max_staleness=max_staleness,
            version_key=version_key,
            max_total=max_total,
            rate_limit=rate_limit,
            hindsight=hindsight,
        )
        return Sampler(self._native.sampler(arguments), unit, order)

    def sample(
        self, n: int, *, out: Batch | Mapping[str, Any] | None = None, timeout: float | None = 0
    ) -> Batch:
        """Draw `n` transitions uniformly, as a default sampler does."""
        if self._sampler is None:
            self._sampler = self.sampler()
            _WITH_SAMPLERS.add(self)
        sampler = self._sampler
        try:
            return sampler.sample(n, out=out, timeout=timeout)
        except Closed:
            if self._followed()._sampler is sampler:
                raise
        return self.sample(n, out=out, timeout=timeout)

    def read(self, lane: int | None = None, *, fields: Iterable[str] | None = None) -> Batch:
        """Copy every step held, lane after lane, oldest first.

        Besides the fields it has `id`, `lane` and `priority` and, with episodes, `episode`, `step`
        and `has_next`. `fields` picks keys, which come with `id`.
        """
        keys = _keys(fields)
        return self._native.read(lane) if keys is None else self._native.read_fields(lane, keys)

    def get(self, ids: Any, *, fields: Iterable[str] | None = None) -> Batch:
        """The steps with these ids, of any shape, and zeros for -1. KeyError if one is gone.

        `fields` picks keys, as in `read`.
        """
        return self._native.get(ids, _keys(fields))

    def episodes(self) -> Batch:
        """A row for each episode that has a step held, in `read`'s order. It reads no observation.

        `id` is its first step held, and `length` counts the steps held. `total_reward` is their
        sum, as float64 in the shape of the reward, if there is one. `whole` says that it is held
        from its reset to a step that is `terminated` or `truncated`. It also has `lane` and
        `episode`.
        """
        return self._native.episodes()

    def episode(self, id: Any, *, fields: Iterable[str] | None = None) -> Batch:
        """What `read` gives for the episode that holds this step. KeyError if the step is gone."""
        return self._native.episode(id, _keys(fields))

    def describe(
        self, fields: Iterable[str] | None = None, *, episodes: Any = None
    ) -> dict[str, dict[str, Any]]:
        """Statistics of each numeric field, by its path, such as "obs/state".

        `mean`, `std`, `min` and `max` are float64 in the field's shape, over the finite values of
        the enabled steps, and NaN where there are none. `nonfinite` counts the other values. Of a
        stack the newest frame counts, and of a field that varies in length every entry. `fields`
        picks keys or groups of keys, and `episodes` the episodes that hold those ids.
        """
        return self._native.describe_fields(_keys(fields), episodes)

    def disable(self, ids: Any) -> int:
        """Keep all samplers, in any process, from the items that contain one of these steps.

        Returns how many of the ids were held. A disabled step keeps its priority, and still counts
        for `len`, `read` and snapshots, which keep the state. `export` and `describe` leave it out.
        """
        return self._native.disable(ids)

    def enable(self, ids: Any) -> int:
        """Undo `disable`, and return how many of the ids were held."""
        return self._native.enable(ids)

    def is_enabled(self, ids: Any) -> npt.NDArray[np.bool_]:
        """For ids of any shape, whether each step is held and not disabled."""
        return self._native.is_enabled(ids)

    def update(self, ids: Any, values: Batch | Mapping[str, Any]) -> npt.NDArray[np.bool_]:
        """Rewrite mutable fields, and return which ids were still held.

        It never lands on a newer step, skips -1, and among duplicates the last wins.
        """
        return self._native.update(ids, values)

    def update_priorities(self, ids: Any, values: Any) -> int:
        """Store |value| + 1e-6 for each id that is held, and return how many those were.

        If a value is not finite, none is set. Every sampler sees them by its next draw.
        """
        return self._native.update_priorities(ids, values)

    def clear(self, lanes: Iterable[int] | None = None) -> None:
        """Drop every step held, or those of `lanes`. Open episodes go on.

        Once no step is left, the default priority is 1 again.
        """
        self._native.clear(None if lanes is None else [*lanes])

    def flush(self) -> None:
        """Wait until every step written so far would survive a reboot, if this is on a disk."""
        self._native.flush()

    def save(
        self,
        path: Name,
        metadata: Metadata | None = None,
        *,
        compression: str | None = None,
        max_stall: float | None = 10,
    ) -> None:
        """Write a snapshot, which `load` turns back into an equal buffer and h5py can read.

        Collectors go on meanwhile: it gives up with Timeout rather than stop one for more than
        `max_stall` seconds. `path` is replaced atomically. `compression` is "gzip", or "gzip:1" to
        "gzip:9". `metadata` is a dict that JSON can hold, or a function that gives one, and becomes
        the `metadata` of a buffer that is made from the snapshot.
        """
        text = None if metadata is None else as_json(metadata)
        _core.save(self._native, os.path.expanduser(path), _saving(compression, max_stall), text)

    def load(
        self,
        path: Source,
        *,
        keys: Mapping[str, str | None] | None = None,
        episode_length: int | None = None,
        image_size: tuple[int, int] | None = None,
    ) -> None:
        """Append a file's steps to the lanes without a writer, with `stepring.load`'s options.

        It overwrites no step, and changes nothing if it fails or is interrupted. Only an empty
        buffer takes a file of more steps than its capacity, and keeps the newest.
        """
        _core.append(self._native, source_of(path), keys, episode_length, image_size)

    def export(
        self,
        path: Name,
        format: str,
        *,
        without: Iterable[str] = (),
        fps: int | None = None,
        video: bool = False,
    ) -> None:
        """Write every enabled step for another library, and replace `path` atomically.

        `format` is "tianshou", "tianshou-frames", "d4rl", "npz", "ding", or for a folder "minari"
        or "lerobot". What it cannot hold is refused, unless `without` names it: extras, fields of
        varying length, or "next_obs" for the last observation of each episode.

        "lerobot" leaves out the last observations with a warning. Its `fps` is by default 30, or
        that of the LeRobot data set that was loaded. A camera becomes PNG files, or a video if it
        is stored as JPEG or `video` is set.
        """
        keys = [without] if isinstance(without, str) else list(map(str, without))
        _core.export(self._native, os.path.expanduser(path), format, keys, fps, bool(video))

    def close(self) -> None:
        """Let go of the buffer, and flush it if it is on a disk.

        Its writers and samplers go on, and nothing is removed. But in the creator of an owned
        buffer, it ends the buffer for everyone.
        """
        native, self._open, self._sampler = self._open, None, None
        if native is not None:
            (self._close_owned or native.close)()
            self._close_owned = None

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> str:
        return self._native.handle()

    def __setstate__(self, handle: str) -> None:
        Buffer.__init__(self, _core.Buffer.from_handle(handle))

    def __repr__(self) -> str:
        name = "temporary" if self._name is None else repr(self._name)
        steps = "closed" if self._open is None else f"{len(self):,} steps"
        lanes = "1 lane" if self._lanes == 1 else f"{self._lanes} lanes"
        size = f"{self._capacity:,} rows in {lanes}, {self.nbytes / 1e6:,.1f} MB"
        return f"<stepring.Buffer {name}: {steps}, {size}>"


Buffer.__module__ = "stepring"

_WITH_SAMPLERS: weakref.WeakSet[Buffer] = weakref.WeakSet()


def _forget_samplers() -> None:
    """Another thread may have been drawing at the fork, so the child makes its own samplers."""
    for buffer in _WITH_SAMPLERS:
        buffer._sampler = None


os.register_at_fork(after_in_child=_forget_samplers)


def _keys(fields: Iterable[str] | None) -> list[str] | None:
    """Keys in any collection, or a lone one."""
    if fields is None:
        return None
    return [fields] if isinstance(fields, str) else [*fields]


def _saving(compression: object, max_stall: float | None) -> tuple[str | None, float | None]:
    """The options of a save. As in h5py, True or a level stands for gzip."""
    if isinstance(compression, bool):
        compression = "gzip" if compression else None
    elif isinstance(compression, int):
        compression = f"gzip:{compression}"
    return None if compression is None else str(compression), max_stall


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
    """Make a buffer of `capacity` rows, split evenly among `lanes`: one for each environment.

    An episode's first observation takes a row. `name=None` makes a temporary buffer; a name with a
    "/", or a Path, is a file there. `exist_ok` attaches to a buffer of the same schema and size.
    `restore`, a snapshot or a folder of them, fills a buffer that had to be made before anyone can
    attach; a missing or empty folder is no error. With both, a buffer that exists is refused if it
    is another run's, or older than the snapshot. `mode` is the file's permissions.

    An `owned` buffer ends when this process closes it, exits or is killed. Its name then goes, and
    writes and waits raise Closed in every process, within a second. Its steps can still be read.

    Compressed and varying values take memory as they come. `max_bytes` bounds `nbytes` and reserves
    that much now; a lane that has used its share drops its oldest steps.

    With `queue=True` (single steps or rows), `Sequences(...)` or `Episodes(...)`, it is a queue of
    such items. Each goes to exactly one of all the Fifo samplers, in any process, and other orders
    look without taking. A writer waits, up to its `timeout`, rather than drop a step that an
    untaken item needs; a call that times out has written nothing, and may be repeated.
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
    """Open a buffer, waiting up to `timeout` seconds for it to be made.

    `any_owner` trusts one in the shared folder that belongs to another user.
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
    """Make a buffer from a snapshot, a folder of them, a recording or a data set.

    `path` may also be a nested mapping of arrays, or a list with one for each episode. An array is
    anything with `shape`, `dtype` and slices, and is read a few MB at a time.

    By default it has the file's lanes and room for every step. `capacity` counts steps: if the file
    has more, the newest are kept. `keys` maps our keys to the file's, as in `{"obs": "joints"}`;
    `{"reward": None}` makes all rewards 0, and `{"": "train"}` chooses the group with the steps.
    `episode_length` truncates an episode after so many steps. `exist_ok` attaches to a buffer of
    that name that was loaded from this very file, and loads nothing.

    `image_size` is the height and width to which every image among the observations is resized:
    bilinearly with antialiasing, as by torchvision. An image is uint8 with two axes or more.
    `compression` is a codec for every image among the observations, or a dict of codecs by key.
    `max_bytes` bounds `nbytes`, and the newest steps that fit are kept. By default a snapshot or a
    recording has the bound of the buffer that wrote it, raised if the steps need more.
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
    """Remove a buffer's name. Processes that have it open go on, and the last one frees it."""
    _core.remove(name)


def list_buffers() -> list[str]:
    """The names of the buffers in the shared folder, sorted."""
    return _core.list_buffers()
