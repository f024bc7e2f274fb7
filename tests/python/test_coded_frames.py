"""Compressed frames as Ray's shards send them: numbered, coded, and decoded after the merge."""

import numpy as np
import pytest

import stepring as sr
from stepring import _core
from stepring._batch import _leaves

OBS = {
    "screen": sr.Field((40, 40, 1), "uint8", stack=3, join_axis=-1, compression="lossless"),
    "depth": sr.Field((9,), "float32", stack=2, pad="zero", compression="lossless"),
    "photo": sr.Field((16, 16, 3), "uint8", compression="jpeg"),
}
SCHEMA = sr.Schema(OBS, sr.Field((), "uint64"))


def filled(seed):
    buffer, random = sr.create(None, SCHEMA, 40), np.random.default_rng(seed)
    screen = random.integers(256, size=(40, 40, 1), dtype=np.uint8)

    def obs():
        screen[random.integers(40), 0] += 1
        photo = np.full((16, 16, 3), random.integers(256), np.uint8)
        return {"screen": screen, "depth": random.random(9), "photo": photo}

    with buffer.writer() as writer:
        for length in (20, 3 + seed, 1, 19):
            writer.reset(obs())
            for left in reversed(range(length)):
                writer.step(left, obs(), 1.0, left == 0, False)
    return buffer


def decoded(batch, frames):
    return _leaves(batch) | _leaves(_core.decode_frames(SCHEMA._json, batch, frames))


@pytest.mark.parametrize("n", [0, 50])
@pytest.mark.parametrize(
    "unit",
    [sr.Transitions(3, 0.9), sr.Sequences(5, pad=True, first_only=["obs/photo"]), sr.Episodes()],
)
def test_a_coded_draw_decodes_to_the_plain_one(unit, n):
    buffer = filled(0)
    batch, frames = _core.draw_coded(buffer.sampler(unit, seed=1)._native, n, 7)
    expected = _leaves(buffer.sampler(unit, seed=1).sample(n))
    np.testing.assert_equal(decoded(batch, {7: frames}), expected)


def test_rows_of_several_shards_keep_their_own_frames_and_each_is_sent_once():
    buffers = {1: filled(1), 4095: filled(2)}
    parts = {shard: _core.read_coded(it._native, None, shard) for shard, it in buffers.items()}
    plain = sr.Batch.cat([it.read() for it in buffers.values()])
    order = np.random.default_rng(0).permutation(len(plain))
    batch = sr.Batch.cat([part[0] for part in parts.values()])[order]
    frames = {shard: part[1] for shard, part in parts.items()}
    np.testing.assert_equal(decoded(batch, frames), _leaves(plain[order]))
    ids = buffers[1].read().id
    _, repeated = _core.read_coded(buffers[1]._native, np.r_[ids, -1, ids], 1)
    assert len(repeated) == len(frames[1]) < len(ids) * 40 * 40


def test_damaged_frames_give_an_error_or_pixels_but_no_panic():
    batch, frames = _core.read_coded(filled(0)._native, None, 1)
    for wrong in {2: frames}, {1: frames[:5]}, {1: frames[: len(frames) // 2]}:
        with pytest.raises(sr.FormatError, match="damaged"):
            decoded(batch, wrong)
    for at in np.random.default_rng(0).integers(len(frames), size=30):
        damaged = frames.copy()
        damaged[at] ^= 0x55
        try:
            assert decoded(batch, {1: damaged})["obs/screen"].shape[1:] == (40, 40, 3)
        except sr.FormatError as error:
            assert "damaged" in str(error)
