"""Removes a segment once Ray has stopped on its node, in whatever way.

The shard's actor cannot do that: its death must leave the segment to a successor, and looks the
same from inside as a shutdown. So this file runs as a small process that outlives both.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys

_PERIOD_SECONDS = 0.25
_HURRIED_SECONDS = 0.005
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
# Slurm can be told to send these to a job's processes before its time is up.
_STOP_SIGNALS |= {signal.SIGUSR1, signal.SIGUSR2}


def start(segment: str) -> None:
    if raylet := _raylet():
        # It forks and returns, which puts it beyond Ray's sweep of a dead worker's children.
        subprocess.run(
            [sys.executable, "-I", "-S", __file__, str(raylet), segment],
            check=True,
            cwd="/",
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )


def _describe(stat: int) -> tuple[bytes, bytes, int]:
    """The name, state and parent in an open /proc/PID/stat."""
    before, _, after = os.pread(stat, 4096, 0).rpartition(b")")
    state, parent = after.split()[:2]
    return before.partition(b"(")[2], state, int(parent)


def _raylet() -> int | None:
    """A wrapper such as `uv run` may stand between a worker and its raylet."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid:
            with open(f"/proc/{pid}/stat", "rb") as stat:
                name, _, parent = _describe(stat.fileno())
            if name == b"raylet":
                return pid
            pid = parent
    return None


def _is_running(stat: int) -> bool:
    try:
        return _describe(stat)[1] not in b"ZX"
    except ProcessLookupError:
        return False


def _watch(raylet: str, segment: str) -> None:
    # Unlike the number, the descriptor never comes to mean another process.
    stat = os.open(f"/proc/{raylet}/stat", os.O_RDONLY)
    # Slurm and systemd signal all of a job's processes at once, and this one must be the last.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    if os.fork():
        return
    period = _PERIOD_SECONDS
    with contextlib.suppress(FileNotFoundError):
        while _is_running(stat):
            os.stat(segment)
            if signal.sigtimedwait(_STOP_SIGNALS, period):
                # SIGKILL may follow as soon as the job's main process has ended.
                period = _HURRIED_SECONDS
        os.unlink(segment)


if __name__ == "__main__":
    _watch(*sys.argv[1:])
