"""Python programs of their own, for tests that confine, interrupt or end a whole interpreter."""

import contextlib
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PRELUDE = f"""
import os, resource, signal, sys, threading, time
sys.path.insert(0, {str(Path(__file__).parent)!r})
import numpy as np, stepring as sr
from notation import *
# A shell may have started the tests with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


@contextlib.contextmanager
def running(code, under=()):
    """Starts `code` with pipes, and sees that it ends with the block."""
    command = [*under, sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as program:
        try:
            yield program
        finally:
            program.kill()


def run(code, under=()):
    """The lines that `code` prints. It must succeed, without a warning."""
    with running(code, under) as program:
        output, errors = program.communicate(timeout=100)
    assert program.returncode == 0 and not errors, f"{program.returncode}: {output}{errors}"
    return output.splitlines()


def unshared(*options):
    """A command that runs another in namespaces of its own. Skips the test if none may be made."""
    command = ["unshare", "--map-root-user", *options]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip(f"this machine does not allow `{' '.join(command)}`")
    return command


def with_small_disk(folder, megabytes):
    """A command under which `folder` is a private file system of this size."""
    mount = f'mount -t tmpfs -o size={megabytes}m tmpfs "$0" && exec "$@"'
    return unshared("--mount", "sh", "-c", mount, str(folder))
