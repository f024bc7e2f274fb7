"""Removes a segment once Ray has stopped on its node, in whatever way.

The shard's actor cannot do that: if it alone dies, its successor needs the segment, and it cannot
tell that from a shutdown. So this file runs as a small process that outlives the actor and Ray.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

# Ray's end wakes the process at once. This only bounds how long it outlives a removed segment.
_LINGER_SECONDS = 5


def find_raylet() -> int:
    """The pid of Ray's daemon, or 0. A wrapper such as `uv run` may be the worker's own parent."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid and Path(f"/proc/{pid}/comm").read_bytes() != b"raylet\n":
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        return pid
    return 0


def start(raylet_pidfd: int, segment: str, receipts: str) -> None:
    """Hand the descriptor over to a new process that watches it."""
    command = [sys.executable, "-I", "-S", __file__, segment, receipts]
    with open(raylet_pidfd, "rb") as pidfd:
        subprocess.run(command, check=True, cwd="/", stdin=pidfd, start_new_session=True)


def _watch(segment: str, receipts: str) -> None:
    # Slurm and systemd signal all of a job's processes at once, and this one must be the last.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    # Ray kills a dead worker's children, and the fork makes this process no child of the worker.
    if os.fork() == 0:
        with contextlib.suppress(FileNotFoundError):
            while not select.select([sys.stdin], [], [], _LINGER_SECONDS)[0]:
                os.stat(segment)
            os.unlink(segment)
        Path(receipts).unlink(missing_ok=True)


if __name__ == "__main__":
    _watch(*sys.argv[1:])
