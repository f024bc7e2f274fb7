"""The thread behind `batches(prefetch=)`: how far it runs ahead, and who may use it."""

import multiprocessing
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
