"""Resizing images as they are loaded."""

import h5py
import numpy as np
import pytest
from PIL import Image

import stepring as sr


def pillows(images, size, axes):
    """Each plane over `axes`, as Pillow resizes it."""
    planes = np.moveaxis(images, axes, (-2, -1))
    small = np.empty((*planes.shape[:-2], *size), np.uint8)
    for at in np.ndindex(planes.shape[:-2]):
        small[at] = Image.fromarray(planes[at]).resize(size[::-1], Image.Resampling.BILINEAR)
    return np.moveaxis(small, (-2, -1), axes)


def assert_close(ours, expected, levels=1):
    assert ours.shape == expected.shape and np.abs(ours - expected.astype(int)).max() <= levels


def flat(frames):
    steps = len(frames) - 1
    return {
        "obs": {"camera": frames[:-1], "joints": np.zeros((steps, 6, 6), np.float32)},
        "next_obs": {"camera": frames[1:], "joints": np.zeros((steps, 6, 6), np.float32)},
        "action": np.zeros((steps, 6, 6), np.uint8),
        "reward": np.zeros(steps),
        "done": np.arange(steps) == steps - 1,
    }


@pytest.mark.parametrize("size", [(7, 9), (30, 11), (1, 1)])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((20, 24), (1, 2)),
        ((20, 24, 1), (1, 2)),
        ((20, 24, 3), (1, 2)),
        ((20, 24, 4), (1, 2)),
        ((20, 24, 12), (1, 2)),
        ((3, 20, 24), (2, 3)),
        ((9, 20, 24), (2, 3)),
        ((2, 20, 24, 3), (2, 3)),
        ((2, 3, 24, 20), (3, 4)),
    ],
)
def test_images_of_any_layout_are_resized_as_by_pillow(shape, axes, size):
    frames = np.random.default_rng(0).integers(256, size=(6, *shape), dtype=np.uint8)
    steps = sr.load(flat(frames), image_size=size).read()
    assert_close(steps.obs.camera, pillows(frames[:-1], size, axes))
    assert_close(steps.next_obs.camera, pillows(frames[1:], size, axes))
    assert steps.step.tolist() == list(range(5))
    assert steps.obs.joints.shape == steps.action.shape == (5, 6, 6)


def test_a_file_is_appended_in_the_size_of_the_buffer(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(4, 20, 24, 3), dtype=np.uint8)
    with h5py.File(tmp_path / "steps.h5", "w") as file:
        file.update(obs=frames, action=np.zeros(4), reward=np.zeros(4), done=[0, 1, 0, 1])
    buffer = sr.load(tmp_path / "steps.h5", image_size=[5, 6], capacity=20)
    buffer.load(tmp_path / "steps.h5", image_size=np.array([5, 6]))
    assert_close(buffer.read().obs, np.tile(pillows(frames, (5, 6), (1, 2)), (2, 1, 1, 1)))


@pytest.mark.parametrize("compression", [None, "lossless", "jpeg"])
@pytest.mark.parametrize("join_axis", [None, 0])
@pytest.mark.parametrize("capacity", [None, 7])
def test_a_snapshot_keeps_its_stacks_and_codec(tmp_path, compression, join_axis, capacity):
    field = sr.Field((3, 32, 40), "uint8", stack=2, compression=compression, join_axis=join_axis)
    buffer = sr.create(None, sr.Schema(field, sr.Field((), "int64")), 40, lanes=2)
    ramp = np.broadcast_to(np.arange(40, dtype=np.uint8), (3, 32, 40))
    for lane in range(2):
        with buffer.writer(lane) as writer:
            writer.reset(ramp)
            for step in range(1, 6):
                writer.step(step, ramp + np.uint8(30 * step + 9 * lane), 0, step == 5, False)
    buffer.save(tmp_path / "saved.h5")
    small = sr.load(tmp_path / "saved.h5", image_size=(16, 24), capacity=capacity)
    assert small.schema.obs.shape == (3, 16, 24) and small.schema.obs.compression == compression
    steps, large = small.read(), buffer.read()
    rows = steps.lane * 5 + steps.action - 1
    for key in ("obs", "next_obs"):
        expected = pillows(large[key][rows], (16, 24), (-2, -1))
        assert_close(steps[key], expected, 4 if compression == "jpeg" else 1)


def test_exist_ok_notices_that_a_folder_of_snapshots_was_not_resized(tmp_path):
    with sr.Snapshotter(sr.load(flat(np.zeros((3, 8, 8), np.uint8))), tmp_path, every_steps=99):
        pass
    sr.load(tmp_path, "steps")
    with pytest.raises(sr.Error, match="size"):
        sr.load(tmp_path, "steps", image_size=(4, 4), exist_ok=True)


@pytest.mark.parametrize("size", [224, (0, 4), (4, -1), (4, 4, 3), (2.5, 4), "44", (10**6, 10**6)])
def test_a_bad_size_is_refused(size):
    with pytest.raises(sr.SchemaError, match="image_size"):
        sr.load(flat(np.zeros((3, 8, 8), np.uint8)), image_size=size)


def test_a_source_without_images_is_refused():
    with pytest.raises(sr.SchemaError, match="nothing would be resized"):
        sr.load(flat(np.zeros((3, 8, 8), np.float32)), image_size=(4, 4))
