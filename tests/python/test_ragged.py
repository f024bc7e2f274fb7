"""Ragged, and what a Batch does with it and with text."""

import copy
import pickle

import numpy as np
import pytest

import stepring as sr
from stepring import Batch, Ragged

ITEMS = [[1, 2, 3], [], [4], [5, 6]]
TEXTS = ["a", "", "é", "a"]


def lists(ragged):
    return [lists(item) for item in ragged] if isinstance(ragged, Ragged) else ragged.tolist()


@pytest.fixture
def batch():
    return Batch({"x": Ragged(ITEMS), "s": np.array(TEXTS, object), "n": np.arange(4)})


def test_the_parts_of_a_ragged():
    ragged = Ragged([np.array([1, 2], "int16"), [], np.array([3], "int16")])
    assert (ragged.values.tolist(), ragged.values.dtype, len(ragged)) == ([1, 2, 3], "int16", 3)
    assert (ragged.offsets.tolist(), ragged.offsets.dtype) == ([0, 2, 2, 3], "int64")
    assert ragged.lengths.tolist() == [2, 0, 1]
    assert ragged.padded().tolist() == [[1, 2], [0, 0], [3, 0]]
    assert ragged.padded(3, -1)[2].tolist() == [3, -1, -1]
    assert ragged.padded(3, -1, side="left").tolist() == [[-1, 1, 2], [-1] * 3, [-1, -1, 3]]
    assert Ragged([[], np.ones((2, 3))]).padded().shape == (2, 2, 3)
    assert (len(Ragged([])), Ragged([]).padded().shape) == (0, (0, 0))
    assert lists(Ragged([b"ab", b""])) == [[97, 98], []]
    for bad in (lambda: ragged.padded(1), lambda: ragged.padded(value=0.5)):
        with pytest.raises(sr.SchemaError, match="cannot pad"):
            bad()


@pytest.mark.parametrize("items", [[1, 2], ["ab"], [[1], [[1, 2]]], [[None]], 3])
def test_what_cannot_be_a_ragged_is_refused(items):
    with pytest.raises(sr.SchemaError, match="list of arrays"):
        Ragged(items)


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@pytest.mark.parametrize(
    "index", [0, -1, np.int8(1), np.s_[1:], np.s_[::-1], np.s_[3:1], [1, 1, 0], [], np.s_[..., 1]]
)
def test_an_index_picks_as_in_numpy(shape, index):
    model = np.array(ITEMS, object).reshape(shape)[index]
    picked = Ragged(ITEMS).reshape(shape)[index]
    assert lists(picked) == (model if isinstance(model, list) else model.tolist())
    if isinstance(picked, Ragged):
        assert picked.lengths.shape == model.shape
        assert picked.offsets[[0, -1]].tolist() == [0, len(picked.values)]
    with pytest.raises(IndexError):
        Ragged(ITEMS)[4]


def test_rows_are_picked_split_and_grouped(batch):
    assert (lists(batch[3].x), batch[2].s) == ([5, 6], "é")
    assert lists(batch[batch.n != 1].x) == [[1, 2, 3], [4], [5, 6]]
    assert [lists(part.x) for part in batch.split(3)] == [ITEMS[:3], ITEMS[3:]]
    assert np.shares_memory(batch.split(3)[1].x.values, batch.x.values)
    assert lists(batch.group_by("s")["a"].x) == [[1, 2, 3], [5, 6]]
    assert "Ragged(int64[4, None])" in repr(batch)
    with pytest.raises(sr.SchemaError, match="'x'"):
        batch.group_by("x")


def test_batches_are_joined(batch):
    joined = Batch.cat([batch[2:], {"n": [7]}, {"n": [8], "x": [[9, 9]], "s": ["z"]}])
    assert (lists(joined.x), lists(joined.s)) == ([[4], [5, 6], [], [9, 9]], ["é", "a", "", "z"])
    assert lists(Batch.stack([batch[:2], batch[2:]]).x) == [ITEMS[:2], ITEMS[2:]]
    assert lists(Batch.stack([batch[:2], batch[2:]], axis=1).x) == [ITEMS[::2], ITEMS[1::2]]
    again = Batch(list(batch))
    assert (lists(again.x), lists(again.s), again.s.dtype) == (ITEMS, TEXTS, object)


def test_rows_are_assigned_whole_or_not_at_all(batch):
    batch[1] = {"x": [7, 8], "s": "a longer text", "n": 0}
    batch[[3, 0]] = batch[1:3]
    expected = [[4], [7, 8], [4], [7, 8]]
    assert (lists(batch.x), lists(batch.s)) == (expected, ["é", "a longer text"] * 2)
    assert type(batch.s[1]) is str
    for bad in ({"x": [0.5], "n": 9}, {"x": [[1, 2]], "n": 9}, {"x": [1], "n": 0.5}):
        with pytest.raises(sr.SchemaError, match="cannot assign"):
            batch[0] = bad | {"s": "no"}
    assert (lists(batch.x), batch.s[0], batch.n[0]) == (expected, "é", 2)


def test_a_batch_is_pickled_and_copied(batch):
    for other in (pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch)):
        assert (lists(other.x), lists(other.s)) == (ITEMS, TEXTS)
        assert not np.shares_memory(other.x.values, batch.x.values)


def test_map_arrays_changes_a_raggeds_values_and_keeps_its_items():
    batch = sr.Batch({"obs": {"x": [1, 2]}, "tokens": sr.Ragged([[1, 2, 3], [4]])})
    doubled = batch.map_arrays(lambda array: 2.0 * array)
    assert doubled.obs.x.tolist() == [2, 4] and batch.obs.x.tolist() == [1, 2]
    assert [item.tolist() for item in doubled.tokens] == [[2, 4, 6], [8]]
    assert batch.map_arrays(np.sum).to_dict() == {"obs": {"x": 3}, "tokens": 10}
    with pytest.raises(sr.SchemaError, match="keep their number"):
        batch.map_arrays(lambda array: array[:1])
