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
from typing import Any

import ray

from .. import _buffer, _core
from .._errors import AlreadyExists, FormatError, NotFound
from . import _calls, _ids
from ._directory import Member, SavedShard
from ._shard import Spec

_VERSION = 1
_MANIFEST = "cluster.json"
_LOCK = ".lock"
_GENERATION = re.compile(r"shards-[0-9a-f]{16}")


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


def save(spec: Spec, members: Sequence[Member], folder: Path, options: dict[str, Any]) -> None:
    """Replacing the list is what replaces the earlier snapshot."""

    def write(manifest: Path) -> None:
        generation = folder / f"shards-{secrets.token_hex(8)}"
        _core.make_folder(generation)
        for replaced in filter(Path.exists, _generations(earlier)):
            shutil.copymode(replaced, generation)
        shards = _save_shards(members, generation, options)
        owner = {"lineage": spec.lineage, "saved_by": spec.token}
        manifest.write_text(json.dumps({"version": _VERSION, **owner, "shards": shards}, indent=2))

    _core.make_folder(folder)
    with open(folder / _LOCK, "w") as lock:
        # Another save's files would look like leftovers.
        fcntl.flock(lock, fcntl.LOCK_EX)
        earlier = _listed(folder)
        if earlier and earlier.lineage != spec.lineage:
            raise AlreadyExists(
                f"{str(folder)!r} has the snapshot of another run: create buffer {spec.name!r} "
                "with that folder as `restore`, save to another folder, or remove this one"
            )
        _sweep(folder, keep=_generations(earlier))
        try:
            _core.replace_file(folder / _MANIFEST, write)
        finally:
            _sweep(folder, keep=_generations(_listed(folder)))


def _generations(snapshot: Snapshot | None) -> set[Path]:
    return {Path(shard.file).parent for shard in snapshot.shards} if snapshot else set()


def _sweep(folder: Path, keep: set[Path]) -> None:
    for entry in folder.iterdir():
        if _GENERATION.fullmatch(entry.name) and entry not in keep:
            shutil.rmtree(entry, ignore_errors=True)


def _save_shards(
    members: Sequence[Member], generation: Path, options: dict[str, Any]
) -> list[dict[str, Any]]:
    # Tasks do the writing, so that the actors go on serving learners.
    task = ray.remote(max_retries=0)(_save_shard)
    files = [generation / f"shard-{member.number}.h5" for member in members]
    calls = [
        task.options(**_calls.on_node(member.node)).remote(member.path, file, options)
        for member, file in zip(members, files, strict=True)
    ]
    try:
        ray.wait(calls, num_returns=len(calls))
    except BaseException:
        for call in calls:
            ray.cancel(call)
        raise
    shards = []
    for member, file, call in zip(members, files, calls, strict=True):
        try:
            sizes = _calls.result(call)
        except Exception as error:
            raise _calls.explained(error, f"nothing was saved, because of {member}") from None
        name = f"{generation.name}/{file.name}"
        shards.append({"number": member.number, "file": name, **sizes})
    return shards


def _save_shard(segment: str, file: Path, options: dict[str, Any]) -> dict[str, int]:
    if not file.parent.is_dir():
        raise NotFound(f"it cannot see {str(file.parent)!r}: save to a folder that all nodes share")
    with _buffer.attach(segment) as buffer:
        steps = len(buffer)
        buffer.save(file, **options)
        return {
            "steps": min(steps, len(buffer)),
            "capacity": buffer.capacity,
            "lanes": buffer.lanes,
        }


def find(path: Path) -> Snapshot | None:
    """What there is to restore, if anything was saved yet. One machine's file is one shard."""
    if path.is_file():
        found = path.stat()
        identity = f"{path.resolve()} {found.st_size} {found.st_mtime_ns}"
        return Snapshot([SavedShard(1, str(path))], identity)
    if path.is_dir() and not (path / _MANIFEST).exists():
        for entry in path.iterdir():
            is_incidental = entry.name.startswith(".") or entry.name == "lost+found"
            if not is_incidental and not _GENERATION.fullmatch(entry.name):
                raise FormatError(
                    f"{str(path)!r} has {entry.name!r} but no {_MANIFEST}: give a folder that "
                    "a cluster's `save` wrote, an empty one, or a single snapshot's file"
                )
    return _listed(path)


def _listed(folder: Path) -> Snapshot | None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["version"] != _VERSION:
            raise ValueError(f"its version is {manifest['version']!r}, not {_VERSION}")
        shards = [_parsed(folder, **entry) for entry in manifest["shards"]]
        if len({shard.number for shard in shards}) < len(shards):
            raise ValueError("it lists a shard twice")
        identity = Path(shards[0].file).parent.name
        # The snapshots of release 0.1 name no lineage, so each begins one.
        lineage = str(manifest.get("lineage", identity))
        return Snapshot(shards, identity, lineage, manifest.get("saved_by"))
    except FileNotFoundError:
        return None
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(
            f"{str(folder / _MANIFEST)!r} is damaged, or from a newer stepring ({error!r:.200}): "
            "use another folder"
        ) from None


def _parsed(folder: Path, number: int, file: str, **sizes: int) -> SavedShard:
    if set(map(type, (number, *sizes.values()))) != {int} or not 1 <= number <= _ids.LAST_SHARD:
        raise ValueError("a shard's number or size is not valid")
    if not re.fullmatch(rf"{_GENERATION.pattern}/shard-{number}\.h5", file):
        raise ValueError(f"{file!r} is not a file of this snapshot")
    return SavedShard(number, str(folder / file), **sizes)
