"""Three nodes must behave as one buffer that holds all their rows."""

import itertools
import json
import sys

import numpy as np
import pytest
import ray
from nodes import SCHEMA, assert_drawn_as, eventually, started, write

import stepring as sr
import stepring.ray

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

# By node: the first observation, and the lengths of the episodes.
EPISODES = {"head": (1000, [4, 6]), "a": (2000, [10, 20]), "b": (3000, [5, 25, 30])}
STEPS = np.concatenate([first + np.arange(sum(it)) for first, it in EPISODES.values()])


@pytest.fixture(scope="module")
def nodes():
    with started("a", "b") as nodes:
        yield nodes


@pytest.fixture(scope="module")
def shared(nodes):
    with stepring.ray.create("replay", SCHEMA, 2000, lanes=2) as buffer:
        yield buffer


@pytest.fixture
def empty(shared):
    shared.clear()
    return shared


@pytest.fixture
def buffer(nodes, empty):
    ray.get([nodes.start(node, write, empty, *steps) for node, steps in EPISODES.items()])
    return empty


@pytest.fixture
def one_buffer():
    buffer = sr.create(None, SCHEMA, 3000, lanes=3)
    for steps in EPISODES.values():
        write(buffer, *steps)
    return buffer


def priority_of(obs):
    """Most of the mass is on the node with the fewest steps."""
    return np.where(obs < 2000, 40.0, 1.0) * (1 + obs % 3)


def prioritize(buffer):
    rows = buffer.read()
    assert buffer.update_priorities(rows.id, priority_of(rows.obs)) == len(STEPS)


def take(sampler, n, count, **options):
    return list(itertools.islice(sampler.batches(n, **options), count))


def test_collectors_write_to_the_segment_of_their_node(nodes, buffer):
    for node, (first, episodes) in EPISODES.items():
        [segment] = nodes.segments(node)
        assert sr.attach(segment).read().obs.tolist() == list(range(first, first + sum(episodes)))
    stats = buffer.stats()
    assert sorted(shard["steps"] for shard in stats["shards"]) == [10, 30, 60]
    assert len(buffer) == stats["steps"] == 100
    assert buffer.steps_written == stats["steps_written"]
    assert len(set(buffer.read().id.tolist())) == 100


def test_a_vector_writer_claims_lanes_of_its_node(empty):
    with empty.vector_writer(2, autoreset="disabled") as writer:
        writer.reset([1, 2])
        writer.step([0, 0], [3, 4], [0, 0], [0, 0], [0, 0], extras={"policy_version": [0, 0]})
    assert sorted(empty.local().read().next_obs) == [3, 4]


@pytest.mark.parametrize("prefetch", [0, 64])
def test_every_step_is_drawn_alike(buffer, prefetch):
    batches = take(buffer.sampler(seed=0), 400, 100, prefetch=prefetch)
    rows = sr.Batch.cat(batches)
    assert_drawn_as(rows.obs, STEPS)
    assert (rows.next_obs == rows.obs + 1).all()
    assert (rows.action == rows.obs).all()
    assert (buffer.get(rows.id[:500]).obs == rows.obs[:500]).all()
    # Each place in a batch is a fair draw, and the nodes' shares vary as chance would have them.
    assert_drawn_as(np.concatenate([it.obs[:10] for it in batches]) // 1000, [1, 2, 3], [1, 3, 6])
    assert np.std([(it.obs >= 3000).sum() for it in batches]) == pytest.approx(9.8, rel=0.3)


def test_single_items_are_drawn_alike(buffer):
    drawn = sr.Batch.cat(take(buffer.sampler(seed=0), 1, 2000)).obs
    assert_drawn_as(drawn // 1000, [1, 2, 3], [1, 3, 6])


@pytest.mark.parametrize("normalize", ["batch", "buffer"])
def test_probabilities_and_weights_are_those_of_one_buffer(buffer, normalize):
    prioritize(buffer)
    sampler = buffer.sampler(order=sr.Prioritized(0.7, 0.1, normalize=normalize), seed=0)
    sampler.beta = 0.5
    mass = priority_of(STEPS) ** 0.7
    for batch in take(sampler, 4, 60):
        probability = priority_of(batch.obs) ** 0.7 / mass.sum()
        least = probability.min() if normalize == "batch" else mass.min() / mass.sum()
        assert batch.probability == pytest.approx(probability, rel=1e-4)
        assert batch.weight == pytest.approx((least / probability) ** 0.5, rel=1e-4)
        assert batch.weight.dtype == batch.probability.dtype == np.float32
    assert_drawn_as(sr.Batch.cat(take(sampler, 1000, 50)).obs, STEPS, mass)


def test_without_replacement(buffer, one_buffer):
    sampler = buffer.sampler(order=sr.Uniform(replace=False), seed=0)
    assert sorted(sampler.sample(100).obs) == STEPS.tolist()
    with pytest.raises(sr.NotEnoughData, match=r"101 items.* have 100"):
        sampler.sample(101)
    assert_drawn_as(sr.Batch.cat(take(sampler, 20, 200)).obs, STEPS)

    prioritize(buffer), prioritize(one_buffer)
    order = sr.Prioritized(1, 1, replace=False)
    batches = take(buffer.sampler(order=order, seed=0), 20, 200)
    assert all(len(set(batch.obs)) == 20 for batch in batches)
    expected = sr.Batch.cat(take(one_buffer.sampler(order=order, seed=0), 20, 5000)).obs // 1000
    assert_drawn_as(sr.Batch.cat(batches).obs // 1000, [1, 2, 3], np.bincount(expected)[1:])


@pytest.mark.parametrize(
    "unit",
    [
        sr.Transitions(3, 0.5),
        sr.Sequences(4, burn_in=2, stride=3, pad=True, first_only=["note"]),
        sr.Sequences(8, closing_rows="rlds"),
        sr.Episodes(),
        sr.Episodes(max_length=12),
    ],
    ids=repr,
)
def test_units_give_the_items_of_one_buffer(buffer, one_buffer, unit):
    def items(source):
        batch = source.sampler(unit, seed=0).sample(3000)
        batch["id"] = batch.id == -1
        shapes = {key: (column.dtype, column.shape) for key, column in batch.items()}
        flat = np.hstack([column.reshape(3000, -1) for _, column in batch.items()])
        return shapes, np.unique(flat, axis=0).tolist()

    assert items(buffer) == items(one_buffer)


def test_episodes_are_padded_to_the_longest_in_their_batch(buffer):
    batches = take(buffer.sampler(sr.Episodes(), seed=0), 2, 40)
    assert all(batch.mask[:, -1].any() for batch in batches)
    assert all(((batch.id == -1) == ~batch.mask).all() for batch in batches)


def test_frame_stacks_arrive_as_they_are(nodes):
    def write_frames(buffer):
        with buffer.writer() as writer:
            writer.reset({"pixels": np.zeros((8, 8))})
            for step in range(1, 40):
                writer.step(0, {"pixels": np.full((8, 8), step)}, 0, False, False)

    schema = sr.Schema({"pixels": sr.Field((8, 8), "uint8", stack=3)}, sr.Field((), "int64"))
    alone = sr.create(None, schema, 100)
    write_frames(alone)
    with stepring.ray.create("frames", schema, 100, resource="a") as buffer:
        nodes.run("a", write_frames, buffer)
        for unit in (sr.Transitions(), sr.Transitions(2, 0.9), sr.Sequences(4)):
            got, expected = (
                np.unique(np.hstack([batch.obs.pixels, batch.next_obs.pixels]), axis=0)
                for batch in (
                    source.sampler(unit, seed=0).sample(1000) for source in (buffer, alone)
                )
            )
            assert np.array_equal(got, expected)


def test_a_priority_reaches_its_own_step_and_the_next_draw(buffer):
    sampler, other = (buffer.sampler(order=sr.Prioritized(1, 1), seed=seed) for seed in (0, 1))
    rows = buffer.read()
    for obs in (1003, 2003, 3003):
        assert sampler.update_priorities(rows.id, np.where(rows.obs == obs, 1e6, 0)) == 100
        assert (other.sample(200).obs == obs).all()
        assert rows.obs[buffer.read().priority > 1].tolist() == [obs]


def test_priorities_of_sequences_go_to_the_steps_after_the_burn_in(buffer, one_buffer):
    def priorities(source, values):
        sampler = source.sampler(sr.Sequences(3, burn_in=2, pad=True), sr.Prioritized(), seed=0)
        batch = sampler.sample(5000)
        sampler.update_priorities(batch.id, values(batch.obs))
        rows = source.read()
        return rows.priority[np.argsort(rows.obs)].tolist()

    for values in (lambda obs: obs[:, 2], lambda obs: obs[:, 2:] + 1, lambda obs: obs + 2):
        assert priorities(buffer, values) == priorities(one_buffer, values)


def test_priorities_travel_while_batches_are_prefetched(buffer):
    sampler = buffer.sampler(order=sr.Prioritized(1, 1), seed=0)
    rows, batches = buffer.read(), sampler.batches(64, prefetch=12)
    for obs in (3007, 1007, 2007):
        next(batches)
        assert sampler.update_priorities(rows.id, np.where(rows.obs == obs, 1e6, 0)) == 100
        assert (next(itertools.islice(batches, 12, None)).obs == obs).all()
    sampler.update_priorities(rows.id, rows.obs)
    batches.close()
    assert (buffer.read().priority == rows.obs).all()


def test_a_priority_at_padding_may_be_anything(buffer):
    id_ = buffer.read().id[-1]
    assert buffer.update_priorities([-1, id_, -1], [np.nan, 5, np.inf]) == 1
    assert buffer.get([id_]).priority == pytest.approx(5)


def test_bad_priorities_set_none(buffer):
    ids = buffer.read().id
    for bad_ids, values, message in [
        (ids, np.r_[np.full(99, 5), np.nan], "NaN"),
        (ids, np.ones(7), "do not fit"),
        (ids.astype(float), 5, "64-bit integers"),
        (buffer.local().read().id, 5, r"buffer\.local"),
    ]:
        with pytest.raises(sr.SchemaError, match=message):
            buffer.update_priorities(bad_ids, values)
    assert (buffer.read().priority == 1).all()
    assert buffer.update_priorities([-1, ids[0]], 3) == 1
    assert buffer.update_priorities([], []) == 0


def test_get_and_update_find_their_shard(buffer):
    batch = buffer.sampler(sr.Sequences(8, pad=True), seed=0).sample(50)
    notes = np.stack([batch.obs, -batch.obs], axis=-1)
    assert (buffer.update(batch.id, {"note": notes}) == batch.mask).all()
    got = buffer.get(batch.id)
    assert (got.note == notes).all()
    assert (got.id == batch.id).all()
    assert buffer.get([-1]).obs.tolist() == [0]
    buffer.clear()
    with pytest.raises(KeyError):
        buffer.get(batch.id)


def test_learners_on_all_nodes_sample_at_once(nodes, buffer):
    def learn(buffer):
        sampler = buffer.sampler(order=sr.Prioritized(1, 1))
        drawn = []
        for batch in itertools.islice(sampler.batches(100), 300):
            sampler.update_priorities(batch.id, priority_of(batch.obs))
            drawn.append(batch.obs)
        return np.concatenate(drawn)

    prioritize(buffer)
    drawn = ray.get([nodes.start(node, learn, buffer) for node in EPISODES])
    for obs in drawn:
        assert_drawn_as(obs // 1000, [1, 2, 3], np.bincount(STEPS // 1000, priority_of(STEPS))[1:])
    assert len({obs.tobytes() for obs in drawn}) == 3


def test_rows_are_whole_while_collectors_lap_the_rings(nodes, empty):
    sampler = empty.sampler(sr.Sequences(4), sr.Prioritized(), seed=0)
    before = empty.steps_written
    running = [nodes.start(node, write, empty, 0, [50] * 2000) for node in ("a", "b")]
    for batch in sampler.batches(32, timeout=60):
        assert (batch.obs == batch.obs[:, :1] + np.arange(4)).all()
        assert (batch.next_obs == batch.obs + 1).all()
        sampler.update_priorities(batch.id, batch.obs[:, 0] % 7)
        if len(ray.wait(running, num_returns=2, timeout=0)[0]) == 2:
            break
    empty.wait_for(before + 200_000, timeout=0)


def test_a_seed_or_a_state_gives_the_same_batches_whoever_else_draws(buffer):
    first, second, third = (buffer.sampler(seed=seed) for seed in (7, 7, 8))
    for _ in range(3):
        ids = first.sample(50).id.tolist()
        assert third.sample(50).id.tolist() != ids == second.sample(50).id.tolist()
    third.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert third.sample(50).id.tolist() == first.sample(50).id.tolist()
    with pytest.raises(sr.SchemaError, match="no state_dict"):
        third.load_state_dict({"generator": 1})


def test_options_and_the_other_methods(buffer):
    sampler = buffer.sampler(fields=["obs"], newest=1, seed=0)
    batch = sampler.sample(200)
    assert set(batch.keys()) == {"obs", "id"}
    assert set(batch.obs) == {1009, 2029, 3059}
    assert set(sampler.sample(0).keys()) == {"obs", "id"}
    obs = batch.obs
    obs[:] = 0
    assert sampler.sample(200, out=batch).obs is obs
    assert obs.all()
    with sampler.lease(3) as lease:
        assert [item.obs for item in lease] == buffer.get(lease.id).obs.tolist()


def test_batches_on_a_device_are_tensors(buffer):
    torch = pytest.importorskip("torch")
    sampler = buffer.sampler(order=sr.Prioritized(), seed=0)
    for batch in take(sampler, 8, 5, device="cpu"):
        assert batch.obs.shape == torch.Size([8])
        assert sampler.update_priorities(batch.id, torch.ones(8, requires_grad=True)) == 8


def test_staleness_counts_from_the_newest_policy_on_any_node(nodes, buffer):
    sampler = buffer.sampler(max_staleness=1, seed=0)
    nodes.run("a", write, buffer, 5000, [3], 2)
    assert set(sampler.sample(100).obs) == {5000, 5001, 5002}
    assert sampler.policy_version == 2
    assert len(set(buffer.sampler(max_staleness=2).sample(5000).obs)) == 103


def test_a_learner_that_resumes_from_an_older_policy_goes_on_from_it(nodes, buffer):
    sampler = buffer.sampler(max_staleness=1, seed=0)
    sampler.sample(1)
    state = sampler.state_dict()
    nodes.run("a", write, buffer, 5000, [3], 9)
    assert set(sampler.sample(100).obs) == {5000, 5001, 5002}
    sampler.load_state_dict(state)
    assert np.isin(STEPS, sampler.sample(5000).obs).all() and sampler.policy_version == 0
    nodes.run("b", write, buffer, 6000, [3], 2)
    assert not np.isin(STEPS, sampler.sample(100).obs).any() and sampler.policy_version == 2
    with pytest.raises(AttributeError):
        sampler.policy_verison = 3


def test_waiting_for_data(nodes, empty):
    sampler = empty.sampler()
    with pytest.raises(sr.NotEnoughData, match="3 shards"):
        sampler.sample(1)
    with pytest.raises(sr.Timeout):
        next(sampler.batches(1, timeout=0.1))
    with pytest.raises(sr.Timeout):
        empty.wait_for(10**9, timeout=0.1)
    nodes.start("b", write, empty, 7, [1])
    assert sampler.sample(2, timeout=60).obs.tolist() == [7, 7]


def test_bad_input_is_named(nodes, buffer):
    with pytest.raises(sr.NotFound, match=r"no buffer 'replai'.*\['replay'\]"):
        stepring.ray.attach("replai")
    with pytest.raises(sr.Timeout, match="no buffer"):
        stepring.ray.attach("replai", timeout=0.1)
    with pytest.raises(sr.NotFound):
        stepring.ray.remove("replai")
    with pytest.raises(sr.AlreadyExists, match="exist_ok"):
        stepring.ray.create("replay", SCHEMA, 2000, lanes=2)
    other = sr.Schema(sr.Field(3, "float32"), sr.Field((), "int64"))
    with pytest.raises(sr.AlreadyExists, match="differs in its schema"):
        stepring.ray.create("replay", other, 2000, lanes=2, exist_ok=True)
    with pytest.raises(sr.SchemaError, match="cannot name"):
        stepring.ray.create("a/b", SCHEMA, 2000)
    with pytest.raises(sr.NotFound, match="resource 'gpu'"):
        stepring.ray.create("other", SCHEMA, 2000, resource="gpu")
    with pytest.raises(sr.SchemaError, match="the order must be"):
        buffer.sampler(order="fifo")
    with pytest.raises(sr.SchemaError, match="velocity"):
        buffer.sampler(fields=["velocity"])
    with stepring.ray.create("replay", SCHEMA, 2000, lanes=2, exist_ok=True) as same:
        assert len(same) == 100
    assert len(stepring.ray.attach("replay")) == 100


def test_a_buffer_that_cannot_be_made_leaves_nothing(nodes, shared):
    with pytest.raises(sr.NoSpace, match="cannot make shard"):
        stepring.ray.create(
            "huge", sr.Schema.table({"x": sr.Field(10**6, "f4")}), 10**6, resource="a"
        )
    with pytest.raises(sr.NotFound):
        stepring.ray.attach("huge")
    assert eventually(lambda: len(nodes.segments()) == 3)
