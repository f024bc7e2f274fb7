"""Schemas without a reward, and writing, listing and describing whole episodes."""

import contextlib
import pickle

import cv2
import gymnasium
import h5py
import numpy as np
import pytest

import stepring as sr
from notation import assert_same, every, filled, go_on, pairs, scalar_schema, table
from stepring.gymnasium import Record, RecordVector

NUMBER = sr.Field((), "int32")


def unrewarded(**extras):
    return sr.create(None, sr.Schema(NUMBER, NUMBER, None, extras), 100)


def steps(rows=4, count=3, **more):
    return {"obs": np.arange(rows), "action": np.arange(count), "reward": np.ones(count), **more}


def test_without_a_reward_batches_lack_it_and_step_ignores_it(tmp_path):
    buffer = unrewarded()
    assert buffer.schema.reward is None
    assert pickle.loads(pickle.dumps(buffer.schema)) == buffer.schema
    with buffer.writer() as writer:
        writer.reset(0)
        for obs, reward in enumerate([None, 1.5, {"any": "thing"}], 1):
            writer.step(7, obs, reward, obs == 3, False)
        with pytest.raises(sr.SchemaError, match='no place for "reward"'):
            writer.add_episode(steps())
    buffer.save(tmp_path / "steps.h5")
    buffer.export(tmp_path / "flat.h5", "d4rl")
    copies = [sr.load(tmp_path / "steps.h5", lanes=lanes) for lanes in (1, 2)]
    for copy in buffer, *copies, sr.load(tmp_path / "flat.h5"):
        assert pairs(every(copy)) == [(0, 1), (1, 2), (2, 3)]
        for batch in copy.sample(2), copy.read(), every(copy, sr.Episodes()), copy.episodes():
            assert not {"reward", "total_reward"} & set(batch.keys())
    assert (buffer.stats()["mean_return"], buffer.stats()["mean_length"]) == (None, 3)


@pytest.mark.parametrize("vector", [False, True])
def test_an_environments_rewards_can_be_dropped(vector):
    env = gymnasium.make_vec("CartPole-v1", 4) if vector else gymnasium.make("CartPole-v1")
    schema = sr.Schema.from_env(env)
    buffer = sr.create(None, sr.Schema(schema.obs, schema.action, None), 100, lanes=4)
    with contextlib.closing((RecordVector if vector else Record)(env, buffer)) as recorded:
        recorded.reset(seed=0)
        recorded.step(recorded.action_space.sample())
    assert len(buffer) == (4 if vector else 1) and "reward" not in buffer.read()


def test_what_needs_a_reward_says_so(tmp_path):
    buffer = unrewarded()
    buffer.writer().add_episode({"obs": [0, 1, 2], "action": [0, 0]})
    for call in [
        lambda: buffer.sampler(sr.Transitions(3, 0.9)),
        lambda: buffer.sampler(sr.Sequences(2, gamma=0.9)),
        lambda: buffer.sampler(hindsight=sr.Hindsight(np.subtract)),
        lambda: sr.discounted_returns(buffer.read(), gamma=0.9),
        lambda: buffer.export(tmp_path / "steps", "tianshou"),
        lambda: buffer.export(tmp_path / "steps", "ding"),
        lambda: buffer.export(tmp_path / "steps-v0", "minari"),
    ]:
        with pytest.raises(sr.SchemaError, match=r'needs a reward|under "reward"'):
            call()
    assert not list(tmp_path.iterdir())


def test_a_files_reward_is_left_out_with_a_warning(tmp_path):
    filled("0 1 2T")[0].save(tmp_path / "steps.h5")
    buffer = unrewarded()
    with pytest.warns(UserWarning, match='without "reward"'):
        buffer.load(tmp_path / "steps.h5")
    assert pairs(buffer.read()) == [(0, 1), (1, 2)]


@pytest.mark.parametrize(
    ("flags", "terminated", "truncated"),
    [
        ({}, False, True),
        ({"terminated": True}, True, False),
        ({"terminated": np.False_}, False, True),
        ({"terminated": 1, "truncated": True}, True, True),
        ({"terminated": [0, 0, 1.0]}, True, False),
        ({"terminated": np.zeros(3, bool), "truncated": np.zeros((3, 1))}, False, True),
    ],
)
@pytest.mark.parametrize("rows", [3, 4])
def test_an_episode_ends_as_its_flags_say(flags, terminated, truncated, rows):
    buffer = sr.create(None, scalar_schema(), 100)
    ids = buffer.writer().add_episode(steps(rows, **flags), priority=[1, 2, 3])
    read = buffer.read()
    assert ids.tolist() == read.id.tolist()
    assert pairs(read) == [(0, 1), (1, 2), (2, 3 if rows == 4 else 0)]
    assert read.has_next.tolist() == [True, True, rows == 4]
    assert read.terminated.tolist() == [False, False, terminated]
    assert read.truncated.tolist() == [False, False, truncated]
    assert read.priority.round().tolist() == [1, 2, 3]
    assert buffer.episodes().whole.tolist() == [True]


def test_an_episode_does_not_continue_the_open_one():
    buffer, writer = filled("5 0")
    writer.add_episode(steps())
    assert buffer.episodes().length.tolist() == [1, 3]
    assert len(writer.add_episode(steps(1, 0))) == 0


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        (steps(5), "5 rows for 3 steps"),
        (steps(2), "2 rows for 3 steps"),
        (steps(reward=[1, 2]), '"reward" has shape'),
        (steps(terminated=[0, 1, 1]), "at step 1"),
        (steps(truncated=[1, 0, 0]), "at step 0"),
        (steps(3, has_next=[True, False, True]), "at step 1"),
        (steps(terminated=[0, 1]), '"terminated" has shape'),
        (steps(terminated="yes"), "terminated"),
        (steps(3, next_obs=[1, 7, 3]), "no one episode"),
        (steps(other=[1, 2, 3]), 'no place for "other"'),
        ({"obs": [0, 1]}, '"action" is missing'),
        ({"obs": [0, 1], "action": [0]}, '"reward" is missing'),
        ({"action": [0], "reward": [0]}, '"obs" is missing'),
        ([steps()], "dict of arrays"),
    ],
)
def test_a_bad_episode_writes_nothing_and_cuts_nothing(episode, message):
    buffer, writer = filled("7 8")
    with pytest.raises(sr.SchemaError, match=message):
        writer.add_episode(episode)
    go_on(writer, "9T")
    assert pairs(buffer.read()) == [(7, 8), (8, 9)]


@pytest.mark.parametrize("rows", [4, 5])
@pytest.mark.parametrize("stack", [1, 3])
def test_episodes_of_every_kind_of_value_can_be_copied(rows, stack, tmp_path):
    rng = np.random.default_rng(0)
    obs = {
        "camera": sr.Field((32, 32), "uint8", compression="jpeg"),
        "depth": sr.Field((4, 4), "uint16", stack=stack, compression="lossless"),
        "points": sr.Field((None, 2), "float32", max_length=9),
    }
    schema = sr.Schema(obs, NUMBER, None, {"task": sr.Field((), "str")})
    images = rng.integers(256, size=(rows, 32, 32), dtype="uint8")
    files = [cv2.imencode(".jpg", it, [cv2.IMWRITE_JPEG_QUALITY, 30])[1].tobytes() for it in images]
    depth, points = rng.integers(999, size=(rows, 4, 4)), [np.ones((n, 2)) for n in range(rows)]
    buffer, copy = sr.create(None, schema, 50), sr.create(None, schema, 50)
    obs = {"obs": {"camera": files, "depth": depth}, "obs/points": points}
    ids = buffer.writer().add_episode(obs | {"action": range(4), "task": list("abcd")})

    episode = buffer.episode(ids[2])
    assert episode.obs.points.lengths.tolist() == [0, 1, 2, 3]
    assert episode.next_obs.points.lengths.tolist() == [1, 2, 3, 4 if rows == 5 else 0]
    assert (episode.obs.depth.reshape(4, -1, 4, 4)[:, -1] == depth[:4]).all()
    buffer.save(tmp_path / "steps.h5")
    with h5py.File(tmp_path / "steps.h5") as file:
        assert file["obs/camera/values"][:].tobytes() == b"".join(files)

    copy.writer().add_episode(episode)
    kept = ["obs/depth", "next_obs/depth", "task", "has_next", "truncated", "priority"]
    expected, found = (it.get(ids, fields=kept) for it in (buffer, copy))
    assert set(found.keys()) == {"id", *(key.split("/")[0] for key in kept)}
    assert_same(found, expected, ignore=["priority"])


def test_an_episode_is_found_by_any_step_that_is_held():
    buffer, _writer = filled("0 1 2 3 4T", "10 11 12X", "20 21", capacity=8)
    listed = buffer.episodes()
    assert listed.length.tolist() == [2, 2, 1] and listed.total_reward.tolist() == [7, 23, 21]
    assert listed.whole.tolist() == [False, True, False]
    assert set(buffer.episode(listed.id[1], fields="obs").keys()) == {"obs", "id"}
    for id in (1, 5, 99, -1):
        with pytest.raises(KeyError):
            buffer.episode(id)
    with pytest.raises(sr.SchemaError, match="3 ids"):
        buffer.episode(listed.id)


def test_an_episode_longer_than_a_piece_of_rewards_is_summed_whole():
    buffer = sr.create(None, scalar_schema(), 30_000)
    with buffer.writer() as writer:
        for count in (20_000, 1, 9000):
            writer.add_episode(steps(count, count))
    assert buffer.episodes().total_reward.tolist() == [20_000, 1, 9000]


def test_episode_numbers_in_place_of_ids_are_noticed(recwarn):
    buffer, _writer = filled(*["0 1 2 3T"] * 4)
    episodes = buffer.episodes()
    buffer.sampler(episodes=episodes.id)
    buffer.sampler(episodes=buffer.read().id)
    assert len(episodes) == 4 and not recwarn.list
    with pytest.warns(UserWarning, match="episodes' numbers"):
        buffer.sampler(episodes=episodes.episode[1:])
    with pytest.raises(KeyError, match="episode's number"):
        buffer.describe(episodes=episodes.episode)


def test_a_table_has_no_episodes():
    buffer = table(3)
    for call in [
        buffer.episodes,
        lambda: buffer.episode(0),
        lambda: buffer.describe(episodes=[0]),
        lambda: buffer.sampler(episodes=[0]),
        lambda: buffer.writer().add_episode({"x": [1]}),
    ]:
        with pytest.raises(sr.SchemaError, match="no episodes"):
            call()


def test_describe_is_over_finite_values_and_keeps_a_small_deviation():
    fields = {
        "x": sr.Field((3,), "float64"),
        "image": sr.Field((8, 8), "uint8", compression="lossless"),
        "tokens": sr.Field((None, 2), "int32", max_length=5),
        "text": sr.Field((), "str"),
    }
    rng, rows = np.random.default_rng(0), 6000
    x = np.stack([rng.normal(1e9, 1e-3, rows), np.full(rows, 0.1), np.full(rows, np.nan)], 1)
    x[:3, 0] = np.nan, np.inf, -np.inf
    image = rng.integers(256, size=(rows, 8, 8))
    tokens = [rng.integers(9, size=(row % 3, 2)) for row in range(rows)]
    buffer = sr.create(None, sr.Schema.table(fields), rows)
    assert np.isnan(buffer.describe()["x"]["mean"]).all()
    buffer.writer().extend({"x": x, "image": image, "tokens": tokens, "text": [""] * rows})

    described = buffer.describe()
    assert described.keys() == {"x", "image", "tokens"}
    assert (described["x"]["nonfinite"], described["image"]["nonfinite"]) == (rows + 3, 0)
    np.testing.assert_allclose(described["x"]["std"], [x[3:, 0].std(), 0, np.nan], rtol=1e-5)
    np.testing.assert_equal(described["x"]["max"], [x[3:, 0].max(), 0.1, np.nan])
    std = described["image"]["std"]
    assert (std.shape, std.dtype) == (image.shape[1:], "float64")
    np.testing.assert_allclose(std, image.std(0))
    np.testing.assert_allclose(described["tokens"]["mean"], np.concatenate(tokens).mean(0))
    assert buffer.describe("x").keys() == {"x"}
    for key in ("text", "y"):
        with pytest.raises(sr.SchemaError, match=f'"{key}".*no stored field of numbers'):
            buffer.describe([key])
