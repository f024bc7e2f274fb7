"""A cluster's snapshot: a folder with an ordinary snapshot of each shard, and a list of them."""

from __future__ import annotations

import fcntl
import json
import os
import re
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray

from .. import _buffer
from .._errors import FormatError, NotFound
from . import _calls, _ids
from ._directory import Member, SavedShard

_VERSION = 1
_MANIFEST = "cluster.json"
_LOCK = ".lock"
_GENERATION = re.compile(r"shards-[0-9a-f]{16}")


def save(members: Sequence[Member], folder: Path, options: dict[str, Any]) -> None:
    """Renaming the list into place is what replaces the earlier snapshot."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / _LOCK, "w") as lock:
        # Another save's files would look like leftovers.
        fcntl.flock(lock, fcntl.LOCK_EX)
        current = {Path(shard.file).parent for shard in _listed(folder)}
        _sweep(folder, keep=current)
        generation = folder / f"shards-{secrets.token_hex(8)}"
        generation.mkdir()
        try:
            shards = _save_shards(members, generation, options)
            with open(generation / _MANIFEST, "w") as manifest:
                json.dump({"version": _VERSION, "shards": shards}, manifest, indent=2)
                manifest.flush()
                os.fsync(manifest.fileno())
        except BaseException:
            _sweep(folder, keep=current)
            raise
        os.replace(generation / _MANIFEST, folder / _MANIFEST)
        entries = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(entries)
        finally:
            os.close(entries)
        _sweep(folder, keep={generation})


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
    ray.wait(calls, num_returns=len(calls))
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


def find(path: Path) -> list[SavedShard]:
    """The files to restore: none where nothing was saved yet. One machine's file is one shard."""
    if path.is_file():
        return [SavedShard(1, str(path))]
    if path.is_dir() and not (path / _MANIFEST).exists():
        for entry in path.iterdir():
            if entry.name != _LOCK and not _GENERATION.fullmatch(entry.name):
                raise FormatError(
                    f"{str(path)!r} has {entry.name!r} but no {_MANIFEST}: give a folder that "
                    "a cluster's `save` wrote, an empty one, or a single snapshot's file"
                )
    return _listed(path)


def _listed(folder: Path) -> list[SavedShard]:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["version"] != _VERSION:
            raise ValueError(f"its version is {manifest['version']!r}, not {_VERSION}")
        shards = [_parsed(folder, **entry) for entry in manifest["shards"]]
        if len({shard.number for shard in shards}) < len(shards):
            raise ValueError("it lists a shard twice")
        return shards
    except FileNotFoundError:
        return []
    except (KeyError, RecursionError, TypeError, ValueError) as error:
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
