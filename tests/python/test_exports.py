"""Exports, read with h5py and loaded back. tests/frameworks opens them with their libraries."""

import json
import os
import resource
import subprocess
import sys
import threading

import h5py
import numpy as np
import pytest

import stepring as sr
from filing import SAMPLES, STEP_KEYS, assert_holds, load_quietly, steps_of, transitions, write

pytestmark = pytest.mark.filterwarnings("error")
FORMATS = ["tianshou", "d4rl", "ding", "minari"]
SCHEMA = sr.Schema(sr.Field((2,), "float32"), sr.Field((), "int64"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "exported"


def filled(steps, schema=SCHEMA, capacity=100):
    buffer = sr.create(None, schema, capacity)
    with buffer.writer() as writer:
        writer.extend(steps)
    return buffer


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("lengths", "capacity"), [([4, 3, 5], 100), ([4, 3, 5], 8), ([70_000, 1, 500], 71_000)]
)
def test_what_is_exported_loads_back(path, format, lengths, capacity):
    buffer = filled(transitions(lengths), capacity=capacity)
    buffer.export(path, format)
    expected = steps_of(buffer)
    if format == "ding":
        expected["action"] = expected["action"][:, None]
    assert_holds(sr.load(path), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_an_empty_buffer(path, format):
    sr.create(None, SCHEMA, 10, lanes=2).export(path, format)
    assert len(load_quietly(path)) == 0


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("tianshou210_priovec_gzip.hdf5", "tianshou"),
        ("tianshou210_vector_uneven.hdf5", "tianshou"),
        ("tianshou051_her.hdf5", "tianshou"),
        ("tianshou031_stack4_lastobs.hdf5", "tianshou"),
        ("tianshou031_stack4_lastobs.hdf5", "tianshou-frames"),
        ("d4rl_cartpole_nonext.hdf5", "d4rl"),
        ("tianshou031_dict_noneinfo.hdf5", "d4rl"),
        ("minari_blackjack_tuple-v0", "minari"),
        ("minari_pong_jpeg-v0", "minari"),
    ],
)
def test_a_sample_file_survives_an_export(path, name, format):
    buffer = load_quietly(SAMPLES / name)
    buffer.export(path, format)
    before, after = buffer.read().to_dict(), sr.load(path)
    np.testing.assert_allclose(after.read().priority, before.pop("priority"), rtol=1e-6)
    del before["id"]
    assert_holds(after, before)


def test_d4rl_marks_cuts_and_the_ends_of_lanes_as_timeouts(path):
    steps = transitions([2, 2])
    steps["terminated"][:] = steps["truncated"][:] = False
    extras = {"logp": steps["reward"], "state": steps["reward"], "info": {"x": steps["reward"]}}
    rows = steps | extras
    schema = sr.Schema.from_example(sr.Batch(rows)[0].to_dict())
    buffer = sr.create(None, schema, 100, lanes=3)
    for lane in (0, 1):
        buffer.writer(lane).extend(rows)
    buffer.export(path, "d4rl")
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["timeouts"], [0, 1, 0, 1, 0, 1, 0, 0])
        np.testing.assert_array_equal(file["next_observations"][4:], steps["next_obs"])
        assert file["terminals"].dtype == bool and not file["terminals"][:].any()
        assert all(name in file for name in ("logp", "infos/state", "infos/x"))


def test_minari_has_one_more_observation_than_steps(path):
    steps = transitions([2])
    filled(steps).export(path, "minari")
    with h5py.File(path / "data/main_data.hdf5") as file:
        np.testing.assert_array_equal(file["episode_0/observations"][:, 0], [0, 1, 2])
        np.testing.assert_array_equal(file["episode_0/rewards"], steps["reward"])
    metadata = json.loads((path / "data/metadata.json").read_text())
    assert (metadata["total_steps"], metadata["dataset_id"]) == (2, "exported-v0")


def with_some_successors_unknown(tmp_path):
    """Episodes that end terminated, truncated and open without a last observation, and one with."""
    columns = transitions([4, 3, 5])
    del columns["next_obs"]
    columns["terminated"][-1] = False
    buffer = sr.create(None, SCHEMA, 100)
    buffer.load(write(tmp_path / "in.h5", columns))
    with buffer.writer() as writer:
        writer.extend(transitions([2]))
    return buffer


@pytest.mark.parametrize("format", ["d4rl", "ding"])
def test_a_step_without_its_successor_is_kept_and_marked(path, tmp_path, format):
    buffer = with_some_successors_unknown(tmp_path)
    buffer.export(path, format)
    back = sr.load(path)
    assert_holds(back, steps_of(buffer, ("obs", "next_obs", "has_next", "terminated", "step")))
    # No learner may bootstrap from the zeros that stand for a successor.
    assert np.flatnonzero(back.read().truncated).tolist() == [6, 11]


@pytest.mark.parametrize("format", ["tianshou", "minari"])
def test_a_format_that_cannot_mark_an_unknown_successor_refuses_it(path, tmp_path, format):
    with pytest.raises(sr.SchemaError, match="last observation"):
        with_some_successors_unknown(tmp_path).export(path, format)
    assert os.listdir(tmp_path) == ["in.h5"]


@pytest.mark.parametrize("format", ["tianshou", "d4rl"])
def test_last_observations_are_left_out_when_asked(path, tmp_path, format):
    buffer = with_some_successors_unknown(tmp_path)
    buffer.export(path, format, without=["next_obs"])
    back = sr.load(path)
    assert_holds(back, steps_of(buffer, ("obs", "action", "reward", "terminated", "step")))
    assert np.flatnonzero(~back.read().has_next).tolist() == [3, 6, 11, 13]


def test_a_file_without_successors_or_flags_loads_back(path):
    steps = transitions([3])
    steps["terminated"][:] = False
    filled(steps).export(path, "d4rl", without=["next_obs"])
    assert sr.load(path).read().has_next.tolist() == [True, True, False]


@pytest.mark.parametrize("format", ["tianshou", "ding"])
def test_text_that_would_stop_a_learner_is_refused_until_it_is_left_out(path, format):
    schema = sr.Schema(SCHEMA.obs, SCHEMA.action, extras={"task": sr.Field((), "S4")})
    buffer = filled(transitions() | {"task": [b"push"] * 12}, schema)
    with pytest.raises(sr.SchemaError, match=r'without=\["task"\]'):
        buffer.export(path, format)
    for key in ("tusk", "obs"):
        with pytest.raises(sr.SchemaError, match=f'"{key}" cannot be left out'):
            buffer.export(path, format, without=["task", key])
    assert not path.exists()
    buffer.export(path, format, without=["task"])
    assert len(back := sr.load(path)) == 12 and not back.schema.extras


def test_extras_whose_names_mean_something_else_are_kept_apart_or_refused(path):
    steps, number = transitions(), sr.Field((), "float32")
    extras = {"state": number, "info": {"state": number}}
    rows = steps | {"state": steps["reward"], "info": {"state": -steps["reward"]}}
    buffer = filled(rows, sr.Schema(SCHEMA.obs, SCHEMA.action, extras=extras))
    for format, place in [("d4rl", "infos/state"), ("ding", "info.state")]:
        with pytest.raises(sr.SchemaError, match=f"both .* at .{place}"):
            buffer.export(path, format)
        buffer.export(path, format, without=["info"])
        with h5py.File(path) as file:
            np.testing.assert_array_equal(file[place], steps["reward"])


def test_single_frames_are_refused_where_tianshou_would_stack_them_otherwise(path):
    buffer = sr.create(None, sr.Schema(sr.Field((), "int64", stack=2), SCHEMA.action), 10)
    with buffer.writer() as writer:
        writer.reset([1, 2])
        writer.step(0, [2, 3], 0.0, True, False)
    with pytest.raises(sr.SchemaError, match="different frames"):
        buffer.export(path, "tianshou-frames")


@pytest.mark.parametrize("format", ["tianshou", "d4rl", "minari"])
def test_a_field_without_values(path, format):
    schema = sr.Schema({"x": SCHEMA.obs, "none": sr.Field((0,), "float32")}, SCHEMA.action)
    steps = transitions()
    steps |= {key: {"x": steps[key], "none": np.zeros((12, 0))} for key in ("obs", "next_obs")}
    filled(steps, schema).export(path, format)
    assert_holds(sr.load(path), steps)


def test_minaris_file_has_what_h5py_expects_of_many_episodes_and_members(path):
    steps, names = transitions([2] * 700), [f"é{number}" for number in range(12)]
    extras = {name: sr.Field((), "float16") for name in names}
    rows = steps | {name: np.full(1400, at) for at, name in enumerate(names)}
    filled(rows, sr.Schema(SCHEMA.obs, SCHEMA.action, extras=extras), 2100).export(path, "minari")
    with h5py.File(path / "data/main_data.hdf5", "a") as file:
        file["episode_700/rewards"] = [1.0]
        file["episode_3"].attrs["seed"] = 5
    with h5py.File(path / "data/main_data.hdf5") as file:
        assert len(file) == 701
        assert dict(file["episode_3"].attrs) == {"id": 3, "total_steps": 2, "seed": 5}
        rewards = np.concatenate([file[f"episode_{number}/rewards"] for number in range(700)])
        np.testing.assert_array_equal(rewards, steps["reward"])
        infos = file["episode_699/infos"]
        assert [infos[name][:].tolist() for name in names] == [[0, at, at] for at in range(12)]


def test_a_minari_export_keeps_little_for_each_episode(path):
    episodes = 20_000
    sr.create("many", SCHEMA, 2 * episodes).writer().extend(transitions([1] * episodes))
    code = """if True:
        import sys, stepring as sr
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
        buffer = sr.attach("many")
        buffer.read()
        before = peak()
        buffer.export(sys.argv[1], "minari")
        print(peak() - before)
    """
    assert int(subprocess.check_output([sys.executable, "-c", code, path])) < 1500 * episodes


def test_what_a_format_cannot_hold_is_refused(path, tmp_path):
    nested = sr.Schema({"a": SCHEMA.obs}, SCHEMA.action, {"b": sr.Field((), "float32")})
    for schema, format, message in [
        (nested, "ding", "obs"),
        (nested, "tianshou", "reward"),
        (nested, "minari", "reward"),
        (SCHEMA, "tianshou-frames", "stack"),
        (SCHEMA, "csv", "d4rl"),
        (sr.Schema.table({"a": SCHEMA.obs}), "d4rl", "table"),
    ]:
        with pytest.raises(sr.SchemaError, match=message):
            sr.create(None, schema, 10).export(path, format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", FORMATS)
def test_only_an_earlier_export_is_replaced(path, tmp_path, format):
    filled(transitions([9])).export(path, format)
    filled(transitions([2])).export(path, format)
    assert len(sr.load(path)) == 2
    (tmp_path / "project/data").mkdir(parents=True)
    (tmp_path / "project/data/notes").write_text("mine")
    with pytest.raises(sr.AlreadyExists):
        filled(transitions()).export(tmp_path / "project", format)
    assert (tmp_path / "project/data/notes").read_text() == "mine"
    on_disk = sr.create(tmp_path / "buffer", SCHEMA, 10)
    with pytest.raises(sr.AlreadyExists):
        on_disk.export(tmp_path / "buffer", format)
    with pytest.raises(sr.NotFound):
        on_disk.export(tmp_path / "no/folder", format)


@pytest.mark.parametrize("format", FORMATS)
def test_a_full_disk_keeps_the_old_export(path, tmp_path, format):
    filled(transitions([2])).export(path, format)
    sr.create("large", SCHEMA, 60_000).writer().extend(transitions([50_000]))
    code = f"import stepring, sys; stepring.attach('large').export(sys.argv[1], {format!r})"
    child = subprocess.run(
        [sys.executable, "-c", code, path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)),
        capture_output=True,
        text=True,
    )
    assert "NoSpace" in child.stderr
    assert len(sr.load(path)) == 2
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_beside_a_collector_has_whole_consecutive_steps(path, format):
    schema = sr.Schema(sr.Field((4096,), "int64"), sr.Field((1,), "int64"))
    buffer = sr.create(None, schema, 1000)
    stop = threading.Event()

    def collect():
        with buffer.writer() as writer:
            writer.reset(np.zeros(4096, int))
            for step in iter(lambda: buffer.steps_written, None):
                writer.step([step], np.full(4096, step + 1), 0, False, False)
                if stop.is_set():
                    return

    thread = threading.Thread(target=collect)
    thread.start()
    try:
        buffer.wait_for(2000, timeout=60)
        buffer.export(path, format)
    finally:
        stop.set()
        thread.join()
    steps = steps_of(sr.load(path), STEP_KEYS)
    np.testing.assert_array_equal(steps["action"][:, 0], steps["action"][0] + np.arange(999))
    assert (steps["obs"] == steps["action"]).all()
    assert (steps["next_obs"] == steps["action"] + 1).all()


@pytest.mark.parametrize("format", ["d4rl", "minari"])
def test_what_is_replaced_passes_on_its_modes(path, tmp_path, format):
    def modes():
        return {it: it.stat().st_mode & 0o777 for it in tmp_path.rglob("*")}

    filled(transitions([9])).export(path, format)
    for made in modes():
        made.chmod(0o710 if made.is_dir() else 0o640)
    before = modes()
    filled(transitions([2])).export(path, format)
    assert (modes(), len(sr.load(path))) == (before, 2)


def test_another_buffers_file_is_not_replaced(path):
    other = sr.create(path, SCHEMA, 10)
    with pytest.raises(sr.AlreadyExists, match="file of a buffer"):
        filled(transitions()).export(path, "d4rl")
    assert sr.attach(path).capacity == other.capacity


@pytest.mark.parametrize("format", ["d4rl", "minari"])
def test_a_protected_file_is_not_replaced(path, format):
    # In a user namespace, root is bound by a file's mode like anyone else.
    prefix = ["unshare", "--user"] if os.geteuid() == 0 else []
    if subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("no user namespace can be made here")
    filled(transitions([9])).export(path, format)
    (path / "data/main_data.hdf5" if path.is_dir() else path).chmod(0o444)
    code = f"import stepring as sr, sys; sr.load(sys.argv[1]).export(sys.argv[1], {format!r})"
    child = subprocess.run([*prefix, sys.executable, "-c", code, path], capture_output=True)
    assert b"is protected" in child.stderr
