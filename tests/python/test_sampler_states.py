"""A sampler's position and use counts apply to the rows that they were taken in, and no others."""

import contextlib
import json

import pytest

import stepring as sr
from notation import table

COUNTING = {
    "fifo": {"order": sr.Fifo()},
    "epochs": {"order": sr.Epochs(), "max_uses": 1},
    "uses": {"max_uses": 1},
    "prioritized uses": {"order": sr.Prioritized(), "max_uses": 1},
}
counting = pytest.mark.parametrize("options", COUNTING.values(), ids=COUNTING)


def drain(sampler):
    drawn = []
    with contextlib.suppress(sr.NotEnoughData):
        while len(drawn) < 1000:
            drawn += sampler.sample(1).x.tolist()
    return drawn


def resumed(buffer, sampler, **options):
    successor = buffer.sampler(**options)
    successor.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    return successor


@counting
def test_in_an_older_snapshot_no_row_is_repeated_and_no_new_one_skipped(options, tmp_path):
    buffer = table(30)
    buffer.save(tmp_path / "older.h5")
    buffer.writer().extend({"x": range(30, 50)})
    sampler = buffer.sampler(seed=0, **options)
    drawn = set(sampler.sample(35).x.tolist())
    restored = sr.load(tmp_path / "older.h5")
    restored.writer().extend({"x": range(100, 120)})
    rest = drain(resumed(restored, sampler, **options))
    assert sorted(rest) == sorted({*range(30), *range(100, 120)} - drawn)


@counting
def test_another_runs_rows_are_refused_and_the_same_data_is_not(options):
    sampler, other = table(30).sampler(**options), table()
    drawn = sampler.sample(10).x.tolist()
    assert sorted(drawn + drain(resumed(table(30), sampler, **options))) == list(range(30))

    early = resumed(other, sampler, **options)
    other.writer().extend({"x": range(100, 130)})
    late = other.sampler(**options)
    with pytest.raises(sr.SchemaError, match="another buffer"):
        late.load_state_dict(sampler.state_dict())
    assert sorted(drain(early)) == sorted(drain(late)) == list(range(100, 130))


def test_a_position_in_one_lane_is_refused_for_another():
    buffer = sr.create(None, table().schema, 20, lanes=2)
    for lane in range(2):
        buffer.writer(lane).extend({"x": range(5)})
    sampler = buffer.sampler(order=sr.Fifo(), lanes=[0])
    sampler.sample(2)
    with pytest.raises(sr.SchemaError, match="lanes"):
        resumed(buffer, sampler, order=sr.Fifo(), lanes=[1])


@pytest.mark.parametrize("order", [sr.Uniform(), sr.Prioritized(), sr.Epochs()])
@pytest.mark.parametrize("has_drawn", [False, True])
def test_a_learner_can_go_back_to_an_older_policy(order, has_drawn):
    buffer, options = table(20), {"max_staleness": 2, "version_key": "x", "order": order}
    sampler = buffer.sampler(seed=0, **options)
    if has_drawn:
        assert set(sampler.sample(500).x) == {17, 18, 19}
    sampler.policy_version = 10
    buffer.writer().extend({"x": [19, 10]})
    for it in resumed(buffer, sampler, **options), sampler:
        assert set(it.sample(500).id) == set(buffer.read().id[8:])
        assert it.policy_version == 10
    buffer.writer().add({"x": 20})
    assert set(sampler.sample(500).x) == {18, 19, 20}
