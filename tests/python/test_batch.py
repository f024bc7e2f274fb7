"""Batch, with NumPy arrays."""

import copy
import pickle

import numpy as np
import pytest

import stepring as sr
from notation import assert_same
from stepring import Batch


@pytest.fixture
def batch():
    pixels = np.arange(10, dtype=np.uint8).reshape(5, 2)
    return Batch({"obs": {"pixels": pixels, "pos": np.arange(5) / 2}, "action": [3, 1, 3, 2, 1]})


def test_columns_are_reached_by_attribute_key_or_path(batch):
    assert batch.obs.pixels is batch["obs"]["pixels"] is batch["obs/pixels"]
    assert (len(batch), list(batch.keys())) == (5, ["obs", "action"])
    assert dict(batch.items()) == dict(batch) == {"obs": batch.obs, "action": batch.action}
    assert "obs/pos" in batch and "obs" in batch
    assert not any(key in batch for key in ("pos", "obs/nope", "action/x", "", 0))
    assert "action" in dir(batch) and "reward" not in dir(batch)


def test_a_missing_key_lists_those_that_there_are(batch):
    for name in ("reward", "typo"):
        with pytest.raises(AttributeError, match=f"{name}.*obs/pixels"):
            getattr(batch, name)
    with pytest.raises(KeyError, match=r"obs/typo.*obs/pixels"):
        batch["obs/typo"]


@pytest.mark.parametrize(
    "index",
    [1, -1, np.int64(2), slice(1, 4), [4, 0, 0], np.arange(5) > 2, np.eye(2, dtype=int), []],
)
def test_any_other_index_picks_rows(batch, index):
    expected = {key: batch[key][index] for key in ("obs/pixels", "obs/pos", "action")}
    assert_same(batch[index], expected)


def test_a_single_item_has_no_length(batch):
    assert [item.action for item in batch] == [3, 1, 3, 2, 1]
    assert batch[0] and batch and not batch[:0] and not Batch()
    for use in (len, list, lambda item: item[0], lambda item: Batch.cat([item])):
        with pytest.raises(TypeError, match="scalar"):
            use(batch[0])
    with pytest.raises(IndexError):
        batch[5]


def test_a_batch_is_made_from_columns_or_rows(batch):
    for data in (batch, batch.to_dict(), list(batch), (item.to_dict() for item in batch)):
        assert_same(Batch(data), batch)
    assert type(batch.to_dict()["obs"]) is dict
    assert Batch({"a/b": [1], "a/c": [2]}).a.keys() == {"b", "c"}
    assert Batch({"info": [{"x": 1}, {"x": 2}]}).info.x.tolist() == [1, 2]


def test_a_new_batch_shares_arrays_but_not_keys(batch):
    for other in (Batch(batch), batch[:], copy.deepcopy(batch)):
        other["obs/more"] = np.zeros(5)
    copy.copy(batch).more = np.zeros(5)
    assert "obs/more" not in batch and "more" not in batch
    assert Batch(batch).action is batch.action


def holds_itself():
    data = {}
    data["rows"] = [data]
    return data


@pytest.mark.parametrize(
    ("data", "named"),
    [
        ({"a": [1, 2], "b": {"c": [1]}}, "'a' has 2, 'b/c' has 1"),
        ({"a": [[1], []]}, "'a'"),
        ({"a": None}, "'a'"),
        ({1: [1]}, "1"),
        ({"a": [1], "a/b": [1]}, "a/b"),
        ({"a/b": [1], "a": [1]}, "'a'"),
        ([{"a": 1}, {"a": {"b": 1}}], "a/b"),
        ([{"a": [1]}, {"a": [1, 2]}], "'a'"),
        ([1, 2], "int"),
        (5, "int"),
        (holds_itself(), "itself"),
    ],
)
def test_what_cannot_be_a_batch_is_refused(data, named):
    with pytest.raises(sr.SchemaError, match=named):
        Batch(data)


def test_keys_can_be_assigned_and_deleted(batch):
    batch.reward = [1, 2, 3, 4, 5]
    batch["obs/pos"] = np.ones(5)
    batch["goal"] = {"x": np.zeros(5)}
    batch["split"] = batch.reward
    del batch["obs/pixels"]
    assert (batch.reward.sum(), batch.obs.pos.sum(), batch.goal.x.shape) == (15, 5, (5,))
    assert batch.obs.keys() == {"pos"}
    with pytest.raises(sr.SchemaError, match="'short' has 2"):
        batch.short = [1, 2]
    with pytest.raises(AttributeError, match="method"):
        batch.split = batch.reward
    assert "short" not in batch


def test_rows_can_be_assigned(batch):
    batch[[0, 1]] = batch[[4, 3]]
    batch[2] = {"obs": {"pixels": [7, 7], "pos": 9}, "action": 8}
    batch[3:] = batch[2]
    assert batch.action.tolist() == [1, 2, 8, 8, 8]
    assert batch.obs.pixels[:, 0].tolist() == [8, 6, 7, 7, 7]


@pytest.mark.parametrize("bad", [{}, {"action": 1.5}, {"action": [1, 2]}, {"action": 1, "more": 1}])
def test_a_bad_assignment_changes_no_row(batch, bad):
    before = copy.deepcopy(batch)
    with pytest.raises(sr.SchemaError, match=r"action|more"):
        batch[1] = {"obs": {"pixels": [0, 0], "pos": 0}, **bad}
    assert_same(batch, before)


def test_cat_and_stack_fill_missing_keys_with_zeros():
    a = Batch({"x": [1, 2], "info": {"tag": np.array([b"a", b"b"])}})
    b = {"x": [3, 4], "y": np.float16([[5], [6]])}
    tags, ys = np.array([b"a", b"b", b"", b""]), np.float16([[0], [0], [5], [6]])
    assert_same(Batch.cat([a, Batch(), b]), {"x": np.arange(1, 5), "info/tag": tags, "y": ys})
    stacked = {
        "x": np.array([[1, 2], [3, 4]]),
        "info/tag": tags.reshape(2, 2),
        "y": ys.reshape(2, 2, 1),
    }
    assert_same(Batch.stack([a, b]), stacked)
    assert_same(Batch.stack([a, b], axis=1), {key: v.swapaxes(0, 1) for key, v in stacked.items()})
    for empty in (Batch.cat([]), Batch.stack([]), Batch([])):
        assert (len(empty), empty.to_dict()) == (0, {})


def test_split_and_group_by(batch):
    assert [part.action.tolist() for part in batch.split(2)] == [[3, 1], [3, 2], [1]]
    assert_same(Batch.cat(batch.split(2)), batch)
    groups = batch.group_by("action")
    assert {key: rows.obs.pos.tolist() for key, rows in groups.items()} == {
        1: [0.5, 2],
        2: [1.5],
        3: [0, 1],
    }
    assert (batch[:0].split(2), batch[:0].group_by("action")) == ([], {})
    for call in (lambda: batch.split(0), lambda: batch.group_by("obs/pixels")):
        with pytest.raises(sr.SchemaError):
            call()


def test_a_batch_pickles(batch):
    for value in (batch, batch[0], batch[0].obs, Batch()):
        assert_same(pickle.loads(pickle.dumps(value)), value)


def test_the_repr_shows_types_shapes_and_small_values(batch):
    assert repr(batch).splitlines() == [
        "Batch(",
        "    'obs/pixels': uint8[5, 2],",
        "    'obs/pos': float64[5] = [0. 0.5 1. 1.5 2. ],",
        "    'action': int64[5] = [3 1 3 2 1],",
        ")",
    ]
