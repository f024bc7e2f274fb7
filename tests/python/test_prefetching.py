"""The thread behind `batches(prefetch=)`: how far it runs ahead, and who may use it."""

import multiprocessing
import threading
import time

import pytest

import stepring as sr
from notation import table


def test_a_loop_that_is_left_loses_no_batch():
    sampler = table(20).sampler(order=sr.Fifo())
    batches = sampler.batches(1, prefetch=3)
    assert next(batches).x.tolist() == [0]
    time.sleep(0.2)
    batches.close()
    assert sampler.sample(1).x.item() == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_to_start_its_own_iterator():
    sampler = table(2).sampler(order=sr.Fifo())
    batches = sampler.batches(1, prefetch=2)
    next(batches)

    def child():
        with pytest.raises(sr.Error, match="after the fork"):
            next(batches)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert next(batches).x.tolist() == [1]


@pytest.mark.parametrize("prefetch", [-1, 1.5, None])
def test_a_bad_depth_is_refused_at_once(prefetch):
    with pytest.raises(sr.SchemaError, match="prefetch"):
        table(1).sampler().batches(1, prefetch=prefetch)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("mixed", [False, True])
def test_transform_runs_where_the_batch_is_drawn(prefetch, mixed):
    sampler = table(6).sampler(order=sr.Fifo())

    def transform(batch):
        return (2 * batch.x).tolist(), threading.current_thread() is threading.main_thread()

    source = sr.mix([sampler]) if mixed else sampler
    batches = source.batches(2, prefetch=prefetch, transform=transform)
    assert [next(batches), next(batches)] == [([0, 2], not prefetch), ([4, 6], not prefetch)]


def test_a_failing_transform_raises_in_the_loop():
    sampler = table(6).sampler(order=sr.Fifo())
    with pytest.raises(sr.SchemaError, match="function"):
        sampler.batches(2, transform="crop")
    with pytest.raises(ZeroDivisionError):
        next(sampler.batches(2, prefetch=2, transform=lambda _: 1 / 0))
    with pytest.raises(sr.SchemaError, match="return the batch"):
        next(sampler.batches(2, prefetch=2, transform=lambda _: None))
    assert sampler.sample(2).x.tolist() == [0, 1]
