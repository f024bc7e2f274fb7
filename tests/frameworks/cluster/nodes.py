"""A real Ray cluster on this machine, and steps that say where they came from.

The files beside this one run through test_ray.py, or as `scripts/loopback pytest FILE`.
"""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

import stepring as sr

if "LOOPBACK_ONLY" not in os.environ:
    pytest.skip("Ray runs only under scripts/loopback", allow_module_level=True)
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

SCHEMA = sr.Schema(
    sr.Field((), "int64"),
    sr.Field((), "int64"),
    extras={"policy_version": sr.Field((), "int64"), "note": sr.Field(2, "int64", mutable=True)},
)


def write(buffer, first, episodes, version=0):
    """`obs` and `action` count up from `first`, and `next_obs` is one more."""
    with buffer.writer() as writer:
        for length in episodes:
            writer.reset(first)
            for left in reversed(range(length)):
                extras = {"policy_version": version}
                writer.step(first, first + 1, 1.0, left == 0, False, extras=extras)
                first += 1


class Nodes:
    """The driver is on the node "head". Each node has a segment directory of its own."""

    def __init__(self, folder):
        self.folder, self.cluster, self.running = Path(folder), Cluster(), {}

    def add(self, name, **options):
        (self.folder / name).mkdir(exist_ok=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("STEPRING_DIR", str(self.folder / name))
            # Ray's workers yield to every other process, and so would starve on a busy machine.
            patch.setenv("RAY_worker_niceness", "0")
            self.running[name] = self.cluster.add_node(
                num_cpus=1,
                resources={name: 100, **options.pop("resources", {})},
                node_ip_address="127.0.0.1",
                include_dashboard=False,
                **options,
            )

    def kill(self, name):
        self.cluster.remove_node(self.running.pop(name), allow_graceful=False)

    def start(self, name, function, *arguments):
        task = ray.remote(num_cpus=0, resources={name: 1}, max_retries=0)(function)
        return task.remote(*arguments)

    def run(self, name, function, *arguments):
        return ray.get(self.start(name, function, *arguments), timeout=90)

    def segments(self, name="*"):
        return sorted(self.folder.glob(f"{name}/stepring.*"))

    def stop(self):
        ray.shutdown()
        self.cluster.shutdown()


@contextlib.contextmanager
def started(*workers):
    with tempfile.TemporaryDirectory(prefix="test-stepring-", dir="/dev/shm") as folder:
        nodes = Nodes(folder)
        try:
            quick_to_see_deaths = {
                "health_check_period_ms": 500,
                "health_check_initial_delay_ms": 0,
            }
            nodes.add("head", _system_config=quick_to_see_deaths)
            ray.init(address=nodes.cluster.address, logging_level="warning")
            for name in workers:
                nodes.add(name, resources={"worker": 1})
            yield nodes
        finally:
            nodes.stop()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (answer := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return answer


def assert_drawn_as(drawn, values, weights=None):
    """Each of the sorted `values` came up within five standard deviations of its expectation."""
    weights = np.ones(len(values)) if weights is None else np.asarray(weights, float)
    assert np.isin(drawn, values).all()
    counts = np.bincount(np.searchsorted(values, drawn), minlength=len(values))
    expected = len(drawn) * weights / weights.sum()
    assert expected.min() > 20
    assert np.abs((counts - expected) / np.sqrt(expected)).max() < 5
