"""lerobot reads what we export, and we read what it writes."""

import numpy as np
import pytest

import stepring as sr

LeRobotDataset = pytest.importorskip("lerobot.datasets.lerobot_dataset").LeRobotDataset


def scenes(count, height=64, width=96):
    """Smooth frames, each far from its neighbours."""
    ramp = np.indices((height, width, 3)).sum(0) // 2
    return (ramp + 37 * np.arange(count)[:, None, None, None] % 170).astype(np.uint8)


def column(items, name):
    return np.stack([np.asarray(item[name]) for item in items])


def as_stored(images):
    return np.moveaxis(images if images.dtype == np.uint8 else np.rint(255 * images), 1, -1)


@pytest.fixture
def exported(tmp_path, monkeypatch, request):
    touch = getattr(request, "param", (2, 4))
    monkeypatch.setattr("stepring._lerobot._export._DATA_MB", 0.01)
    random, lengths = np.random.default_rng(0), [7, 1, 12]
    obs = {
        "state": sr.Field((3,), "float32"),
        "touch": sr.Field(touch, "float32"),
        "images": {
            "top": sr.Field((64, 96, 3), "uint8", compression="jpeg"),
            "wrist": sr.Field((15, 17, 3), "uint8"),
        },
    }
    extras = {
        "task": sr.Field((), "str"),
        "note": sr.Field((), "str"),
        "ok": sr.Field((1,), "bool"),
    }
    buffer = sr.create(None, sr.Schema(obs, sr.Field((2,), "float32"), extras=extras), 40)
    with buffer.writer() as writer:
        for at, length in enumerate(lengths):
            wrist = random.integers(256, size=(length, 15, 17, 3), dtype=np.uint8)
            steps = {
                "obs": {
                    "state": random.random((length, 3)),
                    "touch": random.integers(99, size=(length, *touch)),
                    "images": {"top": scenes(length + at)[at:], "wrist": wrist},
                },
                "action": random.random((length, 2)),
                "reward": random.random(length),
                "task": [["Öffnen.", "Shut."][at % 2]] * length,
                "note": list(map(str, range(length))),
                "ok": random.random((length, 1)) < 0.5,
            }
            writer.add_episode(steps | {"terminated": at == 0})
    buffer.export(tmp_path / "demos", "lerobot", fps=30)
    return buffer.read(), tmp_path / "demos"


def test_lerobot_reads_an_export(exported):
    steps, folder = exported
    data = LeRobotDataset("lab/demos", folder, video_backend="pyav")
    assert (data.num_episodes, data.num_frames, data.fps) == (3, 20, 30)
    items = [data[at] for at in range(20)]
    same = {
        "observation.state": steps.obs.state,
        "observation.touch": steps.obs.touch,
        "action": steps.action,
        "next.reward": steps.reward,
        "next.done": steps.terminated,
        "next.truncated": steps.truncated,
        "frame_index": steps.step,
        "task": steps.task,
        "note": steps.note,
        "ok": steps.ok[:, 0],
    }
    for name, ours in same.items():
        assert column(items, name).tolist() == ours.tolist(), name
    top, wrist = (as_stored(column(items, f"observation.images.{it}")) for it in ("top", "wrist"))
    assert np.array_equal(wrist, steps.obs.images.wrist)
    assert np.abs(top - steps.obs.images.top).mean((1, 2, 3)).max() < 3
    stats = data.meta.stats
    assert np.allclose(stats["action"]["std"], steps.action.std(0))
    assert np.allclose(stats["action"]["q90"], np.quantile(steps.action, 0.9, axis=0))
    mean = stats["observation.images.wrist"]["mean"]
    assert np.allclose(mean, wrist.mean((0, 1, 2))[:, None, None] / 255) and mean.shape == (3, 1, 1)


# `datasets` cannot select rows of a matrix feature through pandas, whoever wrote it.
@pytest.mark.parametrize("exported", [(8,)], indirect=True)
def test_lerobots_tools_edit_an_export(exported, tmp_path):
    from lerobot.datasets.dataset_tools import delete_episodes

    steps, folder = exported
    data = LeRobotDataset("lab/demos", folder, video_backend="pyav")
    fewer = delete_episodes(data, [0], tmp_path / "fewer", "lab/fewer")
    assert np.allclose(fewer.meta.stats["action"]["mean"], steps.action[7:].mean(0))
    back = sr.load(tmp_path / "fewer").read()
    assert np.array_equal(back.action, steps.action[7:]) and back.task[0] == "Shut."
    assert np.abs(back.obs.images.top.astype(int) - steps.obs.images.top[7:]).mean() < 5


def test_we_read_what_lerobot_writes_with_depth_and_matrices(tmp_path):
    names = ["height", "width", "channels"]
    depth = {"shape": (64, 96, 1), "names": names}
    features = {
        "observation.images.top": {"dtype": "video", "shape": (64, 96, 3), "names": names},
        "observation.images.far": {"dtype": "video", **depth, "info": {"is_depth_map": True}},
        "observation.images.near": {"dtype": "image", **depth, "info": {"is_depth_map": True}},
        "observation.pose": {"dtype": "float32", "shape": (4, 4), "names": None},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
    }
    data, random = (
        LeRobotDataset.create("lab/demos", 30, features, tmp_path / "demos"),
        np.random.default_rng(0),
    )
    for episode in np.split(scenes(9), [5]):
        for frame in episode:
            depth = 500 + 20 * frame[..., :1].astype(np.uint16)
            numbers = [random.random(shape, np.float32) for shape in [(4, 4), 2]]
            data.add_frame(
                dict(zip(features, [frame, depth, depth, *numbers], strict=True)) | {"task": "Go."}
            )
        data.save_episode(parallel_encoding=False)
    data.finalize()
    data = LeRobotDataset("lab/demos", tmp_path / "demos", video_backend="pyav", return_uint8=True)
    items, obs = [data[at] for at in range(9)], sr.load(tmp_path / "demos").read().obs
    assert np.array_equal(obs.pose, column(items, "observation.pose"))
    for name, ours in obs.images.items():
        theirs = np.moveaxis(column(items, f"observation.images.{name}"), 1, -1)
        assert ours.shape == theirs.shape and np.abs(ours - theirs.astype(int)).max() <= 1, name
    assert sorted(obs.images.keys()) == ["far", "near", "top"]
