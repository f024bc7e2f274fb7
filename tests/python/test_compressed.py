"""A lossless field gives what a plain one gives, in a fraction of the memory."""

import os
import pickle
import random

import numpy as np
import pytest

import stepring as sr
from notation import assert_identical

SIDE = 24


def schema_of(compression, stack=3, pad="repeat"):
    frame = sr.Field((SIDE, SIDE), "uint8", stack=stack, pad=pad, compression=compression)
    state = sr.Field((40,), "float32", compression=compression)
    extras = {"map": sr.Field((9, 7), "int16", compression=compression)}
    return sr.Schema({"frame": frame, "state": state}, sr.Field((), "int64"), extras=extras)


class Game:
    """A few pixels change at each step, and now and then all of them."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.frame = np.zeros((SIDE, SIDE), np.uint8)

    def observe(self):
        changed = self.rng.random(self.frame.shape) < self.rng.choice([0, 0.01, 0.01, 0.05, 1])
        self.frame = np.where(changed, self.rng.integers(256, size=changed.shape), self.frame)
        state = np.resize(self.frame, 40) / np.float32(3)
        return {"frame": self.frame.astype(np.uint8), "state": state.astype(np.float32)}


def play(buffers, steps, seed):
    """Writes the same resets, cuts, steps and changes of writer into each buffer."""
    game, chance = Game(seed), random.Random(seed)
    writers, is_open = [buffer.writer(0) for buffer in buffers], False
    for step in range(steps):
        if chance.random() < 0.02:
            for writer in writers:
                writer.close()
            writers, is_open = [buffer.writer(0) for buffer in buffers], False
        while not is_open or chance.random() < 0.03:
            obs, is_open = game.observe(), True
            for writer in writers:
                writer.reset(obs)
        obs, ends = game.observe(), chance.random() < 0.05
        extras = {"map": np.full((9, 7), step // 10, np.int16)}
        for writer in writers:
            writer.step(step, obs, 1.0, ends, False, extras=extras)
        is_open = not ends
    for writer in writers:
        writer.close()


def flat(batch, path=""):
    for key, value in batch.items():
        if isinstance(value, np.ndarray):
            yield path + key, value
        else:
            yield from flat(value, f"{path}{key}/")


def assert_same(one, other):
    one, other = dict(flat(one)), dict(flat(other))
    assert one.keys() == other.keys()
    for key in one:
        assert_identical(one[key], other[key], key)


UNITS = [
    sr.Transitions(),
    sr.Transitions(n_step=3, gamma=0.9),
    sr.Sequences(5, pad=True),
    sr.Episodes(max_length=40),
]


@pytest.mark.parametrize(("stack", "pad"), [(1, "repeat"), (3, "repeat"), (4, "zero")])
@pytest.mark.parametrize("capacity", [97, 2000])
def test_every_unit_gives_the_batches_of_plain_frames(stack, pad, capacity):
    plain, coded = (
        sr.create(None, schema_of(it, stack, pad), capacity) for it in (None, "lossless")
    )
    for seed in range(3):
        play([plain, coded], 400, seed)
        assert_same(plain.read(), coded.read())
        for unit in UNITS:
            for order in (sr.Uniform(), sr.Prioritized()):
                assert_same(
                    *(it.sampler(unit, order, seed=seed).sample(9) for it in (plain, coded))
                )


def test_a_lease_holds_a_decoded_copy():
    plain, coded = (sr.create(None, schema_of(it), 200) for it in (None, "lossless"))
    play([plain, coded], 100, 0)
    with plain.sampler(seed=1).lease(5) as expected, coded.sampler(seed=1).lease(5) as leased:
        for item in range(5):
            assert_same(expected[item], leased[item])


def test_whole_transitions_continue_their_episode():
    source, copy = (sr.create(None, schema_of("lossless"), 1000) for _ in range(2))
    play([source], 300, 4)
    with copy.writer() as writer:
        writer.extend(source.read())
    for key in ("obs", "next_obs"):
        assert_same(source.read()[key], copy.read()[key])
    np.testing.assert_array_equal(source.read().id, copy.read().id)


def test_memory_comes_with_the_steps_and_stops_growing_once_the_ring_is_full(tmp_path):
    frame = sr.Field((84, 84), "uint8", compression="lossless")
    buffer = sr.create(tmp_path / "noise", sr.Schema.table({"frame": frame}), 1000)
    empty, sizes = buffer.nbytes, []
    assert empty < 300_000
    with buffer.writer() as writer:
        for lap in range(4):
            writer.extend({"frame": np.random.default_rng(lap).integers(256, size=(1000, 84, 84))})
            sizes.append(buffer.nbytes)
    assert 7_056_000 < sizes[0] - empty <= sizes[-1] - empty < 1.1 * 7_056_000
    assert abs(os.stat(tmp_path / "noise").st_blocks * 512 - buffer.nbytes) < 100_000
    assert buffer.stats()["ratios"] == {"frame": pytest.approx(1)}


def test_clearing_makes_room_again():
    frame = sr.Field((84, 84), "uint8", compression="lossless")
    buffer = sr.create(None, sr.Schema.table({"frame": frame}), 100_000)
    sizes = []
    with buffer.writer() as writer:
        for lap in range(6):
            frames = np.random.default_rng(lap).integers(256, size=(200, 84, 84), dtype=np.uint8)
            writer.extend({"frame": frames})
            np.testing.assert_array_equal(buffer.read().frame, frames)
            buffer.clear()
            sizes.append(buffer.nbytes)
    assert 1_400_000 < sizes[-1] < sizes[0] + 200_000


def test_resets_without_a_step_take_no_more_memory():
    buffer, rng = sr.create(None, schema_of("lossless", stack=1), 100), np.random.default_rng(0)
    with buffer.writer() as writer:
        sizes = set()
        for _ in range(300):
            writer.reset({"frame": rng.integers(256, size=(SIDE, SIDE)), "state": rng.random(40)})
            sizes.add(buffer.nbytes)
    assert len(sizes) == 1


def least_bound(schema, capacity, lanes=1):
    with pytest.raises(sr.SchemaError, match="max_bytes is 1,") as refusal:
        sr.create(None, schema, capacity, lanes, max_bytes=1)
    return int(str(refusal.value).split("needs ")[1].split(";")[0])


@pytest.mark.parametrize("more", [0, 30_000])
def test_a_bounded_lane_keeps_its_newest_steps(more):
    bound = least_bound(schema_of("lossless"), 5000) + more
    plain = sr.create(None, schema_of(None), 5000)
    bounded = sr.create(None, schema_of("lossless"), 5000, max_bytes=bound)
    samplers = [bounded.sampler(order=order) for order in (sr.Uniform(), sr.Prioritized())]
    for seed in range(8):
        play([plain, bounded], 300, seed)
        held = bounded.read()
        assert 10 < len(held) < 300 and bounded.nbytes <= bound
        assert_same(plain.read()[-len(held) :], held)
        for batch in (sampler.sample(200) for sampler in samplers):
            assert set(batch.id) <= set(held.id)
            assert_same(plain.get(batch.id).obs, batch.obs)


def test_a_lease_keeps_a_bounded_writer_off_its_bytes():
    schema = sr.Schema.table({"frame": sr.Field((1000,), "uint8", compression="lossless")})
    buffer = sr.create(None, schema, 1000, max_bytes=least_bound(schema, 1000) + 50_000)
    frames = np.random.default_rng(0).integers(256, size=(200, 1000), dtype=np.uint8)
    with buffer.writer() as writer:
        writer.add({"frame": frames[0]})
        with buffer.sampler().lease(1), pytest.raises(sr.Timeout, match="leased"):
            writer.extend({"frame": frames})
        writer.extend({"frame": frames})
    np.testing.assert_array_equal(buffer.read().frame, frames[-len(buffer) :])
    assert len(buffer) > 45


def test_another_bound_is_another_buffer(tmp_path):
    schema = schema_of("lossless")
    sr.create(tmp_path / "b", schema, 100, max_bytes=10**6)
    with pytest.raises(sr.AlreadyExists, match="max_bytes"):
        sr.create(tmp_path / "b", schema, 100, exist_ok=True)
    assert sr.create(tmp_path / "b", schema, 100, exist_ok=True, max_bytes=1e6).nbytes <= 10**6


@pytest.mark.parametrize(
    ("field", "words"),
    [
        (sr.Field((8, 8), "uint8", compression="zip"), "no compression"),
        (sr.Field((8, 8), "float32", compression="jpeg"), "only uint8 images"),
        (sr.Field((8, 8, 4), "uint8", compression="jpeg"), "only uint8 images"),
        (sr.Field((8, 8), "uint8", compression="jpeg", quality=300), "quality of 1 to 100"),
        (sr.Field((8,), "uint8", compression="lossless", mutable=True), "mutable"),
        (sr.Field((3,), "int32", max_length=5), "first axis of None"),
        (sr.Field((3, None), "int32", max_length=5), "only the first axis"),
        (sr.Field((None,), "int32", max_length=5, compression="lossless"), "varies in length"),
        (sr.Field((None,), "int32", max_length=2**29), "limit of 1 GiB"),
        (sr.Field((2,), "str"), "one string"),
    ],
)
def test_a_field_that_cannot_be_is_refused(field, words):
    with pytest.raises(sr.SchemaError, match=words):
        sr.Schema.table({"it": field})


def test_a_codec_goes_to_images_or_by_key():
    gym = pytest.importorskip("gymnasium")
    shapes = {"camera": (3, 64, 64), "grid": (7, 7, 3), "grey": (84, 84), "bytes": (128,)}

    class Env:
        observation_space = gym.spaces.Dict(
            {key: gym.spaces.Box(0, 255, shape, np.uint8) for key, shape in shapes.items()}
        )
        action_space = gym.spaces.Discrete(2)

    def codecs(compression):
        schema = pickle.loads(pickle.dumps(sr.Schema.from_env(Env, compression=compression)))
        return [schema.obs[key].compression for key in shapes]

    assert codecs("jpeg") == ["jpeg", "lossless", "lossless", None]
    assert codecs({"grey": "jpeg", "obs": {"bytes": "lossless"}}) == [
        None,
        None,
        "jpeg",
        "lossless",
    ]
    with pytest.raises(sr.SchemaError, match="gray"):
        codecs({"gray": "jpeg"})


def test_a_keyframe_stays_for_an_episodes_first_frame_when_its_first_step_begins_another():
    frame = sr.Field((64, 64), "uint8", compression="lossless")
    schema = sr.Schema(frame, sr.Field((), "int64"))
    buffer = sr.create(None, schema, 1000, max_bytes=310_000)
    noise = np.random.default_rng(0).integers(256, size=(200, 64, 64), dtype=np.uint8)
    with buffer.writer() as writer:
        for episode in range(len(noise) - 1):
            # It begins with the frame that the last one ended with, which is a tiny patch.
            writer.reset(noise[episode])
            writer.step(episode, noise[episode + 1], 0, True, False)
            steps = buffer.read()
            assert np.array_equal(steps.obs, noise[steps.action])
    assert len(buffer) < 100
