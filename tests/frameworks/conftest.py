import pytest


@pytest.fixture(autouse=True)
def shared_dir(tmp_path_factory, monkeypatch):
    """Keep each test's named buffers apart from the user's."""
    monkeypatch.setenv("STEPRING_DIR", str(tmp_path_factory.mktemp("buffers")))
