"""Mappings of arrays load through the same code as files."""

import h5py
import numpy as np
import pytest

import stepring as sr

OBS = np.array([[0], [1], [10]], "float32")
STEPS = {"obs": OBS, "action": [5, 6, 7], "reward": [1.0, 2.0, 11.0], "done": [0, 1, 1]}


class Video:
    """Frames that can only be read forwards, and that note how many were asked for at once."""

    dtype = np.dtype("uint8")

    def __init__(self, frames, side=256):
        self.shape, self.next, self.most = (frames, side, side, 3), 0, 0

    def __getitem__(self, rows):
        assert rows.start == self.next, "a row was passed over, or read twice"
        self.next, self.most = rows.stop, max(self.most, rows.stop - rows.start)
        numbers = np.arange(rows.start, rows.stop, dtype="uint8")[:, None, None, None]
        return np.broadcast_to(numbers, (len(numbers), *self.shape[1:]))


def same(first, second):
    np.testing.assert_equal(first.read().to_dict(), second.read().to_dict())


def test_a_mapping_an_open_file_and_its_path_give_the_same_buffer(tmp_path):
    with h5py.File(path := tmp_path / "steps.h5", "w") as file:
        file.update(STEPS)
        file["name"] = [b"a", b"bc", b""]
    with h5py.File(path) as file:
        same(sr.load(file), sr.load(path))
    same(sr.load(STEPS | {"name": [b"a", b"bc", b""]}), sr.load(path))
    steps = sr.load(STEPS).read()
    assert steps.next_obs.ravel().tolist() == [1, 0, 0]
    assert steps.terminated.tolist() == [False, True, True]


@pytest.mark.parametrize(
    "form",
    [
        lambda obs: obs.astype(">f4"),
        lambda obs: np.repeat(obs, 2, axis=1)[:, ::2],
        lambda obs: list(obs),
        lambda obs: np.array([*obs, None], object)[:3],
    ],
    ids=["big-endian", "strided", "list of arrays", "object array"],
)
def test_the_form_of_an_array_does_not_matter(form):
    same(sr.load(STEPS | {"obs": form(OBS)}), sr.load(STEPS))


def test_keys_may_be_paths_and_a_memmap_is_an_array(tmp_path):
    np.save(tmp_path / "x.npy", OBS)
    rest = {key: STEPS[key] for key in ("action", "reward", "done")}
    flat = {"obs/x": np.load(tmp_path / "x.npy", mmap_mode="r"), "obs/y": OBS}
    same(sr.load(flat | rest), sr.load({"obs": {"x": OBS, "y": OBS}} | rest))
    with pytest.raises(sr.SchemaError, match="twice"):
        sr.load(flat | STEPS)


@pytest.mark.parametrize("form", [list, np.array, lambda texts: np.array(texts, object)])
def test_strings_become_text(form):
    texts = ["pick", "", "prends le café"]
    buffer = sr.load(STEPS | {"obs": form(texts), "task": form(texts)})
    steps = buffer.read()
    assert steps.task.tolist() == steps.obs.tolist() == texts
    assert steps.next_obs.tolist() == ["", "", ""] and steps.has_next.tolist() == [1, 0, 0]
    assert buffer.schema.extras["task"] == sr.Field((), "str")


def test_a_ragged_column_varies_in_length():
    tokens = [[1, 2, 3], [4], [5, 6]]
    steps = sr.load(STEPS | {"obs": sr.Ragged(tokens)}).read()
    assert [item.tolist() for item in steps.obs] == tokens
    assert [item.tolist() for item in steps.next_obs] == [[4], [], []]


def test_a_lazy_array_is_read_once_in_order_and_a_little_at_a_time():
    video, ends = Video(90), np.arange(90) % 30 == 29
    steps = sr.load({"obs": video, "action": np.zeros(90), "reward": ends, "done": ends}).read()
    assert video.next == 90 and video.most < 30
    assert steps.obs[:, 0, 0, 0].tolist() == list(range(90))
    assert steps.next_obs[~ends, 0, 0, 0].tolist() == (np.flatnonzero(~ends) + 1).tolist()


def test_a_list_of_mappings_is_a_list_of_episodes():
    episodes = [{"obs": [n, n + 0.5], "action": [n], "reward": [1.0]} for n in range(12)]
    steps = sr.load(episodes).read()
    assert steps.episode.tolist() == steps.action.tolist() == list(range(12))
    assert (steps.next_obs - steps.obs == 0.5).all()


def test_a_dict_of_infos_for_each_step_becomes_extras():
    infos = [{"cost": 1, "note": "a"}, {"cost": 2}, {"cost": 3}]
    with pytest.warns(match="infos/note"):
        assert sr.load(STEPS | {"infos": infos}).read().info.cost.tolist() == [1, 2, 3]


def test_a_buffer_appends_a_mapping():
    buffer = sr.load(STEPS, capacity=20)
    buffer.load(STEPS)
    assert buffer.read().episode.tolist() == [0, 0, 1, 2, 2, 3]


def test_exist_ok_needs_the_same_values():
    first = sr.load(STEPS, "demos", exist_ok=True)
    first.update_priorities(first.read().id, [3, 3, 3])
    same(sr.load(dict(STEPS), "demos", exist_ok=True), first)
    with pytest.raises(sr.Error, match="another mapping"):
        sr.load(STEPS | {"action": [5, 6, 8]}, "demos", exist_ok=True)


def test_bad_mappings_are_refused_and_leave_no_buffer():
    class Short(Video):
        def __getitem__(self, rows):
            return super().__getitem__(rows)[1:]

    class Failing(Video):
        def __getitem__(self, rows):
            raise ZeroDivisionError

    circle = dict(STEPS)
    circle["again"] = circle
    for source, error, words in [
        (STEPS | {"action": [1, 2]}, sr.FormatError, "unequal length"),
        (STEPS | {"obs": [[1], [2, 3], []]}, sr.FormatError, "differ in shape"),
        (STEPS | {"obs": [None] * 3}, sr.FormatError, "None"),
        (STEPS | {"obs": Short(3, 2)}, sr.FormatError, '"obs" in the mapping gave'),
        (STEPS | {"obs": Failing(3, 2)}, ZeroDivisionError, None),
        (circle, sr.FormatError, "contains itself"),
        ({}, sr.FormatError, "obs"),
        (OBS, sr.SchemaError, "ndarray"),
    ]:
        with pytest.raises(error, match=words):
            sr.load(source, "demos")
        assert sr.list_buffers() == []
