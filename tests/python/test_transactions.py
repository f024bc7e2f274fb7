"""A draw that fails changes nothing, and one made ahead counts once it is delivered."""

import gc
import itertools
import random
import weakref

import numpy as np
import pytest

import stepring as sr
from notation import table
from test_hindsight import played, reward

SAMPLERS = {
    "uniform": {},
    "uses": {"max_uses": 9},
    "prioritized uses": {"order": sr.Prioritized(), "max_uses": 9},
    "fifo": {"order": sr.Fifo()},
    "epochs": {"order": sr.Epochs()},
    "epochs with uses": {"order": sr.Epochs(), "max_uses": 30},
    "rate": {"order": sr.Fifo(), "rate_limit": sr.RateLimit(1, 5)},
}


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
def test_prefetching_changes_no_batch_and_no_state(name, is_mixed):
    buffer, rng = table(23 if "epochs" in name else 300, capacity=300), random.Random(name)
    samplers = [buffer.sampler(seed=1, **SAMPLERS[name]) for _ in range(2)]
    ahead, plain = (
        sr.mix([sampler, buffer.sampler(seed=2)], [2, 1]) if is_mixed else sampler
        for sampler in samplers
    )
    for _ in range(8):
        loops = ahead.batches(4, prefetch=rng.randint(1, 7)), plain.batches(4)
        for found, expected in itertools.islice(itertools.zip_longest(*loops), rng.randint(1, 6)):
            assert found.x.tolist() == expected.x.tolist()
            assert samplers[0].state_dict() == samplers[1].state_dict()
            assert samplers[0].epoch == samplers[1].epoch
            if rng.random() < 0.3:
                assert samplers[0].sample(2).x.tolist() == samplers[1].sample(2).x.tolist()
        if rng.random() < 0.5:
            loops[0].close()


def test_two_prefetching_loops_share_a_queue():
    sampler = table(20).sampler(order=sr.Fifo())
    loops = [sampler.batches(1, prefetch=3) for _ in range(2)]
    assert [next(loops[turn % 2]).x.item() for turn in range(20)] == list(range(20))


def test_a_prefetching_loop_judges_a_shortage_when_the_batch_is_asked_for():
    buffer = table(1)
    batches = buffer.sampler(order=sr.Fifo()).batches(1, prefetch=2, timeout=0)
    for x in range(5):
        assert next(batches).x.item() == x
        buffer.writer().add({"x": x + 1})
    next(batches)
    with pytest.raises(sr.NotEnoughData):
        next(batches)


def test_the_rate_limit_counts_the_batches_and_the_thread_of_the_loop():
    buffer = table(50)
    writer = buffer.writer(timeout=60)
    batches = buffer.sampler(rate_limit=sr.RateLimit(1, 20)).batches(4, prefetch=3)
    next(batches)
    with pytest.raises(sr.Timeout, match="sample first"):
        writer.extend({"x": range(40)})
    assert (buffer.steps_written, buffer.stats()["samples"]) == (50 + 24, 4)


def test_a_new_policy_version_holds_for_the_next_prefetched_batch():
    sampler = table(10).sampler(max_staleness=9, version_key="x")
    batches = sampler.batches(50, prefetch=3)
    next(batches)
    sampler.policy_version = 17
    assert set(next(batches).x) == {8, 9}


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_draw_whose_callback_fails_changes_nothing(name, is_mixed):
    failures = [ZeroDivisionError()]

    def failing(achieved, desired):
        if failures:
            raise failures.pop()
        return reward(achieved, desired)

    buffer, options = played(20), {"hindsight": sr.Hindsight(failing, k=np.inf)}
    sampler = buffer.sampler(**SAMPLERS[name], **({} if is_mixed else options))
    source = sr.mix([sampler, buffer.sampler(**options)]) if is_mixed else sampler
    before = sampler.state_dict()
    with buffer.writer():
        with pytest.raises(ZeroDivisionError):
            source.sample(5)
        assert (sampler.state_dict(), buffer.stats()["samples"]) == (before, 0)
        assert len(source.sample(5)) == 5


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(
    "options", [{"order": sr.Fifo()}, {"order": sr.Uniform(replace=False)}, {"max_uses": 1}]
)
def test_a_wait_that_could_never_end_is_refused(options, prefetch):
    sampler = table(10, capacity=10).sampler(**options)
    for source in sampler, sr.mix([sampler]), sr.mix([sampler], [1]):
        with pytest.raises(sr.Timeout, match="never"):
            next(source.batches(11, prefetch=prefetch))
    assert len(sampler.sample(10, timeout=None)) == 10


def test_an_assignment_takes_effect_or_raises():
    samplers = [table(9).sampler(order=order) for order in (sr.Uniform(), sr.Prioritized())]
    mixed = sr.mix(samplers)
    mixed.weights, mixed.beta = [3, 1], 1.0
    assert (mixed.sample(100).source.sum(), mixed.weights, samplers[1].beta) == (25, (3, 1), 1)
    for target, name in (samplers[0], "gamma"), (samplers[1], "betta"), (mixed, "policy_version"):
        with pytest.raises(AttributeError):
            setattr(target, name, 1)
    with pytest.raises(sr.SchemaError, match="weights"):
        mixed.weights = [1]


def test_a_sampler_whose_functions_refer_back_to_it_is_collected():
    class Learner:
        def __init__(self):
            sampler = played(3).sampler(hindsight=sr.Hindsight(self.judge, self.judge))
            self.batches = sr.mix([sampler]).batches(1)

        def judge(self, achieved, desired):
            return (achieved == desired).all(-1)

    learner = weakref.ref(Learner())
    gc.collect()
    assert learner() is None
