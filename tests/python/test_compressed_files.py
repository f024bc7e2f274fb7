"""Compressed fields, varying ones and text in snapshots, recordings, imports and exports."""

import io
import itertools
import json
import subprocess
import threading
import zlib

import h5py
import numpy as np
import pytest
from PIL import Image

import stepring as sr
from filing import write
from notation import assert_identical, assert_same
from robot import arrays, collect, observation, schema
from terminal import COMMAND

PLACE = ("id", "lane", "episode", "step")
NUMBER = sr.Field((), "int64")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "steps.h5"


def saved(path, **options):
    """A buffer whose lanes have wrapped, so that their first rows need an earlier keyframe."""
    buffer = collect(sr.create(None, schema(**options), 140, 2), 90)
    buffer.save(path)
    return buffer


def steps_of(buffer):
    return arrays(buffer, PLACE, order="reward")


def items(group):
    values, offsets = group["values"][:], group["offsets"][:]
    return [values[start:end] for start, end in itertools.pairwise(offsets)]


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("steps", [0, 1, 90])
def test_a_snapshot_comes_back_whole_and_takes_more_steps(path, steps, compression):
    buffer = collect(sr.create(None, schema(), 140, 2), steps)
    buffer.save(path, compression=compression)
    loaded = sr.load(path)
    assert loaded.schema == buffer.schema
    assert_same(arrays(loaded), arrays(buffer))
    assert_same(arrays(collect(loaded, 40, 100)), arrays(collect(buffer, 40, 100)))


def test_h5py_reads_the_values_as_they_are_stored(path):
    steps = saved(path).read()
    with h5py.File(path) as file:
        (rows,) = np.nonzero(file["mask"][:])
        actions, points = items(file["action"]), items(file["points"])
        missions, jpegs = items(file["obs/mission"]), items(file["obs/camera"])
        for step, row in enumerate(rows):
            assert_identical(actions[row], steps.action[step])
            assert_identical(points[row], steps["points"][step])
            assert missions[row + 1].tobytes().decode() == steps.next_obs["mission"][step]
        picture = np.array(Image.open(io.BytesIO(jpegs[rows[0]].tobytes())), int)
        assert abs(picture - steps.obs["camera"][0, -1]).mean() < 2
        assert all(len(keyframe) for keyframe in items(file["obs/screen/keyframes"]))
        for name, checksum in json.loads(file["source/manifest"][:].tobytes())["crc32"].items():
            assert zlib.crc32(file[name][:].tobytes()) == checksum


def test_a_snapshot_is_no_larger_than_its_buffer(path):
    tokens = sr.Field((None,), "int32", max_length=3_000_000)
    frame = sr.Field((84, 84), "uint8", compression="lossless")
    buffer = sr.create(None, sr.Schema.table({"tokens": tokens, "frame": frame}), 500)
    rows = [np.arange(n, dtype="int32") for n in [1_500_000, 700_000, 700_000, *range(497)]]
    frames = np.tile(np.random.default_rng(0).integers(0, 256, (84, 84), "uint8"), (500, 1, 1))
    with buffer.writer() as writer:
        writer.extend({"tokens": rows, "frame": frames})
    buffer.save(path)
    assert path.stat().st_size < 1.05 * buffer.nbytes
    assert_same(arrays(sr.load(path)), arrays(buffer))
    assert sr.load(path, lanes=2).read()["tokens"].lengths.sum() == sum(map(len, rows))


@pytest.mark.parametrize("pad", ["repeat", "zero"])
@pytest.mark.parametrize("size", [{"lanes": 1}, {"lanes": 9}, {"capacity": 1000}])
def test_another_size_changes_no_pixel(path, size, pad):
    buffer = saved(path, pad=pad, join_axis=0)
    assert_same(steps_of(sr.load(path, **size)), steps_of(buffer))


def test_the_newest_steps_keep_their_stacks(path):
    buffer = saved(path)
    newest = sr.load(path, capacity=22).read()
    held = buffer.read()
    held = held[np.isin(held.reward, newest.reward)]
    assert len(newest) == 22
    for key in ("screen", "camera", "mission"):
        np.testing.assert_array_equal(newest.obs[key], held.obs[key])


def test_frames_that_jpeg_cannot_shrink_and_unknown_successors_load_as_they_were(path):
    random = np.random.default_rng(0)
    field = sr.Field((32, 32), "uint8", compression="jpeg", quality=95)
    frames = np.stack([observation(t)["camera"][..., 0] for t in range(7)])
    frames[2] = random.integers(0, 2, (32, 32)) * 255
    buffer, flags = sr.create(None, sr.Schema(field, NUMBER), 20), np.zeros(6, bool)
    steps = {"obs": frames[:-1], "next_obs": frames[1:], "action": range(6), "reward": range(6)}
    with buffer.writer() as writer:
        writer.extend(steps | {"terminated": flags, "truncated": flags, "has_next": [1] * 5 + [0]})
    buffer.save(path)
    with h5py.File(path) as file:
        assert set(file["obs/codings"][:]) == {0, 1, 2}
    assert_same(steps_of(sr.load(path, lanes=2)), steps_of(buffer))


def test_appending_keeps_every_pixel(path):
    buffer, target = saved(path), sr.create(None, schema(), 400, 3)
    target.load(path)
    assert_same(steps_of(target), steps_of(buffer))


@pytest.mark.parametrize("lanes", [2, 3])
@pytest.mark.parametrize("before", [(None, None), ("lossless", "jpeg")])
def test_a_restore_may_change_how_fields_are_stored(path, before, lanes):
    buffer = saved(path, screen=before[0], camera=before[1])
    wanted = schema(None if before[0] else "lossless", "lossless", join_axis=0, text=99)
    restored, expected = sr.create(None, wanted, 300, lanes, restore=path), steps_of(buffer)
    for key in ("obs.screen", "next_obs.screen"):
        expected[key] = expected[key].reshape(-1, 3, 24, 24)
    assert_same(steps_of(restored), expected)
    assert lanes == 3 or restored.read().id.tolist() == buffer.read().id.tolist()


@pytest.mark.parametrize("lanes", [1, 2])
def test_bytes_of_a_fixed_width_restore_into_text(path, lanes):
    def restore(length):
        text = sr.Schema(sr.Field((), "str", max_length=length), NUMBER)
        return sr.create(None, text, 20, lanes, restore=path).read()

    buffer = sr.create(None, sr.Schema(sr.Field((), "S12"), NUMBER), 10)
    with buffer.writer() as writer:
        writer.reset("früh".encode())
        writer.step(0, b"", 0, False, False)
        writer.step(0, b"twelve bytes", 0, True, False)
    buffer.save(path)
    assert restore(12).obs.tolist() == ["früh", ""]
    assert restore(12).next_obs.tolist() == ["", "twelve bytes"]
    with pytest.raises(sr.SchemaError, match=r"obs.*max_length"):
        restore(11)


def noisy(max_bytes, rows, capacity=2000):
    """A table in which `max_bytes`, and not the capacity, limits the rows."""
    fields = {"bytes": sr.Field((None,), "uint8", max_length=4000), "number": NUMBER}
    buffer = sr.create(None, sr.Schema.table(fields), capacity, max_bytes=max_bytes)
    return add_noise(buffer, range(rows))


def add_noise(buffer, numbers):
    with buffer.writer(timeout=20) as writer:
        for number in numbers:
            writer.add(
                {"bytes": np.full(2000 + number % 9, number % 251, "uint8"), "number": number}
            )
    return buffer


def test_the_bound_is_carried_and_raised_only_where_the_steps_need_it(path):
    buffer = noisy(1_000_000, 900)
    assert 100 < len(buffer) < 500
    buffer.save(path)
    for loaded in (
        sr.load(path),
        sr.create(None, buffer.schema, 2000, max_bytes=10**6, restore=path),
    ):
        assert loaded.stats()["max_bytes"] == 1_000_000
        assert_same(arrays(loaded), arrays(buffer))
        assert add_noise(loaded, range(900, 1500)).read()["number"][-1] == 1499
    for size in {"capacity": 50_000}, {"lanes": 40}:
        loaded = sr.load(path, **size)
        assert 1_000_000 < loaded.stats()["max_bytes"] < 6_000_000
        assert_same(arrays(loaded, PLACE, "number"), arrays(buffer, PLACE, "number"))


def test_a_smaller_bound_keeps_the_newest_steps_only_if_load_is_given_it(path):
    buffer = noisy(None, 900)
    buffer.save(path)
    with pytest.warns(UserWarning, match="only the newest"):
        numbers = sr.load(path, max_bytes=1_000_000).read()["number"].tolist()
    assert 100 < len(numbers) < 500 and numbers == list(range(900 - len(numbers), 900))
    for lanes in 1, 2:
        with pytest.raises(sr.NoSpace, match="max_bytes"):
            sr.create(None, buffer.schema, 2000, lanes, max_bytes=1_000_000, restore=path)
    target = noisy(1_000_000, 5)
    before = arrays(target)
    with pytest.raises(sr.NoSpace, match="max_bytes"):
        target.load(path)
    assert_same(arrays(target), before)


def test_a_recorder_keeps_the_steps_that_a_bound_drops(tmp_path):
    buffer = noisy(1_000_000, 0, capacity=4000)
    with sr.Recorder(buffer, tmp_path, every_seconds=3600) as recorder:
        add_noise(buffer, range(1500))
    assert (recorder.steps, recorder.missed) == (1500, 0) and len(buffer) < 500
    assert_same(arrays(sr.load(tmp_path)), arrays(noisy(None, 1500)))


def test_snapshots_of_a_full_bounded_buffer_are_whole_beside_a_collector(path):
    def frame(t):
        frame = np.random.default_rng(t // 8).integers(0, 256, 2000, "uint8")
        frame[:8] = np.frombuffer(np.int64(t).tobytes(), "uint8")
        return frame

    def run():
        with buffer.writer() as writer:
            writer.reset(frame(0))
            while not stop.is_set():
                t = buffer.steps_written
                writer.step(t, frame(t + 1), 0, False, False)
                if t == 2000:
                    full.set()

    layout = sr.Schema(sr.Field((2000,), "uint8", stack=2, compression="lossless"), NUMBER)
    buffer = sr.create(None, layout, 3000, max_bytes=700_000)
    stop, full, collector = threading.Event(), threading.Event(), threading.Thread(target=run)
    collector.start()
    try:
        assert full.wait(60)
        for _ in range(3):
            buffer.save(path)
            steps = sr.create(None, layout, 3000, max_bytes=700_000, restore=path).read()
            assert 100 < len(steps) < 2000 and (np.diff(steps.action) == 1).all()
            np.testing.assert_array_equal(steps.obs[:, 0], [frame(t - 1) for t in steps.action])
    finally:
        stop.set()
        collector.join()


def test_a_recording_has_every_step_and_each_part_its_keyframes(tmp_path):
    buffer = sr.create(None, schema(), 60, 2)
    with sr.Recorder(buffer, tmp_path):
        collect(buffer, 100)
    whole = collect(sr.create(None, schema(), 400, 2), 100)
    assert_same(steps_of(sr.load(tmp_path)), steps_of(whole))
    part, held = sr.load(tmp_path / "part-000003.h5").read(), whole.read()
    held = held[np.isin(held.reward, part.reward)]
    np.testing.assert_array_equal(part.obs["screen"], held.obs["screen"])


def forge(path, name, change):
    """Changes a dataset, and makes the checksums agree."""
    with h5py.File(path, "r+") as file:
        manifest = json.loads(file["source/manifest"][:].tobytes())
        values = file[name][:]
        change(values)
        file[name][:], manifest["crc32"][name] = values, zlib.crc32(values.tobytes())
        text = json.dumps(manifest).encode()
        del file["source/manifest"]
        file["source/manifest"] = np.frombuffer(text, "uint8")
        file.attrs["manifest_crc32"] = zlib.crc32(text)


@pytest.mark.parametrize(
    ("name", "where", "value"),
    [
        ("action/offsets", -1, 2**62),
        ("action/offsets", 5, -1),
        ("points/offsets", slice(1, 40), 0),
        ("obs/camera/codings", 3, 4),
        ("obs/screen/codings", 3, 200),
        ("obs/screen/codings", slice(None), 1),
        ("obs/screen/keyframes/codings", 0, 4),
        ("obs/screen/keyframes/offsets", 1, 2**40),
        ("obs/mission/values", slice(None), 255),
    ],
)
def test_values_that_no_writer_could_have_stored_are_refused(path, name, where, value):
    saved(path)
    forge(path, name, lambda values: values.__setitem__(where, value))
    for lanes in 2, 1:
        with pytest.raises(sr.FormatError, match="damaged"):
            sr.load(path, lanes=lanes)


@pytest.mark.parametrize("name", ["obs/camera/values", "obs/screen/keyframes/values"])
def test_a_changed_byte_fails_its_checksum(path, name):
    saved(path)
    with h5py.File(path, "r+") as file:
        file[name][7] ^= 1
    with pytest.raises(sr.FormatError, match=name):
        sr.load(path)


@pytest.fixture
def foreign(path):
    cameras = np.stack([observation(t)["camera"] for t in range(41)])
    obs = {"camera": cameras, "grid": cameras[:, :8, :8, 0], "joints": np.arange(41.0)}
    columns = {f"observations/{key}": value[:-1] for key, value in obs.items()}
    columns |= {f"next_observations/{key}": value[1:] for key, value in obs.items()}
    ends = np.arange(40) == 39
    write(path, columns | {"actions": np.arange(40), "rewards": np.arange(40.0), "terminals": ends})
    return path


def codecs(buffer):
    return [buffer.schema.obs[key].compression for key in ("camera", "grid", "joints")]


def test_loading_compresses_the_images_or_the_keys_that_are_named(foreign):
    plain, photos = sr.load(foreign), sr.load(foreign, compression="jpeg")
    assert codecs(photos) == ["jpeg", "lossless", None]
    assert 0 < abs(photos.read().obs["camera"] - plain.read().obs["camera"].astype(int)).mean() < 8
    assert_same(steps_of(sr.load(foreign, compression="jpeg", lanes=4)), steps_of(photos))
    named = sr.load(foreign, compression={"obs": {"joints": "lossless"}, "camera": "lossless"})
    assert codecs(named) == ["lossless", None, "lossless"]
    assert_same(arrays(named), arrays(plain))
    for wrong in "zip", {"nothing": "jpeg"}, {"joints": "jpeg"}, 3:
        with pytest.raises(sr.SchemaError):
            sr.load(foreign, compression=wrong)


def test_a_buffer_that_was_loaded_in_another_way_is_not_attached_to(foreign):
    buffer = sr.load(foreign, "demos", compression="jpeg")
    assert sr.load(foreign, "demos", compression="jpeg", exist_ok=True).schema == buffer.schema
    for options in {"compression": "lossless"}, {"max_bytes": 10**7}:
        with pytest.raises(sr.AlreadyExists):
            sr.load(foreign, "demos", exist_ok=True, **options)


def test_the_command_takes_codecs_and_a_bound(foreign):
    options = ["--compression", "jpeg", "--compression", "grid=none", "--max-bytes", "5MB"]
    subprocess.run([*COMMAND, "load", foreign, "demos", *options], check=True, timeout=60)
    buffer = sr.attach("demos")
    assert (codecs(buffer), buffer.stats()["max_bytes"], len(buffer)) == (
        ["jpeg", None, None],
        5 * 10**6,
        40,
    )


def talking(missions=("", "gehe →", "stop"), **more):
    obs = {"screen": sr.Field((2, 2), "uint8", compression="lossless"), **more}
    text = sr.Field((), "str")
    buffer = sr.create(None, sr.Schema(obs | {"mission": text}, NUMBER, extras={"note": text}), 9)
    seen = [
        {"screen": np.full((2, 2), t), "mission": mission, **dict.fromkeys(more, [1] * t)}
        for t, mission in enumerate(missions)
    ]
    with buffer.writer() as writer:
        writer.reset(seen[0])
        for t in 1, 2:
            writer.step(t, seen[t], 0, t == 2, False, extras={"note": "n" * t})
    return buffer


def test_d4rl_gets_plain_frames_and_strings(path):
    talking().export(path, "d4rl")
    with h5py.File(path) as file:
        assert file["next_observations/screen"][:, 0, 0].tolist() == [1, 2]
        assert file["observations/mission"].asstr()[:].tolist() == ["", "gehe →"]
        assert file["note"].asstr()[:].tolist() == ["n", "nn"]
    again = sr.create(None, talking().schema, 9, restore=path)
    assert_same(arrays(again), arrays(talking()))


def test_minari_gets_a_text_space(tmp_path):
    minari = pytest.importorskip("minari")
    talking().export(tmp_path / "talk-v0", "minari")
    dataset = minari.MinariDataset(tmp_path / "talk-v0" / "data")
    assert dataset[0].observations["mission"] == ["", "gehe →", "stop"]
    assert "gehe →" in dataset.observation_space["mission"]
    assert list(dataset[0].infos["note"]) == [b"", b"n", b"nn"]


@pytest.mark.parametrize("format", ["d4rl", "minari", "tianshou"])
def test_what_a_format_cannot_hold_is_refused_by_name_or_left_out(tmp_path, format):
    buffer, path = talking(tokens=sr.Field((None,), "int8", max_length=4)), tmp_path / "talk-v0"
    text = ["note", "obs/mission"] if format == "tianshou" else []
    with pytest.raises(sr.SchemaError, match=r'without=\["obs/tokens"\]'):
        buffer.export(path, format, without=text)
    assert not path.exists()
    buffer.export(path, format, without=[*text, "obs/tokens"])
    assert sr.load(path).read().next_obs["screen"][:, 0, 0].tolist() == [1, 2]


@pytest.mark.parametrize("format", ["d4rl", "minari"])
def test_a_text_that_hdf5_would_cut_short_is_refused(tmp_path, format):
    with pytest.raises(sr.SchemaError, match=r'"obs/mission" has a NUL'):
        talking(["a", "b", "c\0d"]).export(tmp_path / "talk-v0", format)


@pytest.mark.parametrize("before", [(None, None), ("lossless", "jpeg")])
def test_steps_that_an_adapter_moves_keep_their_values_and_their_open_episode(before):
    buffer = collect(sr.create(None, schema(*before), 70), 90)
    expected = arrays(collect(sr.create(None, schema(), 70), 90))
    writer = buffer._native.continuing_writer()
    moved = buffer._native.move_to(schema(text=80)._json, 200)
    assert_same(arrays(buffer), expected)
    last = {key: [value] for key, value in observation(89).items()}
    extras = {"points": [np.zeros((0, 2))], "depth": np.zeros((1, 64))}
    step = {"obs": last, "next_obs": last, "action": [[1]], "reward": [0], **extras}
    moved.add(step | {"terminated": [True], "truncated": [False]})
    assert buffer.read().step[-2:].tolist() == [4, 5]
    writer.close()
