"""Frames as videos, or as PNG files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import av

from ._stream import Array

#: The encoders in order of choice, each with lerobot's name of the codec and with our options.
#: As in lerobot's own videos, every second frame is a keyframe, since it seeks for each item.
_VIDEO_CODECS = {
    "libx264": ("h264", {"g": "2", "bf": "0", "crf": "18", "preset": "veryfast"}),
    "libsvtav1": ("av1", {"g": "2", "crf": "25", "preset": "12"}),
}


def _encoder() -> str:
    return next((it for it in _VIDEO_CODECS if it in av.codecs_available), "libx264")


def video_info(height: int, width: int, fps: int) -> dict[str, Any]:
    return {
        "video.height": height,
        "video.width": width,
        "video.codec": _VIDEO_CODECS[_encoder()][0],
        "video.pix_fmt": "yuv420p",
        "video.is_depth_map": False,
        "video.fps": fps,
        "video.channels": 3,
        "has_audio": False,
    }


class Video:
    """A file that is being written."""

    def __init__(self, file: Path, height: int, width: int, fps: int) -> None:
        self.frames = self.nbytes = 0
        self._container = av.open(str(file), "w", format="mp4")
        options = _VIDEO_CODECS[_encoder()][1]
        self._stream: Any = self._container.add_stream(_encoder(), fps, options=options)
        codec = self._stream.codec_context
        codec.height, codec.width, codec.pix_fmt = height, width, "yuv420p"

    def add(self, images: Array) -> None:
        for image in images:
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts, self.frames = self.frames, self.frames + 1
            self._write(frame)

    def finish(self) -> None:
        self._write(None)
        self.close()

    def close(self) -> None:
        self._container.close()

    def _write(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            self.nbytes += packet.size
            self._container.mux(packet)


def png_files(images: Array) -> list[bytes]:
    encoder: Any = av.CodecContext.create("png", "w")
    encoder.height, encoder.width, encoder.pix_fmt = *images.shape[1:3], "rgb24"
    encoder.options, encoder.thread_count = {"pred": "up", "compression_level": "3"}, 1
    frames = [av.VideoFrame.from_ndarray(image, "rgb24") for image in images]
    return [bytes(packet) for frame in [*frames, None] for packet in encoder.encode(frame)]
