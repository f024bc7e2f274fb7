"""bfloat16 is a type like the others."""

import subprocess
import sys

import h5py
import ml_dtypes
import numpy as np
import pytest

import stepring as sr

BF16 = np.dtype(ml_dtypes.bfloat16)
EVERY_VALUE = np.arange(2**16, dtype=np.uint16).reshape(256, 256).view(BF16)


def bits(array):
    assert array.dtype == BF16
    return array.view(np.uint16)


def table(rows, dtype="bfloat16"):
    buffer = sr.create(None, sr.Schema.table({"x": sr.Field(rows.shape[1:], dtype)}), len(rows))
    with buffer.writer() as writer:
        writer.extend({"x": rows})
    return buffer


def episode(steps=6):
    field = sr.Field((3,), "bfloat16")
    schema = sr.Schema(field, field, sr.Field((), "bfloat16"), {"value": field})
    buffer = sr.create(None, schema, 100)
    obs = np.random.default_rng(0).normal(size=(steps + 1, 3)).astype(BF16)
    with buffer.writer() as writer:
        writer.reset(obs[0])
        for t in range(steps):
            ends = t == steps - 1
            writer.step(-obs[t], obs[t + 1], obs[t, 0], ends, False, extras={"value": obs[t, ::-1]})
    return buffer, obs


@pytest.mark.parametrize("spelling", ["bfloat16", ml_dtypes.bfloat16, BF16])
def test_every_spelling_gives_the_same_field(spelling):
    assert sr.Field((2,), spelling).dtype == BF16
    assert repr(sr.Field((2,), spelling)) == "Field((2,), 'bfloat16')"


def test_every_bit_comes_back_from_the_buffer_and_its_snapshot(tmp_path):
    buffer = table(EVERY_VALUE)
    buffer.save(tmp_path / "saved.h5")
    for held in (buffer, sr.load(tmp_path / "saved.h5")):
        np.testing.assert_array_equal(bits(held.read().x), bits(EVERY_VALUE))
    batch = buffer.sampler().sample(5)
    np.testing.assert_array_equal(bits(batch.x), bits(buffer.get(batch.id).x))


def test_wider_floats_round_as_ml_dtypes_rounds_them():
    high = np.arange(0, 0x7F00, 7, dtype=np.uint32)[:, None] << 16
    near_ties = (high + np.array([0x7FFF, 0x8000, 0x8001], np.uint32)).view(np.float32)
    np.testing.assert_array_equal(bits(table(near_ties).read().x), bits(near_ties.astype(BF16)))


def test_a_number_beyond_its_range_is_refused():
    with pytest.raises(sr.SchemaError, match=r'"x" is bfloat16 and cannot hold 1e39'):
        table(np.array([1e39]))


def test_other_fields_take_it():
    assert table(np.array([1.5, -3e30], BF16), "float64").read().x[0] == 1.5
    assert table(np.array([7], BF16), "uint8").read().x[0] == 7


def test_rewards_are_summed_in_float32():
    buffer, obs = episode()
    batch = buffer.sampler(sr.Transitions(n_step=3, gamma=0.5), sr.Epochs()).sample(6)
    rewards = np.pad(obs[:-1, 0].astype(np.float32), (0, 2))
    sums = rewards[:-2] + rewards[1:-1] / 2 + rewards[2:] / 4
    assert batch.reward.dtype == np.float32
    np.testing.assert_allclose(batch.reward[np.argsort(batch.id)], sums)
    returns = sr.discounted_returns(buffer.read(), gamma=1.0)
    np.testing.assert_allclose(returns[0], rewards.sum(), rtol=1e-6)


def test_an_example_keeps_the_type():
    row = {"obs": np.zeros(2, np.int64), "action": BF16.type(1), "next_obs": np.ones(2, BF16)}
    schema = sr.Schema.from_example(row)
    assert (schema.obs.dtype, schema.action.dtype) == (BF16, BF16)
    mixed = sr.Schema.from_example(row | {"obs": np.zeros(2, np.float16)})
    assert mixed.obs.dtype == np.float32


def test_a_mix_with_float16_loses_neither():
    large, fine = np.full(4, 1e30, BF16), np.full(4, 1.001, np.float16)
    batch = sr.mix([table(large).sampler(), table(fine, "float16").sampler()]).sample(2)
    assert batch.x.dtype == np.float32
    assert sorted(batch.x) == [float(fine[0]), float(large[0])]


@pytest.mark.parametrize("format", ["d4rl", "minari", "tianshou", "ding"])
def test_exports_hold_float32(tmp_path, format):
    buffer, obs = episode()
    buffer.export(tmp_path / "steps-v0", format)
    read = sr.load(tmp_path / "steps-v0").read()
    assert read.obs.dtype == np.float32
    np.testing.assert_array_equal(read.obs, obs[:-1].astype(np.float32))


def test_h5py_reads_a_snapshot(tmp_path):
    rows = np.array([[1.5, -3e30]], BF16)
    table(rows).save(tmp_path / "saved.h5")
    with h5py.File(tmp_path / "saved.h5") as file:
        names = []
        file.visit(names.append)
        (name,) = [name for name in names if name.split("/")[-1] == "x"]
        np.testing.assert_array_equal(file[name][:], rows.astype(np.float32))


def test_without_ml_dtypes_the_error_names_the_extra():
    code = (
        "import sys; sys.modules['ml_dtypes'] = None; import stepring as s; s.Field(1, 'bfloat16')"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "`pip install ml_dtypes`" in run.stderr
