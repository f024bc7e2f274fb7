"""Priorities and mutable fields."""

import numpy as np
import pytest
from pytest import approx

import stepring as sr
from notation import assert_same, filled, table


def by_row(batch, key):
    return [batch[key][batch.x == x][0] for x in np.unique(batch.x)]


def priorities(buffer):
    return approx(buffer.read().priority.tolist(), rel=1e-5)


def test_sums_do_not_drift():
    buffer = table(3, capacity=1000)
    ids, rng = buffer.read().id, np.random.default_rng(0)
    sampler = buffer.sampler(order=sr.Prioritized(alpha=1), seed=0)
    for _ in range(1000):
        sampler.update_priorities(rng.choice(ids, 1000), 10 ** rng.uniform(-6, 9, 1000))
        sampler.sample(1)
    sampler.update_priorities(ids, [1, 1, 2])
    batch = sampler.sample(5000)
    assert set(batch.id) == set(ids)
    assert by_row(batch, "probability") == approx([0.25, 0.25, 0.5], rel=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
def test_a_priority_that_is_not_finite_changes_nothing(bad):
    buffer, twin = table(2, priority=[1, 2]), table(2, priority=[1, 2])
    writer = buffer.writer()
    for call in (
        lambda: writer.add({"x": 5}, priority=bad),
        lambda: writer.extend({"x": [5, 6]}, priority=[50, bad]),
        lambda: writer.add({"x": 5, "priority": bad}),
        lambda: buffer.update_priorities(buffer.read().id, [50, bad]),
    ):
        with pytest.raises(sr.SchemaError, match="priorit"):
            call()
    writer.add({"x": 2})
    twin.writer().add({"x": 2})
    assert priorities(buffer) == [1, 2, 2]
    assert_same(*(b.sampler(order=sr.Prioritized(), seed=0).sample(20) for b in (buffer, twin)))


def test_zero_and_negative_priorities():
    buffer = table(2)
    ids, sampler = buffer.read().id, buffer.sampler(order=sr.Prioritized(), seed=0)
    sampler.update_priorities(ids, [0, 0])
    batch = sampler.sample(2000)
    assert batch.x.mean() == approx(0.5, abs=0.05)
    assert (batch.weight == 1).all()
    sampler.update_priorities(ids[:1], [-3])
    assert priorities(buffer) == [3, 1e-6]


def test_an_update_never_lands_on_a_newer_row():
    buffer = table(capacity=2)
    writer = buffer.writer()
    a, b, _c = (writer.add({"x": x}) for x in range(3))
    assert buffer.update_priorities([a, b], [9, 4]) == 1
    assert priorities(buffer) == [4, 1]
    for x in range(300):
        writer.add({"x": x}, priority=2)
        assert buffer.update_priorities([a, -1], [9, 9]) == 0
    assert priorities(buffer) == [2, 2]


def test_alpha_applies_once_to_the_default_priority():
    buffer = table(2, priority=[1, 16])
    buffer.writer().add({"x": 2})
    assert priorities(buffer) == [1, 16, 16]
    sampler = buffer.sampler(order=sr.Prioritized(alpha=0.5, beta=1), seed=0)
    batch = sampler.sample(200)
    assert batch.weight.dtype == batch.probability.dtype == np.float32
    assert by_row(batch, "probability") == approx([1 / 9, 4 / 9, 4 / 9], rel=1e-5)
    assert by_row(batch, "weight") == approx([1, 0.25, 0.25], rel=1e-5)
    sampler.beta = 0.5
    assert by_row(sampler.sample(200), "weight") == approx([1, 0.5, 0.5], rel=1e-5)


@pytest.mark.parametrize(("normalize", "weight"), [("batch", 1), ("buffer", 1e-6)])
def test_weights_are_relative_to_the_batch_or_the_buffer(normalize, weight):
    order = sr.Prioritized(1, 1, normalize=normalize)
    batch = table(2, priority=[1, 1e6]).sampler(order=order, seed=0).sample(4)
    assert batch.weight.tolist() == approx([weight] * 4, rel=1e-4)


def test_among_duplicates_the_last_priority_wins():
    buffer = table(2)
    a, b = buffer.read().id
    buffer.update_priorities([[a, b], [a, -1]], [[7, 3], [2, 5]])
    assert priorities(buffer) == [2, 3]
    with pytest.raises(sr.SchemaError):
        buffer.update_priorities([a, b], [1, 2, 3])


def test_every_sampler_sees_an_update_even_after_many():
    buffer = table(50, name="shared")
    ids = buffer.read().id
    sampler = sr.attach("shared").sampler(order=sr.Prioritized(alpha=1), seed=0)
    sampler.sample(1)
    for favourite, rounds in [(3, 1), (7, 2000), (9, 1)]:
        for _ in range(rounds):
            buffer.update_priorities(ids, np.where(ids == ids[favourite], 1e6, 0))
        assert set(sampler.sample(20).x) == {favourite}


def test_a_sequences_priority_is_that_of_its_first_step_after_the_burn_in():
    buffer, _writer = filled("0 1 2 3 4T")
    sampler = buffer.sampler(sr.Sequences(2, burn_in=1, stride=2, pad=True), sr.Fifo())
    ids = sampler.sample(2).id
    sampler.update_priorities(ids, [5, 6])
    assert priorities(buffer) == [5, 1, 6, 1]
    sampler.update_priorities(ids[1:], [[7, 8, 9]])
    assert priorities(buffer) == [5, 1, 8, 9]


def test_an_episodes_priority_is_that_of_its_first_step():
    buffer, _writer = filled("0 1 2T", "10 11T")
    sampler = buffer.sampler(sr.Episodes(), sr.Fifo())
    ids = sampler.sample(2).id
    sampler.update_priorities(ids, [5, 6])
    assert priorities(buffer) == [5, 1, 6]
    sampler.update_priorities(ids, [[2, 3], [4, 9]])
    assert priorities(buffer) == [2, 3, 4]


@pytest.fixture
def mutable():
    fields = {"x": sr.Field((), "int64"), "latent": sr.Field((2,), "uint8", mutable=True)}
    buffer = sr.create(None, sr.Schema.table(fields), 3)
    return buffer, buffer.writer().extend({"x": range(4)})


def test_update_rewrites_the_steps_that_are_held(mutable):
    buffer, (gone, a, b, _) = mutable
    held = buffer.update([[a, gone], [-1, b], [a, a]], {"latent": np.arange(12).reshape(3, 2, 2)})
    assert held.dtype == bool
    assert held.tolist() == [[True, False], [False, True], [True, True]]
    assert buffer.read().latent.tolist() == [[10, 11], [6, 7], [0, 0]]


def test_a_new_step_does_not_inherit_an_updated_value(mutable):
    buffer, _ = mutable
    writer = buffer.writer()
    for x in range(300):
        id = writer.add({"x": x})
        assert buffer.get(id).latent.tolist() == [0, 0]
        buffer.update(id, {"latent": [1, 2]})


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"latent": [[1, 1], [1, 1]], "x": [1, 2]}, "x"),
        ({"nope": [1, 2]}, "nope"),
        ({"latent": [[1, 1], [1, 300]]}, "latent"),
        ({"latent": [[1, 1]] * 3}, "latent"),
    ],
)
def test_a_bad_update_changes_nothing(mutable, values, named):
    buffer, ids = mutable
    before = buffer.read()
    with pytest.raises(sr.SchemaError, match=named):
        buffer.update(ids[1:3], values)
    assert_same(buffer.read(), before)


@pytest.mark.parametrize("alpha", [2, 10, 100])
def test_a_large_alpha_gives_the_right_probabilities_at_any_scale(alpha):
    buffer = table(2)
    sampler = buffer.sampler(order=sr.Prioritized(alpha, replace=False))
    for scale in 1e30, 1e-5, 1:
        buffer.update_priorities(buffer.read().id, [scale, 1.05 * scale])
        stored, batch = buffer.read().priority.astype(float), sampler.sample(2)
        mass = (stored / stored.max()) ** alpha
        np.testing.assert_allclose(batch.probability, (mass / mass.sum())[batch.x], rtol=1e-4)


def test_an_update_that_is_larger_than_a_log_reaches_every_item():
    buffer = table(20_000, capacity=20_000)
    sampler, ids = buffer.sampler(order=sr.Prioritized(1)), buffer.read().id
    sampler.sample(1)
    assert buffer.update_priorities(ids, 1 + np.arange(20_000)) == 20_000
    batch = sampler.sample(100)
    np.testing.assert_allclose(batch.probability, (1 + batch.x) / (10_000 * 20_001), rtol=1e-4)


def test_the_first_ids_of_a_burn_in_are_refused():
    buffer, _writer = filled("0 1 2 3 4 5 6 7 8 9T")
    sampler = buffer.sampler(sr.Sequences(3, burn_in=1, stride=3, pad=True), sr.Fifo())
    ids = sampler.sample(3).id
    with pytest.raises(sr.SchemaError, match="whole ids"):
        sampler.update_priorities(ids[:, 0], [5, 6, 7])
    assert sampler.update_priorities(ids[:, 1], [5, 6, 7]) == 3
    assert priorities(buffer) == [5, 1, 1, 6, 1, 1, 7, 1, 1]


def test_ids_that_may_have_lost_their_burn_in_are_refused():
    buffer, _writer = filled("0 1 2 3 4T")
    sampler = buffer.sampler(sr.Sequences(3, burn_in=1), sr.Fifo())
    with pytest.raises(sr.SchemaError, match="whole ids"):
        sampler.update_priorities(sampler.sample(1).id[:, 1:], [5])
    assert priorities(buffer) == [1, 1, 1, 1]
