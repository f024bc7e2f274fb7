"""A short way to write episodes, and to look at batches.

"0 1 2T" is a reset to 0, a step to 1, and a step to 2 that terminates. "X" truncates; with neither,
the episode stays open. A step's reward equals its next observation, and its action is 100 more.
"""

import numpy as np

import stepring as sr


def scalar_schema(extras=None, **obs_options):
    return sr.Schema(sr.Field((), "int32", **obs_options), sr.Field((), "int64"), extras=extras)


def go_on(writer, steps):
    ids = []
    for word in steps.split():
        value = int(word.rstrip("TX"))
        ids.append(writer.step(100 + value, value, value, "T" in word, "X" in word))
    return ids


def write(writer, *episodes):
    ids = []
    for episode in episodes:
        first, _, steps = episode.partition(" ")
        writer.reset(int(first))
        ids += go_on(writer, steps)
    return ids


def filled(*episodes, capacity=100, name=None, **obs_options):
    """A buffer and its writer, which must be kept for the last episode to stay open."""
    buffer = sr.create(name, scalar_schema(**obs_options), capacity)
    writer = buffer.writer()
    write(writer, *episodes)
    return buffer, writer


def table(rows=0, capacity=100, name=None, priority=None):
    """A table whose column `x` counts from 0."""
    buffer = sr.create(name, sr.Schema.table({"x": sr.Field((), "int64")}), capacity)
    if rows:
        with buffer.writer() as writer:
            writer.extend({"x": np.arange(rows)}, priority=priority)
    return buffer


def every(buffer, unit=None, **options):
    """Every eligible item, oldest first within a lane."""
    return buffer.sampler(unit or sr.Transitions(), sr.Fifo(partial=True), **options).sample(5000)


def pairs(batch):
    return list(zip(batch.obs.tolist(), batch.next_obs.tolist(), strict=True))


def flat(nested, prefix=""):
    """The arrays of a Batch or of nested dicts, by path."""
    arrays = {}
    for key, value in nested.items():
        if isinstance(value, sr.Batch | dict):
            arrays |= flat(value, f"{prefix}{key}/")
        else:
            arrays[prefix + key] = value
    return arrays


def assert_same(actual, expected, ignore=()):
    """Equal keys, shapes, types and values."""
    actual, expected = flat(actual), flat(expected)
    assert actual.keys() - set(ignore) == expected.keys() - set(ignore)
    for key in expected.keys() - set(ignore):
        assert_identical(actual[key], expected[key], key)


def assert_identical(actual, expected, name=""):
    """NumPy's `strict=True`, which the oldest NumPy that we support does not have."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    np.testing.assert_array_equal(actual, expected, err_msg=name)
