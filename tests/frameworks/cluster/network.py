"""Ray nodes that each have a network namespace of their own, joined by a bridge.

The bridge lies in the namespace that scripts/loopback has made, so no packet can leave the test.
"""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import ray
from nodes import Nodes, eventually
from ray.scripts import scripts

HEAD = "10.77.0.1"
PORT = 6379


def ip(words, inside=()):
    subprocess.run([*inside, "ip", *words.split()], check=True)


class NetworkedNodes(Nodes):
    """The driver and the node "head" are at the bridge. A node is a `ray start` that blocks."""

    def __init__(self, folder):
        self.folder, self.running, self.count = Path(folder), {}, 1
        try:
            ip("link add bridge0 type bridge")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"this machine cannot make a bridge: {error}")
        ip(f"address add {HEAD}/24 dev bridge0")
        ip("link set bridge0 up")
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))

    def add(self, name):
        (self.folder / name).mkdir()
        self.count += 1
        address, setup, under = HEAD, "", []
        role = ["--head", f"--port={PORT}", "--include-dashboard=false", "--no-monitor"]
        if name != "head":
            address, under = f"10.77.0.{self.count}", ["unshare", "--net"]
            role = [f"--address={HEAD}:{PORT}"]
            # The node waits for its end of the cable.
            setup = (
                f"echo; read _; ip link set lo up; ip address add {address}/24 dev eth0;"
                "ip link set eth0 up;"
            )
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *role]
        start += [f"--node-ip-address={address}", "--num-cpus=0", "--disable-usage-stats"]
        start += [f'--resources={{"{name}": 100}}', "--object-store-memory=100000000"]
        if any(option.name == "include_log_monitor" for option in scripts.start.params):
            start += ["--include-log-monitor=false"]
        env = os.environ | {"STEPRING_DIR": str(self.folder / name), "RAY_worker_niceness": "0"}
        env |= {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "2000"}
        self.running[name] = node = subprocess.Popen(
            [*under, "sh", "-c", f'{setup} exec "$@" >&2', "sh", *start],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        if name == "head":
            eventually(
                lambda: (
                    f":{PORT:04X} "
                    in Path("/proc/net/tcp").read_text() + Path("/proc/net/tcp6").read_text()
                )
            )
            ray.init(f"{HEAD}:{PORT}", _node_ip_address=HEAD, logging_level="warning")
        else:
            node.stdout.readline()
            ip(f"link add name {name} type veth peer name eth0 netns {node.pid}")
            ip(f"link set dev {name} master bridge0 up")
            node.stdin.close()
        eventually(lambda: self.id_of(name))

    def id_of(self, name):
        alive = (node for node in ray.nodes() if node["Alive"] and name in node["Resources"])
        return next((node["NodeID"] for node in alive), None)

    @contextlib.contextmanager
    def unplugged(self, name):
        ip(f"link set dev {name} down")
        try:
            yield
        finally:
            ip(f"link set dev {name} up")

    def kill(self, name):
        with self.running.pop(name) as node, contextlib.suppress(ProcessLookupError):
            os.killpg(node.pid, signal.SIGKILL)

    def stop(self):
        ray.shutdown()
        for name in reversed(list(self.running)):
            self.kill(name)


@contextlib.contextmanager
def started(*workers):
    with tempfile.TemporaryDirectory(
        prefix="test-stepring-", dir="/dev/shm", ignore_cleanup_errors=True
    ) as folder:
        nodes = NetworkedNodes(folder)
        try:
            for name in ("head", *workers):
                nodes.add(name)
            yield nodes
        finally:
            nodes.stop()
