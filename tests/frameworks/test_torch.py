"""Batches as tensors: from `batches(device=)`, and through a DataLoader."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import stepring as sr
from stepring.torch import Dataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def table(*rows_by_lane, name=None, width=()):
    schema = sr.Schema.table({"x": sr.Field(width, "int64")})
    buffer = sr.create(name, schema, 1000 * len(rows_by_lane), len(rows_by_lane))
    numbers = itertools.count()
    for lane, rows in enumerate(rows_by_lane):
        with buffer.writer(lane) as writer:
            for number in itertools.islice(numbers, rows):
                writer.add({"x": np.full(width, number)})
    return buffer


def loader(dataset, workers, method="fork", **options):
    method = method if workers else None
    return DataLoader(dataset, None, num_workers=workers, multiprocessing_context=method, **options)


def values(batches, count=None):
    return [tuple(batch.x.tolist()) for batch in itertools.islice(batches, count)]


def flat(batches, count=None):
    return sorted(itertools.chain(*values(batches, count)))


@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_device_gets_the_same_batches_and_none_is_reused(device, prefetch):
    buffer = table(200, width=(4096,))
    batches = buffer.sampler(seed=1).batches(32, prefetch=prefetch, device=device)
    kept = [batch.x for batch in itertools.islice(batches, 10)]
    # These tensors are freed while work that reads them may still be queued.
    sums = [batch.x.cumsum(1)[:, -1] for batch in itertools.islice(batches, 50)]
    plain = buffer.sampler(seed=1)
    for tensor in kept:
        assert tensor.device.type == device
        assert np.array_equal(tensor.cpu(), plain.sample(32).x)
    for tensor in sums:
        assert np.array_equal(tensor.cpu(), plain.sample(32).x.sum(1))


@pytest.mark.parametrize("device", ["abacus", "cuda:99", 1.5])
def test_an_unusable_device_is_refused_at_once(device):
    with pytest.raises(sr.SchemaError, match=str(device)):
        table(1).sampler().batches(1, device=device)


def test_priorities_can_be_set_while_the_prefetching_thread_waits_for_data():
    buffer = table(4)
    sampler = buffer.sampler(order=sr.Fifo())
    batches = sampler.batches(4, prefetch=2, device="cpu")
    for _ in range(20):
        batch = next(batches)
        assert sampler.update_priorities(batch.id, torch.full((4,), 7.0)) == 4
        buffer.writer().extend({"x": range(4)})


@pytest.mark.parametrize("seed", [None, 5])
def test_no_two_workers_or_loops_draw_the_same_batches(seed):
    batches = loader(Dataset(table(1000), 8, seed=seed), 2)
    assert len({*values(batches, 6), *values(batches, 6)}) == 12


def test_a_seed_gives_the_same_batches_under_fork_and_spawn():
    table(20, 20, name="rows")
    forked, spawned = (
        values(loader(Dataset("rows", 8, order=sr.Epochs(), seed=5), 2, method))
        for method in ("fork", "spawn")
    )
    assert forked == spawned
    assert sorted(itertools.chain(*spawned)) == list(range(40))


@pytest.mark.parametrize(
    ("workers", "options"),
    [(0, {}), (2, {}), (3, {"persistent_workers": True}), (5, {})],
)
def test_every_loop_over_epochs_has_each_row_once(workers, options):
    buffer = table(30, 0, 21, 0)
    batches = loader(Dataset(buffer, 8, order=sr.Epochs(), seed=0), workers, **options)
    first = values(batches)
    assert sorted(itertools.chain(*first)) == list(range(51))
    second = values(batches)
    assert sorted(itertools.chain(*second)) == list(range(51))
    assert first != second


@pytest.mark.parametrize("options", [{"order": sr.Fifo()}, {"max_uses": 1}])
def test_workers_never_repeat_items_that_are_drawn_once(options):
    batches = loader(Dataset(table(12, 12), 4, timeout=0, **options), 3)
    assert flat(batches, 6) == list(range(24))
    with pytest.raises(sr.Error, match="persistent_workers"):
        next(iter(batches.dataset))


def test_a_queue_goes_on_where_the_last_loop_stopped():
    batches = loader(Dataset(table(8), 2, order=sr.Fifo()), 0)
    assert values(batches, 2) + values(batches, 2) == [(0, 1), (2, 3), (4, 5), (6, 7)]


def test_workers_follow_the_learners_priorities():
    buffer = table(50)
    batches = loader(Dataset(buffer, 16, order=sr.Prioritized(alpha=1.0), seed=0), 1)
    stream = iter(batches)
    assert len(set(next(stream).x.tolist())) > 5
    buffer.update_priorities(buffer.read().id, np.arange(50) == 7)
    assert values(stream, 4)[-1] == (7,) * 16


@needs_cuda
def test_a_loader_can_pin_batches():
    assert next(iter(loader(Dataset(table(5), 2), 1, pin_memory=True))).x.is_pinned()


def test_mistakes_are_found_before_any_worker_starts():
    with pytest.raises(sr.SchemaError, match="nothing"):
        Dataset(table(1), 4, fields=["nothing"])
    with pytest.raises(TypeError, match="shuffle"):
        Dataset(table(1), 4, shuffle=True)
    with pytest.raises(sr.SchemaError, match="batch_size"):
        Dataset(table(1), 0)
    with pytest.raises(sr.NotFound):
        Dataset("absent", 4)


def test_workers_over_epochs_wait_for_data_and_for_a_rate_limit():
    buffer = table(30, 30)
    limited = Dataset(buffer, 8, order=sr.Epochs(), rate_limit=sr.RateLimit(1, 10), timeout=0.05)
    with buffer.writer(), pytest.raises(sr.Timeout, match="rate limit"):
        flat(loader(limited, 2))
    buffer.clear()
    with pytest.raises(sr.Timeout, match="eligible"):
        flat(loader(Dataset(buffer, 8, order=sr.Epochs(), timeout=0.05), 2))


def test_a_queue_gives_each_item_to_one_worker():
    queue = sr.create(None, sr.Schema.table({"x": sr.Field((), "int64")}), 200, 2, queue=True)
    queue.writer().extend({"x": np.arange(100)})
    dataset = Dataset(queue, 4, order=sr.Fifo())
    assert flat(loader(dataset, 0), 2) == [*range(8)]
    drawn = flat(loader(dataset, 2), 6)
    assert len(set(drawn)) == 24 and min(drawn) >= 8
