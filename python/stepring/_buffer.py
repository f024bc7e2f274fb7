"""Buffer: the handle through which a process writes, samples and saves."""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt

from . import _core
from ._batch import Batch
from ._errors import Closed
from ._metadata import Metadata, as_json
from ._options import Episodes, Hindsight, Order, RateLimit, Sequences, Transitions, Uniform, Unit
from ._sampler import Sampler
from ._schema import Schema
from ._sources import source_of

Name = str | os.PathLike[str]
Source = Name | Mapping[str, Any] | Batch | Sequence[Mapping[str, Any] | Batch]

_STEPS, _ALIKE = Transitions(), Uniform()
_QUEUE_UNITS: dict[Any, Callable[..., Transitions | Sequences | Episodes]] = {
    unit._kind: unit for unit in (Transitions, Sequences, Episodes)
}


class Buffer:
    """A handle of a replay buffer. Get one from `create`, `attach` or `load`.

    `len(buffer)` is the number of steps held: those that have not been overwritten or cleared. With
    a stacked observation, a step is held only while all frames of its `obs` are.

    You can pass a Buffer to another process, under fork and spawn alike. Only the handle is
    pickled, so use `save` to keep the steps. Writers and leases stay with the process that made
    them. Leaving a `with` block calls `close`.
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
        """The buffer's name or path, or None if it has no name."""
        return self._name

    @property
    def schema(self) -> Schema:
        """The `Schema` of its rows."""
        return self._followed()._schema

    @property
    def capacity(self) -> int:
        """The number of rows in all lanes together."""
        return self._followed()._capacity

    @property
    def lanes(self) -> int:
        """How many lanes it has."""
        return self._lanes

    @property
    def nbytes(self) -> int:
        """The bytes of memory, or of disk, that the buffer takes now.

        It grows only with compressed values and values of varying length, and never under
        `max_bytes`, which reserves everything at creation.
        """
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
        """The number of steps ever written, including those before a restored snapshot."""
        return self._native.steps_written()

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata of the snapshot that the buffer came from, or else an empty dict."""
        metadata: dict[str, Any] = json.loads(self._native.metadata() or "{}")
        return metadata

    @property
    def _lineage(self) -> int:
        """A number that it shares with all of its restores, and with no other run's buffer."""
        return self._native.origin()

    def __len__(self) -> int:
        return self._native.len()

    def wait_for(self, steps: int, timeout: float | None = None) -> None:
        """Wait until `steps_written` is at least `steps`.

        Restored steps count. To wait until collectors that you have started are writing, call
        `buffer.wait_for(buffer.steps_written + 1, timeout=60)`.

        By default it waits for ever. With a `timeout`, it raises `Timeout` after so many seconds.
        """
        self._native.wait_for(steps, timeout)

    def stats(self) -> dict[str, Any]:
        """Return counts and recent returns as a dict, which `stepring stat --json` prints too.

        - `steps` is the number of steps held. `steps_written`, `episodes` and `samples` count all
          steps written, episodes finished and items drawn.
        - `mean_return` and `mean_length` are means over recent episodes, and None before the first
          has finished.
        - `capacity`, `nbytes` and `max_bytes` give the size. `ratios` says how much smaller each
          compressed or varying field is than its largest value.
        - `lanes` has a dict for each lane, with its own `steps`, `steps_written`, `episodes`,
          `mean_return` and `mean_length`, and with `writer_pid` and `blocked_by_pid`.
        - `queue` describes a queue. Its `depth` and `lane_depths` count the steps that no consumer
          has been given, and `passed_over` those that all consumers together have skipped.
          `waiting_lanes` lists the lanes whose live writer waits for room, `sampler_waits` says
          whether a sampler has been waiting for 2 ms or more, and `unit` names the items.
        """
        stats: dict[str, Any] = json.loads(self._native.stats())
        return stats

    def writer(self, lane: int | None = None, *, timeout: float | None = None) -> _core.Writer:
        """Claim a lane, and return the `Writer` that writes one environment's steps to it.

        The lane is free again when the writer is closed or collected, or when its process dies.

        Args:
            lane: The lane to claim. By default it is the free lane that was written least.
            timeout: The most seconds to wait for the lane. It also bounds each later wait of the
                writer: for a reader that holds rows, a rate limit, room in a queue, or another
                thread that is using the writer. By default it waits for ever.

        Raises:
            NoFreeLane: Live writers hold the lanes, and `timeout` is 0.
            Timeout: The wait ran out. A wait that could never end raises at once: that is when only
                the caller's own writers could free a lane, and no other thread runs.
        """
        return self._native.writer(lane, timeout)

    def vector_writer(
        self, envs: Any, *, autoreset: Any = None, timeout: float | None = None
    ) -> _core.VectorWriter:
        """Claim a lane for each env of a vector env, and return their `VectorWriter`.

        Args:
            envs: A Gymnasium vector env, or the number of envs.
            autoreset: What the env does when an episode ends. By default the env is asked, and the
                mode is never guessed, so give it if `envs` is a number. With `"next_step"`, the
                env's next row only starts the new episode. With `"same_step"`, `next_obs` is
                already the new episode's first observation, and the final one is in `info`. With
                `"disabled"`, you call `writer.reset(obs, envs=ended)` yourself.
            timeout: As for `Buffer.writer`.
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
        """Make a `Sampler`. By default it draws single transitions uniformly from all lanes.

        Args:
            unit: What one item of a batch is: `Transitions`, `Sequences`, `Episodes` or `Windows`.
            order: How items are chosen: `Uniform`, `Prioritized`, `Fifo` or `Epochs`.
            seed: The same seed on the same rows gives the same batches. By default no two samplers
                agree, even across a fork.
            fields: The keys or groups of keys to put in a batch, such as `"obs/pixels"`. By default
                it has all fields. You can also name `lane`, `episode`, `step`, `priority` and
                `has_next`. A batch always has `id`.
            lanes: Draw only from these lanes. By default it draws from all.
            episodes: Draw only from the episodes that hold these step ids now, including any steps
                that they gain later. Take the ids from `buffer.episodes().id`, and never give the
                episodes' numbers. No sequence then runs on into another episode. An id of -1 is
                skipped, and so is a step that is gone, unless none is left.
            where: The name of a bool extra that is not mutable. An item is drawn only if that is
                set in its first step after any burn-in, or in a window's own step.
            newest: Draw only from so many of each lane's newest steps. By default, from all.
            skip_newest: Leave out so many of each lane's newest steps. By default, none.
            max_uses: Draw no item more often than this, counting repeats within a batch. Each
                sampler counts for itself. By default there is no limit.
            max_staleness: Leave out every item with a step whose policy version is more than this
                far behind `Sampler.policy_version`. By default there is no limit.
            version_key: The integer field in which collectors store their policy's version.
            max_total: With `Fifo` or `Epochs`, `{"tokens": m}` ends a batch before the item that
                would take the summed length of that field past `m`. That item begins the next
                batch, and comes alone if it is longer than `m`. A batch that ends so does not wait
                for `n` items. The sum is over all steps of an item, and text counts in bytes of
                UTF-8. Several fields of varying length may each have a limit, and `fields` need not
                include them. A mix refuses such a sampler.
            rate_limit: A `RateLimit`, which keeps collectors and learners in step. By default
                neither waits for the other.
            hindsight: A `Hindsight`, which relabels the goals in each batch.

        Raises:
            SchemaError: An option is bad, or an item of the unit could never fit in a lane.
            Gone: An id in `episodes` names no step.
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
        """Draw `n` transitions uniformly. This is `Sampler.sample` of a default sampler."""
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
        """Copy every step held into a Batch, lane after lane, oldest first.

        Besides the schema's fields, the batch has `id`, `lane` and `priority`. With episodes it
        also has `episode` (the episode's number in its lane), `step` (the step's number in its
        episode) and `has_next` (false where `next_obs` is unknown). A writer that comes round to
        the rows meanwhile waits for the copy.

        Args:
            lane: The one lane to read. By default it reads all.
            fields: The keys to copy, which come with `id`. By default it copies all.
        """
        keys = _keys(fields)
        return self._native.read(lane) if keys is None else self._native.read_fields(lane, keys)

    def get(self, ids: Any, *, fields: Iterable[str] | None = None) -> Batch:
        """Copy the steps with these ids into a Batch.

        Args:
            ids: Step ids, in an array of any shape. An id of -1 gives zeros.
            fields: The keys to copy. By default it copies all.

        Raises:
            Gone: One of the steps was overwritten or cleared.
        """
        return self._native.get(ids, _keys(fields))

    def episodes(self) -> Batch:
        """List the episodes, as a Batch with a row for each one that has a step held.

        They come in the order of `read`, and no observation is read. Disabled steps count like the
        others.

        - `id` is the episode's first step that is held. Other calls take it to name the episode.
        - `lane` is its lane, and `episode` its number there.
        - `length` is the number of steps held, and `total_reward` the sum of their rewards, as
          float64 in the reward's shape. A schema without a reward has no `total_reward`.
        - `terminated` and `truncated` are the flags of its last step. Neither is set if the episode
          is open or was cut.
        - `whole` says that it is held from its reset to a step with one of those flags.
        """
        return self._native.episodes()

    def episode(self, id: Any, *, fields: Iterable[str] | None = None) -> Batch:
        """Copy the episode that holds the step `id`, with the keys that `read` gives.

        `fields` chooses the keys, and by default it copies all. It raises `Gone` if the step was
        overwritten or cleared.
        """
        return self._native.episode(id, _keys(fields))

    def describe(
        self, fields: Iterable[str] | None = None, *, episodes: Any = None
    ) -> dict[str, dict[str, Any]]:
        """Return statistics of each numeric field, in a dict by its path, such as "obs/state".

        Each entry has `mean`, `std`, `min` and `max`, as float64 in the field's shape. They are
        taken over the finite values of the enabled steps, and are NaN where there are none. `std`
        is NumPy's default, and `nonfinite` counts the NaNs and infinities.

        An observation counts as a step's `obs`, so an episode's final one is left out. Of a stack,
        only the newest frame counts. A field of varying length is described over all its entries.

        Args:
            fields: The keys or groups of keys to describe. By default it describes all, and decodes
                compressed images to do so, which takes time.
            episodes: The episodes to describe, as ids from `buffer.episodes().id` and never as
                their numbers. By default, all.
        """
        return self._native.describe_fields(_keys(fields), episodes)

    def disable(self, ids: Any) -> int:
        """Keep these steps out of all later draws, and return how many of them were held.

        No sampler in any process then gives an item that contains one, and prefetched batches are
        drawn again. An item contains every step that it shows or sums: its burn-in, the previous
        step, the steps of an n-step return and those at a window's offsets. The older frames of a
        stack and the goals of hindsight do not count. To drop an episode, give the ids of all its
        steps: `buffer.disable(buffer.episode(id, fields=[]).id)`.

        - `len`, `read`, `get`, `update` and priorities treat a disabled step like any other.
        - `describe` leaves it out. So does `export`, which cuts its episode there.
        - `Fifo` passes over it, and does not go back if it is enabled later. In a queue it is
          passed over for all consumers, and counts in `passed_over`.
        - `Epochs` skips it. If it was disabled when a pass began, it can return with the next.
        - It stays disabled in a snapshot, a recording and a file-backed buffer. A recording notes a
          later change in its next file, if the buffer still holds the step then.
        """
        return self._native.disable(ids)

    def enable(self, ids: Any) -> int:
        """Undo `disable`, and return how many of the ids were held."""
        return self._native.enable(ids)

    def is_enabled(self, ids: Any) -> npt.NDArray[np.bool_]:
        """For ids of any shape, whether each step is held and not disabled."""
        return self._native.is_enabled(ids)

    def update(self, ids: Any, values: Batch | Mapping[str, Any]) -> npt.NDArray[np.bool_]:
        """Rewrite mutable fields, and return a bool array that says which ids were still held.

        A reader gets a step's old values or its new ones, never a mixture.

        Args:
            ids: Step ids, such as `batch.id`. It skips -1 and steps that are gone, so a value never
                lands on a newer step. Among duplicates the last wins.
            values: A dict of mutable fields, each with a value for every id.
        """
        return self._native.update(ids, values)

    def update_priorities(self, ids: Any, values: Any) -> int:
        """Set the priorities of steps, and return how many were set.

        It stores `abs(value) + 1e-6`, and every sampler sees that by its next draw. It skips -1 and
        steps that are gone, and among duplicates the last wins. If any other value is not finite,
        it raises `SchemaError` and sets none. For sequences and episodes, use
        `Sampler.update_priorities`.
        """
        return self._native.update_priorities(ids, values)

    def clear(self, lanes: Iterable[int] | None = None) -> None:
        """Drop every step held, or only those in `lanes`.

        Open episodes go on, and ids and `steps_written` keep growing. Once no step is left, the
        priority of new steps is 1 again.
        """
        self._native.clear(None if lanes is None else [*lanes])

    def flush(self) -> None:
        """Wait until all steps written so far would survive a reboot, if this is on a disk."""
        self._native.flush()

    def save(
        self,
        path: Name,
        metadata: Metadata | None = None,
        *,
        compression: str | None = None,
        max_stall: float | None = 10,
    ) -> None:
        """Write a snapshot: an HDF5 file that `load` turns back into an equal buffer.

        Collectors go on meanwhile. One waits only if it would overwrite a row that is not saved
        yet.

        Args:
            path: The file, which is replaced atomically. A failure leaves it as it was.
            metadata: A dict that JSON can hold, or a function that returns one. It becomes
                `Buffer.metadata` in a buffer that is made from the snapshot.
            compression: `"gzip"`, or `"gzip:1"` to `"gzip:9"`. By default there is none. The rows
                are first copied to a nameless file in the same folder, so that collectors never
                wait for gzip, and the folder needs that much room meanwhile.
            max_stall: The most seconds for which the save may hold up a collector. With None there
                is no limit.

        Raises:
            Timeout: It held up a collector for `max_stall` seconds.
            SchemaError: The metadata has a NaN, an infinity, a NumPy array or a key that is no
                string, or takes more than 32 MiB as JSON, or its function raised.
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
        """Append the steps of a file or a data set to the lanes that have no writer.

        The arguments are those of `stepring.load`. Values are converted to the buffer's types as a
        writer would convert them. The source is read twice, first to check it, and a load that
        fails or is interrupted changes nothing.

        Raises:
            NoSpace: The steps do not fit in the free rows. It never overwrites a step. Only an
                empty buffer takes more steps than its capacity, and keeps the newest.
            FormatError: The file is damaged, or cannot be understood.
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
        """Write every enabled step in another library's format.

        Args:
            path: The file or folder, which is replaced atomically.
            format: `"tianshou"`, `"tianshou-frames"`, `"d4rl"`, `"npz"` or `"ding"` for a file, and
                `"minari"` or `"lerobot"` for a folder.
            without: What to leave out: extras, fields of varying length, or `"next_obs"` for the
                final observation of each episode. By default nothing is left out, except that
                `"lerobot"` drops the final observations with a warning.
            fps: For `"lerobot"`, the frame rate. By default it is that of the LeRobot data set that
                was loaded, or else 30.
            video: For `"lerobot"`, whether every camera becomes a video. By default only those
                stored as JPEG do, and the others become PNG files.

        Raises:
            SchemaError: The format has no place for something that `without` does not name.
            Timeout: It held up a collector for 10 s.
        """
        keys = [without] if isinstance(without, str) else list(map(str, without))
        _core.export(self._native, os.path.expanduser(path), format, keys, fps, bool(video))

    def close(self) -> None:
        """Let go of this handle, and flush the buffer if it is on a disk.

        Nothing is removed, and the handle's writers, samplers and leases go on. The exception is
        the creator of an owned buffer, whose `close` ends the buffer for everyone.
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
