"""Buffer, and making, finding and removing one."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from ray.exceptions import RayError

from .. import Batch, Schema, _buffer, _core, _opening
from .._arrays import to_numpy
from .._batch import _leaves
from .._buffer import _ALIKE, _STEPS, _keys
from .._errors import AlreadyExists, Error, Gone, NoSpace, NotFound, SchemaError, Timeout
from .._metadata import Metadata, as_json
from .._options import Episodes, Epochs, Fifo, Order, Sequences, Transitions, Unit
from . import _calls, _directory, _ids, _snapshot
from ._client import Client, connect
from ._directory import SavedShard
from ._episodes import EpisodeMethods, refuse
from ._ordered import OrderedSampler
from ._rows import Rows, decoded
from ._sampler import Sampler
from ._shard import BufferSpec

# A segment's file name is this name, the buffer's token and the shard's number, in 255 bytes.
_NAME_BYTES = 200


class Buffer(EpisodeMethods):
    """A replay buffer with a shard on each node. Get one from `create` or `attach`.

    Pass it to Ray's tasks and actors as an argument. It lasts until `remove`, the end of a `with`
    block on the handle that made it, or the end of the cluster.
    """

    def __init__(self, spec: BufferSpec, client: Client | None, is_owner: bool = False) -> None:
        self._spec, self._known_client, self._is_owner = spec, client, is_owner
        self._local: _buffer.Buffer | None = None
        self._sampler: Sampler | None = None

    @property
    def _client(self) -> Client:
        if self._known_client is None:
            client = attach(self.name)._client
            if client.spec.token != self._spec.token:
                raise NotFound(f"buffer {self.name!r} was removed and made anew: attach again")
            self._known_client = client
        return self._known_client

    @property
    def name(self) -> str:
        """Its name in the cluster."""
        return self._spec.name

    @property
    def schema(self) -> Schema:
        """What its rows hold."""
        return self._spec.schema

    @property
    def capacity(self) -> int:
        """Rows on each node."""
        return self._spec.capacity

    @property
    def lanes(self) -> int:
        """Lanes on each node."""
        return self._spec.lanes

    @property
    def metadata(self) -> dict[str, Any]:
        """That of the folder that it was restored from, or else an empty dict."""
        metadata: dict[str, Any] = json.loads(self._spec.metadata)
        return metadata

    @property
    def queue(self) -> Transitions | Sequences | Episodes | None:
        """The unit of its items if it is a queue, and otherwise None."""
        return self._spec.queue

    @property
    def nbytes(self) -> int:
        """The memory that the shards take now, on all nodes together."""
        return sum(self._client.call_all("nbytes").values())

    @property
    def steps_written(self) -> int:
        """All steps ever written to the shards that are left."""
        return sum(written for _, written in self._client.call_all("counts").values())

    def __len__(self) -> int:
        return sum(held for held, _ in self._client.call_all("counts").values())

    def wait_for(self, steps: int, timeout: float | None = None) -> None:
        """Wait until `steps_written` is at least `steps`. Restored steps count."""
        wait = _calls.Wait(timeout)
        while (written := self.steps_written) < steps:
            wait.pause(Timeout(f"buffer {self.name!r} has had {written} of {steps} steps"))

    def stats(self) -> dict[str, Any]:
        """Return the totals, and in `shards` each one's stats with its `number`, `node` and `path`.

        `mean_return` and `mean_length` are means over the shards.
        """
        answers = self._client.call_all("stats")
        shards = [
            {"number": number, "node": shard.node, "path": shard.path, **answers[number]}
            for number, shard in self._client.shard_map().shards.items()
            if number in answers
        ]
        counts = ("capacity", "nbytes", "steps", "steps_written", "episodes")
        totals = {key: sum(shard[key] for shard in shards) for key in counts}
        for key in ("mean_return", "mean_length"):
            means = [shard[key] for shard in shards if shard[key] is not None]
            totals[key] = sum(means) / len(means) if means else None
        totals["queue"] = self.queue and {
            key: sum(shard["queue"][key] for shard in shards) for key in ("depth", "passed_over")
        }
        return {**totals, "shards": shards}

    def local(self, *, timeout: float | None = 300) -> _buffer.Buffer:
        """This node's shard, as an ordinary buffer. On a new node, have it made, and wait."""
        wait = _calls.Wait(timeout)
        while self._local is None:
            client = self._client
            shard_map = client.shard_map(fresh=True)
            for shard in shard_map.shards.values():
                if shard.node == client.node:
                    self._local = _opening.attach(shard.path)
                    return self._local
            if client.node not in _directory.eligible_nodes(self._spec.resource):
                need = f" with the resource {self._spec.resource!r}" if self._spec.resource else ""
                raise NotFound(
                    f"buffer {self.name!r} has no shard here: run this on a node{need}, "
                    "in a task or an actor"
                )
            client.directory.request_shard.remote(client.node)
            if client.node in shard_map.refusals:
                raise shard_map.refusals[client.node]
            wait.pause(NotFound(f"buffer {self.name!r} has no shard on this node yet"))
        return self._local

    def writer(self, lane: int | None = None, *, timeout: float | None = None) -> _core.Writer:
        """Claim a lane of this node's shard. The ids that it returns are for `local()`."""
        return self.local().writer(lane, timeout=timeout)

    def vector_writer(
        self, envs: Any, *, autoreset: Any = None, timeout: float | None = None
    ) -> _core.VectorWriter:
        """Claim a lane of this node's shard for each env of a vector env, or a count of them."""
        return self.local().vector_writer(envs, autoreset=autoreset, timeout=timeout)

    def sampler(
        self,
        unit: Unit = _STEPS,
        order: Order = _ALIKE,
        *,
        seed: int | None = None,
        fields: Iterable[str] | None = None,
        lanes: Iterable[int] | None = None,
        where: str | None = None,
        newest: int | None = None,
        skip_newest: int = 0,
        max_staleness: int | None = None,
        version_key: str = "policy_version",
        max_total: Mapping[str, int] | None = None,
        **of_one_shard: Any,
    ) -> Sampler:
        """Make a sampler of all shards.

        The options are as on one machine, and apply to every shard. `episodes`, `hindsight`,
        `max_uses` and `rate_limit` are refused: only a sampler of `local()` has them.
        """
        for name, value in of_one_shard.items():
            if name not in ("episodes", "hindsight", "max_uses", "rate_limit"):
                raise TypeError(f"sampler() got an unexpected keyword argument {name!r}")
            if value is not None:
                refuse(f"sampler({name}=...)")
        options = {
            "fields": fields if fields is None or isinstance(fields, str) else list(fields),
            "lanes": list(lanes) if isinstance(lanes, Iterable) else lanes,
            "where": where,
            "newest": newest,
            "skip_newest": skip_newest,
            "max_staleness": max_staleness,
            "version_key": version_key,
            "max_total": dict(max_total) if isinstance(max_total, Mapping) else max_total,
        }
        if isinstance(order, Fifo | Epochs):
            return OrderedSampler(self._client, unit, order, seed, options)
        return Sampler(self._client, unit, order, seed, options)

    def sample(
        self, n: int, *, out: Batch | Mapping[str, Any] | None = None, timeout: float | None = 0
    ) -> Batch:
        """Draw `n` transitions uniformly, as a default sampler does."""
        if self._sampler is None:
            self._sampler = self.sampler()
        return self._sampler.sample(n, out=out, timeout=timeout)

    def read(self) -> Batch:
        """Copy every step held, shard after shard. Timeout if a shard does not answer."""
        answers = self._call_every_shard("read")
        return decoded(_joined(answers), self.schema, answers)

    def _call_every_shard(self, method: str) -> dict[int, Any]:
        shards = self._client.shard_map(fresh=True).shards
        return self._client.call_without_fail(method, dict.fromkeys(shards, ()))

    def get(self, ids: Any, *, fields: Iterable[str] | None = None) -> Batch:
        """The steps with these ids, of any shape, and zeros for -1. KeyError if one is gone."""
        ids = _ids.checked(ids)
        parts, padding = _ids.by_shard(ids.ravel()), np.flatnonzero(ids < 0)
        # Any shard gives zeros for -1, so one of them gets the padding after its own ids.
        for number in list(parts or self._client.shards())[:1]:
            places, local = parts.get(number, (padding[:0], padding[:0]))
            parts[number] = np.r_[places, padding], np.r_[local, np.full_like(padding, -1)]
        keys = _keys(fields)
        answers = self._client.call("get", {number: (it[1], keys) for number, it in parts.items()})
        if (lost := sorted(parts.keys() - answers.keys())) or not answers:
            raise Gone(f"these ids are of shards that are gone, or do not answer: {lost}")
        order = np.argsort(np.concatenate([parts[number][0] for number in answers]))
        rows = decoded(_joined(answers)[order], self.schema, answers)
        return rows._map(lambda column: column.reshape(ids.shape + column.shape[1:]))

    def update(self, ids: Any, values: Batch | Mapping[str, Any]) -> npt.NDArray[np.bool_]:
        """Rewrite mutable fields in the shards that hold the steps. Returns which ids were held."""
        ids, columns = _ids.checked(ids), {}
        for key, column in _leaves(Batch(values)).items():
            if tuple(column.shape[: ids.ndim]) != ids.shape:
                raise SchemaError(
                    f"{key!r} has shape {list(column.shape)}: give a value for each of the "
                    f"{list(ids.shape)} ids"
                )
            columns[key] = to_numpy(column).reshape(ids.size, *column.shape[ids.ndim :])
        flat, parts = Batch(columns), _ids.by_shard(ids.ravel())
        arguments = {shard: (local, flat[places]) for shard, (places, local) in parts.items()}
        held = np.zeros(ids.size, bool)
        for shard, answer in self._client.call_without_fail("update", arguments).items():
            held[parts[shard][0]] = answer
        return held.reshape(ids.shape)

    def update_priorities(self, ids: Any, values: Any) -> int:
        """Store `abs(value) + 1e-6` for each id that is held, and return how many those were."""
        update = _core.checked_priorities(_ids.checked(ids), values, None)
        return self._client.update_priorities(update.id, update.priority)

    def clear(self) -> None:
        """Drop every step held, on all nodes; or none, with Timeout, if a shard does not answer."""
        self._call_every_shard("clear")

    def save(
        self,
        path: str | os.PathLike[str],
        metadata: Metadata | None = None,
        *,
        compression: str | None = None,
        max_stall: float | None = 10,
    ) -> None:
        """Snapshot every shard, while collectors and learners run, into the folder `path`.

        All nodes must share that folder. An earlier snapshot of this run is replaced atomically,
        and another run's is refused. The options are those of one machine's `save`.
        """
        text = "{}" if metadata is None else _core.check_metadata(as_json(metadata))
        shards = list(self._client.shard_map(fresh=True).shards.values())
        if not shards:
            raise Error(f"buffer {self.name!r} has no shard left, so nothing was saved")
        options = {"compression": compression, "max_stall": max_stall}
        _snapshot.save(self._spec, shards, Path(path).expanduser().absolute(), options, text)

    def remove(self) -> None:
        """End the actors, and remove the segments on all nodes."""
        # This raises if the name has passed to another buffer.
        self._client.shard_map(fresh=True)
        self._local = self._sampler = self._known_client = None
        remove(self.name)

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_owner:
            with contextlib.suppress(NotFound):
                self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self._spec, None)

    def __repr__(self) -> str:
        size = f"{self.capacity:,} rows in {self.lanes} lanes on each node"
        return f"<stepring.ray.Buffer {self.name!r}: {size}>"


def create(
    name: str,
    schema: Schema,
    capacity: int,
    lanes: int = 1,
    *,
    exist_ok: bool = False,
    restore: str | os.PathLike[str] | None = None,
    resource: str | None = None,
    patience: float = 10,
    max_bytes: int | None = None,
    queue: bool | Transitions | Sequences | Episodes | None = None,
) -> Buffer:
    """Make a buffer that has a shard on every node of the Ray cluster, and return its handle.

    A node that joins later gets its shard with its first writer. Call `ray.init` first, since
    stepring never starts a cluster.

    Args:
        name: The name under which any job in the cluster can attach.
        schema: The `stepring.Schema` of a row.
        capacity: The number of rows on each node.
        lanes: The number of lanes on each node.
        exist_ok: Whether to attach to a buffer of this name, schema and size. By default a name
            that is taken is an error.
        restore: A folder that `save` wrote on any number of nodes, or one machine's snapshot file,
            to fill a new buffer from. A missing or empty folder is no error.
        resource: Only nodes that have this Ray resource get a shard. By default all do.
        patience: The seconds after which a shard that does not answer is left out until it does.
        max_bytes: A bound on the memory of each shard, as on one machine.
        queue: As on one machine. Each item goes to one of all the Fifo samplers in the cluster.

    Raises:
        NotFound: This process is not connected to Ray, or no node has the resource.
        AlreadyExists: The name is taken. With `exist_ok`, the buffer under it differs.
        NoSpace: A node has no room for its shard, and nothing is left behind. On a node that joins
            later, `writer` raises this.
    """
    _check_name(name)
    if not isinstance(schema, Schema):
        raise SchemaError(f"the schema must be a stepring.Schema, not {type(schema).__name__}")
    if not all(hasattr(count, "__index__") and count > 0 for count in (capacity, lanes)):
        raise SchemaError(f"capacity and lanes must be positive integers: {capacity!r}, {lanes!r}")
    if max_bytes is not None and not (hasattr(max_bytes, "__index__") and max_bytes > 0):
        raise SchemaError(f"max_bytes is {max_bytes!r}: give a positive integer, or None")
    if isinstance(queue, bool | np.bool_):
        queue = Transitions() if queue else None
    if not (queue is None or isinstance(queue, Transitions | Sequences | Episodes)):
        raise SchemaError(f"queue is {queue!r:.60}: give True, Sequences(...) or Episodes(...)")
    if not 0 < patience < math.inf:
        raise SchemaError(f"patience is {patience!r}: give a positive number of seconds")
    if not (nodes := _directory.eligible_nodes(resource)):
        raise NotFound(f"no node has the resource {resource!r}: see `ray status`")
    rounded = -(-int(capacity) // int(lanes)) * int(lanes)
    snapshot = None if restore is None else _snapshot.find(Path(restore).expanduser().absolute())
    token = secrets.token_hex(4)
    lineage = (snapshot and snapshot.lineage) or secrets.token_hex(8)
    origin = snapshot.identity if snapshot else None
    spec = BufferSpec(
        name,
        schema,
        rounded,
        int(lanes),
        resource,
        patience,
        token,
        lineage,
        origin,
        max_bytes,
        queue,
    )
    saved = snapshot.shards if snapshot else []
    spec = dataclasses.replace(spec, metadata=snapshot.metadata) if snapshot else spec
    if _calls.find_actor(name) is None:
        if queue and len(saved) > len(nodes):
            raise SchemaError(
                f"the snapshot has {len(saved)} shards and there are {len(nodes)} nodes, but a "
                "queue keeps its position only with a node for each shard: add nodes"
            )
        _check_room(_directory.assign_to_nodes(saved, len(nodes)), rounded)

    directory = _directory.start(spec, saved)
    try:
        client = connect(name, directory)
    except BaseException:
        # After Ctrl-C too, so that the name is free for the next try.
        with contextlib.suppress(NotFound, RayError):
            shard_map = _calls.result(directory.shard_map.remote(None), patience)
            if shard_map.failure or shard_map.spec.token == token:
                remove(name)
        raise
    if not (is_new := client.spec.token == token):
        _check_existing(client.spec, spec, exist_ok, snapshot)
    return Buffer(client.spec, client, is_owner=is_new)


def attach(name: str, *, timeout: float | None = 0) -> Buffer:
    """Find a buffer, from any job in the cluster. Waits up to `timeout` seconds for its name."""
    _check_name(name)
    wait = _calls.Wait(timeout)
    while (directory := _calls.find_actor(name)) is None:
        wait.pause(_directory.unknown(name))
    client = connect(name, directory)
    return Buffer(client.spec, client)


def remove(name: str) -> None:
    """End a buffer's actors, and remove its segments on all nodes."""
    _check_name(name)
    _directory.remove(name)


def _joined(answers: Mapping[int, Rows]) -> Batch:
    return Batch.cat(rows.columns for rows in answers.values())


def _check_name(name: Any) -> None:
    is_text = isinstance(name, str) and name.isprintable() and "/" not in name
    if not (is_text and 0 < len(name.encode()) <= _NAME_BYTES):
        raise SchemaError(
            f"{name!r:.60} cannot name a cluster's buffer: use 1 to {_NAME_BYTES} bytes of "
            "printable text, with no '/'"
        )
    _calls.require_cluster()


def _check_existing(found: BufferSpec, wanted: BufferSpec, exist_ok: bool, snapshot: Any) -> None:
    taken = f"buffer {wanted.name!r} exists already in this cluster"
    if not exist_ok:
        raise AlreadyExists(f"{taken}; attach to it, set exist_ok, or remove it first")
    for key in ("schema", "capacity", "lanes", "resource", "max_bytes", "queue"):
        if (has := getattr(found, key)) != (given := getattr(wanted, key)):
            raise AlreadyExists(
                f"{taken}, and differs in its {key}: it has {has!r}, not {given!r}; "
                "remove it, or use another name"
            )
    if snapshot and snapshot.identity != found.origin and snapshot.saved_by != found.token:
        raise AlreadyExists(
            f"{taken}, but neither saved the snapshot in `restore` nor came from it; "
            "remove the buffer to resume from the snapshot, or leave `restore` out"
        )


def _check_room(loads: list[list[SavedShard]], capacity: int) -> None:
    """Refuse before anything is loaded. A node also refuses later, if the steps need more rows."""
    if (most := max(sum(shard.steps for shard in load) for load in loads)) > capacity:
        raise NoSpace(
            f"the snapshot's shards go whole to {len(loads)} nodes, one of which would get {most} "
            f"steps and has {capacity} rows: give a larger capacity, or add nodes"
        )
