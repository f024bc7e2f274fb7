"""Loading LeRobot data sets. tests/lerobot compares with the library itself."""

import collections
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import av
import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest

import stepring as sr
from lerobot_files import TOP, change_info, shown_steps, write, write_table, write_video

FILES = Path(__file__).parents[1] / "files"
FIRST_VIDEO = f"videos/{TOP}/chunk-000/file-000.mp4"
FIRST_DATA = "data/chunk-000/file-000.parquet"

pytestmark = pytest.mark.filterwarnings("error")


def assert_refused(folder, *words):
    with pytest.raises(sr.FormatError) as refusal:
        sr.load(folder, "demos")
    assert all(word in str(refusal.value) for word in words), refusal.value
    assert sr.list_buffers() == []
    assert not [it for it in threading.enumerate() if it.name.startswith("stepring-camera")]


@pytest.mark.parametrize("name", ["lerobot_v3_video", "lerobot_v21_video"])
def test_a_sample_holds_what_lerobot_read(name):
    buffer, expected = sr.load(FILES / name), np.load(FILES / f"{name}.expected.npz")
    steps = buffer.read()
    for theirs, values in expected.items():
        ours = steps[theirs.replace("observation", "obs").replace(".", "/")]
        if theirs == TOP:
            assert ours.dtype == np.uint8 and np.abs(ours - values.astype(int)).mean() < 1
        else:
            assert ours.tolist() == values.tolist()
    is_last = np.diff(expected["episode_index"], append=-1) != 0
    assert (steps.truncated == is_last).all() and (steps.has_next != is_last).all()
    assert not steps.terminated.any() and buffer.schema.reward is None


@pytest.mark.parametrize("seed", range(12))
def test_every_step_has_its_own_frame_however_the_files_are_divided(tmp_path, seed):
    random = np.random.default_rng(seed)
    lengths, version = random.integers(1, 30, random.integers(1, 8)).tolist(), 2 + (seed % 3 > 0)
    gap = int(random.choice([0, 3, 45])) * (version == 3)
    write(tmp_path, lengths, version, per_file=int(random.integers(1, 4)), gap=gap)
    total = sum(lengths)
    for capacity, lanes in [(total, None), (int(random.integers(1, total + 1)), None), (total, 3)]:
        steps = sr.load(tmp_path, capacity=capacity, lanes=lanes).read()
        index = steps["index"]
        assert sorted(index) == list(range(total - capacity, total))
        assert shown_steps(steps.obs.images.top) == (index % 28).tolist()
        assert (steps.obs.state[:, 0] == index).all() and (steps.action[:, 0] == index).all()
        assert (steps.truncated == np.isin(index + 1, np.cumsum(lengths))).all()
        assert ((steps.task == "Push.") == (steps.episode_index % 2 == 0)).all()
        going_on = steps[steps.has_next]
        assert shown_steps(going_on.next_obs.images.top) == ((going_on["index"] + 1) % 28).tolist()


@pytest.mark.parametrize("how", ["load", "resized", "lanes", "append"])
def test_each_frame_is_decoded_once(tmp_path, monkeypatch, how):
    write(tmp_path, [9, 20, 4, 11], columns={"observation.images.wrist": "video"})
    buffer = sr.create(None, sr.load(tmp_path).schema, 100)
    decoded, real_open = collections.Counter(), av.open

    class Counting:
        def __init__(self, *arguments, **options):
            self.video = real_open(*arguments, **options)
            self.streams, self.close, self.seek = self.video.streams, self.video.close, None

        def decode(self, stream):
            for frame in self.video.decode(stream):
                decoded[self.video.name, frame.pts, threading.current_thread()] += 1
                yield frame

        def __enter__(self):
            return self

        def __exit__(self, *exception):
            self.close()

    monkeypatch.setattr(av, "open", Counting)
    options = {"load": {}, "resized": {"image_size": (8, 8)}, "lanes": {"lanes": 2}}
    buffer.load(tmp_path) if how == "append" else sr.load(tmp_path, **options[how])
    assert list(decoded.values()) == [1] * 88
    assert len({thread for *_, thread in decoded} - {threading.current_thread()}) == 2


def test_a_load_takes_little_memory_beyond_the_buffer(tmp_path):
    write(tmp_path, [300], size=(480, 640))
    program = f"""
import resource, av, pyarrow.parquet, stepring as sr
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
before, buffer = peak(), sr.load({str(tmp_path)!r})
print(peak() - before - buffer.nbytes, buffer.nbytes)"""
    beyond, held = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert beyond < held / 2


def test_rewards_and_flags(tmp_path):
    columns = {
        "next.reward": np.float32([1, 2, 3, 4, 5]),
        "next.done": [False, False, True, False, False],
        "next.success": [False, True, True, False, False],
    }
    buffer = sr.load(write(tmp_path, [3, 2], columns=columns))
    steps = buffer.read()
    assert steps.reward.tolist() == [1, 2, 3, 4, 5]
    assert steps.terminated.tolist() == columns["next.done"]
    assert steps.truncated.tolist() == [False] * 4 + [True]
    assert list(buffer.schema.extras["next"]) == ["success"]


def test_a_flag_before_the_last_step_splits_no_episode_and_is_kept(tmp_path):
    done = [False, True, True, True, False]
    steps = sr.load(write(tmp_path, [3, 2], columns={"next.done": done})).read()
    assert steps.step.tolist() == [0, 1, 2, 0, 1]
    assert steps.terminated.tolist() == [False, False, True, False, False]
    assert steps["next/done"].tolist() == done


def test_the_names_of_droid(tmp_path):
    columns = {
        "action.gripper": [0.5, 0.25],
        "observation.state.joints": [[1, 2], [3, 4]],
        "is_first": [True, False],
        "is_last": [False, True],
        "is_terminal": [False, True],
        "reward": [0.0, 1.0],
        "discount": [1.0, 1.0],
        "language_instruction": ["Lift.", None],
    }
    steps = sr.load(write(tmp_path, [2], columns=columns)).read()
    assert steps.action.shape == (2, 2) and steps.action_gripper.tolist() == [0.5, 0.25]
    assert steps.obs.state_joints.tolist() == [[1, 2], [3, 4]]
    assert steps.terminated.tolist() == [False, True] and steps.reward.tolist() == [0, 1]
    assert steps.language_instruction.tolist() == ["Lift.", ""]


def test_the_names_of_openpi(tmp_path):
    columns = {TOP: None, "observation.state": None, "action": None}
    columns |= {"wrist_image": "video", "state": [[1.0, 2.0]], "actions": [[3.0, 4.0]]}
    steps = sr.load(write(tmp_path, [1], 2, columns=columns)).read()
    assert sorted(steps.obs.keys()) == ["state", "wrist_image"] and steps.action.tolist() == [
        [3, 4]
    ]


@pytest.mark.parametrize(
    ("suffix", "shape", "dtype"),
    [(".png", (5, 7, 3), "u1"), (".png", (5, 7, 1), "u1"), (".tiff", (5, 7, 1), "u2")],
)
def test_image_files_in_parquet_or_beside_it(tmp_path, suffix, shape, dtype):
    images = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(3, *shape), dtype=dtype)
    files = [cv2.imencode(suffix, image[..., ::-1])[1].tobytes() for image in images]
    (tmp_path / "last").write_bytes(files[2])
    cells = [{"bytes": file, "path": None} for file in files[:2]] + [{"path": "last"}]
    loaded = sr.load(write(tmp_path, [3], columns={TOP: cells})).read().obs.images.top
    assert loaded.dtype == dtype and np.array_equal(loaded, images)


def test_what_no_field_holds_is_named(tmp_path):
    write(tmp_path, [2], columns={"language_events": [[{"role": "user"}], []]})
    with pytest.warns(UserWarning, match='without "language_events"'):
        assert len(sr.load(tmp_path)) == 2


def test_a_column_that_is_no_feature_is_named(tmp_path):
    features = json.loads((write(tmp_path, [2]) / "meta/info.json").read_text())["features"]
    change_info(tmp_path, features={key: it for key, it in features.items() if key != "index"})
    with pytest.warns(UserWarning, match='without "index"'):
        assert len(sr.load(tmp_path)) == 2


def test_a_missing_video(tmp_path):
    (write(tmp_path, [3, 4, 5, 6]) / FIRST_VIDEO.replace("file-000", "file-001")).unlink()
    assert_refused(tmp_path, "file-001.mp4", "missing")


@pytest.mark.parametrize("frames", [1, 6])
def test_a_short_video(tmp_path, frames):
    write_video(write(tmp_path, [3, 4]) / FIRST_VIDEO, range(frames))
    assert_refused(tmp_path, FIRST_VIDEO, "short")


def test_a_short_clip_borrows_no_frame_of_the_next_episode(tmp_path):
    listing = write(tmp_path, [3, 4]) / "meta/episodes/chunk-000/file-000.parquet"
    write_table(
        listing, pq.read_table(listing).to_pydict() | {f"videos/{TOP}/from_timestamp": [0, 0.2]}
    )
    assert_refused(tmp_path, FIRST_VIDEO, "step 2 of episode 0")


def test_a_video_of_another_size(tmp_path):
    video = "videos/chunk-000/observation.images.top/episode_000001.mp4"
    write_video(write(tmp_path, [3, 4], 2) / video, range(4), (48, 32))
    assert_refused(tmp_path, video, "(48, 32)")


@pytest.mark.parametrize("name", [FIRST_VIDEO, FIRST_DATA, "meta/info.json", "meta/tasks.parquet"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_a_file_that_was_cut_short(tmp_path, name, share):
    file = write(tmp_path, [3, 4]) / name
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    assert_refused(tmp_path, name)


@pytest.mark.parametrize("version", [2, 3])
def test_fewer_rows_than_the_metadata_says(tmp_path, version):
    file = min(write(tmp_path, [3, 4], version).glob("data/*/*"))
    pq.write_table(pq.read_table(file)[:-1], file)
    assert_refused(tmp_path, file.name, "rows of episode")


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"action": [[1.0], [2.0, 3.0]]}, "unequal length"),
        ({"action": [1, None]}, "without a value"),
        ({"task_index": [0, 7]}, "task_index 7"),
    ],
)
def test_bad_values(tmp_path, columns, cause):
    assert_refused(write(tmp_path, [2], columns=columns), FIRST_DATA, cause)


@pytest.mark.parametrize("changes", [{"codebase_version": "v1.6"}, {"storage_format": "lance"}])
def test_another_kind_is_not_called_damaged(tmp_path, changes):
    change_info(write(tmp_path, [2]), **changes)
    assert_refused(tmp_path, *changes.values(), "is not read")


@pytest.mark.parametrize("key", ["data_path", "video_path"])
@pytest.mark.parametrize("way", ["../other", "{root}/other", "meta/../../other"])
def test_no_path_leads_out_of_the_folder(tmp_path, key, way):
    folder, other = write(tmp_path / "own", [2]), write(tmp_path / "other", [2])
    template = json.loads((other / "meta/info.json").read_text())[key]
    change_info(folder, **{key: f"{way.format(root=tmp_path)}/{template}"})
    assert_refused(folder, "info.json", "outside")


def test_nor_does_the_path_of_an_image(tmp_path):
    cv2.imwrite(str(tmp_path / "other.png"), np.zeros((4, 4, 3), np.uint8))
    cells = [{"bytes": None, "path": "../other.png"}]
    assert_refused(write(tmp_path / "own", [1], columns={TOP: cells}), FIRST_DATA, "outside")


def test_a_playlist_is_no_video(tmp_path):
    video = write(tmp_path, [2]) / FIRST_VIDEO
    video.rename(video.with_name("other.mp4"))
    video.write_text("ffconcat version 1.0\nfile other.mp4\n")
    assert_refused(tmp_path, FIRST_VIDEO)


def test_the_cache_of_hugging_face_opens(tmp_path):
    folder = write(tmp_path / "snapshots" / "main", [3, 4])
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate([it for it in folder.rglob("*") if it.is_file()]):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    assert shown_steps(sr.load(folder).read().obs.images.top) == list(range(7))


def test_exist_ok_decodes_nothing_and_notices_other_options(tmp_path, monkeypatch):
    options = {"compression": "jpeg", "image_size": (32, 32), "exist_ok": True}
    sr.load(write(tmp_path, [3, 4]), "demos", **options)
    monkeypatch.setattr(av, "open", None)
    assert len(sr.load(tmp_path, "demos", **options)) == 7
    with pytest.raises(sr.Error, match="other options"):
        sr.load(tmp_path, "demos", **options | {"image_size": (32, 40)})


@pytest.mark.parametrize("module", ["av", "pyarrow"])
def test_a_missing_package_is_named(tmp_path, monkeypatch, module):
    write(tmp_path, [2])
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install.*{module}"):
        sr.load(tmp_path)


def test_the_command_inspects_a_folder_with_an_odd_name(tmp_path):
    folder = shutil.copytree(FILES / "lerobot_v3_video", tmp_path / "file:{x} [1] é")
    command = [sys.executable, "-m", "stepring", "inspect", folder.name, "--json"]
    found = json.loads(subprocess.check_output([*command, "--image-size", "8x6"], cwd=tmp_path))
    assert (found["format"], found["steps"], found["episodes"]) == ("lerobot", 21, 3)
    assert found["fields"]["obs/images/top"]["shape"] == [8, 6, 3]
