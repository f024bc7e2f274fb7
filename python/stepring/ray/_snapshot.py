"""A cluster's snapshot: a folder with an ordinary snapshot of each shard, and a list of them."""

from __future__ import annotations

import fcntl
import json
import re
import secrets
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import ray

from .. import AlreadyExists, FormatError, NotFound, _core, attach
from . import _calls, _ids
from ._directory import SavedShard, ShardInfo
from ._shard import BufferSpec

_VERSION = 1
_MANIFEST = "cluster.json"
_LOCK = ".lock"
_SUBFOLDER = re.compile(r"shards-[0-9a-f]{16}")


class _StoredShard(TypedDict):
    """An entry of cluster.json. `file` is relative to the folder."""

    number: int
    file: str
    steps: int
    capacity: int
    lanes: int


class _StoredManifest(TypedDict, total=False):
    """cluster.json. Release 0.1 wrote only `version` and `shards`."""

    version: int
    lineage: str
    saved_by: str
    metadata: dict[str, Any]
    shards: list[_StoredShard]


@dataclass(frozen=True)
class Snapshot:
    """What a folder or a file holds, and whose it is."""

    shards: list[SavedShard]
    identity: str
    """Tells it from every other snapshot, an earlier one at its path too."""
    lineage: str | None = None
    """That of the buffer that saved it. One machine's file has none."""
    saved_by: str | None = None
    """The token of that buffer."""
    metadata: str = "{}"


def save(
    spec: BufferSpec,
    shards: Sequence[ShardInfo],
    folder: Path,
    options: dict[str, Any],
    metadata: str,
) -> None:
    """Write the shards to a new subfolder. The earlier snapshot stands until the list changes."""

    def write(manifest: Path) -> None:
        subfolder = folder / f"shards-{secrets.token_hex(8)}"
        _core.make_folder(subfolder)
        for replaced in filter(Path.exists, _subfolders(earlier)):
            shutil.copymode(replaced, subfolder)
        entries = _save_shards(shards, subfolder, options)
        stored = _StoredManifest(version=_VERSION, lineage=spec.lineage, saved_by=spec.token)
        stored["metadata"] = json.loads(metadata)
        manifest.write_text(json.dumps(stored | {"shards": entries}, indent=2))

    _core.make_folder(folder)
    with open(folder / _LOCK, "w") as lock:
        # Saves take turns, since each removes the subfolders that the list does not name.
        fcntl.flock(lock, fcntl.LOCK_EX)
        earlier = _read_manifest(folder)
        if earlier and earlier.lineage != spec.lineage:
            raise AlreadyExists(
                f"{str(folder)!r} has the snapshot of another run: create buffer {spec.name!r} "
                "with that folder as `restore`, save to another folder, or remove this one"
            )
        _remove_unlisted(folder, keep=_subfolders(earlier))
        try:
            _core.replace_file(folder / _MANIFEST, write)
        finally:
            _remove_unlisted(folder, keep=_subfolders(_read_manifest(folder)))


def _subfolders(snapshot: Snapshot | None) -> set[Path]:
    return {Path(shard.file).parent for shard in snapshot.shards} if snapshot else set()


def _remove_unlisted(folder: Path, keep: set[Path]) -> None:
    for entry in folder.iterdir():
        if _SUBFOLDER.fullmatch(entry.name) and entry not in keep:
            shutil.rmtree(entry, ignore_errors=True)


def _save_shards(shards: Sequence[ShardInfo], folder: Path, options: Any) -> list[_StoredShard]:
    # Tasks do the writing, so that the actors go on serving learners.
    task = ray.remote(max_retries=0)(_save_shard)
    calls = [
        task.options(**_calls.on_node(it.node)).remote(it.number, it.path, folder, options)
        for it in shards
    ]
    try:
        ray.wait(calls, num_returns=len(calls))
    except BaseException:
        for call in calls:
            ray.cancel(call)
        raise
    stored = []
    for shard, call in zip(shards, calls, strict=True):
        try:
            stored.append(_calls.result(call))
        except Exception as error:
            raise _calls.explained(error, f"nothing was saved, because of {shard}") from None
    return stored


def _save_shard(number: int, segment: str, folder: Path, options: Any) -> _StoredShard:
    if not folder.is_dir():
        raise NotFound(f"it cannot see {str(folder)!r}: save to a folder that all nodes share")
    with attach(segment) as buffer:
        file, steps = f"{folder.name}/shard-{number}.h5", len(buffer)
        buffer.save(folder.parent / file, **options)
        steps, rows = min(steps, len(buffer)), buffer.capacity
        return _StoredShard(
            number=number, file=file, steps=steps, capacity=rows, lanes=buffer.lanes
        )


def find(path: Path) -> Snapshot | None:
    """What there is to restore, if anything was saved yet. One machine's file is one shard."""
    if path.is_file():
        found = path.stat()
        identity = f"{path.resolve()} {found.st_size} {found.st_mtime_ns}"
        return Snapshot([SavedShard(1, str(path), 0)], identity)
    if path.is_dir() and not (path / _MANIFEST).exists():
        for entry in path.iterdir():
            is_incidental = entry.name.startswith(".") or entry.name == "lost+found"
            if not is_incidental and not _SUBFOLDER.fullmatch(entry.name):
                raise FormatError(
                    f"{str(path)!r} has {entry.name!r} but no {_MANIFEST}: give a folder that "
                    "a cluster's `save` wrote, an empty one, or a single snapshot's file"
                )
    return _read_manifest(path)


def _read_manifest(folder: Path) -> Snapshot | None:
    try:
        manifest: _StoredManifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["version"] != _VERSION:
            raise ValueError(f"its version is {manifest['version']!r}, not {_VERSION}")
        shards = [_parsed(folder, entry) for entry in manifest["shards"]]
        if len({shard.number for shard in shards}) < len(shards):
            raise ValueError("it lists a shard twice")
        identity = Path(shards[0].file).parent.name
        # The snapshots of release 0.1 name no lineage, so each begins one.
        lineage = str(manifest.get("lineage", identity))
        metadata = json.dumps(dict(manifest.get("metadata", {})))
        return Snapshot(shards, identity, lineage, manifest.get("saved_by"), metadata)
    except FileNotFoundError:
        return None
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(
            f"{str(folder / _MANIFEST)!r} is damaged, or from a newer stepring ({error!r:.200}): "
            "use another folder"
        ) from None


def _parsed(folder: Path, stored: _StoredShard) -> SavedShard:
    number, file, steps = stored["number"], stored["file"], stored["steps"]
    if {type(number), type(steps)} != {int} or not 1 <= number <= _ids.LAST_SHARD:
        raise ValueError("a shard's number or size is not valid")
    if not re.fullmatch(rf"{_SUBFOLDER.pattern}/shard-{number}\.h5", file):
        raise ValueError(f"{file!r} is not a file of this snapshot")
    return SavedShard(number, str(folder / file), steps)
