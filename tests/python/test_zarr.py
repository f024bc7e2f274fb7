"""zarr stores, as Diffusion Policy and UMI write them."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import stepring as sr

zarr = pytest.importorskip("zarr", "3")

STATE = np.arange(40, dtype="float32").reshape(20, 2)


def store(path, arrays, ends=(12, 20), version=2):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    for name, values in arrays.items():
        root.create_array(f"data/{name}", data=values, chunks=(7, *values.shape[1:]))
    root.create_array("meta/episode_ends", data=np.array(ends))
    return path


@pytest.fixture
def replay(tmp_path):
    return store(tmp_path / "replay.zarr", {"state": STATE, "action": -STATE})


@pytest.mark.parametrize("kind", ["folder", "version 3", "zip", "zip of the folder", "open"])
def test_a_replay_buffer_of_diffusion_policy(replay, tmp_path, kind):
    if kind == "version 3":
        store(replay, {"state": STATE, "action": -STATE}, version=3)
    elif kind == "open":
        replay = zarr.open_group(replay, mode="r")
    elif kind != "folder":
        replay = shutil.make_archive(tmp_path / "zipped", "zip", *(
            [replay] if kind == "zip" else [tmp_path, replay.name]
        ))  # fmt: skip
    steps = sr.load(replay, lanes=1).read()
    np.testing.assert_array_equal(steps.obs, STATE)
    np.testing.assert_array_equal(steps.action, -STATE)
    assert np.flatnonzero(~steps.has_next).tolist() == [11, 19] and "reward" not in steps


def test_umi_has_only_observations(tmp_path):
    arrays = {"camera0_rgb": np.ones((20, 4, 4, 3), "uint8"), "robot0_eef_pos": STATE}
    steps = sr.load(store(tmp_path / "umi.zarr", arrays)).read()
    assert set(steps.obs.keys()) == set(arrays) and steps.action.shape == (20, 0)
    assert steps.episode.tolist() == [0] * 12 + [1] * 8


def test_bad_stores_are_named(replay):
    (replay / "data/state/1.0").write_bytes(b"no chunk")
    with pytest.raises(sr.FormatError, match=r"data/state.*replay.zarr"):
        sr.load(replay, "demos")
    with pytest.raises(sr.FormatError, match=r"replay.zarr.*unequal length"):
        sr.load(store(replay, {"state": STATE, "action": STATE}, ends=(12, 19)), "demos")
    assert sr.list_buffers() == []


def test_a_pickle_as_a_codec_is_not_executed(replay, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "witness"), "w")

    stated = replay / "data/state/.zarray"
    stated.write_text(json.dumps(json.loads(stated.read_text()) | {"compressor": {"id": "pickle"}}))
    (replay / "data/state/0.0").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(sr.FormatError, match=r"pickle'|never executed"):
        sr.load(replay)
    assert not (tmp_path / "witness").exists()


def test_without_zarr_the_package_is_named(replay, monkeypatch):
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(ImportError, match=r"pip install.*zarr"):
        sr.load(replay)


def test_the_command_reads_a_store(replay):
    words = [sys.executable, "-m", "stepring", "inspect", "--json", replay]
    info = json.loads(subprocess.run(words, capture_output=True, check=True).stdout)
    assert (info["format"], info["steps"], info["episodes"]) == ("zarr", 20, 2)
