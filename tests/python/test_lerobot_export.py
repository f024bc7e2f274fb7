"""Exporting to LeRobot, read back by our own reader. tests/lerobot has the library read it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stepring as sr
from lerobot_files import brightness, shown_steps, write
from stepring._lerobot import _export, _statistics

NUMBER = sr.Field((), "float32")

pytestmark = pytest.mark.filterwarnings("error")


def filled(obs=NUMBER, lengths=(3, 2), **extras):
    """Episodes of zeros, but for observations and actions that tell their step."""
    buffer = sr.create(None, sr.Schema(obs, NUMBER, extras=extras), 2 * sum(lengths) + 2)
    with buffer.writer() as writer:
        for steps in np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]):
            levels = np.multiply.outer(brightness(steps), np.ones(obs.shape)).astype(obs.dtype)
            rows = {
                key: np.zeros((len(steps), *(axis or 0 for axis in it.shape)), it.dtype)
                for key, it in extras.items()
            }
            writer.add_episode({"obs": levels, "action": steps, "reward": -steps, **rows})
    return buffer


def info_of(folder):
    return json.loads((folder / "meta/info.json").read_text())


@pytest.mark.parametrize("seed", range(4))
def test_every_value_comes_back(tmp_path, monkeypatch, seed):
    # With odd seeds each episode has a file of its own, and a folder has two.
    monkeypatch.setattr(_export, "_DATA_MB", 100 * (seed % 2 == 0))
    monkeypatch.setattr(_export, "_CHUNK", 2)
    random = np.random.default_rng(seed)
    fields = {
        "obs/images/top": sr.Field((9, 7, 3), "uint8", compression="lossless"),
        "obs/grid": sr.Field((2, 3, 4), "int16"),
        "action": sr.Field((1,), "float64"),
        "reward": NUMBER,
        "info/near": sr.Field((), "bool"),
        "half": sr.Field((3,), "float16"),
    }
    nested = sr.Batch({key: np.zeros((1, *it.shape), it.dtype) for key, it in fields.items()})
    obs = {"images": {"top": fields["obs/images/top"]}, "grid": fields["obs/grid"]}
    extras = {"info": {"near": fields["info/near"]}, "half": fields["half"]}
    text = {"task": sr.Field((), "str"), "note": sr.Field((), "str")}
    buffer = sr.create(None, sr.Schema(obs, fields["action"], extras=extras | text), 200, lanes=2)
    for lane in [0, 1, 0, 1, 1]:
        length = int(random.integers(1, 9))
        steps = nested[np.zeros(length, int)].to_dict() | {
            key: random.choice(["a", "ü", ""], length).tolist() for key in text
        }
        steps = sr.Batch(steps)
        for key, it in fields.items():
            steps[key] = random.integers(200, size=(length, *it.shape)).astype(it.dtype)
        with buffer.writer(lane) as writer:
            writer.add_episode(steps.to_dict() | {"terminated": bool(random.integers(2))})
    buffer.export(tmp_path / "demos", "lerobot", fps=25)
    ours, back = buffer.read(), sr.load(tmp_path / "demos").read()
    for key in [*fields, *text, "terminated", "truncated", "step"]:
        assert back[key].dtype == ours[key].dtype and np.array_equal(back[key], ours[key]), key
    assert np.allclose(back.timestamp, ours.step / 25)
    assert len(list(tmp_path.glob("demos/data/*/*"))) == (5 if seed % 2 else 1)


@pytest.mark.parametrize(
    ("field", "video", "kind"),
    [
        (sr.Field((32, 48, 3), "uint8"), False, "image"),
        (sr.Field((32, 48, 3), "uint8"), True, "video"),
        (sr.Field((3, 32, 48), "uint8", compression="jpeg"), False, "video"),
        (sr.Field((33, 48, 3), "uint8"), True, "image"),
    ],
)
def test_a_camera_loses_detail_only_if_that_was_chosen(tmp_path, monkeypatch, field, video, kind):
    monkeypatch.setattr(_export, "_VIDEO_MB", 0.001)
    filled(field, [40, 1, 30, 5]).export(tmp_path / "demos", "lerobot", video=video)
    assert info_of(tmp_path / "demos")["features"]["observation.image"]["dtype"] == kind
    assert shown_steps(sr.load(tmp_path / "demos").read().obs.image) == [
        it % 28 for it in range(76)
    ]


def test_the_loss_of_last_observations_is_told_and_an_open_episode_is_truncated(tmp_path):
    buffer = sr.create(None, sr.Schema(NUMBER, NUMBER), 10)
    writer = buffer.writer()
    writer.reset(1)
    writer.step(0, 2, 0, False, False)
    with pytest.warns(UserWarning, match="next_obs"):
        buffer.export(tmp_path / "demos", "lerobot")
    buffer.export(tmp_path / "demos", "lerobot", without=["next_obs"])
    steps = sr.load(tmp_path / "demos").read()
    assert steps.obs.state.tolist() == [1] and steps.truncated[0] and not steps.has_next[0]
    assert info_of(tmp_path / "demos")["fps"] == 30


def test_a_loaded_data_set_keeps_its_rate_and_flags_and_is_numbered_anew(tmp_path):
    done = [False, True, True, False, True, True, False, False]
    buffer = sr.load(write(tmp_path / "first", [3, 3, 2], columns={"next.done": done}))
    buffer.disable(buffer.episode(buffer.episodes().id[0]).id)
    buffer.export(tmp_path / "second", "lerobot")
    steps = sr.load(tmp_path / "second").read()
    assert info_of(tmp_path / "second")["fps"] == 10
    assert steps["next/done"].tolist() == done[3:] and steps.action[:, 0].tolist() == [
        3,
        4,
        5,
        6,
        7,
    ]
    assert steps.episode_index.tolist() == [0, 0, 0, 1, 1] and steps.task[-1] == "Push."


def test_the_rate_is_kept_where_frames_are_so_large_that_steps_come_singly(tmp_path):
    buffer = sr.load(write(tmp_path / "first", [1, 2], size=(800, 1024)))
    buffer.export(tmp_path / "second", "lerobot", video=True)
    assert info_of(tmp_path / "second")["fps"] == 10
    assert shown_steps(sr.load(tmp_path / "second").read().obs.images.top) == [0, 1, 2]


def test_statistics_are_those_of_all_steps_and_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(_statistics, "_SAMPLE", 8000)
    values = np.random.default_rng(0).normal([1e6, 0], [1, 3], (50_000, 2))
    statistics = _statistics.Statistics(False)
    for part in np.array_split(values, 37):
        statistics.add(part)
    found = statistics.result()
    for name in ("min", "max", "mean", "std"):
        assert np.allclose(found[name], getattr(values, name)(0), rtol=1e-9)
    assert np.allclose(found["q90"], np.quantile(values, 0.9, axis=0), rtol=0, atol=0.3)
    assert found["count"] == [50_000] and sum(map(len, statistics._sample)) <= 4000


@pytest.mark.parametrize(
    "extras",
    [
        {"tokens": sr.Field((None,), "int32", max_length=4)},
        {"name": sr.Field((), "S4")},
        {"timestamp": NUMBER},
        {"task": NUMBER},
        {"deep": sr.Field((1,) * 6, "int8")},
    ],
)
def test_what_has_no_place_is_refused_by_name(tmp_path, extras):
    buffer, (key,) = filled(**extras), extras
    with pytest.raises(sr.SchemaError, match=f'without=."{key}"'):
        buffer.export(tmp_path / "demos", "lerobot")
    assert list(tmp_path.iterdir()) == []
    buffer.export(tmp_path / "demos", "lerobot", without=[key])


@pytest.mark.parametrize("options", [{"fps": 0}, {"fps": 2.5}, {"fps": -1}, {"fps": 10**9}])
def test_a_bad_rate_is_refused(tmp_path, options):
    with pytest.raises(sr.SchemaError, match="fps"):
        filled().export(tmp_path / "demos", "lerobot", **options)


def test_other_formats_have_no_rate_and_no_buffer_may_be_empty(tmp_path):
    with pytest.raises(sr.SchemaError, match="fps"):
        filled().export(tmp_path / "steps.h5", "d4rl", fps=30)
    with pytest.raises(sr.SchemaError, match="without steps"):
        sr.create(None, sr.Schema(NUMBER, NUMBER), 10).export(tmp_path / "demos", "lerobot")
    assert list(tmp_path.iterdir()) == []


def test_a_data_set_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    folder = write(tmp_path / "demos", [4])

    def interrupt(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_export.Export, "finish", interrupt)
        filled(sr.Field((32, 32, 3), "uint8")).export(folder, "lerobot", video=True)
    assert len(sr.load(folder)) == 4 and list(tmp_path.iterdir()) == [folder]
    filled().export(folder, "lerobot")
    assert len(sr.load(folder)) == 5 and not (folder / "videos").exists()


@pytest.mark.parametrize("is_data_set", [False, True])
def test_no_other_file_is_deleted(tmp_path, is_data_set):
    own = write(tmp_path, [4]) / "README.md" if is_data_set else tmp_path / "data"
    own.write_text("mine")
    with pytest.raises(sr.AlreadyExists):
        filled().export(tmp_path, "lerobot")
    assert own.read_text() == "mine"


def test_the_command_converts_version_2_to_3(tmp_path):
    source = Path(__file__).parents[1] / "files" / "lerobot_v21_video"
    words = ["convert", source, tmp_path / "new", "--format", "lerobot", "--fps", "5", "--video"]
    subprocess.run([sys.executable, "-m", "stepring", *words], check=True)
    old, new = sr.load(source).read(), sr.load(tmp_path / "new").read()
    assert np.abs(old.obs.images.top - new.obs.images.top.astype(int)).mean() < 3
    assert np.array_equal(old.action, new.action) and np.array_equal(old.task, new.task)
    assert info_of(tmp_path / "new")["fps"] == 5 and (tmp_path / "new/videos").is_dir()
