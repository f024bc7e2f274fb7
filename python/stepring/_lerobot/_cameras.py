"""A camera's frames, out of videos or out of the image files in a Parquet column."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from .._errors import FormatError
from ._columns import cells
from ._folder import Folder, quoted, reading
from ._stream import Array, Blocks, Stream

#: Left to guess, FFmpeg would take a playlist for a video, and open whatever that names.
_CONTAINERS = {".mkv": "matroska", ".webm": "matroska", ".avi": "avi"}
#: Image files by their first bytes.
_CODECS = {b"\x89P": "png", b"\xff\xd8": "mjpeg", b"II": "tiff", b"MM": "tiff", b"BM": "bmp"}
_BLOCK_BYTES = 2 << 20
#: What all cameras together decode ahead of the load.
_AHEAD_BYTES = 32 << 20
#: Each of a decoder's threads holds several frames.
_MOST_THREADS = 8
#: A gap of so many seconds is jumped, and a shorter one is decoded.
_LONG_GAP = 2.0

#: Gives the frames from a step on, each with the file that it came from.
Frames = Callable[[int], Iterator[tuple[Path, Any]]]


def camera(folder: Folder, name: str) -> Stream | str:
    """A feature of images, or the reason why it cannot be a field."""
    feature = folder.features[name]
    info = feature.get("info") or feature.get("video_info") or {}
    is_depth = bool(info.get("is_depth_map") or info.get("video.is_depth_map"))
    if feature["dtype"] == "image":
        return _images(folder, name, is_depth)
    file, _ = folder.episodes[0].clips[name]
    with reading(file), _open(file) as video:
        codec = video.streams.video[0].codec_context
        if codec is None:
            raise FormatError(f"{quoted(file)} has a codec that this build of av cannot decode")
        size = codec.height, codec.width

    def frames(step: int) -> Iterator[tuple[Path, Any]]:
        return _video_frames(folder, name, step)

    if is_depth and "video.depth_max" in info:
        return _stream(folder, frames, (*size, 1), "gray12le", _millimetres(info))
    return _stream(folder, frames, (*size, 3), "rgb24")


def _stream(
    folder: Folder,
    frames: Frames,
    shape: tuple[int, int, int],
    pixels: str,
    levels: Array | None = None,
) -> Stream:
    """`pixels` is FFmpeg's name of the format, and `levels` the value of each level in it."""
    dtype = np.dtype(np.uint16 if pixels.endswith("le") else np.uint8)
    frame_bytes = max(1, math.prod(shape) * dtype.itemsize)
    at_once = 1 + min(255, _BLOCK_BYTES // frame_bytes)
    cameras = sum(it["dtype"] in ("image", "video") for it in folder.features.values())

    def blocks_from(step: int) -> Blocks:
        converter: Any = VideoReformatter()
        remaining = frames(step)
        for start in range(step, steps, at_once):
            block = np.empty((min(at_once, steps - start), *shape), dtype)
            for row, (file, frame) in zip(block, remaining, strict=False):
                with reading(file):
                    if frame.is_corrupt:
                        raise ValueError("a frame is damaged")
                    if (size := (frame.height, frame.width)) != shape[:2]:
                        raise ValueError(f"it has a frame of {size}, and the first is {shape[:2]}")
                    image = converter.reformat(frame, format=pixels).to_ndarray().reshape(shape)
                row[:] = image if levels is None else levels.take(image, mode="clip")
            yield block

    steps, ahead = int(folder.starts[-1]), _AHEAD_BYTES // (cameras * at_once * frame_bytes)
    return Stream((steps, *shape), dtype, blocks_from, min(4, max(1, ahead)))


def _millimetres(info: dict[str, Any]) -> Array:
    """The depth of each level of a 12-bit video, which has them evenly spaced or by logarithm."""
    near, far, shift = (float(info[f"video.{key}"]) for key in ("depth_min", "depth_max", "shift"))
    if info.get("video.use_log", True):
        metres = np.geomspace(near + shift, far + shift, 4096) - shift
    else:
        metres = np.linspace(near, far, 4096)
    return np.rint(1000 * metres).clip(0, 65535).astype(np.uint16)


def _open(file: Path) -> Any:
    video = av.open(str(file), format=_CONTAINERS.get(file.suffix, "mp4"))
    if not video.streams.video:
        video.close()
        raise ValueError("it holds no video")
    return video


def _video_frames(folder: Folder, name: str, step: int) -> Iterator[tuple[Path, Any]]:
    """As in lerobot, a step has the frame at its timestamp after the start of its episode."""
    blocks = cells(folder, "timestamp", step, 1 << 14)
    timestamps = itertools.chain.from_iterable(values.to_pylist() for _, values in blocks)
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS) // len(folder.videos)
    episodes = folder.episodes_from(step)
    for file, group in itertools.groupby(episodes, lambda it: it[0].clips[name][0]):
        with reading(file), _open(file) as video:
            player, clips = _Player(video, folder.fps, max(1, threads)), list(group)
            starts = [episode.clips[name][1] for episode, _ in clips]
            for (episode, before), start, later in zip(
                clips, starts, [*starts[1:], math.inf], strict=True
            ):
                # Where an episode's clip is short, the frames after it are the next episode's.
                end = later - player.slack if later > start else math.inf
                for own_step in range(before, episode.length):
                    time = start + float(np.squeeze(next(timestamps)))
                    if not time < end or (frame := player.frame_at(time)) is None:
                        raise FormatError(
                            f"{quoted(file)} is too short or lacks frames: it has none for step "
                            f"{own_step} of episode {episode.index}, at {time:.3f} s"
                        )
                    yield file, frame


class _Player:
    """Goes forwards through a video, and seeks only to go back or far ahead."""

    def __init__(self, video: Any, fps: float, threads: int) -> None:
        self._video, self._stream = video, video.streams.video[0]
        if (codec := self._stream.codec_context) is None:
            raise ValueError("av has no decoder for its codec")
        codec.thread_type, codec.thread_count = "AUTO", threads
        #: Half a frame. The frame that is nearer than this to a time is the one at that time.
        self.slack = 0.5 / max(fps, float(self._stream.average_rate or 0))
        self._frames, self._frame, self._time = video.decode(self._stream), None, 0.0

    def frame_at(self, time: float) -> Any:
        if not self._time - self.slack <= time <= self._time + _LONG_GAP:
            self._video.seek(int((time + self.slack) / self._stream.time_base), stream=self._stream)
            self._frames, self._frame = self._video.decode(self._stream), None
        while self._frame is None or self._time < time - self.slack:
            if (frame := next(self._frames, None)) is None:
                return None
            self._frame, self._time = frame, frame.time
        return self._frame if self._time <= time + self.slack else None


def _images(folder: Folder, name: str, is_depth: bool) -> Stream | str:
    def frames(step: int) -> Iterator[tuple[Path, Any]]:
        for file, values in cells(folder, name, step, 8):
            for cell in values.to_pylist():
                with reading(file):
                    if cell is None:
                        raise ValueError(f"{quoted(name)} has rows without an image")
                    data = cell["bytes"] or folder.file(cell["path"], file).read_bytes()
                    if (codec := _CODECS.get(data[:2])) is None:
                        raise ValueError(f"{quoted(name)} is in none of PNG, JPEG, TIFF and BMP")
                    # A decoder that is used again takes a PNG for a difference from the last.
                    decoder: Any = av.CodecContext.create(codec, "r")
                    decoder.thread_count = 1
                    (frame,) = decoder.decode(av.Packet(data))
                yield file, frame

    # FFmpeg does not decode the TIFF files of floats that hold a depth in metres.
    with contextlib.suppress(FormatError) if is_depth else contextlib.nullcontext():
        _, first = next(frames(0))
        size, stored = (first.height, first.width), first.format.name
        if stored.startswith("gray16"):
            return _stream(folder, frames, (*size, 1), "gray16le")
        if not is_depth:
            pixels, channels = {"gray": ("gray", 1), "rgba": ("rgba", 4)}.get(stored, ("rgb24", 3))
            return _stream(folder, frames, (*size, channels), pixels)
    return "a depth image that is not of 16-bit integers"
