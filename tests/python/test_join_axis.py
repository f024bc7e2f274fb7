"""Joined stacks are those of a plain stack, concatenated along an axis of the frames."""

import gymnasium as gym
import numpy as np
import pytest

import stepring as sr
from notation import assert_identical
from stepring.gymnasium import Record, RecordVector

CASES = [
    ((3, 5, 7), "uint8", 3, 0),
    ((9, 11, 1), "uint8", 4, -1),
    ((5, 7, 3), "uint8", 3, -1),
    ((2, 3, 5), "float32", 2, 1),
    ((4, 1), "int16", 5, 1),
    ((6,), "float64", 2, 0),
    ((1, 2, 3), "bool", 3, 1),
]


def buffer_of(shape, dtype, stack, capacity=40, **options):
    field = sr.Field(shape, dtype, stack=stack, **options)
    return sr.create(None, sr.Schema(field, sr.Field((), "int64")), capacity)


def joined(stacks, shape, axis):
    frames = np.moveaxis(stacks, -len(shape) - 1, 0)
    return np.concatenate(frames, axis % len(shape) - len(shape))


def filled(shape, dtype, stack, axis, **options):
    """A buffer of plain stacks and one of joined stacks, which were given the same episodes."""
    plain = buffer_of(shape, dtype, stack, pad=options.get("pad", "repeat"))
    buffer, rng = (
        buffer_of(shape, dtype, stack, join_axis=axis, **options),
        np.random.default_rng(0),
    )
    with plain.writer() as first, buffer.writer() as second:
        for length in (30, 1, 9, 12):
            frames = rng.integers(2 if dtype == "bool" else 200, size=(length + stack, *shape))
            # An episode starts from one frame, or from a whole stack of different ones.
            start = frames[0] if length % 2 else frames[:stack]
            first.reset(start)
            second.reset(start if length % 2 else joined(start, shape, axis))
            for step in range(length):
                whole = frames[step + 1 : step + 1 + stack]
                first.step(step, whole[-1], 1, step == length - 1, False)
                given = whole[-1] if length % 2 else joined(whole, shape, axis)
                second.step(step, given, 1, step == length - 1, False)
    return plain, buffer


@pytest.mark.parametrize(("shape", "dtype", "stack", "axis"), CASES)
@pytest.mark.parametrize("options", [{}, {"pad": "zero"}, {"compression": "lossless"}])
def test_batches_and_leases_hold_joined_stacks(shape, dtype, stack, axis, options):
    plain, buffer = filled(shape, dtype, stack, axis, **options)
    for unit in (sr.Transitions(n_step=2, gamma=0.9), sr.Sequences(3, pad=True)):
        expected, batch = (it.sampler(unit, seed=1).sample(20) for it in (plain, buffer))
        for key in {"obs", "next_obs"} & batch.keys():
            stacks = joined(expected[key], shape, axis)
            assert_identical(batch[key], stacks)
        with buffer.sampler(unit, seed=1).lease(20) as lease:
            np.testing.assert_array_equal([item.obs for item in lease], batch.obs)


@pytest.mark.parametrize(("shape", "dtype", "stack", "axis"), CASES[:4])
def test_joined_stacks_can_be_written_back_saved_and_exported(tmp_path, shape, dtype, stack, axis):
    plain, buffer = filled(shape, dtype, stack, axis)
    steps = buffer.read()
    np.testing.assert_array_equal(steps.obs, joined(plain.read().obs, shape, axis))
    buffer.save(tmp_path / "saved.h5")
    buffer.export(tmp_path / "flat.h5", "d4rl")
    copies = [buffer_of(shape, dtype, stack, 200, join_axis=axis) for _ in range(3)]
    copies[0].writer().extend(steps)
    copies[1].load(tmp_path / "saved.h5")
    copies[2].load(tmp_path / "flat.h5")
    for copy in [*copies, sr.load(tmp_path / "saved.h5"), sr.load(tmp_path / "flat.h5")]:
        np.testing.assert_array_equal(copy.read().obs, steps.obs)
        np.testing.assert_array_equal(copy.read().next_obs, steps.next_obs)


class Blank(gym.Env):
    """Its episodes have three steps, and every pixel is the time."""

    def __init__(self, shape):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(self.observation_space.shape, np.uint8), {}

    def step(self, action):
        self.time += 1
        obs = np.full(self.observation_space.shape, 50 * self.time, np.uint8)
        return obs, 1.0, False, self.time == 3, {}


@pytest.mark.parametrize(
    ("shape", "stack", "axis", "frame"),
    [
        ((6, 6, 4), 4, -1, (6, 6, 1)),
        ((4, 4, 4), 4, -1, (4, 4, 1)),
        ((4, 8, 8), 4, 0, (1, 8, 8)),
        ((9, 6, 6), 3, 0, (3, 6, 6)),
        ((3,), 3, 0, (1,)),
        ((3, 3, 6, 6), 3, 0, (3, 6, 6)),
        ((3, 6, 6, 3), 3, -1, (6, 6, 3)),
    ],
)
def test_an_env_s_frames_may_be_joined_or_apart(shape, stack, axis, frame):
    schema = sr.Schema.from_env(Blank(shape), stack=stack, join_axis=axis)
    assert schema.obs == sr.Field(frame, "uint8", stack=stack, join_axis=axis)


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((9, 6, 6), {"stack": 3}, "give join_axis"),
        ((9, 6, 6), {"join_axis": 0}, "needs a stack"),
        ((4, 8, 8), {"stack": 4, "join_axis": -1}, "may be 4 frames along the first axis"),
        ((3, 7), {"stack": 3, "join_axis": 0}, "may be 3 frames along the first axis"),
        ((8, 6, 6), {"stack": 3, "join_axis": 0}, "is not 3 frames joined"),
        ((3, 3, 6, 6), {"stack": 3, "join_axis": 3}, "a frame has 3 axes"),
    ],
)
def test_a_shape_that_is_unclear_or_wrong_is_refused(shape, options, words):
    with pytest.raises(sr.SchemaError, match=words):
        sr.Schema.from_env(Blank(shape), **options)


@pytest.mark.parametrize("compression", [None, "lossless", "jpeg"])
@pytest.mark.parametrize(("frame", "axis"), [((3, 32, 32), 0), ((32, 32, 3), -1)])
@pytest.mark.parametrize("env_joins", [False, True])
@pytest.mark.parametrize("is_vector", [False, True])
def test_the_wrappers_record_joined_stacks(is_vector, env_joins, frame, axis, compression):
    def make():
        env = gym.wrappers.FrameStackObservation(Blank(frame), 3)
        space = gym.spaces.Box(0, 255, joined(np.zeros((3, *frame)), frame, axis).shape, np.uint8)
        joining = gym.wrappers.TransformObservation(env, lambda it: joined(it, frame, axis), space)
        return joining if env_joins else env

    env = gym.vector.SyncVectorEnv([make], autoreset_mode="SameStep") if is_vector else make()
    schema = sr.Schema.from_env(env, stack=3, join_axis=axis, compression=compression)
    buffer = sr.create(None, schema, 20)
    env = (RecordVector if is_vector else Record)(env, buffer)
    env.reset()
    for _ in range(3):
        env.step(env.action_space.sample())
    stacks = np.multiply.outer([[0, 0, 50], [0, 50, 100], [50, 100, 150]], np.ones(frame))
    error = abs(buffer.read().next_obs - joined(stacks, frame, axis)).max()
    assert error <= (2 if compression == "jpeg" else 0)
    with pytest.raises(sr.SchemaError, match="the env has"):
        Record(Blank((6, 32, 32)), buffer)


def test_stacks_of_another_shape_or_order_are_refused():
    writer = buffer_of((2, 1), "uint8", 3, join_axis=-1).writer()
    with pytest.raises(sr.SchemaError, match=r"give \[2, 1\] or \[2, 3\]"):
        writer.reset(np.zeros((2, 2)))
    writer.reset([[1, 2, 3], [1, 2, 3]])
    with pytest.raises(sr.SchemaError, match="oldest first"):
        writer.step(0, [[4, 1, 2], [4, 1, 2]], 0, False, False)
