"""Snapshots are exact, atomic and checked, and are taken while collectors run."""

import json
import os
import random
import resource
import signal
import warnings
import zlib

import h5py
import numpy as np
import pytest

import stepring as sr
from notation import assert_same, filled, flat, pairs, scalar_schema, table, write
from stamping import actions, collect, flip, forked, names, stamp, stamped, unordered, until
from test_model import Twins

quietly = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "snapshot.h5"


def totals(buffer):
    stats = buffer.stats()
    return stats | {"samples": 0, "lanes": [it | {"writer_pid": None} for it in stats["lanes"]]}


def damage(path):
    with h5py.File(path) as file:
        at = file["action"].id.get_offset()
    flip(path, at)


@quietly
@pytest.mark.parametrize("seed", range(12))
def test_a_restored_buffer_cannot_be_told_from_the_original(path, seed):
    twins = Twins(seed)
    for _ in range(4):
        twins.run(45)
        twins.buffer.save(path, compression="gzip" if seed % 3 == 0 else None)
        loaded = sr.load(path)
        assert_same(loaded.read(), twins.buffer.read())
        assert totals(loaded) == totals(twins.buffer)
    for writer in twins.writers:
        writer.close()
    more = twins.buffer.read()[:5].to_dict()
    del more["priority"]
    for buffer in (loaded, twins.buffer):
        with buffer.writer(0) as writer:
            writer.extend(more)
    assert_same(loaded.read(), twins.buffer.read())
    assert totals(loaded) == totals(twins.buffer)


@quietly
@pytest.mark.parametrize("seed", range(8))
def test_h5py_sees_each_step_at_one_index(path, seed):
    twins = Twins(seed)
    twins.run(150)
    twins.buffer.save(path, compression="gzip" if seed % 2 else None)
    steps = flat(twins.buffer.read())
    with h5py.File(path) as file:
        (rows,) = np.nonzero(file["mask"][:])
        for key in steps.keys() - {"id"}:
            stored = file[key.removeprefix("next_")][:][rows + key.startswith("next_")]
            newest = steps[key][:, -1] if steps[key].ndim > stored.ndim else steps[key]
            np.testing.assert_array_equal(stored, newest, err_msg=key)
        np.testing.assert_array_equal(file["is_first"][:][rows], steps["step"] == 0)
        assert file["is_last"][:][rows + 1][steps["terminated"]].all()
        assert not file["is_last"][:][rows].any()
        for name, checksum in json.loads(file["source/manifest"][:].tobytes())["crc32"].items():
            assert zlib.crc32(file[name][:].tobytes()) == checksum


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_every_type_is_kept_bit_for_bit(path, compression):
    kinds = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
    kinds += ["float16", "float32", "float64", "S5", "bool"]
    fields = {kind: sr.Field((3,), kind) for kind in kinds} | {"terminated": sr.Field((), "S1")}
    buffer, rng = sr.create(None, sr.Schema.table(fields), 3000, 3), np.random.default_rng(0)
    for lane, rows in enumerate((1700, 0, 40)):
        columns = {k: np.frombuffer(rng.bytes(rows * 3 * np.dtype(k).itemsize), k) for k in kinds}
        columns = {key: column.reshape(rows, 3) for key, column in columns.items()}
        columns |= {"bool": columns["int8"] > 0, "terminated": np.full(rows, b"x")}
        with buffer.writer(lane) as writer, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            writer.extend(columns)
    buffer.save(path, compression=compression)
    saved, loaded = buffer.read(), sr.load(path).read()
    with h5py.File(path) as file:
        for key in fields:
            assert file[key].dtype == saved[key].dtype
            assert file[key][:].tobytes() == loaded[key].tobytes() == saved[key].tobytes()


def test_a_large_lane_that_has_wrapped_comes_back(path):
    buffer = stamped(capacity=6000, width=256)
    stamp(buffer.writer(), range(8000), 256)
    buffer.save(path)
    assert_same(sr.load(path).read(), buffer.read())
    assert actions(sr.load(path, capacity=7000)) == actions(buffer)


def test_cleared_steps_stay_out_of_the_file(path):
    buffer, writer = filled("1 2 3 4T")
    buffer.clear()
    write(writer, "10 11")
    buffer.save(path)
    with h5py.File(path) as file:
        assert not {1, 2, 3} & set(file["obs"][:])
    assert (pairs(sr.load(path).read()), sr.load(path).steps_written) == ([(10, 11)], 4)


def test_a_return_that_is_not_finite_is_saved(path):
    buffer, writer = filled("0 1")
    writer.step(0, 2, np.nan, True, False)
    buffer.save(path)
    assert sr.load(path).stats()["episodes"] == 1


def test_compression_makes_the_file_smaller(tmp_path):
    buffer = stamped(capacity=5000, width=64)
    stamp(buffer.writer(), range(4000), 64)
    buffer.save(tmp_path / "plain")
    buffer.save(tmp_path / "small", compression="gzip:6")
    assert (tmp_path / "small").stat().st_size < (tmp_path / "plain").stat().st_size / 10
    assert names(tmp_path) == ["plain", "small"]


@quietly
@pytest.mark.parametrize("seed", range(10))
def test_more_room_keeps_every_step_and_the_totals(path, seed):
    twins = Twins(seed)
    twins.run(150)
    before = twins.buffer
    before.save(path)
    for lanes in (before.lanes, 1, 5):
        loaded = sr.load(path, capacity=3000, lanes=lanes)
        assert unordered(loaded.read()) == unordered(before.read())
        assert (loaded.lanes, loaded.steps_written) == (lanes, before.steps_written)
        if lanes == before.lanes:
            assert_same(loaded.read(), before.read())


@pytest.mark.filterwarnings("error")
def test_less_room_keeps_the_newest_steps(path):
    buffer = stamped(lanes=2)
    stamp(buffer.writer(0), range(100))
    stamp(buffer.writer(1), range(700, 800))
    buffer.save(path)
    for lanes in (1, 2, 3):
        loaded = sr.load(path, capacity=60, lanes=lanes)
        kept = sorted(step for lane in actions(loaded) for step in lane)
        old, new = [it for it in kept if it < 700], [it for it in kept if it >= 700]
        assert (old, new) == ([*range(100 - len(old), 100)], [*range(800 - len(new), 800)])
        assert min(len(old), len(new)) >= 22
        assert (loaded.steps_written, loaded.stats()["episodes"]) == (200, 28)


def test_a_table_goes_into_another_capacity(path):
    table(50, priority=np.arange(50)).save(path)
    loaded = sr.load(path, capacity=10)
    loaded.writer().add({"x": 50})
    assert (loaded.read().x.tolist(), loaded.steps_written) == ([*range(41, 51)], 51)
    np.testing.assert_allclose(loaded.read().priority, [*range(41, 50), 49], atol=1e-4)


def test_a_cut_is_kept_even_where_the_observations_join(path):
    filled("0 1 2", "2 3")[0].save(path)
    assert sr.load(path, capacity=50).read().step.tolist() == [0, 1, 0]


def test_a_snapshot_is_appended_to_a_buffer(path):
    filled("0 1 2T")[0].save(path)
    buffer = filled("7 8")[0]
    buffer.load(path)
    assert pairs(buffer.read()) == [(7, 8), (0, 1), (1, 2)]


def test_restoring_into_another_schema_makes_no_buffer(path):
    filled("0 1 2T")[0].save(path)
    with pytest.raises(sr.SchemaError, match="obs"):
        stamped("other", restore=path)
    assert sr.list_buffers() == []


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_damaged_snapshot_loads_unchanged_or_is_refused(path, compression):
    """STEPRING_THOROUGH=1 flips every bit, and cuts after every byte."""
    buffer, _writer = filled("0 1 2T", "10 11 12X", "20 21", stack=2)
    buffer.save(path, compression=compression)
    whole, expected = path.read_bytes(), buffer.read()
    bits, cuts = range(8 * len(whole)), range(len(whole))
    if not os.environ.get("STEPRING_THOROUGH"):
        bits, cuts = random.Random(0).sample(bits, 400), [*cuts[::200], cuts[-1]]
    refused = 0
    for bit in bits:
        flip(path, *divmod(bit, 8))
        try:
            loaded = sr.load(path)
            assert_same(loaded.read(), expected)
            assert totals(loaded) == totals(buffer)
        except sr.FormatError:
            refused += 1
        flip(path, *divmod(bit, 8))
    assert refused > len(bits) / 4
    for size in cuts:
        path.write_bytes(whole[:size])
        with pytest.raises(sr.FormatError):
            sr.load(path)


def rewrite_manifest(path, change):
    with h5py.File(path, "r+") as file:
        manifest = json.loads(file["source/manifest"][:].tobytes())
        change(manifest, file)
        text = json.dumps(manifest).encode()
        del file["source/manifest"]
        file["source/manifest"] = np.frombuffer(text, "uint8")
        file.attrs["manifest_crc32"] = zlib.crc32(text)


@pytest.mark.parametrize(
    "numbers", [{"end": 2**45}, {"start": 9}, {"steps": 1}, {"first": 0, "steps": 3}, {"floor": 99}]
)
def test_counters_that_make_no_sense_are_refused(path, numbers):
    filled("0 1 2T")[0].save(path)
    rewrite_manifest(path, lambda manifest, _: None)
    assert len(sr.load(path)) == 2
    rewrite_manifest(path, lambda manifest, _: manifest["lanes"][0].update(numbers))
    with pytest.raises(sr.FormatError, match="damaged"):
        sr.load(path)


def test_the_error_names_the_damaged_dataset_or_the_version(path):
    filled("0 1 2T")[0].save(path)
    damage(path)
    with pytest.raises(sr.FormatError, match='"action" fails its checksum'):
        sr.load(path, "partial")
    assert sr.list_buffers() == []
    with h5py.File(path, "r+") as file:
        file.attrs["stepring_version"] = 3
    with pytest.raises(sr.FormatError, match=r"version 3.*upgrade"):
        sr.load(path)


def test_a_file_that_needs_an_unknown_feature_is_refused_by_its_name(tmp_path):
    buffer = filled("0 1 2T")[0]
    older, newer = tmp_path / "snapshot-000001.h5", tmp_path / "snapshot-000002.h5"
    buffer.save(older)
    buffer.save(newer)

    def from_a_later_release(manifest, file):
        assert (file.attrs["stepring_version"], manifest["required_features"]) == (2, [])
        manifest.update(required_features=["holograms"], lanes="laid out in another way")

    rewrite_manifest(newer, from_a_later_release)
    for source in (newer, tmp_path):
        with pytest.raises(sr.FormatError, match=r"000002.*holograms.*upgrade"):
            sr.load(source)
    assert len(sr.load(older)) == 2


def test_a_folder_gives_its_newest_whole_snapshot(tmp_path):
    buffer, writer = filled()
    (tmp_path / "notes.txt").write_text("not a snapshot")
    for name in ("c.h5", "b.h5", "a.h5"):
        write(writer, "0 1T")
        buffer.save(tmp_path / name)
    h5py.File(tmp_path / "model.h5", "w").close()
    os.utime(tmp_path / "a.h5", (0, 0))
    assert len(sr.load(tmp_path)) == 3
    damage(tmp_path / "a.h5")
    os.truncate(tmp_path / "b.h5", 1000)
    with pytest.warns(UserWarning, match=r"c\.h5.* is used.*a\.h5"):
        assert len(sr.create(None, scalar_schema(), 100, restore=tmp_path)) == 1
    damage(tmp_path / "c.h5")
    with pytest.raises(sr.FormatError, match="no snapshot"):
        sr.create(None, scalar_schema(), 100, restore=tmp_path)


def test_bad_arguments_write_nothing(tmp_path):
    buffer = stamped(tmp_path / "ring")
    for error, target, options in [
        (sr.SchemaError, "a.h5", {"compression": "lzf"}),
        (sr.SchemaError, "a.h5", {"compression": "gzip:10"}),
        (sr.SchemaError, "a.h5", {"max_stall": -1}),
        (sr.NotFound, "missing/a.h5", {}),
        (sr.AlreadyExists, "ring", {}),
        (sr.AlreadyExists, ".", {}),
    ]:
        with pytest.raises(error):
            buffer.save(tmp_path / target, **options)
    for options in ({"keep": 0}, {"every_seconds": 0}, {"every_steps": -1}):
        with pytest.raises(sr.SchemaError):
            sr.Snapshotter(buffer, tmp_path / "folder", **options)
    assert names(tmp_path) == ["ring"]


def save_on_a_full_disk(buffer, path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    for compression in (None, "gzip"):
        with pytest.raises(sr.NoSpace, match=r"snapshot\.h5"):
            buffer.save(path, compression=compression)


@forked
def test_a_full_disk_leaves_the_previous_snapshot(path, processes):
    buffer = stamped()
    buffer.save(path)
    stamp(buffer.writer(), range(800))
    processes.join(processes.start(save_on_a_full_disk, buffer, path))
    assert (names(path.parent), len(sr.load(path))) == (["snapshot.h5"], 0)


@forked
def test_snapshots_of_running_collectors_are_whole(path, processes):
    buffer = stamped(capacity=3000, lanes=3, width=64)
    for _ in range(3):
        processes.start_and_wait(collect, buffer)
    until(lambda: min(it["steps_written"] for it in buffer.stats()["lanes"]) > 1000)
    for _ in range(8):
        buffer.save(path)
        loaded = sr.load(path)
        for steps, lane in zip(actions(loaded), loaded.stats()["lanes"], strict=True):
            assert steps == [*range(lane["steps_written"] - len(steps), lane["steps_written"])]
            assert len(steps) > 850


def save_for_ever(ready, buffer, path, max_stall=10):
    buffer.save(path)
    ready()
    with pytest.raises(sr.Timeout, match="max_stall"):
        while True:
            buffer.save(path, max_stall=max_stall)


@forked
def test_killed_saves_leave_a_whole_snapshot_and_one_temporary_at_most(path, processes):
    buffer = stamped(width=512)
    stamp(buffer.writer(), range(800), 512)
    for _ in range(4):
        saver = processes.start_and_wait(save_for_ever, buffer, path)
        until(lambda: len(names(path.parent)) > 1)
        processes.kill(saver)
        assert len(names(path.parent)) <= 2
        assert actions(sr.load(path.parent)) == [[*range(800)]]
    buffer.save(path)
    assert names(path.parent) == ["snapshot.h5"]


@forked
def test_a_save_that_hangs_is_given_up_and_the_collector_goes_on(path, processes):
    buffer = stamped(width=2048)
    writer = buffer.writer()
    stamp(writer, range(700), 2048)
    saver = processes.start_and_wait(save_for_ever, buffer, path, 0.05)

    def stop_it_for_a_lap():
        os.kill(saver.pid, signal.SIGSTOP)
        stamp(writer, range(1400), 2048)
        os.kill(saver.pid, signal.SIGCONT)
        saver.join(random.uniform(0.01, 0.1))
        return not saver.is_alive()

    until(stop_it_for_a_lap)
    assert (saver.exitcode, names(path.parent)) == (0, ["snapshot.h5"])
    assert len(actions(sr.load(path))[0]) >= 700


def test_a_snapshotter_goes_by_steps_and_keeps_the_newest(tmp_path):
    buffer, folder = stamped(), tmp_path / "new" / "folder"
    writer = buffer.writer()
    with sr.Snapshotter(buffer, folder, every_steps=10, keep=2):
        (folder / "best.h5").write_text("the user's own")
        for number in (1, 2, 3):
            stamp(writer, range(number * 10 - 10, number * 10))
            until((folder / f"snapshot-00000{number}.h5").exists)
        stamp(writer, range(30, 35))
    assert names(folder) == ["best.h5", "snapshot-000003.h5", "snapshot-000004.h5"]
    assert (len(sr.load(folder / "snapshot-000003.h5")), len(sr.load(folder))) == (30, 35)


def test_a_snapshotter_goes_by_the_clock_and_on_from_an_earlier_one(tmp_path):
    buffer = stamped()
    (tmp_path / ".snapshot-000007.h5.0.tmp").write_text("left by a kill")
    buffer.save(tmp_path / "snapshot-999999.h5")
    with sr.Snapshotter(buffer, tmp_path, every_seconds=0.01, keep=1):
        until(lambda: "snapshot-999999.h5" not in names(tmp_path))
    (name,) = names(tmp_path)
    assert int(name.removeprefix("snapshot-").removesuffix(".h5")) > 1_000_000


def test_a_snapshotter_warns_tries_again_and_raises_at_the_end(tmp_path, recwarn):
    buffer, folder = stamped(), tmp_path / "folder"
    snapshotter = sr.Snapshotter(buffer, folder, every_steps=1)
    folder.rmdir()
    folder.touch()
    stamp(buffer.writer(), [0])
    assert "tried again" in str(until(lambda: recwarn.list)[0].message)
    folder.unlink()
    stamp(buffer.writer(), [1])
    until((folder / "snapshot-000001.h5").exists)
    folder.rename(tmp_path / "moved")
    folder.touch()
    with pytest.raises(sr.Error, match="folder"):
        snapshotter.close()
    snapshotter.close()


def test_a_forked_child_leaves_its_parents_snapshotter_alone(tmp_path):
    with sr.Snapshotter(stamped(), tmp_path) as snapshotter:
        if (child := os.fork()) == 0:
            snapshotter.close()
            del snapshotter
            os._exit(0)
        assert (os.waitpid(child, 0)[1], names(tmp_path)) == (0, [])
    assert names(tmp_path) == ["snapshot-000001.h5"]
