"""A field of size zero, such as a Box with no obstacles in it, works like any other."""

import gymnasium as gym
import h5py
import numpy as np
import pytest

import stepring as sr
from notation import assert_same, flat
from stepring.gymnasium import Record

NUMBER, NOTHING = sr.Field((), "int64"), sr.Field((0,), "float32")
OBSERVATIONS = {
    "beside another": {"place": NUMBER, "none": NOTHING},
    "alone": {"none": sr.Field((3, 0), "float16")},
    "stacked": {"place": NUMBER, "none": sr.Field((0, 2), "bool", stack=3, pad="zero")},
}


@pytest.fixture(params=OBSERVATIONS)
def buffer(request):
    fields = OBSERVATIONS[request.param]
    extras = {"memory": sr.Field((0,), "int8", mutable=True)}
    buffer = sr.create(None, sr.Schema(fields, NOTHING, extras=extras), 12)

    def seen(place):
        return {key: place if key == "place" else [] for key in fields}

    with buffer.writer() as writer:
        for time in range(20):
            if time % 4 == 0:
                writer.reset(seen(0))
            writer.step([], seen(time % 4 + 1), time, time % 4 == 3, False)
    return buffer


@pytest.mark.parametrize("unit", [sr.Transitions(2, 0.5), sr.Sequences(2), sr.Episodes()])
def test_it_is_drawn_leased_and_updated(buffer, unit):
    sampler, field = buffer.sampler(unit, sr.Prioritized()), buffer.schema.obs["none"]
    batch = sampler.sample(5)
    shape = (field.stack,) * (field.stack > 1) + field.shape
    assert batch.obs.none.shape == batch.reward.shape + shape
    assert batch.action.shape == (*batch.reward.shape, 0)
    assert buffer.update(batch.id, {"memory": batch.memory}).any()
    with sampler.lease(2) as lease:
        assert lease[0].obs.none.shape == lease[0].reward.shape + shape


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("options", [{}, {"capacity": 100}])
def test_it_is_saved_and_loaded(buffer, tmp_path, compression, options):
    buffer.save(tmp_path / "saved.h5", compression=compression)
    loaded = sr.load(tmp_path / "saved.h5", **options)
    assert_same(loaded.read(), buffer.read(), ["id", "episode", "step", "priority"])
    with h5py.File(tmp_path / "saved.h5") as file:
        assert file["action"][:].shape[1:] == (0,)


@pytest.mark.filterwarnings("ignore:.*missed")
def test_it_is_recorded_and_copied(buffer, tmp_path):
    with sr.Recorder(buffer, tmp_path):
        pass
    copy = sr.create(None, buffer.schema, 50)
    copy.writer().extend(sr.load(tmp_path).read())
    assert_same(copy.read(), buffer.read(), ["id", "episode", "step", "priority"])


def test_a_table_may_hold_nothing_else(tmp_path):
    buffer = sr.create(None, sr.Schema.table({"x": NOTHING}), 5)
    buffer.writer().extend({"x": np.zeros((7, 0))})
    buffer.save(tmp_path / "saved.h5")
    assert sr.load(tmp_path / "saved.h5").sample(9).x.shape == (9, 0)


def test_an_env_may_have_empty_spaces():
    env, spaces = gym.make("FrozenLake-v1"), gym.spaces
    space = spaces.Dict(at=env.observation_space, box=spaces.Box(0, 1, (0,)), group=spaces.Dict())
    env = gym.wrappers.TransformObservation(env, lambda at: space.sample() | {"at": at}, space)
    buffer = sr.create(None, sr.Schema.from_env(env), 9)
    env = Record(env, buffer)
    env.reset()
    env.step(0)
    shapes = {key: value.shape for key, value in flat(buffer.sample(2).obs).items()}
    assert shapes == {"at": (2,), "box": (2, 0)}


def test_a_reward_may_not_be_empty_nor_an_empty_field_huge():
    with pytest.raises(sr.SchemaError, match="holds nothing"):
        sr.Schema(NUMBER, NUMBER, NOTHING)
    with pytest.raises(sr.SchemaError, match="limit"):
        sr.Schema.table({"x": sr.Field((0, 2**62), "float32")})
