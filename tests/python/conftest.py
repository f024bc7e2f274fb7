import multiprocessing
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("model", "notation")


@pytest.fixture(autouse=True)
def shared_dir(monkeypatch):
    """Keep each test's named buffers apart from the user's, in real shared memory."""
    with tempfile.TemporaryDirectory(prefix="test-stepring-", dir="/dev/shm") as folder:
        monkeypatch.setenv("STEPRING_DIR", folder)
        yield Path(folder)


class Processes:
    """Starts children, and sees that none outlives its test."""

    def __init__(self, method):
        self.context = multiprocessing.get_context(method)
        self.started = []

    def start(self, target, *args):
        process = self.context.Process(target=target, args=args, daemon=True)
        process.start()
        self.started.append(process)
        return process

    def start_and_wait(self, target, *args):
        """Return once the child has called its first argument."""
        ours, theirs = self.context.Pipe()
        process = self.start(_call_with_signal, theirs, target, args)
        theirs.close()
        assert ours.poll(60)
        ours.recv()
        return process

    def join(self, *processes):
        for process in processes:
            process.join(60)
            assert process.exitcode == 0

    def kill(self, *processes):
        for process in processes:
            process.kill()
            process.join()


def _call_with_signal(pipe, target, args):
    target(lambda: pipe.send(None), *args)


@pytest.fixture(params=["fork", "spawn"])
def processes(request):
    processes = Processes(request.param)
    yield processes
    processes.kill(*processes.started)
