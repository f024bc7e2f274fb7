"""Observations and rows in the forms that environments and other buffers give them."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pytest

import stepring as sr
from notation import assert_same, filled, pairs, scalar_schema

NUMBER = sr.Field((), "int64")
REST = {"action": 0, "reward": 0.0, "terminated": False, "truncated": False}


class Named(NamedTuple):
    z: Any
    a: Any


@dataclasses.dataclass
class Struct:
    z: Any
    a: Any


@pytest.mark.parametrize(("kind", "keys"), [(Named, "za"), (Struct, "za"), (Named, "01")])
def test_members_go_by_name_unless_the_schema_numbers_them(kind, keys):
    buffer = sr.create(None, sr.Schema(dict.fromkeys(keys, NUMBER), NUMBER), 30, lanes=3)
    with buffer.writer(0) as writer:
        writer.reset(kind(1, 2))
        writer.step(0, kind(3, 4), 0, False, False)
    buffer.writer(1).extend([{"obs": kind(1, 2), "next_obs": kind(3, 4), **REST}])
    with buffer.vector_writer(1, autoreset="same_step") as writer:
        writer.reset(kind([1], [2]))
        writer.step([0], kind([8], [9]), [0], [True], [False], {"final_obs": kind([3], [4])})
    steps = buffer.read()
    columns = [steps[part][key].tolist() for part in ("obs", "next_obs") for key in keys]
    assert columns == [[value] * 3 for value in (1, 2, 3, 4)]


@pytest.mark.parametrize("kind", [Named, Struct])
def test_a_whole_row_may_have_named_members(kind):
    buffer = sr.create(None, sr.Schema.from_example(kind(0, 0)), 9)
    with buffer.writer() as writer:
        writer.add(kind(1, -1))
        writer.extend([kind(2, -2), kind(3, -3)])
        writer.extend(kind([4, 5], [-4, -5]))
    assert buffer.read().z.tolist() == (-buffer.read().a).tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("obs", "next_obs", "dtype"),
    [
        (np.array([0, 0]), np.float32([0.5, 1]), "float32"),
        (np.array([0, 0]), np.array([1.0, 2.0]), "float64"),
        (np.array([2**24 + 1, 0]), np.float32([0.5, 1]), "float64"),
        ([0, 0], [0.5, 1], "float64"),
        (np.float32([0, 0]), [0.5, 1], "float32"),
        (np.float32([0, 0]), np.array([0.1, 1]), "float64"),
        (np.uint8([0, 0]), [1, 2], "uint8"),
        (np.uint8([0, 0]), [1, 300], "int64"),
        (np.array([b"a"]), np.array([b"abc"]), "S3"),
    ],
)
def test_an_examples_type_holds_both_of_its_observations(obs, next_obs, dtype):
    row = {"obs": {"x": obs}, "next_obs": {"x": next_obs}, **REST}
    buffer = sr.create(None, sr.Schema.from_example(row), 9)
    buffer.writer().add(row)
    assert buffer.schema.obs["x"].dtype == dtype
    assert np.array_equal(buffer.read().next_obs.x, [next_obs])


def test_only_an_episodes_last_step_may_lack_its_observation():
    buffer, writer = filled("0 1", stack=2)
    writer.step(0, None, 0, False, True)
    writer.reset(5)
    with pytest.raises(sr.SchemaError, match="only the last step"):
        writer.step(0, None, 0, False, False)
    assert buffer.read().has_next.tolist() == [True, False]


@pytest.mark.parametrize("how", ["extend", "add", "two calls"])
@pytest.mark.parametrize("keys", [None, ["step"], ["episode"]])
def test_episodes_that_were_read_stay_apart_where_their_observations_meet(how, keys):
    steps = filled("0 0 0", "0 0", "0 0 0T")[0].read()
    labels = {"id", "lane", "episode", "step"} - set(keys) if keys else ()
    rows = sr.Batch({key: value for key, value in steps.items() if key not in labels})
    buffer = sr.create(None, scalar_schema(), 30)
    with buffer.writer() as writer:
        for part in {"extend": [rows], "add": rows, "two calls": rows.split(3)}[how]:
            (writer.add if how == "add" else writer.extend)(part)
    assert_same(buffer.read(), steps, ["priority"])


def test_steps_that_were_left_out_cut_an_episode_and_a_callers_own_labels_do_not():
    steps, buffer = filled("0 0 0 0 0")[0].read(), sr.create(None, scalar_schema(), 30, lanes=2)
    buffer.writer(0).extend(steps[[0, 1, 3]])
    own = [{"obs": 0, "next_obs": 0, **REST, "step": step, "episode": "a"} for step in (8, 16)]
    buffer.writer(1).extend(own)
    assert buffer.read().step.tolist() == [0, 1, 0, 0, 1]
    assert set(pairs(buffer.read())) == {(0, 0)}
