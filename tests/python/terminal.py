"""The command line in a real pseudo-terminal, whose screen an emulator keeps."""

import fcntl
import os
import select
import struct
import subprocess
import sys
import termios

import pyte

from stamping import until

COMMAND = [sys.executable, "-m", "stepring"]


class Terminal:
    def __init__(self, *arguments, command=COMMAND, columns=110, rows=24):
        self.ours, self.theirs = os.openpty()
        self.screen = pyte.Screen(columns, rows)
        self.stream, self.received = pyte.ByteStream(self.screen), b""
        self.resize(columns, rows)
        self.settings = termios.tcgetattr(self.theirs)
        self.process = subprocess.Popen(
            [*command, *map(str, arguments)],
            stdin=self.theirs,
            stdout=self.theirs,
            stderr=self.theirs,
            env=os.environ | {"TERM": "xterm-256color", "NO_COLOR": ""},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def text(self):
        while select.select([self.ours], [], [], 0.02)[0]:
            data = os.read(self.ours, 1 << 16)
            self.received += data
            self.stream.feed(data)
        return "\n".join(self.screen.display)

    def wait_for(self, pattern):
        try:
            return until(lambda: pattern.search(self.text()), 30)
        except AssertionError:
            raise AssertionError(f"{pattern.pattern!r} is not in\n{self.text()}") from None

    def type(self, keys):
        os.write(self.ours, keys)

    def status(self):
        until(lambda: self.text() and self.process.poll() is not None)
        self.text()
        return self.process.returncode

    def hang_up(self):
        os.close(self.ours)
        self.ours = os.open(os.devnull, os.O_RDONLY)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self.ours)
        os.close(self.theirs)
