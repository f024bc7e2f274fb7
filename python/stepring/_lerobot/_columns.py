"""One feature's values, out of the Parquet files."""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from .._errors import FormatError
from ._folder import Folder, open_parquet, quoted, reading
from ._stream import Array, Blocks, Stream

_BLOCK_BYTES = 1 << 20


def cells(
    folder: Folder, name: str, step: int, at_once: int
) -> Generator[tuple[Path, pa.Array], None, None]:
    """The column `name` from `step` on, at most `at_once` rows at a time, each with its file."""
    for file, start, stop in _spans(folder, step):
        with reading(file), open_parquet(file) as parquet:
            if name not in parquet.schema_arrow.names:
                raise KeyError(name)
            groups = range(parquet.num_row_groups)
            ends = np.cumsum([0, *(parquet.metadata.row_group(it).num_rows for it in groups)])
            first = int(ends.searchsorted(start, "right")) - 1
            row = int(ends[first])
            # One call for many row groups would keep them all in memory.
            batches = itertools.chain.from_iterable(
                parquet.iter_batches(at_once, [group], [name], use_threads=False)
                for group in groups[first:]
            )
            for batch in batches:
                if len(values := batch.column(name)[max(0, start - row) : stop - row]):
                    yield file, values
                if (row := row + len(batch)) >= stop:
                    break
            else:
                raise ValueError(f"{quoted(name)} has fewer rows than the other columns")


def _spans(folder: Folder, step: int) -> Iterator[tuple[Path, int, int]]:
    """Files and their ranges of rows. Episodes that follow each other in a file share one."""
    span = None
    for episode, before in folder.episodes_from(step):
        start, stop = episode.first_row + before, episode.first_row + episode.length
        if span is not None and (span[0], span[2]) == (episode.file, start):
            start = span[1]
        elif span is not None:
            yield span
        span = episode.file, start, stop
    if span is not None:
        yield span


def column(folder: Folder, name: str) -> Stream | str:
    """A feature of numbers or text, or the reason why it cannot be a field."""
    feature, file = folder.features[name], folder.episodes[0].file
    if name not in folder.columns:
        return "the Parquet files lack it"
    rows = cells(folder, name, 0, 1)
    _, values = next(rows)
    rows.close()
    with reading(file):
        values, shape = _flat(values, name)
        if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
            dtype: np.dtype[Any] = np.dtype(str)
        elif pa.types.is_primitive(values.type) and not pa.types.is_temporal(values.type):
            dtype = _numpy(values[:0]).dtype
        else:
            dtype = np.dtype(object)
    if dtype.kind not in "biufU":
        return "neither plain numbers nor text"
    if feature.get("keep_axis"):
        shape = shape or (1,)
    at_once = min(1 << 14, 1 + _BLOCK_BYTES // max(1, math.prod(shape) * dtype.itemsize))

    def blocks_from(step: int) -> Blocks:
        for file, rows in cells(folder, name, step, at_once):
            with reading(file):
                values, own = _flat(rows, name)
                if math.prod(own) != math.prod(shape):
                    raise ValueError(f"{quoted(name)} has rows of shape {own}, and before {shape}")
                if dtype.kind == "U":
                    values = values.fill_null("")
                elif values.null_count and dtype.kind != "f":
                    raise ValueError(f"{quoted(name)} has rows without a value")
                elif values.type != (wanted := pa.from_numpy_dtype(dtype)):
                    values = values.cast(wanted)
                block = _numpy(values).reshape(len(rows), *shape)
            yield block

    return Stream((int(folder.starts[-1]), *shape), dtype, blocks_from)


def tasks(folder: Folder, indices: Stream) -> Stream:
    """Each step's task, as text."""

    def blocks_from(step: int) -> Blocks:
        for file, rows in cells(folder, "task_index", step, 1 << 14):
            with reading(file):
                numbers = _flat(rows, "task_index")[0].to_pylist()
            if unknown := set(numbers) - folder.tasks.keys():
                raise FormatError(
                    f"{quoted(file)} has the task_index {unknown.pop()}, which the metadata lacks"
                )
            yield np.array([folder.tasks[number] for number in numbers], object)

    return Stream(indices.shape[:1], str, blocks_from)


def _flat(values: pa.Array, name: str) -> tuple[pa.Array, tuple[int, ...]]:
    """The elements of nested lists, and the shape of a row."""
    shape: tuple[int, ...] = ()
    while True:
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        if not isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            return values, shape
        lengths: list[Any] = values.value_lengths().unique().to_pylist() or [0]
        if not pa.types.is_struct(values.type.value_type) and (lengths[1:] or None in lengths):
            raise ValueError(f"the rows of {quoted(name)} are of unequal length")
        values, shape = values.flatten(), (*shape, lengths[0])


def _numpy(values: pa.Array) -> Array:
    array: Array = values.to_numpy(zero_copy_only=False)
    return array
