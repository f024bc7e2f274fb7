"""A queue, Fifo and Epochs over nodes that talk through a network, while actors and nodes fail."""

import contextlib
import json
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
import ray
from network import started
from nodes import SCHEMA, eventually, write
from ray.core.generated.autoscaler_pb2 import DrainNodeReason

import stepring as sr
import stepring.ray
from stepring.ray import _items

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
pytestmark = pytest.mark.timeout(400)
NUMBER = sr.Field((), "int64")
TOKENS = sr.Field((None,), "int32", max_length=20_000)
ROLLOUTS = sr.Schema.table({"x": NUMBER, "policy_version": NUMBER, "tokens": TOKENS})
NODES = ("head", "one", "two")


@pytest.fixture(scope="module")
def nodes():
    with started("one", "two") as nodes:
        yield nodes


def create(name, capacity=64, schema=ROLLOUTS, **options):
    return stepring.ray.create(name, schema, capacity, lanes=2, **{"patience": 60, **options})


@pytest.fixture(scope="module")
def shared_queue(nodes):
    with create("queue", queue=True) as queue:
        yield queue


@pytest.fixture
def queue(shared_queue):
    shared_queue.clear()
    return shared_queue


@pytest.fixture(scope="module")
def shared_ring(nodes):
    with create("ring") as ring:
        yield ring


@pytest.fixture
def ring(nodes, shared_ring):
    shared_ring.clear()
    return shared_ring


def produce(buffer, xs, versions=0, timeout=None, scale=1):
    """Row `x` has (x % 7) * `scale` tokens, each equal to x. Gives how many rows went in."""
    with buffer.writer(timeout=timeout) as writer:
        for count, (x, version) in enumerate(np.broadcast(xs, versions)):
            try:
                writer.add({"x": x, "policy_version": version, "tokens": np.full(x % 7 * scale, x)})
            except sr.Timeout:
                return count
    return len(xs)


def fill(nodes, buffer, each, first=0):
    xs = first + np.arange(3 * each).reshape(3, each)
    ray.get([nodes.start(node, produce, buffer, own) for node, own in zip(NODES, xs, strict=True)])
    return xs.ravel().tolist()


def xs_of(*batches):
    for batch in batches:
        assert (batch.tokens.values == np.repeat(batch.x, batch.tokens.lengths)).all()
    return [x for batch in batches for x in batch.x.tolist()]


def drain(sampler, n=5):
    batches = []
    with contextlib.suppress(sr.NotEnoughData):
        while True:
            batches.append(sampler.sample(n))
    return batches


def consume(queue, n, count):
    sampler = queue.sampler(order=sr.Fifo())
    return [xs_of(sampler.sample(n, timeout=100)) for _ in range(count)]


def actor_on(queue, nodes, node):
    [shard] = [
        it for it in queue._client.shards(fresh=True).values() if it.node == nodes.id_of(node)
    ]
    return shard.actor


def pid_of(actor):
    return ray.get(actor.__ray_call__.remote(lambda _: os.getpid()), timeout=60)


def test_each_node_has_a_network_of_its_own(nodes):
    assert len({nodes.run(node, lambda: os.readlink("/proc/self/ns/net")) for node in NODES}) == 3


def test_each_item_goes_to_one_consumer_in_whole_batches(nodes, queue):
    xs = np.arange(360).reshape(3, -1)
    consumers = [nodes.start(node, consume, queue, 6, 20) for node in NODES[1:]]
    for node, own in zip(NODES, xs, strict=True):
        nodes.start(node, produce, queue, own, 0, None, 3000)
    batches = consume(queue, 6, 20) + [it for own in ray.get(consumers, timeout=200) for it in own]
    assert {len(batch) for batch in batches} == {6}
    assert sorted(np.ravel(batches)) == xs.ravel().tolist()


def test_a_draw_that_fails_takes_nothing_and_a_later_sampler_goes_on(nodes, queue):
    xs, first = fill(nodes, queue, 3), queue.sampler(order=sr.Fifo())
    with pytest.raises(sr.NotEnoughData, match="have 9"):
        first.sample(10)
    assert len(first.sample(0)) == 0 and set(queue.sample(200).x) == set(xs)
    taken = xs_of(first.sample(3))
    assert taken and sorted(taken) == [0, 3, 6] and queue.stats()["queue"]["depth"] == 6
    assert sorted(taken + xs_of(queue.sampler(order=sr.Fifo(partial=True)).sample(99))) == xs


def add_to_the_full_lane(queue):
    row = queue.local().read()[0]
    queue.writer(row.lane).add(row)


def test_a_full_node_holds_its_producers_back_and_its_batch_is_short(nodes, queue):
    assert nodes.run("one", produce, queue, np.arange(50), 0, 0.2) == 32
    waiting = nodes.start("one", add_to_the_full_lane, queue)
    assert xs_of(queue.sampler(order=sr.Fifo()).sample(50, timeout=60)) == list(range(32))
    ray.get(waiting, timeout=60)


def test_stale_rows_are_passed_over_by_the_newest_version_on_any_node(nodes, queue):
    nodes.run("one", produce, queue, np.arange(4), [5, 1, 5, 1])
    nodes.run("two", produce, queue, np.arange(4, 36), 1)
    sampler = queue.sampler(order=sr.Fifo(), max_staleness=1)
    with pytest.raises(sr.NotEnoughData):
        sampler.sample(3)
    # The draw that failed has made room.
    assert nodes.run("two", produce, queue, np.array([36]), 4, 30) == 1
    assert sorted(xs_of(sampler.sample(3))) == [0, 2, 36]
    assert (sampler.passed_over, sampler.policy_version) == (34, 5)


@pytest.mark.parametrize("order", [sr.Fifo(partial=True), sr.Epochs()])
@pytest.mark.parametrize("kind", ["queue", "ring"])
def test_batches_are_counted_in_tokens(nodes, kind, order, request):
    buffer = request.getfixturevalue(kind)
    xs, sampler = fill(nodes, buffer, 10), buffer.sampler(order=order, max_total={"tokens": 20})
    batches = list(sampler.batches(999)) if order == sr.Epochs() else drain(sampler, 999)
    assert sorted(xs_of(*batches)) == xs
    assert all(len(batch.tokens.values) <= 20 for batch in batches) and len(batches) < 8


def die_after_claims(_):
    """Has the actor end between taking items and saying so, before it has copied the receipt."""
    add = _items.Receipts.add

    def add_or_die(self, receipt):
        if sys._getframe(1).f_locals["receipt"] == receipt:
            os._exit(1)
        add(self, receipt)

    _items.Receipts.add = add_or_die


def test_a_claim_that_is_retried_after_the_actors_death_counts_once(nodes, queue):
    xs, sampler = fill(nodes, queue, 10), queue.sampler(order=sr.Fifo())
    actor = actor_on(queue, nodes, "one")
    pid = pid_of(actor)
    ray.get(actor.__ray_call__.remote(die_after_claims))
    batches = drain(sampler, 6)
    assert pid_of(actor) != pid
    assert sorted(xs_of(*batches)) == xs and {len(batch) for batch in batches} == {6}


def test_an_unplugged_node_loses_and_repeats_nothing(nodes, queue):
    def unplug():
        for _ in range(2):
            time.sleep(0.2)
            with nodes.unplugged("one"):
                time.sleep(1)

    nodes.start("one", produce, queue, np.arange(200), 0, None, 3000)
    sampler = queue.sampler(order=sr.Fifo())
    taken = xs_of(sampler.sample(2, timeout=60))
    thread = threading.Thread(target=unplug)
    thread.start()
    taken += xs_of(*(sampler.sample(2, timeout=60) for _ in range(99)))
    thread.join()
    assert taken == list(range(200))


@pytest.mark.filterwarnings("ignore:shard .* has not answered")
def test_a_silent_shard_keeps_its_items_and_a_pass_waits_for_them(nodes):
    with create("hasty", queue=True, patience=3, resource="one") as queue:
        nodes.run("one", produce, queue, np.arange(8))
        samplers = [queue.sampler(order=order) for order in (sr.Epochs(), sr.Fifo(partial=True))]
        taken = [xs_of(sampler.sample(2, timeout=60)) for sampler in samplers]
        pid = pid_of(actor_on(queue, nodes, "one"))
        os.kill(pid, signal.SIGSTOP)
        try:
            for sampler in samplers:
                with pytest.raises(sr.NotEnoughData, match="answer"):
                    sampler.sample(2)
        finally:
            os.kill(pid, signal.SIGCONT)
        for sampler, before in zip(samplers, taken, strict=True):
            assert sorted(before + xs_of(sampler.sample(9, timeout=60))) == list(range(8))


@pytest.mark.parametrize("order", [sr.Fifo(partial=True), sr.Epochs()])
def test_a_position_moves_only_with_the_batches_that_the_loop_got(nodes, ring, order):
    xs = fill(nodes, ring, 10)
    first, second, other = (ring.sampler(order=order) for _ in range(3))
    batches = first.batches(4, prefetch=3)
    taken = xs_of(next(batches), next(batches))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    batches.close()
    rest = xs_of(first.sample(99))
    assert sorted(taken + rest) == xs and xs_of(second.sample(99)) == rest
    assert sorted(xs_of(other.sample(99))) == xs
    with pytest.raises(sr.SchemaError, match="no state_dict"):
        first.load_state_dict(ring.sampler().state_dict())


def test_fifo_counts_what_was_overwritten_and_outlives_an_actor(nodes, ring):
    sampler = ring.sampler(order=sr.Fifo(partial=True))
    nodes.run("two", produce, ring, np.arange(40))
    assert xs_of(sampler.sample(2)) == [8, 9]
    os.kill(pid_of(actor_on(ring, nodes, "two")), signal.SIGKILL)
    assert xs_of(sampler.sample(99)) == list(range(10, 40)) and sampler.missed == 8


def test_a_pass_is_shuffled_over_all_nodes_and_can_be_shared(nodes, ring):
    xs, sampler = fill(nodes, ring, 11), ring.sampler(order=sr.Epochs(), seed=0)
    passes = [xs_of(*sampler.batches(8, prefetch=prefetch)) for prefetch in (0, 2)]
    assert sorted(passes[0]) == sorted(passes[1]) == xs and passes[0] != passes[1]
    assert sampler.epoch == 2 and len({x // 11 for x in passes[0][:8]}) > 1
    for drop_last, each in (False, 17), (True, 16):
        orders = [sr.Epochs(share=(rank, 2), drop_last=drop_last) for rank in range(2)]
        ranks = [ring.sampler(order=order, seed=1) for order in orders]
        assert [it.batches_per_epoch(1) for it in ranks] == [each] * 2
        shares = [xs_of(*it.batches(1)) for it in ranks]
        assert list(map(len, shares)) == [each] * 2
        assert len({*shares[0], *shares[1]}) == min(2 * each, 33)


def test_a_pass_skips_the_items_that_are_gone(nodes, ring):
    xs, sampler = fill(nodes, ring, 10), ring.sampler(order=sr.Epochs(), seed=0)
    batches = sampler.batches(4)
    first = xs_of(next(batches))
    nodes.run("one", lambda it: it.local().clear(), ring)
    assert {*first, *xs_of(*batches)} == {*first, *xs[:10], *xs[20:]}


def test_a_queue_of_episodes_keeps_its_position_in_a_snapshot(nodes, tmp_path):
    with create("episodes", schema=SCHEMA, queue=sr.Episodes()) as queue:
        for node, first in zip(NODES, (100, 200, 300), strict=True):
            nodes.run(node, write, queue, first, [first // 100, 5])
        batch = queue.sampler(sr.Episodes(), sr.Fifo()).sample(3)
        assert sorted(batch.mask.sum(axis=1)) == [1, 2, 3] and batch.obs.shape == (3, 3)
        queue.save(tmp_path)
        for options, cause in (
            ({}, "another unit"),
            ({"unit": sr.Episodes(), "newest": 4}, "newest"),
        ):
            with pytest.raises(sr.SchemaError, match=cause):
                queue.sampler(order=sr.Fifo(), **options)
        with pytest.raises(sr.SchemaError, match="prefetch"):
            queue.sampler(sr.Episodes(), sr.Fifo()).batches(1, prefetch=1)
        with pytest.raises(sr.AlreadyExists, match="queue"):
            create("episodes", schema=SCHEMA, exist_ok=True)
    options = {"schema": SCHEMA, "queue": sr.Episodes(), "restore": tmp_path}
    with pytest.raises(sr.SchemaError, match="a node for each shard"):
        create("episodes", resource="one", **options)
    with create("episodes", **options) as queue:
        batch = queue.sampler(sr.Episodes(), sr.Fifo(partial=True)).sample(9)
        assert sorted(batch.obs[:, 0]) == [101, 202, 303]
    assert len(list(nodes.folder.glob("*/*episodes*"))) == 0


def drain_node(nodes, node, reason):
    """Asks to remove a node as the autoscaler does, and says whether Ray agrees."""
    gcs = ray._private.worker.global_worker.gcs_client
    return gcs.drain_node(nodes.id_of(node), DrainNodeReason.Value(reason), "a test", 0)[0]


@pytest.mark.filterwarnings("ignore:shard .* is lost")
def test_nodes_are_added_and_removed_and_die(nodes, queue, ring):
    fifo, passes = queue.sampler(order=sr.Fifo(partial=True)), ring.sampler(order=sr.Epochs(False))
    nodes.add("late")
    nodes.run("late", produce, queue, np.arange(100, 104))
    assert xs_of(fifo.sample(2, timeout=60)) == [100, 101]
    assert not drain_node(nodes, "late", "DRAIN_NODE_REASON_IDLE_TERMINATION")
    # A node that has had notice goes on giving its items until it is gone.
    assert drain_node(nodes, "late", "DRAIN_NODE_REASON_PREEMPTION")
    assert xs_of(fifo.sample(1)) == [102]
    nodes.kill("late")

    xs, _ = fill(nodes, queue, 5), fill(nodes, ring, 5)
    taken, batches = xs_of(fifo.sample(3, timeout=60)), passes.batches(1)
    passed = xs_of(next(batches))
    with pytest.warns(RuntimeWarning, match="going on without its rows"):
        nodes.kill("two")
        eventually(lambda: len(queue.stats()["shards"]) == 2)
    assert sorted(taken + xs_of(*drain(fifo))) == xs[:11]
    assert sorted(passed + xs_of(*batches)) == sorted({*passed, *xs[:10]})
