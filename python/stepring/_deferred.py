"""A buffer for frameworks that reveal their fields only with the first row."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from . import (
    Buffer,
    Error,
    Field,
    NoFreeLane,
    NotEnoughData,
    NotFound,
    Schema,
    SchemaError,
    attach,
    create,
    load,
)

Location: TypeAlias = "str | os.PathLike[str]"


def refuse(options: Mapping[str, Any], remedies: Mapping[str, str]) -> None:
    """Raise for any of `options`, with its remedy if there is one."""
    for option in options:
        remedy = remedies.get(option, "leave it out")
        raise SchemaError(f"stepring does not support the option {option!r}: {remedy}")


class Deferred:
    """Joins the buffer `name` if it exists, and otherwise creates it once the schema is known.

    Pickled or forked, it refers to the same rows, with writers and a sampler of its own.
    """

    def __init__(
        self, name: Location | None, size: int | None, lanes: int | None, sampling: dict[str, Any]
    ) -> None:
        if name is None and size is None:
            raise SchemaError("give a size for a new buffer, or the name of an existing one")
        for what, count in {"size": size, "lanes": lanes}.items():
            if count is not None and operator.index(count) < 1:
                raise SchemaError(f"{what} must be 1 or more, not {count}")
        self._name, self._size, self._lanes, self._sampling = name, size, lanes, sampling
        self._home = os.getpid()
        self._buffer: Buffer | None = None
        self._handles_by_pid: dict[int, dict[Any, Any]] = {}
        if name is not None and size is None:
            self._buffer = attach(name)
        self.find()

    def check(self, order: Any) -> None:
        """Have the core judge the sampling options now, rather than at the first sample."""
        with create(None, Schema.table({"x": Field((), "bool")}), 1) as probe:
            probe.sampler(order=order, **self._sampling)

    def find(self) -> Buffer | None:
        """The buffer, if this or another process has created it."""
        if self._buffer is None and self._name is not None:
            with contextlib.suppress(NotFound):
                existing = attach(self._name)
                self._create(existing.schema, existing.lanes)
        return self._buffer

    def get(self) -> Buffer:
        if (buffer := self.find()) is None:
            raise NotEnoughData("the buffer is created with its first row: write one first")
        return buffer

    def open(self, schema: Schema, lanes: int = 1) -> Buffer:
        """The buffer, created with `schema` if need be. The user's number of lanes comes first."""
        found = self.find()
        return self._create(schema, lanes) if found is None else found

    def _create(self, schema: Schema, lanes: int) -> Buffer:
        if self._name is None and os.getpid() != self._home:
            raise Error(
                "this buffer was still empty when it left its process, which would never see "
                "these rows: give it a name"
            )
        assert self._size is not None
        self._buffer = create(self._name, schema, self._size, self._lanes or lanes, exist_ok=True)
        return self._buffer

    def _handles(self) -> dict[Any, Any]:
        return self._handles_by_pid.setdefault(os.getpid(), {})

    def writer(self, env: int = 0) -> Any:
        """This process's writer for `env`. Envs beyond the number of lanes share them."""
        buffer, writers = self.get(), self._handles().setdefault("writers", {})
        env %= buffer.lanes
        if env not in writers:
            try:
                writers[env] = buffer.writer(timeout=0)
            except NoFreeLane as error:
                raise NoFreeLane(
                    f"all {buffer.lanes} lanes have a writer: set lanes= to the number of "
                    "environments in all the processes that write"
                ) from error
        return writers[env]

    def sampler(self, order: Any) -> Any:
        """This process's sampler for `order`."""
        handles = self._handles()
        if order not in handles:
            handles[order] = self.get().sampler(order=order, **self._sampling)
        return handles[order]

    def release_lanes(self) -> None:
        for writer in self._handles().pop("writers", {}).values():
            writer.close()

    def clear(self) -> None:
        self.release_lanes()
        if (buffer := self.find()) is not None:
            buffer.clear()

    def load(self, path: Location, lanes: int | None = None) -> None:
        """Replace the rows with those of a file. One that cannot be used changes nothing."""
        with contextlib.closing(load(path)) as staged:
            buffer = self.open(staged.schema, lanes or staged.lanes)
            if staged.schema != buffer.schema:
                raise SchemaError(
                    f"{os.fspath(path)!r} holds {staged.schema}, but the buffer {buffer.schema}: "
                    "load it into a new one"
                )
        self.writer()  # If others hold every lane, fail while the old rows are still there.
        self.clear()
        buffer.load(path)

    def __len__(self) -> int:
        return 0 if (buffer := self.find()) is None else len(buffer)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_handles_by_pid": {}}
