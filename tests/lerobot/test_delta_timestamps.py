"""Windows gives what LeRobotDataset gives for the same `delta_timestamps`."""

import numpy as np
import pytest

import stepring as sr

LeRobotDataset = pytest.importorskip("lerobot.datasets.lerobot_dataset").LeRobotDataset

FPS, LENGTHS = 10, [6, 1, 2, 19]
OUR_KEYS = {
    "observation.state": "obs/state",
    "observation.images.top": "obs/images/top",
    "action": "action",
    "next.reward": "reward",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    picture = {"dtype": "image", "shape": (8, 12, 3), "names": ["height", "width", "channels"]}
    sizes = {"observation.state": 3, "action": 2, "next.reward": 1}
    features = {key: {"dtype": "float32", "shape": (n,), "names": None} for key, n in sizes.items()}
    folder, random = tmp_path_factory.mktemp("windows") / "demos", np.random.default_rng(0)
    features["observation.images.top"] = picture
    data = LeRobotDataset.create("lab/demos", FPS, features, folder, use_videos=False)
    for length in LENGTHS:
        for _ in range(length):
            frame = {key: random.random(n, np.float32) for key, n in sizes.items()}
            frame["observation.images.top"] = random.integers(256, size=(8, 12, 3), dtype=np.uint8)
            data.add_frame(frame | {"task": "Stack."})
        data.save_episode()
    data.finalize()
    return folder


@pytest.mark.parametrize(
    "offsets",
    [
        {"observation.state": [-1, 0], "observation.images.top": [-1, 0], "action": range(16)},
        {"observation.state": [3, -4, 3], "action": [-1], "next.reward": [1, 30]},
    ],
)
def test_values_and_padding_agree(folder, offsets):
    seconds = {key: [step / FPS for step in steps] for key, steps in offsets.items()}
    data = LeRobotDataset("lab/demos", folder, delta_timestamps=seconds, video_backend="pyav")
    unit = sr.Windows({OUR_KEYS[key]: steps for key, steps in offsets.items()})
    batch = sr.load(folder, compression="lossless").sampler(unit, sr.Epochs(False)).sample(99)
    assert len(batch) == len(data) == sum(LENGTHS)
    for at, ours in enumerate(batch):
        theirs = data[at]
        for key, our_key in OUR_KEYS.items():
            value = theirs[key].numpy()
            if "images" in key:
                value = np.moveaxis(
                    value if value.dtype == np.uint8 else np.rint(255 * value), -3, -1
                )
            np.testing.assert_array_equal(ours[our_key], value, err_msg=key)
        for key in offsets:
            assert ours.mask[OUR_KEYS[key]].tolist() == (~theirs[f"{key}_is_pad"]).tolist()
