"""NumPy's archives and Python's pickles, in and out."""

import pickle
import zipfile

import numpy as np
import pytest

import stepring as sr
from filing import assert_holds, leaves, load_quietly, transitions

STEPS = transitions()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "steps.npz"


def refused(path, words):
    with pytest.raises(sr.FormatError, match=words) as caught:
        sr.load(path, "demos")
    assert path.name in str(caught.value) and sr.list_buffers() == []
    return str(caught.value)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, lambda it: it.astype(">f4")])
def test_however_an_array_is_stored(path, save, form):
    save(path, **STEPS | {"obs": form(STEPS["obs"]), "next_obs": form(STEPS["next_obs"])})
    assert_holds(sr.load(path), STEPS)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_of_many_blocks(path, save):
    obs = np.random.default_rng(0).integers(0, 4, (700, 7001), dtype="uint8")
    save(path, obs=obs, action=np.arange(700), done=np.arange(700) % 100 == 99)
    assert_holds(sr.load(path), {"obs": obs})
    assert_holds(sr.load(path, capacity=150), {"obs": obs[-150:]})
    steps = sr.load(path, lanes=3).read()
    np.testing.assert_array_equal(steps.obs, obs[steps.action])


def test_text_bytes_and_pickled_dicts(path):
    texts = ["prends le café", "", "😀"] * 4
    obs = {"obs": {"a": STEPS["obs"]}, "next_obs": {"a": STEPS["next_obs"]}}
    extras = {"task": texts, "note": np.array(texts, object), "tag": [b"ab"] * 12}
    np.savez(path, **STEPS | obs | extras)
    assert_holds(sr.load(path), obs | extras)


def test_what_no_field_can_hold_is_named(path):
    odd = {"when": np.zeros(12, "M8[s]"), "pairs": np.zeros(12, [("é", "f4")]), "x": [None] * 12}
    np.savez(path, **STEPS, **odd)
    with pytest.warns(UserWarning, match="pairs.*when.*x"):
        assert_holds(sr.load(path), STEPS)


class Touch:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_executed(path, tmp_path):
    touch = Touch(witness := tmp_path / "witness")
    np.savez(path, **STEPS, odd=np.array([touch] * 12))
    (pickled := tmp_path / "steps.pkl").write_bytes(pickle.dumps(STEPS | {"odd": touch}))
    for source in (path, pickled):
        with pytest.warns(UserWarning, match="odd"):
            assert_holds(sr.load(source), STEPS)
    assert not witness.exists()


@pytest.mark.parametrize("kind", ["stored", "deflated", "pickle"])
def test_damage_is_an_error_or_harmless(path, kind):
    (np.savez_compressed if kind == "deflated" else np.savez)(path, **STEPS)
    whole = pickle.dumps(STEPS) if kind == "pickle" else path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    refused(path, "truncated|cut short")
    for at in np.random.default_rng(0).integers(0, len(whole), 60):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            steps = load_quietly(path).read()
        except sr.FormatError:
            continue
        if kind != "pickle":
            np.testing.assert_array_equal(steps.obs, STEPS["obs"])


def test_a_small_pickle_cannot_stand_for_endless_data(tmp_path):
    tree = {"x": np.zeros(1 << 16)}
    for _ in range(12):
        tree = dict.fromkeys("abcdefgh", tree)
    (path := tmp_path / "tree.pkl").write_bytes(pickle.dumps(tree))
    refused(path, "far more data")


def test_other_valid_files_are_not_called_damaged(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    assert "damaged" not in refused(path, "without NumPy arrays")
    path.write_bytes(pickle.dumps(3))
    assert "damaged" not in refused(path, "pickle")
    with path.open("wb") as file:
        np.save(file, np.zeros(3))
    assert "damaged" not in refused(path, "one NumPy array")


@pytest.mark.parametrize("steps", [3, 400])
def test_an_export_opens_in_numpy_and_loads_again(path, steps):
    rng = np.random.default_rng(0)
    obs = {"pixels": rng.integers(0, 255, (steps + 1, 32, 32), "uint8"), "x": np.arange(steps + 1)}
    episode = {"obs": obs, "action": rng.random((steps, 2), "float32"), "terminated": True}
    episode |= {"task": ["café" * (n % 3) for n in range(steps)], "good": np.ones(steps, bool)}
    buffer = sr.load([episode, episode])
    buffer.export(path, "npz")
    with np.load(path, allow_pickle=False) as arrays:
        np.testing.assert_array_equal(arrays["observations/pixels"][:steps], obs["pixels"][:-1])
        assert arrays["task"].tolist() == episode["task"] * 2 and "rewards" not in arrays
        assert arrays["terminals"].sum() == 2 and arrays["good"].dtype == bool
    again = sr.load(path)
    assert again.schema == buffer.schema
    assert_holds(again, {key: it for key, it in leaves(buffer.read()).items() if key != "id"})
    assert [it.name for it in path.parent.iterdir()] == [path.name]


def test_an_export_refuses_what_numpy_would_pickle(path):
    buffer = sr.load(STEPS | {"tokens": sr.Ragged([[1]] * 11 + [[1, 2]])})
    with pytest.raises(sr.SchemaError, match=r"npz.*tokens"):
        buffer.export(path, "npz")
    assert not path.exists()
