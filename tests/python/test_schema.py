"""Declaring schemas, and reading them from environments and examples."""

import copy
import pickle
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import stepring as sr
from notation import assert_same, filled, table
from stepring import Field, Schema

INT = Field((), "int64")


def env_of(observation_space, action_space=None):
    action_space = action_space or spaces.Discrete(2)
    return SimpleNamespace(observation_space=observation_space, action_space=action_space)


def test_a_field_is_a_value_however_it_is_spelled():
    field = Field((3,), "float32")
    assert field == Field(3, np.float32) == Field([np.int8(3)], ">f4") != Field(3, "f4", stack=2)
    assert (field.shape, field.dtype, field.stack, field.mutable) == ((3,), np.float32, 1, False)
    assert len({field, pickle.loads(pickle.dumps(field)), Field((), "S3")}) == 2
    with pytest.raises(AttributeError):
        field.shape = (4,)


@pytest.mark.parametrize(
    "schema",
    [
        Schema({"b": Field(2, "uint8", stack=3, pad="zero"), "a": {"é": INT}}, INT),
        Schema(INT, INT, {"x": Field((), "f2", mutable=True)}, {"tag": Field((), "S8")}),
        Schema.table({"obs": INT, "terminated": Field((), bool), 'say "hi"': INT}),
    ],
)
def test_a_schema_survives_repr_pickle_and_a_buffer(schema):
    sr.create("kept", schema, 10)
    copies = [eval(repr(schema)), pickle.loads(pickle.dumps(schema)), copy.deepcopy(schema)]
    assert {*copies, sr.attach("kept").schema} == {schema}


def test_a_schema_shows_its_parts_whatever_their_order():
    schema = Schema({"b": INT, "a": INT}, INT, extras={"more": {"x": INT}})
    assert schema == Schema({"a": INT, "b": INT}, INT, extras={"more": {"x": INT}})
    assert schema != Schema.table(schema.fields)
    assert (schema.obs, schema.action) == ({"a": INT, "b": INT}, INT)
    assert (schema.reward, schema.extras) == (Field((), "float32"), {"more": {"x": INT}})
    schema.obs.clear()
    assert schema.fields.keys() == {"obs", "action", "reward", "more"}


def nested(depth):
    return {"k": nested(depth - 1)} if depth else INT


def cyclic():
    fields = {}
    fields["again"] = fields
    return fields


def test_keys_nest_sixteen_deep():
    assert Schema.table(nested(16)).fields == nested(16)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        *[(lambda t=t: Field((), t), "type") for t in (object, "U4", "S", complex, None, "nope")],
        (lambda: Field((-1,), "f4"), "shape"),
        (lambda: Field((2.5,), "f4"), "shape"),
        (lambda: Field(None, "f4"), "shape"),
        (lambda: Schema(Field((2**40, 2**40), "f4"), INT), "obs"),
        (lambda: Schema(Field((), "f4", stack=0), INT), "stack"),
        (lambda: Schema(Field((), "f4", stack=2, pad="edge"), INT), "edge"),
        (lambda: Schema(INT, Field((), "f4", stack=2)), "action"),
        (lambda: Schema.table({"obs": Field((), "f4", stack=2)}), "stack"),
        (lambda: Schema(Field((), "f4", mutable=True), INT), "mutable"),
        (lambda: Schema(INT, Field((), "f4", mutable=True)), "mutable"),
        (lambda: Schema({"a/b": INT}, INT), "a/b"),
        (lambda: Schema({7: INT}, INT), "7"),
        (lambda: Schema({"a": {}}, INT), "obs/a"),
        (lambda: Schema((4,), INT), "obs"),
        (lambda: Schema(INT, INT, extras=INT), "extras"),
        (lambda: Schema(INT, INT, extras={"reward": INT}), "reward"),
        (lambda: Schema(INT, INT, extras={"next_obs": {"a": INT}}), "next_obs"),
        (lambda: Schema(INT, INT, extras={"mask": INT}), "mask"),
        (lambda: Schema.table({"id": {"a": INT}}), "id"),
        (lambda: Schema.table({}), "no fields"),
        (lambda: Schema.table(nested(17)), "16"),
        (lambda: Schema.table(cyclic()), "itself"),
        (lambda: Schema.from_example(cyclic()), "itself"),
        (lambda: Schema.from_example({"note": None}), "note"),
        (lambda: Schema.from_example({"ragged": [[1], []]}), "ragged"),
        (lambda: Schema.from_example({"id": 1, "x": 2}), "id"),
        (lambda: Schema.from_env("CartPole-v1"), "environment"),
        (lambda: Schema.from_env(env_of(spaces.Sequence(spaces.Discrete(2)))), "Sequence"),
        (lambda: Schema.from_env(env_of(spaces.OneOf([spaces.Discrete(2)]))), "OneOf"),
        (lambda: Schema.from_env(env_of(spaces.Box(0, 1, (8, 8, 4))), stack=4), "first axis"),
        (lambda: Schema.from_env(env_of(spaces.Box(0, 1, (4,))), stack={"typo": 4}), "typo"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(make, named):
    with pytest.raises(sr.SchemaError, match=named):
        make()


def test_every_space_of_fixed_size_can_be_stored():
    space = spaces.Dict(
        box=spaces.Box(0, 1, (2, 3), np.float64),
        choices=spaces.MultiDiscrete([3, 4]),
        bits=spaces.MultiBinary(5),
        mission=spaces.Text(6, charset="abé"),
        pair=spaces.Tuple([spaces.Discrete(3)] * 12),
        seed=0,
    )
    schema = Schema.from_env(env_of(space))
    assert schema.obs == {
        "box": Field((2, 3), "float64"),
        "choices": Field(2, "int64"),
        "bits": Field(5, "int8"),
        "mission": Field((), "str", max_length=12),
        "pair": {str(place): INT for place in range(12)},
    }
    buffer, obs = sr.create(None, schema, 4), space.sample()
    with buffer.writer() as writer:
        writer.reset(obs)
        writer.step(0, space.sample(), 0, True, False)
    pair = {str(place): value for place, value in enumerate(obs["pair"])}
    assert_same(buffer.read()[0].obs, obs | {"pair": pair}, ignore=["mission"])
    assert buffer.read().obs.mission[0] == obs["mission"]


def test_a_vector_env_gives_the_schema_of_one_env():
    expected = Schema(Field(4, "float32"), INT, Field(2, "f8"), {"logp": INT})
    for env in (gym.make("CartPole-v1"), gym.make_vec("CartPole-v1", 3)):
        assert Schema.from_env(env, reward=Field(2, "f8"), extras={"logp": INT}) == expected


def test_stack_applies_to_every_key_or_to_those_named():
    frames = spaces.Box(0, 255, (4, 2), np.uint8)
    env = env_of(spaces.Dict(a=frames, b=spaces.Dict(c=frames)))
    plain, stacked = Field((4, 2), "uint8"), Field(2, "uint8", stack=4, pad="zero")
    assert Schema.from_env(env, stack=4, pad="zero").obs == {"a": stacked, "b": {"c": stacked}}
    for stack in ({"b": 4}, {"b": {"c": 4}}, {"b/c": 4, "a": 1}):
        assert Schema.from_env(env, stack=stack, pad="zero").obs == {
            "a": plain,
            "b": {"c": stacked},
        }


def test_each_key_of_an_observation_keeps_its_type():
    space = spaces.Dict(pixels=spaces.Box(0, 255, (2,), np.uint8), pos=spaces.Box(0, 1, (), float))
    buffer = sr.create(None, Schema.from_env(env_of(space)), 10)
    writer, obs = buffer.writer(), {"pixels": np.uint8([1, 255]), "pos": np.float64(0.1)}
    for pixel in (255, 1.7, 300):
        writer.reset(obs)
        if pixel == 255:
            writer.step(0, obs, 0, False, False)
            continue
        with pytest.raises(sr.SchemaError, match="pixels"):
            writer.step(0, obs | {"pixels": [1, pixel]}, 0, False, False)
    assert len(buffer) == 1
    assert_same(buffer.sample(1)[0].next_obs, obs)


def test_from_example_infers_either_kind():
    obs = {"pixels": np.zeros((2, 2), np.uint8), "cards": (1, True)}
    row = {
        "obs": obs,
        "action": 1,
        "reward": 0,
        "terminated": False,
        "truncated": False,
        "logp": 0.5,
    }
    obs_fields = {"pixels": Field((2, 2), "uint8"), "cards": {"0": INT, "1": Field((), bool)}}
    schema = Schema.from_example(row | {"next_obs": obs})
    assert schema == Schema(obs_fields, INT, extras={"logp": Field((), "float64")})
    assert Schema.from_example(row).fields.keys() == row.keys()
    for example in (row, row | {"next_obs": obs, "priority": 2}):
        buffer = sr.create(None, Schema.from_example(example), 4)
        buffer.writer().add(example)
        assert buffer.read().logp.tolist() == [0.5]


def test_a_step_that_was_read_is_an_example_of_its_schema():
    for buffer in (table(1), filled("0 1")[0]):
        assert Schema.from_example(buffer.read()[0]) == buffer.schema
