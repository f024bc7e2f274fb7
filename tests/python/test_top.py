"""`stepring top`, in a real terminal."""

import json
import os
import re
import signal
import subprocess
import termios
import time

import pytest

import stepring as sr
from notation import filled, write
from stamping import collect, forked, stamp, stamped
from terminal import COMMAND, Terminal


def top(*arguments, **size):
    return Terminal("top", "--interval", "100ms", *arguments, **size)


def sees(terminal, pattern):
    return terminal.wait_for(re.compile(pattern))


def lease_all(ready, buffer):
    with buffer.sampler(order=sr.Fifo()).lease(3):
        ready()
        time.sleep(600)


@forked
@pytest.mark.filterwarnings("ignore:lane 0")
def test_it_tells_what_each_writer_is_doing(processes):
    buffer = stamped("run", capacity=500, lanes=5)
    held = buffer.writer(0, timeout=0)
    stamp(held, range(10))
    reader = processes.start_and_wait(lease_all, buffer)
    with pytest.raises(sr.Timeout):
        stamp(held, range(10, 1000))
    busy, stopped, killed = (processes.start_and_wait(collect, buffer) for _ in range(3))
    os.kill(stopped.pid, signal.SIGSTOP)
    processes.kill(killed)
    with top() as terminal:
        sees(terminal, rf"0 +{os.getpid()} .* held up by {reader.pid}")
        sees(terminal, rf"1 +{busy.pid} .* writing")
        sees(terminal, rf"2 +{stopped.pid} .* stalled \d+ s")
        sees(terminal, r"3 +- .* gone")
        sees(terminal, r"4 +- .* free")
        sees(terminal, r"run .*\d% +\d+ +[1-9][\d,]* +0 +3/5")


def test_it_follows_buffers_as_they_come_and_go():
    with top() as terminal:
        sees(terminal, "no buffer yet")
        buffer, writer = filled("0 1T", name="first", capacity=10)
        sees(terminal, r"first .* 20% .* 1\.00 ▁")
        write(writer, "0 9T")
        sees(terminal, r"first .* 40% .* 5\.00 ▁█")
        terminal.wait_for(Sampling(buffer))
        stamped("second", lanes=100).close()
        sees(terminal, "second")
        terminal.type(b"\x1b[B")
        sees(terminal, "second: 1,000 rows in 100 lanes.*page 1 of")
        terminal.type(b"\x1b[6~")
        sees(terminal, "page 2 of")
        sr.remove("second")
        sees(terminal, "first: 10 rows in 1 lane")


class Sampling:
    """Draws until the screen shows it."""

    pattern = r"first .* 40% +2 +0 +[1-9]"

    def __init__(self, buffer):
        self.buffer = buffer

    def search(self, text):
        self.buffer.sample(10)
        return re.search(self.pattern, text)


def test_a_tiny_terminal_and_a_broken_buffer_do_no_harm(shared_dir):
    (shared_dir / "stepring.broken").write_text("not a buffer")
    stamped("wide \u202e 名前" * 10, lanes=3).close()
    with top(columns=3, rows=2) as terminal:
        sees(terminal, r"\S")
        terminal.resize(100, 20)
        sees(terminal, "not a stepring buffer")
        assert "\u202e".encode() not in terminal.received


@pytest.mark.parametrize("ending", [b"q", b"\x03", signal.SIGTERM, signal.SIGINT])
def test_it_gives_the_terminal_back(ending):
    with top() as terminal:
        sees(terminal, "q quit")
        terminal.type(ending) if isinstance(ending, bytes) else terminal.process.send_signal(ending)
        assert terminal.status() == 0
        assert termios.tcgetattr(terminal.theirs) == terminal.settings
        assert b"\x1b[?1049l" in terminal.received
        assert not terminal.screen.cursor.hidden


def test_it_ends_when_the_terminal_hangs_up():
    with top() as terminal:
        sees(terminal, "q quit")
        terminal.hang_up()
        assert terminal.process.wait(20) in (0, 1)


@forked
def test_without_a_terminal_it_reports_once(processes):
    processes.start_and_wait(collect, stamped("run"))
    command = [*COMMAND, "top", "--interval", "0.5"]
    (view,) = json.loads(subprocess.check_output([*command, "--json"]))
    assert (view["name"], view["lanes"][0]["state"]) == ("run", "writing")
    assert view["steps_per_second"] > 0
    text = subprocess.check_output(command, text=True)
    assert "writing" in text
    assert "\x1b" not in text
