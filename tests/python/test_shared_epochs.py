"""Passes that are dealt out among ranks. tests/frameworks has the same with real ones."""

import itertools

import numpy as np
import pytest

import stepring as sr
from notation import table


def ranks(buffer, world, **options):
    orders = (sr.Epochs(share=(rank, world), **options) for rank in range(world))
    return [buffer.sampler(order=order, seed=3) for order in orders]


def one_pass(sampler, n, **options):
    return [batch.x.tolist() for batch in sampler.batches(n, timeout=0, **options)]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_every_rank_gets_as_many_batches_as_it_was_told(shuffle, drop_last):
    for items, world, n in itertools.product([1, 2, 12, 13, 25], [1, 2, 3], [1, 4]):
        samplers = ranks(table(items), world, shuffle=shuffle, drop_last=drop_last)
        count = items // (n * world) if drop_last else -(-items // (n * world))
        assert [sampler.batches_per_epoch(n) for sampler in samplers] == [count] * world
        if not count:
            with pytest.raises(sr.NotEnoughData, match="drop_last"):
                samplers[0].sample(n)
            continue
        for epoch in (1, 2):
            passes = [one_pass(sampler, n) for sampler in samplers]
            assert len({tuple(map(len, batches)) for batches in passes}) == 1
            assert (len(passes[0]), samplers[0].epoch) == (count, epoch)
            drawn = [x for batches in passes for batch in batches for x in batch]
            if drop_last:
                assert len(drawn) == len(set(drawn)) == count * n * world
            else:
                assert set(drawn) == set(range(items)) and len(drawn) < items + world


def test_each_pass_is_dealt_anew_and_prefetching_changes_nothing():
    plain, ahead = (ranks(table(50), 2)[1] for _ in range(2))
    passes = [one_pass(plain, 4) for _ in range(2)]
    assert set(itertools.chain(*passes[0])) != set(itertools.chain(*passes[1]))
    assert [one_pass(ahead, 4, prefetch=3) for _ in range(2)] == passes


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("left", [1, 30])
def test_ranks_stay_in_step_when_items_go_in_mid_pass(drop_last, left):
    buffer = table(61)
    samplers = ranks(buffer, 3, drop_last=drop_last)
    for sampler, batches in zip(samplers, [1, 2, 1], strict=True):
        for _ in range(batches):
            sampler.sample(4)
    buffer.disable(np.arange(left, 61))
    count = samplers[0].batches_per_epoch(4)
    rests = [one_pass(sampler, 4) for sampler in samplers]
    assert list(map(len, rests)) == [count - 1, count - 2, count - 1] and count == 6 - drop_last
    assert max(x for rest in rests for batch in rest for x in batch) < left


def test_one_ranks_state_resumes_any_number_of_ranks():
    buffer = table(48)
    samplers = ranks(buffer, 2)
    drawn = [x for sampler in samplers for x in sampler.sample(6).x]
    for sampler in ranks(buffer, 3):
        sampler.load_state_dict(samplers[0].state_dict())
        drawn += itertools.chain(*one_pass(sampler, 5))
    assert sorted(drawn) == list(range(48))


def test_hindsight_does_not_put_the_ranks_out_of_step():
    goal = sr.Field((), "int64")
    buffer = sr.create(None, sr.Schema({"achieved_goal": goal, "desired_goal": goal}, goal), 99)
    obs = {"achieved_goal": np.arange(41), "desired_goal": np.zeros(41)}
    buffer.writer().add_episode({"obs": obs, "action": np.arange(40), "reward": np.zeros(40)})
    samplers = [
        buffer.sampler(order=sr.Epochs(share=(rank, 2)), seed=0, hindsight=sr.Hindsight(np.equal))
        for rank in range(2)
    ]
    for _ in range(4):
        assert sorted(x for it in samplers for x in it.sample(20).action) == list(range(40))


def test_what_would_put_the_ranks_out_of_step_is_refused():
    buffer = sr.create(None, sr.Schema.table({"x": sr.Field((None,), "int8", max_length=3)}), 9)
    for share, options, message in [
        ((0, 2), {}, "needs a seed"),
        ((0, 2), {"seed": 0, "max_uses": 2}, "max_uses"),
        ((0, 2), {"seed": 0, "max_total": {"x": 5}}, "max_total"),
        ((2, 2), {"seed": 0}, r"share is \(2, 2\)"),
        ((0, 0), {"seed": 0}, r"share is \(0, 0\)"),
        ((-1, 2), {"seed": 0}, "rank"),
        (2, {"seed": 0}, "a pair"),
    ]:
        with pytest.raises(sr.SchemaError, match=message):
            buffer.sampler(order=sr.Epochs(share=share), **options)
    for sampler, n, message in [
        (buffer.sampler(), 4, "Epochs"),
        (buffer.sampler(order=sr.Epochs()), 0, "n is 0"),
        (buffer.sampler(order=sr.Epochs(), max_total={"x": 5}), 4, "max_total"),
    ]:
        with pytest.raises(sr.SchemaError, match=message):
            sampler.batches_per_epoch(n)
