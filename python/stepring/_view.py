"""`stepring view`: an episode's frames and curves, in Rerun."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from . import _core
from ._batch import _leaves
from ._buffer import Buffer
from ._errors import Error, NotFound
from ._extras import require
from ._ragged import Ragged

#: An array with more numbers than this is shown as a tensor, not as curves.
_MOST_CURVES = 64
#: A colour image with more pixels than this goes into the recording as a JPEG.
_MOST_RAW_PIXELS = 128 * 128
_STEPS_AT_ONCE = 16


def view(native: _core.Buffer, episode: int, title: str, out: Path | None) -> None:
    """For the native module: write an episode to `out`, or show it until the viewer is closed."""
    # This turns Rerun's telemetry off, in this process and the viewer, and changes no setting.
    os.environ["CI"] = "1"
    os.environ.pop("FORCE_RERUN_ANALYTICS", None)
    rerun, buffer = require("rerun", "view"), Buffer(native)
    first_steps = buffer.episodes().id
    if episode >= len(first_steps):
        raise NotFound(
            f"there is no episode {episode}: they count from 0 to {len(first_steps) - 1}"
        )
    ids = buffer.episode(first_steps[episode], fields=["step"]).id
    # The command's own handlers only set a flag, which nothing here would look at.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if out is not None:
        _core.replace_file(out, lambda draft: _record(rerun, buffer, ids, title, draft))
        return
    if not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise Error("there is no display; write a file with --out FILE.rrd, and open it elsewhere")
    viewer = Path(require("rerun_cli", "view").__path__[0], "rerun")
    with tempfile.TemporaryDirectory(prefix="stepring-view-") as folder:
        _record(rerun, buffer, ids, title, file := Path(folder, "episode.rrd"))
        if subprocess.run([viewer, "--bind", "127.0.0.1", file]).returncode > 0:
            raise Error("Rerun's viewer failed; write a file with --out FILE.rrd instead")


def _record(rerun: Any, buffer: Buffer, ids: npt.NDArray[Any], title: str, file: Path) -> None:
    rerun.set_strict_mode(True)
    recording = rerun.RecordingStream("stepring")
    recording.save(file)
    try:
        recording.send_recording_name(title)
        fields = [*buffer.schema.fields, "terminated", "truncated"]
        for start in range(0, len(ids), _STEPS_AT_ONCE):
            steps = _leaves(buffer.get(ids[start : start + _STEPS_AT_ONCE], fields=fields))
            for row in range(len(steps.pop("id"))):
                recording.set_time("step", sequence=start + row)
                for key, values in steps.items():
                    _log(rerun, recording, key.split("/"), values[row])
        if (last := buffer.get(ids[-1:], fields=["next_obs", "has_next"])).has_next[0]:
            recording.set_time("step", sequence=len(ids))
            for key, values in _leaves(last).items():
                if key.startswith("next_obs"):
                    _log(rerun, recording, key.removeprefix("next_").split("/"), values[0])
        recording.flush()
    finally:
        recording.disconnect()


def _log(rerun: Any, recording: Any, path: list[str], value: Any) -> None:
    if isinstance(value, Ragged) or np.asarray(value).dtype.kind in "OSU":
        parts = value if isinstance(value, Ragged) else np.ravel(value).tolist()
        texts = (it.decode(errors="replace") if isinstance(it, bytes) else str(it) for it in parts)
        recording.log(path, rerun.TextDocument("\n".join(texts)))
    elif (image := _image(value)) is not None:
        if image.dtype != np.uint8:
            recording.log(path, rerun.DepthImage(image.astype(np.float32)))
        elif image.shape[2:] == (3,) and image.size > 3 * _MOST_RAW_PIXELS:
            recording.log(path, rerun.Image(image).compress(jpeg_quality=95))
        else:
            recording.log(path, rerun.Image(image))
    elif value.size > _MOST_CURVES:
        recording.log(path, rerun.Tensor(value.astype(np.float32)))
    else:
        recording.log(path, rerun.Scalars(value.astype(np.float64).ravel()))


def _image(value: Any) -> Any:
    """[H, W] or [H, W, 3], if it is an image. Of a stack it is the newest frame."""
    is_bytes = value.dtype == np.uint8
    if value.ndim < 2 or value.size == 0 or not (is_bytes or sorted(value.shape)[-2] >= 32):
        return None
    value = value[(-1,) * (value.ndim - 3)]
    if value.ndim == 3:
        if value.shape[2] > 4 and value.shape[0] <= value.shape[2]:
            value = np.moveaxis(value, 0, -1)
        # Four channels are more often a stack of grey frames than a colour with alpha.
        value = value[..., -3:] if value.shape[2] % 3 == 0 else value[..., -1]
    if value.ndim == 3 and not is_bytes:
        levels = np.nan_to_num(value.astype(np.float32))
        value = (levels * (255 if levels.max() <= 1 else 1)).clip(0, 255).astype(np.uint8)
    return value
