"""A call with many rows stores just what the same rows would, written one by one."""

import numpy as np
import pytest

import stepring as sr

pytestmark = pytest.mark.filterwarnings("ignore:.*never written")


def make_schema(rng):
    width = int(rng.choice([1, 3, 17, 48, 200]))
    obs = {"a": sr.Field(width, "float32", stack=int(rng.choice([1, 1, 3])))}
    if rng.random() < 0.5:
        obs["b"] = sr.Field((), "uint8")
    reward = [sr.Field((), "float32"), sr.Field(2, "float64"), None][rng.integers(3)]
    extras = {"value": sr.Field(2, "int16", mutable=True), "note": sr.Field((), "int64")}
    return sr.Schema(obs, sr.Field(int(rng.integers(8)), "int8"), reward, extras)


def draw(rng, field, rows):
    """Few distinct values, so that an observation often equals another by chance."""
    return np.ones((rows, *field.shape), field.dtype) * rng.integers(
        3, size=(rows,) + (1,) * len(field.shape)
    ).astype(field.dtype)


def group(rng, fields, rows):
    return {key: draw(rng, field, rows) for key, field in fields.items()}


def extras(rng, schema, rows):
    given = group(rng, schema.extras, rows)
    return given if rng.random() < 0.7 else {"note": given["note"]}


def transitions(rng, schema, rows):
    frames, rarely = group(rng, schema.obs, rows + 1), rng.choice([0, 0.02, 0.3])
    given = {
        "obs": {key: value[:-1].copy() for key, value in frames.items()},
        "next_obs": {key: value[1:] for key, value in frames.items()},
        "action": draw(rng, schema.action, rows),
        "terminated": rng.random(rows) < rarely,
        "truncated": rng.random(rows) < rarely,
        **extras(rng, schema, rows),
    }
    for value in given["obs"].values():
        value[rng.random(rows) < rarely] += 5
    optional = {
        "has_next": rng.random(rows) >= rarely,
        "priority": rng.random(rows) * 3,
        "episode": np.cumsum(rng.random(rows) < rarely),
    }
    given |= {key: value for key, value in optional.items() if rng.random() < 0.4}
    return given | ({"reward": draw(rng, schema.reward, rows)} if schema.reward else {})


def pick(value, index):
    if isinstance(value, dict):
        return {key: pick(member, index) for key, member in value.items()}
    return None if value is None else value[index]


def assert_alike(one, other):
    rows, expected = one.read(), other.read()
    np.testing.assert_equal(rows.to_dict(), expected.to_dict())
    for key in ("steps_written", "episodes", "mean_return", "mean_length"):
        assert one.stats()[key] == other.stats()[key]


@pytest.mark.parametrize("seed", range(40))
def test_extend_is_like_add_for_each_row(seed):
    rng = np.random.default_rng(seed)
    schema, capacity = make_schema(rng), int(rng.choice([7, 90, 2000]))
    whole, single = (sr.create(None, schema, capacity) for _ in range(2))
    with whole.writer() as bulk, single.writer() as each:
        for rows in rng.integers(1, 300, 3):
            given = transitions(rng, schema, rows)
            assert bulk.extend(given).tolist() == [each.add(pick(given, it)) for it in range(rows)]
            assert_alike(whole, single)


@pytest.mark.parametrize("seed", range(12))
def test_extend_keeps_whole_stacks_and_their_episodes(seed):
    rng = np.random.default_rng(seed)
    schema = make_schema(rng)
    source, whole, single = (sr.create(None, schema, 1000) for _ in range(3))
    source.writer().extend(transitions(rng, schema, 200))
    steps = source.read()
    whole.writer().extend(steps)
    with single.writer() as each:
        for row in range(len(steps)):
            each.add(steps[row])
    assert_alike(whole, single)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("autoreset", ["next_step", "same_step", None])
def test_a_vector_call_is_like_one_call_for_each_env(seed, autoreset):
    rng = np.random.default_rng(seed)
    schema, envs = make_schema(rng), int(rng.choice([4, 17, 23]))
    whole, single = (sr.create(None, schema, envs * 9, envs) for _ in range(2))
    bulk, each = (
        it.vector_writer(envs, autoreset=autoreset or "disabled") for it in (whole, single)
    )
    first = group(rng, schema.obs, envs)
    bulk.reset(first)
    each.reset(first)

    def write(writer, given, chosen):
        if autoreset is None:
            return writer.add(given, envs=chosen)
        values = [given.get(key) for key in ("action", "next_obs", "reward")]
        info = {"final_obs": given["obs"]} if autoreset == "same_step" else None
        extras = {key: given[key] for key in schema.extras if key in given}
        flags, priority = (given["terminated"], given["truncated"]), given.get("priority")
        return writer.step(*values, *flags, info, extras=extras, priority=priority, envs=chosen)

    for _ in range(int(rng.choice([10, 90], p=[0.8, 0.2]))):
        chosen = rng.permutation(envs)[: int(rng.choice([envs, 5]))]
        given = transitions(rng, schema, len(chosen))
        ids = [write(each, pick(given, [at]), [env])[0] for at, env in enumerate(chosen)]
        assert write(bulk, given, chosen).tolist() == ids
    assert_alike(whole, single)


def test_a_long_extend_stops_at_a_lease_and_says_how_far_it_came():
    buffer = sr.create(None, sr.Schema.table({"x": sr.Field((), "int64")}), 100)
    writer = buffer.writer()
    writer.extend({"x": np.arange(100)})
    with buffer.sampler(order=sr.Fifo()).lease(1) as lease:
        with pytest.raises(sr.Timeout) as error:
            writer.extend({"x": np.arange(100, 1000)})
        assert lease[0].x == 0
    written = buffer.steps_written
    assert f"The first {written - 100} of 900 rows" in str(error.value)
    assert buffer.read().x.tolist() == list(range(written - 100, written))
