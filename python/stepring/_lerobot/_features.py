"""What each field of a buffer becomes in an exported data set."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any

import numpy as np
import pyarrow as pa

from .._batch import Batch
from .._errors import SchemaError
from .._extras import require
from ._names import FLAGS, NUMBERING, name_of
from ._stream import Array

#: The most axes that lerobot's arrays have.
_AXES = 5
#: Video would ruin a grid or a mask, and encoders refuse tiny frames.
_SHORTEST_VIDEO_SIDE = 32
_IMAGE_FILE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


@dataclasses.dataclass(frozen=True)
class Feature:
    name: str
    #: "video", "image", "string" or a type of numbers.
    dtype: str
    #: Of an image, with its channels last.
    shape: tuple[int, ...] = ()
    #: Our key, unless the export makes the values.
    key: str = ""
    has_channels_first: bool = False

    def values(self, steps: Batch, rows: slice) -> Array:
        values: Array = steps[self.key][rows]
        if self.has_channels_first:
            return np.ascontiguousarray(np.moveaxis(values, 1, -1))
        return values

    def cells(self, values: Array) -> pa.Array:
        """The values as a column of Parquet."""
        if self.dtype == "image":
            from ._encoders import png_files

            return pa.array([{"bytes": file} for file in png_files(values)], _IMAGE_FILE)
        if self.dtype == "string":
            return pa.array(values.ravel().tolist(), pa.string())
        cells = pa.array(values.ravel())
        if len(self.shape) > 1:
            for axis in reversed(self.shape):
                cells = pa.ListArray.from_arrays(np.arange(0, len(cells) + 1, axis), cells)
        elif math.prod(self.shape) > 1:
            cells = pa.FixedSizeListArray.from_arrays(cells, self.shape[0])
        return cells

    def field(self, cells: pa.Array) -> pa.Field:
        """Its column's type. lerobot's tools need a matrix to be marked as `datasets` marks it."""
        marks = None
        if len(self.shape) > 1 and self.dtype != "image":
            kind = f"datasets.features.features.Array{len(self.shape)}DExtensionType"
            layout = json.dumps([self.shape, self.dtype])
            marks = {"ARROW:extension:name": kind, "ARROW:extension:metadata": layout}
        return pa.field(self.name, cells.type, metadata=marks)

    def description(self, fps: int) -> dict[str, Any]:
        """Its entry in info.json."""
        entry: dict[str, Any] = {"dtype": self.dtype, "shape": self.shape or (1,), "names": None}
        if self.dtype in ("image", "video"):
            entry["names"] = ["height", "width", "channels"]
        if self.dtype == "video":
            from ._encoders import video_info

            entry["info"] = video_info(self.shape[0], self.shape[1], fps)
        if self.shape == (1,):
            # To lerobot this is a scalar. It passes over the key, and our reader heeds it.
            entry["keep_axis"] = True
        return entry


def features_of(schema: str, video: bool) -> tuple[list[Feature], bool]:
    """The features for a schema's JSON, and whether its steps came from a LeRobot data set."""
    fields = {field["key"]: field for field in json.loads(schema)["fields"]}
    is_numbered = all(key in fields and not fields[key]["shape"] for key in NUMBERING)
    features = {it: Feature(it, "float32" if it == "timestamp" else "int64") for it in NUMBERING}
    for key, field in fields.items():
        is_text = field["dtype"] == "str" or field["dtype"].startswith("S")
        if key == "task" and is_text and not field["shape"]:
            continue
        if not (is_numbered and key in NUMBERING):
            feature = _feature(key, field, video)
            if feature.name in features or feature.name == "task":
                raise _refusal(key, f"has its own use for the name {feature.name!r}")
            features[feature.name] = feature
    for key, (name, *_) in FLAGS.items():
        # An extra of that name is the flag as it was loaded, with the steps before the last.
        flag = features.setdefault(name, Feature(name, "bool", key=key))
        if flag.key != key and not is_numbered:
            raise _refusal(flag.key, f"has its own use for the name {name!r}")
    return list(features.values()), is_numbered


def _feature(key: str, field: dict[str, Any], video: bool) -> Feature:
    shape, dtype, stack = list(field["shape"]), field["dtype"], field.get("stack", 1)
    if field.get("join_axis") is not None:
        shape[field["join_axis"]] *= stack
    elif stack > 1:
        shape.insert(0, stack)
    if dtype == "bfloat16" or dtype.startswith("S") or (dtype == "str" and shape):
        raise _refusal(key, f"has no type for {dtype}" + " with axes" * (dtype == "str"))
    if len(shape) > _AXES or 0 in shape:
        raise _refusal(key, f"has no array of shape {tuple(shape)}")
    if dtype != "uint8" or len(shape) != 3 or 3 not in (shape[0], shape[2]):
        return Feature(name_of(key, False), dtype.replace("str", "string"), tuple(shape), key)
    require("av", "lerobot")
    is_first = shape[2] != 3
    sides = shape[is_first : 2 + is_first]
    may_lose = video or "jpeg" in str(field.get("compression"))
    # Video has its colour at half the resolution, so it needs even sides.
    fits = all(side >= _SHORTEST_VIDEO_SIDE and side % 2 == 0 for side in sides)
    kind = "video" if may_lose and fits else "image"
    return Feature(name_of(key, True), kind, (*sides, 3), key, is_first)


def _refusal(key: str, problem: str) -> SchemaError:
    remedy = "export to d4rl"
    if key.partition("/")[0] not in ("obs", "action", "reward"):
        remedy += f", or leave it out with without=[{json.dumps(key)}] (--without {key})"
    return SchemaError(f"LeRobot {problem}, so it cannot hold {json.dumps(key)}; {remedy}")
