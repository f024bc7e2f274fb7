"""A sampler fills a batch's arrays again only when that cannot be seen."""

import gc
import warnings
import weakref

import numpy as np
import pytest

import stepring as sr


def numbered(width=4, rows=1000):
    buffer = sr.create(
        None, sr.Schema.table({"x": sr.Field(width, "float32"), "n": sr.Field((), "float32")}), rows
    )
    numbers = np.arange(rows, dtype="float32")
    buffer.writer().extend({"x": np.repeat(numbers[:, None], width, 1), "n": numbers})
    return buffer


def draw_and_check(sampler, n=8):
    for _ in range(5):
        batch = sampler.sample(n)
        assert (batch.x.shape, batch.x.dtype) == ((n, 4), "float32")
        assert batch.x.flags.writeable and batch.x.flags.aligned and batch.x.flags.c_contiguous
        assert set(batch.keys()) == {"x", "n", "id"}
        assert (batch.n == batch.x.T).all() and (batch.n == batch.id).all()


@pytest.mark.parametrize(
    "keep",
    [
        lambda batch: batch.x,
        lambda batch: batch.x[1:, ::2],
        lambda batch: batch.x.view(np.ma.MaskedArray),
        lambda batch: batch[2:].x,
        lambda batch: memoryview(batch.x),
        lambda batch: np.from_dlpack(batch.x),
        lambda batch: np.lib.stride_tricks.as_strided(batch.x, (3,), (16,)),
    ],
)
def test_what_is_kept_of_a_batch_never_changes(keep):
    sampler = numbered().sampler(seed=0)
    draw_and_check(sampler)
    kept = keep(sampler.sample(8))
    copy = np.array(kept)
    draw_and_check(sampler)
    assert np.array_equal(kept, copy)


def test_an_array_with_a_weak_reference_is_freed_and_not_filled_again():
    sampler, copies = numbered().sampler(seed=0), []
    array = sampler.sample(8).x
    weak, copy = weakref.ref(array, lambda _: copies.append(sampler.sample(8))), array.copy()
    del array
    for _ in range(5):
        sampler.sample(8)
        assert weak() is None or np.array_equal(weak(), copy)
    held = [sampler.sample(8) for _ in range(3)]
    assert weak() is None and len(copies) == 1
    assert all(copies[0].x is not batch.x for batch in held)


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: setattr(batch.x, "shape", (4, 8)),
        lambda batch: setattr(batch.x, "dtype", "int32"),
        lambda batch: setattr(batch.x, "dtype", ">f4"),
        lambda batch: setattr(batch.x, "strides", (4, 32)),
        lambda batch: batch.x.setflags(write=False),
        lambda batch: batch.x.setflags(align=False),
        lambda batch: batch.x.__setstate__(np.ones((8, 4), "float32").__reduce__()[2]),
        lambda batch: batch.__setitem__("mine", np.ones(8)),
        lambda batch: batch.__delitem__("n"),
    ],
)
def test_a_change_to_one_batch_shows_in_no_other(change):
    sampler = numbered().sampler(seed=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        change(sampler.sample(8))
    draw_and_check(sampler)


def test_batches_of_other_sizes_in_between():
    sampler = numbered().sampler(seed=0)
    for n in (8, 3, 0, 8):
        draw_and_check(sampler, n)
    passes = numbered(rows=20).sampler(order=sr.Epochs())
    assert [len(passes.sample(8)) for _ in range(6)] == [8, 8, 4, 8, 8, 4]


def test_a_large_batch_is_freed_at_once_and_a_small_one_with_its_sampler():
    sampler = numbered(width=1000).sampler()
    large = weakref.ref(sampler.sample(1000).x)
    assert large() is None
    small = weakref.ref(sampler.sample(2).x)
    del sampler
    gc.collect()
    assert small() is None
