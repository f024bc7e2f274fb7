"""Handing a model's state to collectors. tests/frameworks has the states of real models."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import stepring as sr
from notation import table


def test_any_keys_types_and_number_of_arrays_come_back():
    state = {
        "many": {f"layer/{at}.weight": np.full(at % 3, at, np.int16) for at in range(2000)},
        "": [np.arange(6.0).reshape(2, 3).T, (np.ones(3, ">i4"), np.array(True))],
        ("obs", 1): {0: np.ones(2, ml_dtypes.bfloat16), None: np.ones(1, ml_dtypes.float8_e5m2)},
        "plain": [None, "text", b"\0bytes", 2**80, float("inf"), {}, np.array([1j])],
    }
    with sr.Weights("policy", state):
        fetched = sr.Weights("policy").fetch()
    np.testing.assert_equal(fetched, state)
    assert repr(fetched) == repr(state)


def test_only_a_newer_state_is_fetched_until_the_creator_closes():
    with sr.Weights(None, {"w": np.zeros(3)}, version=40) as weights:
        theirs = pickle.loads(pickle.dumps(weights))
        assert theirs.version is None
        first = theirs.fetch()
        assert (theirs.version, theirs.fetch()) == (40, None)
        weights.publish({"w": np.ones(3)})
        weights.publish({"w": np.full(3, 2.0)})
        assert (theirs.fetch()["w"][0], theirs.version, first["w"][0]) == (2, 42, 0)
    with pytest.raises(sr.Closed):
        theirs.fetch()


def test_another_handle_than_the_creators_may_publish():
    with sr.Weights("policy", np.zeros(3)) as creator:
        sr.Weights("policy").publish(np.ones(3))
        assert creator.fetch().tolist() == [1, 1, 1] and creator.version == 1


def test_a_state_larger_than_a_field_lies_in_several(monkeypatch):
    monkeypatch.setattr("stepring._weights._PART_BYTES", 1000)
    with sr.Weights(None, [np.arange(5000)]) as weights:
        assert np.array_equal(weights.fetch()[0], np.arange(5000))


def test_bad_input_is_named_and_changes_nothing():
    with sr.Weights("policy", {"w": np.zeros(3)}) as weights:
        with pytest.raises(sr.SchemaError, match=r"state\['w'\]\[0\] is of type function"):
            weights.publish({"w": [lambda: 0]})
        with pytest.raises(sr.SchemaError, match="larger state"):
            weights.publish({"w": np.zeros(10_000)})
        with pytest.raises(sr.SchemaError, match="version"):
            weights.publish({"w": np.ones(3)}, version=0.5)
        assert (weights.fetch()["w"][0], weights.version) == (0, 0)
    table(name="other")
    with pytest.raises(sr.SchemaError, match="no Weights"):
        sr.Weights("other")


def check_states(ready, weights):
    ready()
    while weights.version != 200:
        if (state := weights.fetch()) is not None:
            assert all((array == weights.version).all() for array in state)


def test_nobody_fetches_half_an_update(processes):
    with sr.Weights(None, [np.zeros(5000)] * 4) as weights:
        collector = processes.start_and_wait(check_states, weights)
        for version in range(1, 201):
            weights.publish([np.full(5000, version)] * 4)
        processes.join(collector)
