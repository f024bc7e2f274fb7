"""These tests run in the environment of scripts/lerobot-env, and are skipped without lerobot."""

import os
import tempfile

import pytest

# Otherwise lerobot asks the Hub for what it cannot open, and fills the user's cache.
_CACHE = tempfile.TemporaryDirectory(prefix="test-stepring-")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME=_CACHE.name)


@pytest.fixture(autouse=True)
def shared_dir(tmp_path_factory, monkeypatch):
    """Keep each test's named buffers apart from the user's."""
    monkeypatch.setenv("STEPRING_DIR", str(tmp_path_factory.mktemp("buffers")))
